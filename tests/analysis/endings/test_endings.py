"""Who broke a job, live and afterwards, whether its ranks are alive, timed out or gone."""

import json

import pytest
from click.testing import CliRunner

from stream_svc.analysis.endings.fates import Fate, fate_of
from stream_svc.cli.main import main
from stream_svc.model.activity import Exit
from stream_svc.outputs.publication import publish
from stream_svc.service.analyze import analyze
from stream_svc.transport.codec import decode_summary, encode_summary
from stream_svc.transport.topics import MessageKind, NodeTopic
from tests.support import activities
from tests.support.jobs import analyzed, data_parallel, end_of, event, last, outcome, watched
from tests.support.logs import GLOO_TIMEOUT, PEER_GONE
from tests.support.needs import shared_path

STEPS = 6
RUNNING = data_parallel(4, STEPS, cards=2, attempt="a")
STOP_S = end_of(RUNNING)
ALL = range(4)


def said(ranks, after_s, kind, /, **fields):
    at_s = STOP_S + after_s
    times = {"start_s" if kind in ("collective", "phase") else "time_s": at_s}
    return [event(at_s, kind, on=f"node{rank // 2}", rank=rank, **times, **fields) for rank in ranks]


def waiting(*ranks, after_s=0.4, **call):
    return said(ranks, after_s, "collective", **{"group": "dp", "op": "all_reduce", "seq": STEPS} | call)


def alive(ranks, until_s):
    return [line for time_s in range(0, until_s, 2) for line in said(ranks, time_s, "heartbeat")]


def exits(ranks, after_s, **how):
    return said(ranks, after_s, "exit", **how)


