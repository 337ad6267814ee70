"""`waited_for` and the bus totals, on calls whose answer is known exactly."""

import numpy as np
import pytest

from stream_svc.analysis.calls import joiner as lineup
from stream_svc.analysis.calls import lanes
from stream_svc.model.activity import COLLECTIVES, UNTIMED, Activity
from stream_svc.model.job import RankInfo, group_key
from stream_svc.model.ops import Op
from tests.support.activities import MS, SECOND, START_NS, Halves, group, waited

MIB = 1 << 20
KEY = ("all_reduce", "RING", "dp", "1MiB")


def member(rank, *durations_ms, size=4, seq=0, **columns):
    """Its clock is `rank` seconds ahead."""
    seqs = seq + np.arange(len(durations_ms))
    ends = START_NS + (seqs + rank + 1) * SECOND
    starts = ends - np.array(durations_ms) * MS
    call = {"group": group_key("dp"), "op": Op.ALL_REDUCE, "bytes": MIB, "algorithm": 0, "end_ns": ends}
    return Activity(
        info=RankInfo(rank=rank),
        origin="lines",
        strings=["RING"],
        groups=[group("dp", range(size), "dp")],
        collectives=COLLECTIVES.rows(len(seqs), start_ns=starts, seq=seqs, **call | columns),
    )


def result_of(*members, live=False):
    halves = Halves(live)
    for each in members:
        halves.send(f"node{each.info.rank}", each)
        result = halves.result(after_s=1)
    return result if live else halves.result(final=True)


@pytest.mark.parametrize("live", [False, True])
def test_each_wait_goes_to_the_rank_that_came_last(live):
    result = result_of(member(0, 50, 20), member(1, 30, 25), member(2, 10, 40), member(3, 15, 21), live=live)
    assert waited(result) == {2: 0.040 + 0.020 + 0.005, 0: 0.026}
    assert result.bus_totals == {KEY: pytest.approx((2 * MIB * 1.5, 0.030))}
    assert result.report.counts.collectives == 8


def test_a_wait_that_names_its_peer_goes_to_that_peer_and_once():
    result = result_of(member(0, 50, size=3, wait_ns=33 * MS, wait_peer=7), member(1, 30), member(2, 10))
    assert waited(result) == {7: 0.033, 2: 0.020}


@pytest.mark.parametrize(("op", "factor"), [(Op.ALL_GATHER, 0.75), (Op.BROADCAST, 1)])
def test_bus_bytes_count_the_members_that_were_not_recorded(op, factor):
    result = result_of(member(0, 50, op=op), member(1, 30, op=op))
    assert result.bus_totals == {(op.label, *KEY[1:]): pytest.approx((MIB * factor, 0.030))}


def test_a_pipeline_s_waits_are_left_out_and_its_transfers_count_as_sends():
    result = result_of(member(0, 5, 70, op=Op.SEND, peer=1), member(1, 90, 6, op=Op.RECEIVE, peer=0))
    assert waited(result) == {}
    assert result.bus_totals == {("send", *KEY[1:]): pytest.approx((2 * MIB, 0.011))}


def test_calls_of_one_member_or_without_ends_tell_nothing():
    result = result_of(member(0, 50), member(1, 30, seq=1), member(2, 10, end_ns=UNTIMED))
    assert (waited(result), result.bus_totals, result.report.counts.collectives) == ({}, {}, 3)


def test_a_rank_that_is_first_heard_minutes_later_still_takes_its_waits():
    halves = Halves()
    halves.send("a", member(0, 50), member(1, 30))
    assert waited(halves.result()) == {}
    assert waited(halves.result(after_s=10)) == {1: 0.020}
    halves.result(after_s=300)
    halves.send("b", member(2, 10), member(3, 10))
    result = halves.result()
    assert waited(result) == {1: 0.020, 2: 0.040}
    assert result.bus_totals == {KEY: pytest.approx((MIB * 1.5, 0.030))}


def test_a_call_with_a_lost_record_is_settled_without_it_and_blocks_no_other():
    halves = Halves()
    halves.send("a", member(0, 9, 50, size=3), member(1, 9, 30, size=3), member(2, 9, size=3))
    assert waited(halves.result()) == {}
    assert waited(halves.result(after_s=lanes.LONGEST_DELAY_S + 1)) == {1: 0.020}
    # A counter that begins anew without a new attempt.
    halves.send("a", member(0, 9, size=3), member(1, 9, size=3), member(2, 4, size=3))
    assert waited(halves.result()) == {1: 0.020, 2: 0.010}


def test_past_the_limit_the_oldest_open_calls_are_settled(monkeypatch):
    monkeypatch.setattr(lineup, "MAX_OPEN_CALLS", 2)
    halves = Halves()
    halves.send("a", member(0, 11, 12, 14, 18, 26), member(1, *[10] * 5))
    assert waited(halves.result()) == {1: 0.007}


def test_past_the_limit_further_endpoints_are_counted_and_not_lined_up(monkeypatch):
    monkeypatch.setattr(lanes, "MAX_ENDPOINTS", 2)
    result = result_of(member(0, 50), member(1, 30), member(2, 10))
    assert (waited(result), result.report.counts.collectives) == ({1: 0.020}, 3)
