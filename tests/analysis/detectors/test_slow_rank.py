import json
import random
from dataclasses import replace

import pytest

from stream_svc.simulator.spec import Fault, Job, Noise, Recording
from tests.support.jobs import (
    analyzed,
    blamed,
    data_parallel,
    event,
    in_bursts,
    last,
    of_kind,
    simulated,
    times_with,
    watched,
)
from tests.support.random_workloads import decoy_job

SMALL = {"layers": 1, "kernels": 2, "microbatches": 2}


def slowed(*ranks, by=0.1, since=0, until=10**9, usual=0.4):
    return lambda rank, step: usual + by * (rank in ranks and since <= step < until)


def judged(*faults, form=None, **job):
    return analyzed(simulated(Job(**SMALL | job, faults=faults), **form or {}))


def test_a_finding_says_who_why_since_when_and_at_what_cost():
    [finding] = analyzed(data_parallel(16, 12, device=slowed(11, by=0.2, since=5))).findings
    [culprit] = finding.culprits
    assert (culprit.rank, culprit.node, culprit.device) == (11, "node1", 3)
    assert (finding.cause, finding.confidence) == ("device", "high")
    assert finding.lost_ratio == pytest.approx(0.2 / 0.67, abs=0.01)
    assert (finding.evidence["first_step"], finding.since) == (5, "2026-05-28T20:26:42Z")
    assert finding.evidence["operators"] == [{"name": "matmul", "seconds": 0.6, "peers_seconds": 0.4}]


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize(
    ("kinds", "cause"),
    [
        (("rank", "group", "task", "collective", "step"), "device"),
        (("task", "collective", "step"), "device"),
        (("task", "collective"), "device"),
        (("task", "step"), "device"),
        (("collective", "step"), "unknown"),
        (("collective",), "unknown"),
    ],
)
def test_any_useful_choice_of_lines_is_enough(ranks, kinds, cause):
    assert blamed(analyzed(data_parallel(ranks, device=slowed(1, by=0.04), kinds=kinds))) == {1: cause}
    sound = analyzed(data_parallel(ranks, kinds=kinds))
    # With no collectives, a slow host would not have been seen.
    assert sound.status == ("healthy" if "collective" in kinds else "insufficient_data")
    assert bool(sound.blind_spots) != ("collective" in kinds)


@pytest.mark.parametrize(("kind", "cause"), [("device", "device"), ("host", "host"), ("loader", "host")])
@pytest.mark.parametrize("overlap", [False, True])
def test_the_cause_is_told_in_a_pipeline_with_skewed_clocks(kind, cause, overlap):
    job = {"tp": 2, "dp": 2, "pp": 2, "cards": (2,), "overlap": overlap, "noise": Noise(clock_skew_s=30)}
    assert blamed(judged(Fault(kind, rank=5, factor=1.2, onset=3), **job)) == {5: cause}


def test_several_culprits_are_each_given_their_cause():
    faults = Fault("device", rank=1, factor=1.8), Fault("host", rank=6), Fault("device", rank=11, factor=1.15)
    report = judged(*faults, tp=2, dp=8)
    assert blamed(report) == {1: "device", 6: "host", 11: "device"}
    assert report.findings[0].id == "slow_rank/1"


def test_half_of_a_job_can_be_one_slow_node():
    report = judged(Fault("device", node=1), tp=4, dp=2, cards=(4,))
    assert set(blamed(report)) == {4, 5, 6, 7}
    assert all(finding.evidence["whole_node"] for finding in of_kind(report, "slow_rank"))


@pytest.mark.parametrize(
    "case",
    [
        {"recording": Recording(lost=0.005)},
        {"recording": Recording(missing_ranks=(0, 7), staggered=True)},
        {"form": {"layout": False}},
        {"form": {"layout": False, "step_lines": False}},
        {"form": {"phase_lines": False}, "checkpoint_every": 4},
    ],
    ids=["lost records", "missing ranks", "no layout", "no layout or steps", "undeclared checkpoints"],
)
def test_a_poor_recording_gives_the_same_verdict(case):
    job = {"tp": 2, "dp": 3, "pp": 2, "noise": Noise(last_stage=0.12)} | case
    assert blamed(judged(Fault("host", rank=3), **job)) == {3: "host"}
    assert not blamed(judged(**job))


def test_waits_that_nothing_recorded_do_not_make_a_victim_a_slow_host():
    lines = simulated(Job(**SMALL, dp=3, pp=3, faults=(Fault("device", rank=1, factor=1.6),)))
    without_sends = [line for line in lines if '"peer"' not in line.text]
    assert blamed(analyzed(without_sends)) == {1: "device"}


def test_a_rank_whose_calls_are_not_recorded_is_not_taken_for_a_slow_host():
    lines = simulated(Job(**SMALL, tp=2, dp=3, faults=(Fault("device", rank=0, factor=1.5),)))
    events = [json.loads(line.text) for line in lines]
    tp_groups = {each["group"] for each in events if each.get("role") == "tp"}
    kept = [
        line
        for line, each in zip(lines, events, strict=True)
        if (each["kind"], each.get("rank")) != ("collective", 4) or each["group"] in tp_groups
    ]
    assert len(kept) < len(lines)
    assert blamed(analyzed(kept)) == {0: "device"}


def test_a_host_that_sleeps_just_before_the_call_is_named_late_in_a_long_recording():
    def early(line):
        task = json.loads(line.text)
        if task["kind"] == "task":
            task["end_ns"] = task["start_ns"] + 4 * 10**8
        return line._replace(text=json.dumps(task) + "\n")

    lines = data_parallel(2, 150, device=slowed(1, since=143))
    assert blamed(analyzed([early(line) for line in lines])) == {1: "host"}