HUNG = waiting(0, 1, 3) + alive(ALL, 30)
TIMED_OUT = HUNG + exits([0, 1, 3], 30, code=1, error=GLOO_TIMEOUT)
DISCONNECTED = waiting(0, 1, 3) + exits([0, 1, 3], 1, code=1, error=PEER_GONE)
RAISED = exits([2], 0.1, code=1, error="ValueError: bad batch (train.py:9)")
CHECKPOINT = said([2], 0, "phase", name="checkpoint")
PAIR = said([0], 0, "group", group="pair", ranks=[0, 2]) + said([0], 0, "group", group="all", ranks=[*ALL])
ENDINGS = {
    "timeout": (TIMED_OUT, ("stall", "unknown", [2])),
    "timeout, only codes": (HUNG + exits([0, 1, 3], 30, code=1), ("stall", "unknown", [2])),
    "timeout, then killed": (TIMED_OUT + exits([2], 60, signal=9), ("stall", "unknown", [2])),
    "timeout in a phase": (CHECKPOINT + TIMED_OUT, ("stall", "unknown", [2])),
    "came too late": (
        TIMED_OUT + waiting(2, after_s=40) + exits([2], 41, code=1, error=PEER_GONE),
        ("stall", "unknown", [2]),
    ),
    "hang, then cancelled": (HUNG + exits(ALL, 30, signal=15), ("stall", "unknown", [2])),
    "hang, then silence": (HUNG, ("stall", "unknown", [2])),
    "exception": (RAISED + DISCONNECTED, ("crash", "exception", [2])),
    "exception, peers hang": (RAISED + waiting(0, 1, 3) + alive([0, 1, 3], 30), ("crash", "exception", [2])),
    "only a code": (exits([2], 0.1, code=1) + waiting(0, 1, 3), ("crash", "unknown", [2])),
    "killed": (exits([2], 0.1, signal=9) + exits([0, 1, 3], 1, signal=15), ("crash", "killed", [2])),
    "killed while it waits": (
        CHECKPOINT + HUNG + exits([3], 30, signal=9) + exits([0, 1, 2], 31, signal=15),
        ("crash", "killed", [3]),
    ),
    "vanished": (alive(ALL, 1) + DISCONNECTED, ("crash", "killed", [2])),
    "all raise": (exits(ALL, 1, code=1, error="KeyError: 'x'"), ("crash", "exception", [])),
    "short shard": (exits([2], 0.1, code=0) + DISCONNECTED, ("stall", "exited", [2])),
    "short shard, peers hang": (said([2], 0, "phase", name="shutdown") + HUNG, ("stall", "exited", [2])),
    "long shard": (exits([0, 1, 3], 0.1, code=0) + waiting(2) + alive([2], 30), ("stall", "mismatch", [2])),
    "other op": (HUNG + waiting(2, op="broadcast"), ("stall", "mismatch", [2])),
    "other size": (
        waiting(0, 1, 3, bytes=8) + waiting(2, bytes=9) + alive(ALL, 30),
        ("stall", "mismatch", [2]),
    ),
    "uneven all-to-all": (
        waiting(0, 1, 3, op="all_to_all", bytes=8) + waiting(2, op="all_to_all", bytes=9) + alive(ALL, 30),
        ("stall", "unknown", []),
    ),
    "call too many": (PAIR + HUNG + waiting(2, group="all", op="barrier", seq=0), ("stall", "mismatch", [2])),
    "deadlock": (
        PAIR
        + waiting(0, group="pair", op="send", peer=2)
        + waiting(2, group="pair", op="send", peer=0)
        + waiting(1, 3)
        + alive(ALL, 30),
        ("stall", "deadlock", [0, 2]),
    ),
    "preempted": (waiting(0, 1, 3) + exits(ALL, 1, signal=15), None),
    "preempted, one is slow to die": (exits([0, 1, 3], 1, signal=15) + exits([2], 31, signal=9), None),
    "preempted, one notices": (exits([0, 1, 3], 1, signal=15) + exits([2], 1, code=1, error=PEER_GONE), None),
    "all killed": (exits([0, 1], 1, signal=9) + exits([2, 3], 3, signal=9), None),
    "ctrl-c": (waiting(0, 1) + exits(ALL, 1, code=1, error="KeyboardInterrupt (train.py:9)"), None),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_each_ending_has_its_culprit_live_and_afterwards(name):
    lines, expected = ENDINGS[name]
    expected = expected and (*expected, "high")
    reports = watched(RUNNING + lines, until_s=70)
    assert outcome(analyzed(RUNNING + lines)) == outcome(last(reports)) == expected
    assert bool(last(reports).findings) == bool(expected)
    assert last(reports).status in ("failed", "lost")
    assert all(outcome(report) in (None, expected) for report in reports.values())


@pytest.mark.parametrize("attempt", ["b", None])
@pytest.mark.parametrize("name", ["timeout", "exception"])
def test_an_ending_is_kept_once_through_a_restart(name, attempt):
    lines, expected = ENDINGS[name]
    first = RUNNING if attempt else data_parallel(4, STEPS, cards=2)
    lines = first + lines + data_parallel(4, 40, cards=2, attempt=attempt, start_s=end_of(lines) + 1.5)
    for report in (analyzed(lines), last(watched(lines))):
        assert (report.findings, outcome(report)) == ([], (*expected, "high"))


def test_a_new_aggregator_learns_of_a_past_crash_and_shows_it_to_the_alert():
    halves, newcomer = activities.Halves(), activities.Halves()
    first = [activities.data_parallel(rank, attempt="a", start_s=-60) for rank in ALL]
    first[2].exit = Exit(signal=9)
    halves.send("a", *first, *(activities.data_parallel(rank, attempt="b", slow=None) for rank in ALL))
    topic = NodeTopic(kind=MessageKind.SNAPSHOT, job="job", node="a")
    newcomer.ingest(decode_summary(topic, encode_summary(halves.sidecars["a"].snapshot())))
    result = newcomer.result(after_s=11)
    assert outcome(result.report) == ("crash", "killed", [2], "high")
    assert b'stream_svc_rank_crashed{device="",rank="2"' in publish([result]).metrics


def test_a_hang_in_start_up_needs_a_timeout():
    lines = data_parallel(4, 0, cards=2) + said([0, 1, 3], 0, "phase", name="startup") + alive(ALL, 30)
    assert outcome(analyzed(lines)) is None
    lines += exits([0], 30, code=1, error="DistStoreError: Timed out after 30 seconds waiting for clients")
    assert outcome(analyzed(lines + exits([1, 2, 3], 31, signal=15)))[::2] == ("stall", [2])


def test_a_rank_that_works_on_alone_is_a_stall_live():
    work = [
        event(STOP_S + n + 1, "task", rank=0, name="predict", start_s=STOP_S + n, end_s=STOP_S + n + 1)
        for n in range(30)
    ]
    reports = watched(RUNNING + waiting(1, 2, 3, op="barrier") + work, until_s=50)
    assert outcome(reports[20]) == ("stall", "host", [0], "high")
    assert {report.status for time_s, report in reports.items() if time_s >= 20} == {"stalled"}
    declared = said([0], 0, "phase", name="evaluation")
    assert not last(watched(RUNNING + waiting(1, 2, 3, op="barrier") + work + declared, until_s=20)).findings


def test_ranks_whose_backlog_is_still_being_read_do_not_work_on_alone():
    lines = [
        line._replace(due_s=line.due_s * 8 if line.node == "node0" else 0)
        for line in RUNNING + waiting(0, 1, 3)
    ]
    lines += [line._replace(due_s=max(line.due_s - 10, 0)) for line in alive([2, 3], 60)]
    found = {tuple(each[2]) for each in map(outcome, watched(lines, window_s=2).values()) if each}
    assert found == {(2,)}


@pytest.mark.parametrize("late_s", [25, 1000])
def test_ranks_never_heard_of_have_time_to_report(late_s):
    lines = data_parallel(12, STEPS) + waiting(*range(9), 10, 11) + alive(range(12), 90)
    late = [line for line in lines if json.loads(line.text)["rank"] >= 8]
    lines = [line._replace(node="node0") for line in lines if json.loads(line.text)["rank"] < 8]
    lines += [line._replace(node="node1", due_s=max(line.due_s, late_s)) for line in late]
    found = {time_s: outcome(report) for time_s, report in watched(lines, until_s=80).items()}
    assert found[20][2:] == ([8, 9, 10, 11], "low")
    assert all(each[2] == [9] for at_s, each in found.items() if at_s < 60 and each and each[3] == "high")
    assert found[80][2:] == ([9] if late_s < 60 else [8, 9, 10, 11], "high")


def test_a_lost_line_makes_no_second_culprit():
    lines = RUNNING + waiting(0, 1) + alive(ALL, 30)
    assert outcome(analyzed(lines))[2:] == ([2, 3], "high")  # a whole node
    lines = RUNNING + waiting(0, 3) + alive(ALL, 30)
    assert outcome(analyzed(lines))[2:] == ([1, 2], "low")
    stacks = said([0, 1, 3], 9, "stack", frames=["wait"]) + said([2], 9, "stack", frames=["read"])
    report = analyzed(lines + stacks)
    assert outcome(report)[2:] == ([2], "high")
    groups = report.findings[0].evidence["stack_groups"]
    assert [(each["ranks"], each["frames"]) for each in groups] == [([2], ["read"]), ([0, 1, 3], ["wait"])]


def test_where_lines_are_lost_an_absence_needs_a_second_sign():
    lossy = [line for line in RUNNING if not ('"rank": 0,' in line.text and '"seq": 2,' in line.text)]
    assert outcome(analyzed(lossy + HUNG))[2:] == ([2], "low")
    assert outcome(analyzed(lossy + TIMED_OUT))[2:] == ([2], "high")


@pytest.mark.parametrize(("name", "code"), [("exception", 1), ("timeout", 1), ("preempted", 0)])
@pytest.mark.parametrize("restarts", [False, True])
def test_fail_on_findings_counts_an_ending_after_a_restart_too(tmp_path, name, code, restarts):
    lines = RUNNING + ENDINGS[name][0] + data_parallel(4, STEPS, cards=2, attempt="b", start_s=60) * restarts
    (tmp_path / "a.jsonl").write_text("".join(line.text for line in lines))
    assert CliRunner().invoke(main, ["analyze", str(tmp_path), "--fail-on-findings"]).exit_code == code


def test_of_two_ranks_that_disagree_the_one_in_a_new_call_is_suspected():
    lines = data_parallel(2, STEPS) + waiting(0, bytes=1 << 26) + waiting(1, bytes=4) + alive([0, 1], 30)
    report = analyzed(lines)
    assert outcome(report) == ("stall", "mismatch", [1], "low")
    assert {side["bytes"] for side in report.findings[0].evidence["sides"]} == {4, 1 << 26}


@pytest.mark.parametrize(
    ("error", "fate"),
    [
        (
            "DistBackendError: NCCL error: remote process exited or there was a network error",
            Fate.DISCONNECTED,
        ),
        ("RuntimeError: ACL stream synchronize failed, error code:107020", Fate.TIMED_OUT),
        ("RuntimeError: DataLoader timed out after 5 seconds", Fate.FAILED),
        ("DistBackendError: CUDA error: uncorrectable ECC error encountered", Fate.FAILED),
        ("ValueError: bad (/torch/distributed/c10d_timeout.py:3)", Fate.FAILED),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", Fate.UNEXPLAINED),
    ],
)
def test_only_a_failure_of_the_job_s_own_communication_marks_a_victim(error, fate):
    assert fate_of(Exit(1, error=error)) == fate


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hang-then-timeout", ("stall", "unknown", [9])),
        ("short-shard", ("stall", "exited", [5])),
        ("size-mismatch", ("stall", "mismatch", [0])),
        ("size-mismatch-dumps", ("stall", "mismatch", [0])),
        ("gloo-other-op", ("stall", "mismatch", [2])),
        ("both-send", ("stall", "deadlock", [0, 1])),
        ("lone-evaluation", ("stall", "host", [0])),
        ("two-dumps-missing", ("stall", "unreachable", [9])),
        ("gloo-killed-peers-fail", ("crash", "killed", [2])),
        ("gloo-exception-restart", ("crash", "unknown", [2])),
        ("hang-in-rerun", ("stall", "unknown", [2])),
    ],
)
def test_the_staged_endings(name, expected):
    assert outcome(analyze([shared_path(f"data/cases/{name}")]).report) == (*expected, "high")


def test_a_job_whose_heartbeats_stop_without_an_exit_is_not_healthy():
    report = analyzed(RUNNING + alive(ALL, 1))
    assert (report.status, report.findings) == ("insufficient_data", [])
