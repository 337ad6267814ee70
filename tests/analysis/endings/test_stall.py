"""Stalls, what only looks like one, and the other ways in which a job stops."""

import json

import pytest

from stream_svc.service.analyze import analyze
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job
from tests.support.jobs import (
    EPOCH_S,
    analyzed,
    blamed,
    data_parallel,
    end_of,
    event,
    in_bursts,
    last,
    of_kind,
    simulated,
    times_with,
    watched,
)

RUNNING = data_parallel(4, 21, cards=2)
STOP_S = end_of(RUNNING)


def said(ranks, due_s, kind, **fields):
    return [event(due_s, kind, on=f"node{rank // 2}", rank=rank, **fields) for rank in ranks]


def waiting(*ranks, seq=21, at_s=STOP_S + 0.4):
    return said(ranks, at_s, "collective", group="dp", op="all_reduce", seq=seq, start_s=at_s)


def heartbeats(ranks, until_s):
    return [line for time_s in range(until_s) for line in said(ranks, time_s, "heartbeat", time_s=time_s)]


def statuses(reports):
    return {report.status for report in reports.values()}


def test_a_stall_is_named_within_15_seconds_with_its_call():
    reports = watched(RUNNING + waiting(0, 1, 3), until_s=90)
    assert times_with(reports, "stall")[0] <= STOP_S + 15
    [finding] = last(reports).findings
    assert (last(reports).status, finding.confidence, finding.group) == ("stalled", "high", "dp")
    assert [(each.rank, each.node, each.device) for each in finding.culprits] == [(2, "node1", 0)]
    assert (finding.evidence["op"], finding.evidence["seq"]) == ("all_reduce", 21)


@pytest.mark.parametrize("role", ["tp", "dp", "pp"])
@pytest.mark.parametrize("layout", [True, False])
def test_waits_are_followed_across_groups_to_the_root(role, layout):
    fault = Fault("stall", rank=7, role=role, onset=4)
    lines = simulated(Job(tp=2, dp=2, pp=3, cards=(4,), layers=1, kernels=1, faults=(fault,)), layout=layout)
    assert set(blamed(analyzed(lines), "stall")) == {7}
    assert set(blamed(last(watched(lines, until_s=15)), "stall")) == {7}


def test_a_stall_that_ends_clears_and_the_next_is_named_as_soon():
    faults = Fault("stall", rank=1, onset=5, seconds=40), Fault("stall", rank=2, onset=40)
    lines = simulated(Job(dp=4, steps=50, layers=1, microbatches=1, faults=faults))
    reports = watched(lines, until_s=end_of(lines) + 14, window_s=2)
    assert set(blamed(reports[30], "stall")) == {1}
    assert reports[46].status == "healthy"
    assert set(blamed(last(reports), "stall")) == {2}


def test_the_threshold_grows_with_the_step():
    lines = data_parallel(4, 5, cards=2, device=lambda rank, step: 10)
    reports = watched(lines + waiting(0, 1, 3, seq=5, at_s=61), until_s=110)
    assert 90 <= times_with(reports, "stall")[0] <= 100


def test_a_call_that_all_have_entered_blames_nobody():
    [finding] = last(watched(RUNNING + waiting(0, 1, 2, 3), until_s=30)).findings
    assert (finding.kind, finding.culprits) == ("stall", [])


def test_a_stack_shows_that_the_host_is_stuck():
    stack = said([2], 14, "stack", time_s=14, frames=["read (loader.py:7)"])
    [finding] = last(watched(RUNNING + waiting(0, 1, 3) + stack, until_s=30)).findings
    assert (finding.cause, finding.evidence["stacks"]) == ("host", {"2": ["read (loader.py:7)"]})


@pytest.mark.parametrize("last_will", [True, False])
def test_a_silent_node_that_blocks_its_peers_is_unreachable(last_will):
    reports = watched(RUNNING + waiting(0, 1), until_s=60, dies_s={"node1": 10}, last_will=last_will)
    assert times_with(reports, "stall")[0] <= STOP_S + 15
    for time_s in times_with(reports, "stall"):
        assert blamed(reports[time_s], "stall") == {2: "unreachable", 3: "unreachable"}


def test_in_files_a_node_whose_heartbeats_stop_is_unreachable():
    report = analyzed(RUNNING + waiting(0, 1) + heartbeats([0, 1], 40) + heartbeats([2, 3], 10))
    assert blamed(report, "stall") == {2: "unreachable", 3: "unreachable"}


def test_a_silent_sidecar_alone_is_no_stall():
    lines = data_parallel(4, 130, cards=2) + waiting(2, at_s=9.95)
    reports = watched(lines, until_s=60, dies_s={"node1": 10})
    assert statuses(reports) == {"healthy"}


@pytest.mark.parametrize("last_will", [True, False])
def test_a_job_that_vanishes_with_its_nodes_is_lost(last_will):
    dies_s = {"node0": 10, "node1": 10}
    reports = watched(RUNNING + waiting(0, 1, 3, at_s=9.95), until_s=60, dies_s=dies_s, last_will=last_will)
    assert not times_with(reports, "stall")
    assert last(reports).status == "lost"