def test_a_rank_without_peers_is_held_to_its_own_past_until_it_recovers():
    fault = Fault("device", rank=2, factor=1.3, onset=10, end=50)
    reports = watched(simulated(Job(**SMALL, dp=1, pp=4, steps=70, faults=(fault,))))
    named = [finding for report in reports.values() for finding in report.findings]
    assert {(each.id, each.cause, each.evidence["compared_with"]) for each in named} == {
        ("slow_rank/2", "device", "past")
    }
    assert last(reports).status == "healthy"


def test_most_ranks_slowing_are_told_by_their_past():
    assert set(blamed(analyzed(data_parallel(4, 16, device=slowed(0, 1, 2, since=8))))) == {0, 1, 2}


def test_no_rank_is_named_when_all_slow_alike():
    assert not blamed(analyzed(data_parallel(4, 16, device=slowed(0, 1, 2, 3, since=8))))


def test_a_host_that_holds_a_whole_stage_is_told_by_its_past():
    report = judged(Fault("host", node=1, factor=1.4, onset=5), tp=2, dp=1, pp=3, cards=(2,), steps=12)
    assert blamed(report) == {2: "host", 3: "host"}


def test_ranks_with_uneven_load_are_not_held_to_their_past_after_the_batch_size_changes():
    job = replace(decoy_job(812000035, steps=2000), steps=930)
    reports = watched(simulated(job, work=True), window_s=5)
    assert times_with(reports, "uneven_load") and not times_with(reports, "slow_rank")


def test_enqueue_times_are_never_held_to_their_past():
    report = analyzed(data_parallel(4, 16, host=slowed(0, 1, 2, since=4), clock="host"))
    assert (report.status, report.findings) == ("insufficient_data", [])
    assert "--timing" in report.verdict


def test_the_shorter_the_data_the_larger_the_excess_must_be():
    assert analyzed(data_parallel(steps=1, device=slowed(1, by=0.04))).status == "insufficient_data"
    [finding] = analyzed(data_parallel(steps=1, device=slowed(1))).findings
    assert (finding.id, finding.confidence) == ("slow_rank/1", "low")


def test_cards_a_few_percent_apart_are_healthy():
    assert analyzed(data_parallel(2, 60, device=slowed(1, by=0.02))).status == "healthy"


def test_a_declared_phase_is_not_held_against_a_rank():
    lines = data_parallel(host=slowed(0, by=1, since=5, usual=0.02))
    assert not analyzed(
        [*lines, event(2.3, "phase", rank=0, name="checkpoint", start_s=2.3, end_s=99)]
    ).findings


@pytest.mark.parametrize("onset", [0, 13, 41])
def test_live_a_slow_rank_is_named_within_five_steps_and_a_window_then_cleared(onset):
    fault = Fault("device", rank=3, onset=onset, end=onset + 15)
    lines = simulated(Job(**SMALL, tp=2, dp=2, compute_ms=800, steps=onset + 27, seed=onset, faults=(fault,)))
    ends_s = [line.due_s for line in lines if '"step","rank":3,' in line.text]
    reports = watched(lines, window_s=2)
    named = times_with(reports, "slow_rank")
    assert ends_s[onset] < named[0] <= ends_s[onset + 4] + 2
    assert ends_s[onset + 14] < named[-1] <= ends_s[onset + 20]
    assert named == [time_s for time_s in reports if named[0] <= time_s <= named[-1]]
    assert len({(each.id, each.since) for report in reports.values() for each in report.findings}) == 1
    assert [finding.id for finding in last(reports).cleared_findings] == ["slow_rank/3"]


def test_a_finding_holds_while_nodes_deliver_in_bursts_or_not_at_all():
    lines = in_bursts(data_parallel(4, 150, device=slowed(3), cards=2), 12)
    reports = watched(lines, dies_s={"node1": 40})
    first = times_with(reports, "slow_rank")[0]
    assert first <= 20
    assert all(blamed(report) == {3: "device"} for time_s, report in reports.items() if time_s >= first)


def test_analyze_lists_a_fault_that_has_passed():
    report = analyzed(data_parallel(4, 80, device=slowed(2, since=20, until=45)))
    assert report.status == "healthy"
    [cleared] = report.cleared_findings
    assert (cleared.id, cleared.evidence["first_step"]) == ("slow_rank/2", 20)


def test_analyze_judges_every_step_of_a_long_recording():
    def device(rank, step):
        return 0.4 + 0.1 * (rank == 2 and step % 400 in range(30, 60))

    report = analyzed(data_parallel(3, 1000, device=device))
    assert [each.evidence["first_step"] for each in report.cleared_findings] == [830, 430, 30]


@pytest.mark.parametrize(
    ("cost", "allowed"),
    [
        (lambda draw: draw.gauss(1, 0.03) + 0.5 * (draw.random() < 0.02), set()),
        (lambda draw: draw.lognormvariate(0, 0.2), {"uneven_load"}),
        (lambda draw: 1 + 0.5 * (draw.random() < 0.15), {"uneven_load"}),
    ],
    ids=["collector pauses", "uneven batches", "rare long batches"],
)
def test_thousands_of_healthy_steps_blame_nobody(cost, allowed):
    draw = random.Random(1)
    lines = data_parallel(4, 2000, device=lambda rank, step: 0.15 * cost(draw), kinds=("collective", "step"))
    reports = watched(lines)
    assert {finding.kind for report in reports.values() for finding in report.findings} <= allowed
    assert last(reports).steps_seen == 2000
