"""Time that step marks leave out, and checkpoints that are part of every step."""

import json

import pytest

from tests.support.jobs import analyzed, blamed, data_parallel, event

PAUSE_S = 0.2


def paused(pauses, *, inside, phase=None, steps=16):
    """A rank for which `pauses(rank, step)` holds begins that step with a pause, or is late for it."""
    lines = []
    for line in data_parallel(steps=steps, host=lambda rank, step: 0.02 + PAUSE_S * pauses(rank, step)):
        each = json.loads(line.text)
        if each["kind"] == "step" and pauses(each["rank"], each["step"]):
            start_ns, end_ns = each["start_ns"], each["start_ns"] + round(PAUSE_S * 1e9)
            if phase:
                times = {"start_ns": start_ns, "end_ns": end_ns}
                lines.append(event(line.due_s, "phase", rank=each["rank"], name=phase, **times))
            line = line._replace(text=json.dumps(each | {"start_ns": start_ns if inside else end_ns}) + "\n")
        lines.append(line)
    return analyzed(lines)


def test_a_rank_that_is_late_for_its_steps_is_a_slow_host():
    [finding] = paused(lambda rank, _: rank == 2, inside=False).findings
    assert (finding.id, finding.cause, finding.detail) == ("slow_rank/2", "host", None)
    assert finding.lost_ratio == pytest.approx(PAUSE_S / (PAUSE_S + 0.47), abs=0.02)


@pytest.mark.parametrize("inside", [True, False])
def test_a_rank_that_saves_in_every_step_is_named_for_it(inside):
    report = paused(lambda rank, _: rank == 0, inside=inside, phase="checkpoint")
    [finding] = report.findings
    assert (finding.id, finding.cause, finding.detail) == ("slow_rank/0", "host", "checkpoint")
    assert report.goodput.lost_seconds == {"checkpoint": pytest.approx(16 * PAUSE_S, abs=0.3)}


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("phase", ["checkpoint", "evaluation"])
def test_a_declared_phase_now_and_then_names_nobody(inside, phase):
    assert not blamed(paused(lambda rank, step: rank == 0 and step % 3 == 0, inside=inside, phase=phase))


def test_a_job_that_begins_to_save_in_every_step_has_slowed_down():
    [finding] = paused(lambda _, step: step >= 20, inside=True, phase="checkpoint", steps=40).findings
    assert (finding.kind, finding.cause, finding.detail) == ("job_slowdown", "host", "checkpoint")
