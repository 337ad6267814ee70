"""One rank's lines, from rings that a test fills by hand."""

import importlib
import sys

import pytest

from stream_svc.probe.pace import Pace
from tests.probe.accelerator import MS, START_NS, Rank, ended, entry
from tests.probe.events import STAND_IN, of_kind


def at(ms):
    return START_NS + ms * MS


def brief(events):
    return [
        f"step {event['step']}"
        if event["kind"] == "step"
        else f"{'ended' if 'end_ns' in event or 'finished' in event else 'open'} {event['seq']}"
        for event in events
    ]


def test_a_call_is_in_flight_after_a_second_and_its_step_waits_for_it(monkeypatch):
    rank = Rank(monkeypatch)
    rank.ring = [entry(0, at(10), **ended(at(50))), entry(1, at(110))]
    assert brief(rank.read(at(500), [(0, at(100)), (1, at(200))])) == ["ended 1", "step 0"]
    assert brief(rank.read(at(2000))) == ["open 2"]
    assert rank.read(at(4000)) == []
    rank.ring[1].update(ended(at(5000)))
    assert brief(rank.read(at(6000))) == ["ended 2", "step 1"]


def test_a_call_that_stays_open_in_the_background_does_not_hold_up_steps(monkeypatch):
    rank = Rank(monkeypatch)
    rank.ring = [entry(0, at(10)), entry(1, at(20), **ended(at(50))), entry(2, at(110), **ended(at(150)))]
    events = rank.read(at(2000), [(0, at(100)), (1, at(200))])
    assert brief(events) == ["ended 2", "step 0", "ended 3", "step 1", "open 1"]


def test_a_call_that_timed_out_stays_in_flight(monkeypatch):
    rank = Rank(monkeypatch)
    rank.ring = [entry(0, at(10), timeout_ms=5000)]
    assert brief(rank.read(at(2000))) == ["open 1"]
    rank.ring[0]["retired"] = True
    assert rank.read(at(6000)) == []


def test_steps_whose_calls_left_the_ring_unread_are_left_out(monkeypatch):
    rank = Rank(monkeypatch, buffer=16)
    rank.ring = [entry(n, at(10 * n + 5), **ended(at(10 * n + 6))) for n in range(50)]
    events = rank.read(at(2000), [(n, at(100 * n + 100)) for n in range(5)])
    assert [step["step"] for step in of_kind(events, "step")] == [4]
    assert [call["seq"] for call in of_kind(events, "collective")] == list(range(35, 51))


def test_a_duration_that_comes_after_the_end_is_waited_for(monkeypatch):
    rank = Rank(monkeypatch, timing=True)
    rank.ring = [entry(0, at(10), **ended(at(1990)))]
    assert rank.read(at(2000)) == []
    rank.ring[0]["duration_ms"] = 7.5
    (call,) = rank.read(at(4000))
    assert call["end_ns"] - call["start_ns"] == 7_500_000
    assert rank.collector.clock == "device"


def test_a_batch_of_transfers_ends_with_its_closing_entry_and_names_global_peers(monkeypatch):
    rank = Rank(monkeypatch, rank=4, timing=True, members=[0, 4, 8])
    for batch in range(2):
        same = {"collective_seq_id": 0, "p2p_seq_id": batch + 5, "is_p2p": True}
        rank.ring += [
            entry(3 * batch, at(100 * batch + 1), "nccl:send 1->2", **same),
            entry(3 * batch + 1, at(100 * batch + 2), "nccl:recv 1<-0", **same),
            entry(
                3 * batch + 2, at(100 * batch + 3), "nccl:coalesced", **same, **ended(at(100 * batch + 50), 9)
            ),
        ]
    calls = rank.read(at(2000))
    expected = [("send", 8, 1), ("receive", 0, 1), ("send", 8, 2), ("receive", 0, 2)]
    assert [(call["op"], call["peer"], call["seq"]) for call in calls] == expected
    assert [call["end_ns"] for call in calls] == [at(10), at(10), at(110), at(110)]


def test_a_recorder_that_was_reset_is_followed(monkeypatch):
    rank = Rank(monkeypatch)
    rank.ring = [entry(n, at(n + 1), **ended(at(50))) for n in range(5)]
    rank.read(at(2000))
    rank.ring = [entry(0, at(2100), collective_seq_id=6, **ended(at(2200)))]
    assert brief(rank.read(at(4000))) == ["ended 6"]


def test_a_huge_ring_is_read_only_when_steps_stop(monkeypatch):
    rank = Rank(monkeypatch, buffer=20_000)
    rank.ring = [entry(n, at(100 * n + 50), **ended(at(100 * n + 60))) for n in range(3)]
    assert brief(rank.read(at(2000), [(n, at(100 * n + 100)) for n in range(3)])) == [
        f"step {n}" for n in range(3)
    ]
    assert (rank.reads, rank.collector.clock) == (0, "host")
    rank.ring.append(entry(3, at(350)))
    assert brief(rank.read(at(6000))) == ["ended 3", "open 4"]
    assert (rank.read(at(8000)), rank.reads) == ([], 1)
    rank.ring[3].update(ended(at(9000)))
    assert brief(rank.read(at(10_000), [(3, at(9100))])) == ["ended 4", "step 3"]


@pytest.mark.parametrize(
    ("calls", "steps", "interval_s"), [(20, 20, 2), (2000, 20, 2), (600, 0, 0.5), (100_000, 1, 0.25)]
)
def test_only_steps_too_large_for_the_ring_speed_up_reading(calls, steps, interval_s):
    pace = Pace(256)
    pace.observe(calls, steps, 2.0)
    assert pace.interval_s == interval_s


@pytest.fixture
def mspti(monkeypatch):
    monkeypatch.syspath_prepend(STAND_IN)
    yield importlib.import_module("mspti")
    del sys.modules["mspti"]


def test_mspti_gives_kernels_and_each_call_its_times_and_algorithm(monkeypatch, mspti):
    rank = Rank(monkeypatch, buffer=16)
    rank.collector.start_mspti()
    # The first four calls leave the ring unread, and the last has ended only since the ring was read.
    for n in range(20):
        rank.ring.append(entry(n, at(100 * n + 10), **(ended(at(100 * n + 99)) if n < 19 else {})))
        mspti.ran_kernel('MatMul "V2"', at(100 * n + 5), at(100 * n + 70))
        mspti.ran_all_reduce("group_name_0", at(100 * n + 70), at(100 * n + 80))
    events = rank.read(at(2000), [(n, at(100 * n + 20)) for n in range(20)])
    rank.ring[19].update(ended(at(2001)))
    events += rank.read(at(4000))
    calls = [(c["seq"], c["start_ns"], c["end_ns"], c["algorithm"]) for c in of_kind(events, "collective")]
    assert calls == [(n + 1, at(100 * n + 70), at(100 * n + 80), "MESH-RING-NHR") for n in range(4, 20)]
    assert [task["start_ns"] for task in of_kind(events, "task")] == [at(100 * n + 5) for n in range(20)]
    assert [step["end_ns"] for step in of_kind(events, "step")] == [at(100 * n + 80) for n in range(5, 20)]
    assert rank.collector.clock == "device"
    rank.collector.stop_mspti()
    assert mspti.state.callbacks == {}
