"""Faults that come and go, and a job against its own past."""

import json
from dataclasses import replace
from datetime import datetime

import pytest

from stream_svc.service.analyze import analyze
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job, Lifecycle, Noise
from tests.support.jobs import analyzed, blamed, data_parallel, end_of, last, of_kind, simulated, watched

BASE = Job(
    dp=4, layers=1, kernels=2, microbatches=1, steps=36, seed=1, noise=Noise(imbalance=0, pause_chance=0)
)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Fault("throttle", rank=2, factor=1.6, every=6, lasts=2), "device"),
        (Fault("loader", rank=2, factor=1.8, every=3), "host"),
        (Fault("throttle", rank=2, factor=1.3, ramp=36), "device"),
    ],
    ids=["throttles now and then", "stutters", "fades"],
)
def test_a_fault_need_not_be_steady(fault, cause):
    report = analyzed(simulated(replace(BASE, faults=(fault,))))
    assert (blamed(report), len(report.findings), report.cleared_findings) == ({2: cause}, 1, [])


@pytest.mark.parametrize("judge", [analyzed, lambda lines: last(watched(lines))], ids=["files", "live"])
def test_each_episode_has_its_own_steps_size_and_cost(judge):
    def device(rank, step):
        return 0.4 + (rank == 1) * (0.2 * (10 <= step < 20) + 0.08 * (50 <= step < 70))

    second, first = judge(data_parallel(4, 90, device=device)).cleared_findings
    for finding, steps, added_s in ((first, range(10, 20), 0.2), (second, range(50, 70), 0.08)):
        assert (finding.evidence["first_step"], finding.evidence["last_step"]) == (steps[0], steps[-1])
        assert finding.evidence["excess"] == pytest.approx(added_s / 0.42, abs=0.01)
        assert finding.lost_seconds == pytest.approx(added_s * len(steps), rel=0.02)
        lasted = datetime.fromisoformat(finding.until) - datetime.fromisoformat(finding.since)
        assert lasted.total_seconds() == pytest.approx((0.47 + added_s) * len(steps), abs=1)


@pytest.mark.parametrize("onset", [9, 13, 14])
def test_an_episode_is_found_wherever_it_falls_among_the_windows(onset):
    lines = data_parallel(4, 40, device=lambda rank, step: 0.1 + 0.05 * (rank == 1 and 0 <= step - onset < 6))
    [finding] = analyzed(lines).cleared_findings
    assert (finding.evidence["first_step"], finding.evidence["steps"]) == (onset, 6)


def test_an_episode_keeps_its_whole_cost_when_its_first_steps_have_left_the_history(monkeypatch):
    monkeypatch.setattr("stream_svc.analysis.steps.history.MAX_DEPTH", 24)
    lines = data_parallel(2, 130, device=lambda rank, step: 0.4 + 0.1 * (rank == 1 and 10 <= step < 110))
    [finding] = analyzed(lines).cleared_findings
    assert (finding.evidence["first_step"], finding.lost_seconds) == (10, pytest.approx(10, rel=0.02))


@pytest.mark.parametrize(("part", "cause"), [("device", "device"), ("host", "host"), ("transfer", "network")])
def test_a_job_that_slows_as_a_whole_is_told_in_which_part(part, cause):
    usual = {"device": 0.4, "host": 0.02, "transfer": 0.05}[part]
    report = analyzed(data_parallel(4, 36, **{part: lambda *place: usual + 0.2 * (place[-1] >= 20)}))
    [finding] = of_kind(report, "job_slowdown")
    assert (finding.cause, finding.culprits, finding.evidence["first_step"]) == (cause, [], 20)
    assert finding.lost_ratio == pytest.approx(0.2 / 0.67, abs=0.01)


@pytest.mark.parametrize("judge", [analyzed, lambda lines: last(watched(lines))], ids=["files", "live"])
def test_a_job_is_held_to_its_attempt_before(judge):
    before = data_parallel(4, 30, attempt="a")
    after = data_parallel(4, 24, device=lambda *_: 0.6, start_s=end_of(before) + 10, attempt="b")
    assert [(each.kind, each.cause) for each in judge(before + after).findings] == [
        ("job_slowdown", "device")
    ]


def test_slow_loaders_in_a_pipeline_are_not_taken_for_its_network():
    fault = Fault("loader", whole_job=True, factor=2, onset=16)
    [finding] = analyzed(
        simulated(replace(BASE, tp=1, dp=1, pp=4, microbatches=4, steps=26, faults=(fault,)))
    ).findings
    assert (finding.kind, finding.cause) == ("job_slowdown", "host")


def test_raw_captures_are_held_to_their_attempt_before(tmp_path):
    faults = (Fault("requeue", onset=21), Fault("device", whole_job=True, factor=1.5, onset=22))
    write_job(
        replace(BASE, dp=2, faults=faults, lifecycle=Lifecycle(restart_s=30)), tmp_path, CaptureFormat()
    )
    [finding] = analyze([tmp_path]).report.findings
    assert (finding.kind, finding.cause) == ("job_slowdown", "device")


@pytest.mark.parametrize("ranks_after", [4, 3])
def test_a_fault_of_an_earlier_attempt_is_booked_to_the_card_that_had_it(ranks_after):
    before = data_parallel(4, 16, device=lambda rank, _: 0.4 + 0.1 * (rank == 3), attempt="a")
    after = data_parallel(ranks_after, 12, start_s=end_of(before) + 10, attempt="b")
    moved = [line._replace(text=line.text.replace('"node0"', '"spare"')) for line in after]
    [finding] = analyzed(before + moved).cleared_findings
    assert [(each.rank, each.node) for each in finding.culprits] == [(3, "node0")]


@pytest.mark.parametrize(
    "decoy",
    [{"resize_at": 20}, {"checkpoint_every": 5}, {"evaluate_every": 6, "evaluation_batches": (2, 2, 16)}],
)
def test_larger_batches_checkpoints_and_longer_evaluations_are_no_slowdown(decoy):
    report = analyzed(simulated(replace(BASE, **decoy), work=True, phase_lines=False))
    assert (report.findings, report.cleared_findings) == ([], [])


def test_stated_work_that_grows_is_no_slowdown():
    def with_work(line):
        each = json.loads(line.text)
        return line._replace(
            text=json.dumps(each | {"work": 1000 * (1 + (each.get("step", 0) >= 20))}) + "\n"
        )

    lines = data_parallel(4, 36, device=lambda _, step: 0.4 * (1 + (step >= 20)))
    assert analyzed(list(map(with_work, lines))).status == "healthy"


def test_the_time_budget_adds_up_and_advises_on_what_all_ranks_lose():
    report = analyzed(data_parallel(device=lambda rank, _: 0.5, host=lambda *_: 0.2, transfer=lambda _: 0.3))
    assert report.time_budget == pytest.approx(
        {"compute": 0.5, "host": 0.2, "communication": 0.3, "waiting": 0}
    )
    hosts, transfers = report.advice[:2]
    assert report.status == "healthy" and "hosts for 20%" in hosts and "take 30%" in transfers
    without_kernels = analyzed(data_parallel(kinds=("collective", "step"))).time_budget
    assert set(without_kernels) == {"own", "communication", "waiting"}
