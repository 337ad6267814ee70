import json
from dataclasses import replace

import pytest

from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.fault_text import parse_fault
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job, Lifecycle, Noise

JOB = Job(dp=2, pp=2, cards=(2,), steps=4, layers=1, microbatches=2, noise=Noise(clock_skew_s=0))


@pytest.fixture
def written(tmp_path):
    def write(fault, **lifecycle):
        """Each rank's lines, and the truth."""
        job = replace(JOB, faults=(parse_fault(fault),), lifecycle=Lifecycle(**lifecycle))
        truth = write_job(job, tmp_path, EventFormat(heartbeat_s=5))
        paths = sorted(tmp_path.glob("*/*.jsonl"))
        return [list(map(json.loads, path.read_text().splitlines())) for path in paths], truth

    return write


def of_kind(lines, kind):
    return [line for line in lines if line["kind"] == kind]


def exits(ranks):
    """Each rank's last word: its signal, the type of its error, or its code."""
    said = [(of_kind(lines, "exit") or [{}])[0] for lines in ranks]
    return [line.get("signal") or line.get("error", "").split(":")[0] or line.get("code") for line in said]


def open_calls(lines):
    calls = {(line["group"], line["op"], line["seq"]): line for line in of_kind(lines, "collective")}
    return [line for line in calls.values() if "end_ns" not in line]


TIMEOUT, ERROR = "DistBackendError", "RuntimeError"


@pytest.mark.parametrize(
    ("fault", "lifecycle", "expected"),
    [
        ("stall:rank=1", {"timeout_s": 60}, [TIMEOUT, None, TIMEOUT, TIMEOUT]),
        ("stall:rank=1,phase=startup", {"timeout_s": 60}, ["DistStoreError", None, *["DistStoreError"] * 2]),
        ("exception:rank=1", {"timeout_s": 60, "launcher": True}, [15, ERROR, TIMEOUT, TIMEOUT]),
        ("kill:rank=1", {"connection_errors": True}, [ERROR, None, ERROR, ERROR]),
        ("kill:rank=1", {"launcher": True}, [15, 9, None, None]),
        ("exit:rank=1,onset=2", {"launcher": True}, [None, 0, None, None]),
        ("preempt:onset=1", {"launcher": True}, [15] * 4),
        ("preempt:onset=1", {}, [None] * 4),
    ],
)
def test_each_process_ends_as_its_runtime_and_launcher_make_it(written, fault, lifecycle, expected):
    said = exits(written(fault, **lifecycle)[0])
    if (
        "timeout_s" in lifecycle and "launcher" in lifecycle
    ):  # of a node that times out, one may be ended first
        assert said[:2] == expected[:2] and TIMEOUT in said[2:]
    else:
        assert said == expected


def test_a_waiter_lives_until_its_timeout(written):
    lines = written("stall:rank=1,onset=1", timeout_s=60)[0][0]
    assert (lines[-1]["time_ns"] - open_calls(lines)[0]["start_ns"]) / 1e9 == pytest.approx(60, abs=0.6)
    assert len(of_kind(lines, "heartbeat")) == 12


@pytest.mark.parametrize(("kind", "key"), [("other_op", "op"), ("other_size", "bytes")])
def test_a_mismatch_is_one_call_on_which_members_disagree(written, kind, key):
    ranks, truth = written(f"{kind}:rank=1,role=dp,onset=1")
    [usual], [odd] = map(open_calls, ranks[:2])
    assert [each for each in ("group", "seq", "op", "bytes") if usual[each] != odd[each]] == [key]
    assert (truth.stalled_ranks, truth.faults[0].cause) == ([1], "mismatch")


def test_a_call_too_many_takes_the_number_of_the_next(written):
    ranks, _ = written("extra_call:rank=1,role=dp,onset=1")
    [extra], [usual] = open_calls(ranks[1]), open_calls(ranks[3])
    assert (extra["op"], extra["group"], extra["seq"]) == ("barrier", usual["group"], usual["seq"])


def test_in_a_deadlock_two_stages_send_to_each_other(written):
    ranks, truth = written("deadlock:rank=3,onset=1")
    assert [(call["op"], call["peer"]) for rank in (1, 3) for call in open_calls(ranks[rank])] == [
        ("send", 3),
        ("send", 1),
    ]
    assert truth.stalled_ranks == [1, 3]


def test_a_lone_rank_computes_while_the_rest_stand_in_a_barrier(written):
    ranks, _ = written("lone_work:rank=0,onset=1")
    assert [len(open_calls(lines)) for lines in ranks] == [0, 1, 1, 1]
    assert of_kind(ranks[0], "task")[-1]["end_ns"] - open_calls(ranks[1])[0]["start_ns"] > 50e9


def test_a_hang_in_a_checkpoint_leaves_the_phase_open(written):
    for lines in written("stall:rank=0,onset=1,phase=checkpoint")[0]:
        assert len(of_kind(lines, "step")) == 2
        assert [(line["name"], "end_ns" in line) for line in of_kind(lines, "phase")] == [
            ("checkpoint", False)
        ]


def test_a_restart_is_a_new_attempt_that_counts_anew(written):
    lines = written("exception:rank=1,onset=1", startup_s=3, restart_s=10)[0][1]
    assert [line["attempt"] for line in of_kind(lines, "rank")] == ["0", "1"]
    assert [line["step"] for line in of_kind(lines, "step")] == [0, 0, 1]
    assert [line["code"] for line in of_kind(lines, "exit")] == [1, 0]
    assert [line["name"] for line in of_kind(lines, "phase") if "end_ns" in line] == ["startup"] * 2


@pytest.mark.parametrize(("kind", "ended"), [("requeue", 8), ("preempt", 4)])
def test_each_attempt_has_a_capture_of_its_own(tmp_path, kind, ended):
    job = replace(JOB, faults=(Fault(kind, onset=1),), lifecycle=Lifecycle(restart_s=10))
    write_job(job, tmp_path, CaptureFormat())
    assert len(list(tmp_path.glob("*/PROF_*"))) == 8
    assert len(list(tmp_path.glob("*/PROF_*/host/end_info"))) == ended
