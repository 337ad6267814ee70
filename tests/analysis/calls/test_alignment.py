"""Calls without numbers are paired as the simulator's true numbers pair them."""

import numpy as np
import pytest

from stream_svc.analysis.calls import alignment, offset_estimator, timeline
from stream_svc.analysis.calls.alignment import CallAligner
from stream_svc.analysis.calls.lanes import Lanes
from stream_svc.analysis.node.rows import call_rows
from stream_svc.model.columns import UNKNOWN, Columns
from stream_svc.model.ops import Op
from stream_svc.model.summary import CALLS
from stream_svc.simulator.spec import QUIET, Fault, Job, Noise
from tests.support.activities import MS, NOW_S, SECOND, START_NS, Halves, group, pieces, simulated, waited


def align(calls, groups, *, window_s=None, delivery=lambda calls: 0):
    """The share of calls that are paired with the other members' records, and the share paired wrongly.

    Live, each comes with the window in which it ends, after the delay that `delivery` gives in seconds.
    """
    lanes = Lanes()
    aligner, numbered = CallAligner(lanes, live=window_s is not None), []
    due_s = (calls["end_ns"] - calls["end_ns"].min()) / SECOND + delivery(calls)
    windows = (due_s // (window_s or np.inf)).astype(int)
    for window in range(windows.max() + 1):
        rows, now_s = calls[windows == window], NOW_S + window * (window_s or 0)
        lane, endpoint, _ = lanes.assign(rows, groups, now_s)
        columns = {name: rows[name].copy() for name in ("end_ns", "duration_ns", "bytes", "op")}
        batch = Columns(lane=lane, endpoint=endpoint, truth=rows["seq"].copy(), **columns)
        numbered.append(aligner.align(batch, now_s, final=window_s is None)[0])
    numbered = Columns.plus(*(part for part in numbered if part.size or len(numbered) == 1))
    _, first, call, members = np.unique(
        numbered["lane"] << 41 | numbered["seq"], return_index=True, return_inverse=True, return_counts=True
    )
    wrong = numbered["truth"] != numbered["truth"][first][call]
    return np.count_nonzero(members[call] > 1) / len(calls), np.count_nonzero(wrong) / len(calls)


def calls_of(job):
    activities = simulated(job)
    calls = CALLS.join([call_rows(each.info.rank, each.collectives, UNKNOWN) for each in activities])
    return calls, {each.key: each for activity in activities for each in activity.groups}


def one_lane(gaps_ms, skews_s=(0, 1.7, -3.1), drifts_ppm=(0, 30, -30)):
    """Calls that all look alike, and that the members leave within 20 µs of each other."""
    chance, true_ns = np.random.default_rng(0), np.cumsum(gaps_ms) * MS
    parts = [
        CALLS.rows(
            len(true_ns),
            rank=rank,
            group=1,
            seq=np.arange(len(true_ns)),
            end_ns=START_NS + (true_ns * (1 + ppm / 1e6) + skew_s * SECOND).astype(int),
            duration_ns=MS // 2,
            bytes=4096,
            op=Op.ALL_REDUCE,
        )
        for rank, (skew_s, ppm) in enumerate(zip(skews_s, drifts_ppm, strict=True))
    ]
    calls = CALLS.join(parts)
    calls["end_ns"] += chance.integers(0, 20_000, len(calls))
    return calls, {1: group("all", range(len(parts)))}


def uneven(count, mean_ms):
    return np.random.default_rng(1).uniform(0.9, 1.1, count) * mean_ms


JOB = Job(tp=2, dp=4, pp=2, cards=(4,), steps=24)
MODES = pytest.mark.parametrize("window_s", [None, 1])


@MODES
@pytest.mark.parametrize("lost", [0, 0.02])
@pytest.mark.parametrize("seed", range(3))
def test_staggered_starts_on_skewed_clocks(seed, lost, window_s):
    calls, groups = calls_of(Job(**vars(JOB) | {"seed": seed}))
    chance = np.random.default_rng(seed)
    place = np.arange(len(calls)) - np.searchsorted(calls["rank"], calls["rank"])
    kept = (place >= chance.integers(0, 60, JOB.world_size)[calls["rank"]]) & (
        chance.random(len(calls)) >= lost
    )
    paired, wrong = align(calls[kept], groups, window_s=window_s)
    assert paired > 0.97 - 2 * lost
    assert wrong == 0


def test_nodes_that_deliver_in_bursts():
    calls, groups = calls_of(Job(**vars(JOB) | {"compute_ms": 3000}))

    def delivery(calls):
        return (calls["rank"] * 7.3 - (calls["end_ns"] - START_NS) / SECOND) % 60

    paired, wrong = align(calls, groups, window_s=5, delivery=delivery)
    assert paired > 0.995
    assert wrong == 0


@pytest.mark.parametrize(("window_s", "gap_ms"), [(None, 400), (60, 400), (60, 100_000)])
def test_clocks_that_drift_for_two_hours(window_s, gap_ms):
    paired, wrong = align(*one_lane(uneven(7_200_000 // gap_ms, gap_ms)), window_s=window_s)
    assert paired > 0.96
    assert wrong == 0


@MODES
def test_dense_calls_that_drift_past_each_other(window_s):
    paired, wrong = align(*one_lane(uneven(30_000, 2)), window_s=window_s)
    assert paired > 0.99
    assert wrong == 0


def test_calls_closer_than_their_ends_may_differ_do_not_pull_the_offset():
    calls, groups = one_lane(uneven(10_000, 0.3), skews_s=(0, 0, 0), drifts_ppm=(0, 0, 0))
    paired, wrong = align(calls, groups, window_s=0.5)
    assert paired > 0.999
    assert wrong == 0


@pytest.mark.parametrize("window_s", [None, 30])
def test_a_second_capture_after_a_long_pause(window_s):
    gaps = uneven(2000, 20)
    gaps[1000] = 3_600_000
    paired, wrong = align(*one_lane(gaps), window_s=window_s)
    assert paired > 0.99
    assert wrong == 0


@MODES
@pytest.mark.parametrize("rank", range(3))
def test_a_clock_that_is_set_back(rank, window_s):
    calls, groups = one_lane(uneven(1500, 40))
    calls["end_ns"][(calls["rank"] == rank) & (calls["seq"] >= 700)] -= 17 * MS
    paired, wrong = align(calls, groups, window_s=window_s)
    assert paired > 0.9
    assert wrong == 0


@MODES
def test_without_jitter_a_shared_clock_decides_and_not_the_position(window_s):
    calls, groups = one_lane(np.full(500, 20), skews_s=(0, 0), drifts_ppm=(0, 0))
    kept = np.where(calls["rank"] == 0, calls["seq"] < 450, calls["seq"] >= 50)
    assert align(calls[kept], groups, window_s=window_s) == (pytest.approx(400 / 450), 0)


@MODES
def test_a_job_without_noise(window_s):
    assert align(*calls_of(Job(tp=2, dp=2, pp=2, noise=QUIET)), window_s=window_s)[1] == 0


@MODES
def test_the_others_go_on_when_the_first_rank_stops(window_s):
    calls, groups = one_lane(uneven(600, 50), skews_s=(0, 0.5, 1))
    kept = np.where(calls["rank"] == 0, calls["seq"] < 300, calls["seq"] >= 100)
    assert align(calls[kept], groups, window_s=window_s) == (pytest.approx(1200 / 1300), 0)


@pytest.mark.parametrize("window_s", [None, 10])
def test_ranks_that_never_overlap_the_first_are_paired_with_each_other(window_s):
    calls, groups = one_lane(uneven(1000, 400))
    kept = np.where(calls["rank"] == 0, calls["seq"] < 550, calls["seq"] >= 560)
    paired, wrong = align(calls[kept], groups, window_s=window_s)
    assert paired == pytest.approx(880 / 1430, abs=0.01)
    assert wrong == 0


def test_records_of_different_calls_are_not_paired():
    calls, groups = one_lane(uneven(400, 100), skews_s=(0, 0), drifts_ppm=(0, 0))
    calls["end_ns"][400:] = START_NS + np.cumsum(np.random.default_rng(5).uniform(90, 110, 400) * MS).astype(
        int
    )
    assert align(calls, groups)[0] == 0


def test_searches_are_rationed_live_and_catch_up(monkeypatch):
    monkeypatch.setattr(offset_estimator, "MAX_SEARCHES_AT_ONCE", 1)
    assert align(*one_lane(uneven(400, 50)), window_s=1) == (1, 0)


def test_what_is_held_stays_within_its_limits(monkeypatch):
    monkeypatch.setattr(alignment, "MAX_WAITING", 50)
    monkeypatch.setattr(timeline, "MAX_CALLS", 50)
    lanes = Lanes()
    aligner, (calls, groups) = (
        CallAligner(lanes, live=True),
        one_lane(uneven(400, 50), skews_s=(0, 9000, -9000)),
    )
    lane, endpoint, _ = lanes.assign(calls, groups, NOW_S)
    batch = Columns(lane=lane, endpoint=endpoint, **{name: calls[name].copy() for name in CALLS.names})
    numbered, given_up = aligner.align(batch, NOW_S, final=False)
    assert (numbered.size, given_up, aligner.held_rows) == (400, 750, 100)


def test_waits_and_the_verdict_are_the_same_without_numbers_or_marks():
    faults = (Fault("device", rank=5, factor=1.4),)
    job = Job(tp=2, dp=4, cards=(4,), steps=20, noise=Noise(clock_skew_s=5), faults=faults)
    results = []
    for stated in (True, False):
        halves = Halves()
        cut = [pieces(each, 8, each.info.rank) for each in simulated(job, numbered=stated, marked=stated)]
        for parts in zip(*cut, strict=True):
            for part in parts:
                halves.send(part.info.node, part)
            result = halves.result(after_s=1)
        assert [finding.id for finding in result.report.findings] == ["slow_rank/5"]
        results.append(result)
    assert waited(results[1]) == pytest.approx(waited(results[0]))
    assert results[1].unaligned_calls == 0