@pytest.mark.parametrize(
    "last_words",
    [[], waiting(0), waiting(0, 1, 3) + heartbeats(range(4), 11)],
    ids=["none", "one", "heartbeats"],
)
def test_a_job_that_is_killed_under_living_sidecars_is_lost(last_words):
    reports = watched(RUNNING + last_words, until_s=60)
    assert not times_with(reports, "stall")
    assert last(reports).status == "lost"
    assert not analyzed(RUNNING + last_words).findings


def test_a_restart_is_no_stall():
    first = data_parallel(4, 21, cards=2, attempt=0) + waiting(0, 1, 3)
    introduced = data_parallel(4, 0, cards=2, attempt=1, start_s=12) + waiting(0, seq=0, at_s=14)
    lines = (
        first + introduced + data_parallel(4, 20, cards=2, start_s=50, kinds=("task", "collective", "step"))
    )
    reports = watched(lines)
    assert not times_with(reports, "stall")
    assert last(reports).status == analyzed(lines).status == "healthy"


def test_start_up_is_no_stall():
    lines = data_parallel(4, 0, cards=2) + waiting(0, 1, 3, seq=0, at_s=1) + heartbeats(range(4), 120)
    assert statuses(watched(lines)) == {analyzed(lines).status} == {"insufficient_data"}


def test_a_declared_phase_is_no_stall():
    phase = said([2], STOP_S, "phase", name="checkpoint", start_s=STOP_S)
    lines = RUNNING + waiting(0, 1, 3) + phase
    assert statuses(watched(lines + heartbeats(range(4), 120))) == {"healthy"}
    assert statuses(watched(lines, until_s=120)) == {"healthy"}
    assert not analyzed(lines).findings


@pytest.mark.parametrize(("window_s", "every_s"), [(20, 0.1), (1, 6)])
def test_calls_in_flight_between_deliveries_are_no_stall(window_s, every_s):
    job = Job(dp=2, steps=60, layers=1, kernels=1, microbatches=1, compute_ms=900, gradient_bytes=1 << 33)
    lines = simulated(job, in_flight_after_s=0)
    reports = watched(in_bursts(lines, every_s), window_s=window_s, until_s=end_of(lines))
    assert not times_with(reports, "stall")


def test_a_call_whose_end_was_not_recorded_is_no_stall():
    lines = [line for line in RUNNING if not ('"rank": 1,' in line.text and '"seq": 20' in line.text)]
    assert analyzed(lines + waiting(1, seq=20, at_s=STOP_S - 0.05)).status == "healthy"


def test_a_job_that_lives_and_stands_still_is_not_healthy():
    lines = RUNNING + heartbeats(range(4), 60)
    for report in (analyzed(lines), last(watched(lines))):
        assert (report.status, report.findings) == ("insufficient_data", [])
        assert "No work has been recorded" in report.verdict


def test_a_job_first_seen_when_already_stalled_never_reads_healthy():
    lines = [line._replace(due_s=0) for line in RUNNING + waiting(0, 1, 3)]
    assert statuses(watched(lines, until_s=30)) == {"insufficient_data", "stalled"}


def test_steps_alone_cannot_show_health():
    assert analyzed(data_parallel(kinds=("rank", "step"))).status == "insufficient_data"


@pytest.mark.parametrize(("burst_bytes", "reason"), [(2 << 20, "holds back"), (0, "breaks off")])
def test_a_stalled_capture_says_what_it_cannot_show(tmp_path, burst_bytes, reason):
    job = Job(tp=2, dp=2, layers=1, faults=(Fault("stall", rank=3, onset=6),))
    write_job(job, tmp_path, CaptureFormat(burst_bytes=burst_bytes))
    report = analyze([tmp_path]).report
    assert (report.status, of_kind(report, "stall")) == ("insufficient_data", [])
    assert reason in report.verdict


@pytest.mark.parametrize(("last_calls", "culprits"), [((5, 5, 5), set()), ((6, 5, 6), {1})])
def test_in_dumps_a_call_that_has_just_returned_is_no_stall(tmp_path, last_calls, culprits):
    for rank, last_call in enumerate(last_calls):
        entries = [
            {
                "process_group": ["0", "default_pg"],
                "collective_seq_id": seq,
                "profiling_name": "gloo:all_reduce",
                "time_created_ns": (EPOCH_S + seq) * 10**9,
                "state": "scheduled",
                "retired": seq < 5 or (seq == 5 and (rank > 0 or last_call > 5)),
            }
            for seq in range(1, last_call + 1)
        ]
        dump = {"version": "2.4", "pg_config": {"0": {"name": "0", "ranks": "[0, 1, 2]"}}, "entries": entries}
        (tmp_path / f"dump_{rank}.json").write_text(json.dumps(dump))
    report = analyze([tmp_path]).report
    assert (report.ranks_seen, report.status == "stalled") == (3, bool(culprits))
    assert set(blamed(report, "stall")) == culprits
