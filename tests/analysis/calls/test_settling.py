"""Calls that a node settles must give what the aggregator would have made of their records."""

import msgspec
import numpy as np
import pytest

from stream_svc.analysis.node import summariser
from stream_svc.analysis.node.summariser import Summariser
from stream_svc.model.activity import IN_FLIGHT
from stream_svc.model.errors import InputError
from stream_svc.model.ops import Op
from stream_svc.model.reading import Reading
from stream_svc.model.summary import SETTLED_CALLS, SETTLED_RANKS
from stream_svc.simulator.spec import Fault, Job
from stream_svc.transport.codec import decode_summary, encode_summary
from stream_svc.transport.topics import MessageKind, NodeTopic
from tests.support.activities import (
    NOW_S,
    SECOND,
    START_NS,
    Halves,
    between,
    data_parallel,
    pieces,
    simulated,
    waited,
)

RUNS = {"plain": Summariser.summary, "settled": Summariser.settled_summary}


@pytest.fixture(autouse=True)
def small_jobs_settle_too(monkeypatch):
    monkeypatch.setattr(summariser, "MIN_WORLD_SIZE", 0)


def sent(windows, take=Summariser.settled_summary, node_of=lambda activity: activity.info.node or "node0"):
    """The summaries of each window's activities, as they come off the wire."""
    sidecars, summaries = {}, []
    for activities in [*windows, []]:
        for each in activities:
            sidecar = sidecars.setdefault(node_of(each), Summariser("job", node_of(each), 1))
            sidecar.add(Reading(activities=[each]), NOW_S)
        summaries += [
            decode_summary(NodeTopic(MessageKind.SUMMARY, node, "job"), encode_summary(take(sidecar)))
            for node, sidecar in sidecars.items()
            if sidecar.has_news
        ]
    return summaries


def result_of(summaries):
    halves = Halves(live=False)
    halves.ingest(*summaries)
    return halves.result(final=True)


def assert_settling_changes_nothing(summaries_by):
    plain, settled = (summaries_by(take) for take in RUNS.values())
    assert sum(len(each.settled_calls) for each in settled)
    expected, result = result_of(plain), result_of(settled)
    assert waited(result) == waited(expected) != {}
    assert result.bus_totals == {key: pytest.approx(total) for key, total in expected.bus_totals.items()}
    for part in ("counts", "findings", "algorithms", "bandwidth", "vendor_view", "ranks"):
        assert getattr(result.report, part) == getattr(expected.report, part), part
    return result.report


def windows_of(*faults):
    """Each rank's file is cut at moments of its own."""
    job = Job(tp=4, dp=3, cards=(4,), steps=12, layers=2, microbatches=1, faults=faults)
    ranks = simulated(job, marked=True)
    return list(zip(*(pieces(each, 3, seed) for seed, each in enumerate(ranks)), strict=True))


def test_a_slow_rank_is_found_alike_and_also_by_a_receiver_that_ignores_the_settled_tables():
    windows = windows_of(Fault("device", rank=5, factor=1.4))
    report = assert_settling_changes_nothing(lambda take: sent(windows, take))
    assert [finding.id for finding in report.findings] == ["slow_rank/5"]
    unknown = {"settled_calls": SETTLED_CALLS.rows(), "settled_ranks": SETTLED_RANKS.rows()}
    released = result_of(msgspec.structs.replace(each, **unknown) for each in sent(windows)).report
    assert (released.counts, released.findings[0].id) == (report.counts, "slow_rank/5")


def test_a_slow_link_within_a_node_is_found_alike():
    windows = windows_of()
    for activity in (each for window in windows for each in window if each.info.rank < 4):
        calls = activity.collectives
        is_tp = calls["group"] == next(group.key for group in activity.groups if group.role == "tp")
        calls["start_ns"][is_tp] -= 10**6
    report = assert_settling_changes_nothing(lambda take: sent(windows, take))
    assert "slow_link" in [finding.kind for finding in report.findings]


@pytest.mark.parametrize("odd", [None, {"op": Op.ALL_GATHER}, {"bytes": 4}])
def test_a_stall_or_a_mismatch_within_a_node_is_found_alike(odd):
    ranks = [data_parallel(rank, slow=None if rank else 0) for rank in range(4)]
    for each in ranks:
        each.collectives["end_ns"][-1] = IN_FLIGHT
    for name, value in (odd or {}).items():
        ranks[2].collectives[name][-1] = value
    if not odd:
        ranks[2].collectives = ranks[2].collectives[:-1]
    for each in ranks:
        each.heartbeat_ns = START_NS + 100 * SECOND
    report = assert_settling_changes_nothing(lambda take: sent([ranks], take))
    [stall] = (each for each in report.findings if each.kind == "stall")
    assert [each.rank for each in stall.culprits] == [2]


def test_many_calls_in_a_step_take_few_rows_and_add_up_alike():
    job = Job(tp=4, dp=1, steps=6, layers=8, microbatches=4, kernels=1)
    windows = list(zip(*(pieces(each, 3) for each in simulated(job, marked=True)), strict=True))
    assert_settling_changes_nothing(lambda take: sent(windows, take))
    sums = SETTLED_CALLS.join([each.settled_calls for each in sent(windows)[1:]])
    assert sums["calls"].sum() > 8 * len(sums) > 0


def test_members_that_report_different_algorithms_are_told_apart():
    ranks = [data_parallel(rank) for rank in range(4)]
    for each in ranks:
        each.strings.append("MESH-RING-NHR" if each.info.rank == 2 else "MESH-RING-RING")
        each.collectives["algorithm"] = 1
    report = assert_settling_changes_nothing(lambda take: sent([ranks], take))
    assert "algorithm" in [finding.kind for finding in report.findings]


def test_a_restart_within_a_summary_joins_no_calls_of_two_attempts():
    first = [data_parallel(rank, attempt="1", steps=3 if rank else 6) for rank in range(4)]
    second = [data_parallel(rank, attempt="2", start_s=100, slow=2, steps=3) for rank in range(4)]
    third = [data_parallel(rank, attempt="2", start_s=100, slow=2, steps=9) for rank in range(4)]
    third = [between(each, START_NS + 103 * SECOND, 2**62) for each in third]
    assert_settling_changes_nothing(lambda take: sent([first + second, third], take))


def test_calls_count_once_though_a_summary_comes_twice_or_from_two_sidecars():
    ranks = [data_parallel(rank) for rank in range(4)]
    [summary], [second] = sent([ranks]), sent([ranks], node_of=lambda _: "node1")
    assert waited(result_of([summary, summary, second])) == {1: 6 * 3 * 0.2}


@pytest.mark.parametrize("rest_comes", [True, False])
def test_calls_wait_one_summary_for_a_rank_that_writes_later_and_survive_a_restart(rest_comes):
    ranks, cut_ns = [data_parallel(rank) for rank in range(4)], START_NS + 4 * SECOND
    sidecar, restarted = Summariser("job", "node0", 1), Summariser("job", "node0", 1)
    sidecar.add(Reading(activities=[between(ranks[0], 0, cut_ns), *ranks[1:]]), NOW_S)
    first = sidecar.settled_summary()
    assert set(first.calls["seq"]) == {3} and sidecar.has_news
    restarted.load(sidecar.save())
    if rest_comes:
        restarted.add(Reading(activities=[between(ranks[0], cut_ns, 2**62)]), NOW_S)
    second = restarted.settled_summary()
    assert set(second.calls["seq"]) == ({5} if rest_comes else {4, 5}) and not restarted.has_news
    assert waited(result_of([first, second])) == {1: pytest.approx((18 if rest_comes else 16) * 0.2)}


@pytest.mark.filterwarnings("error")
def test_an_absurd_value_is_refused_or_does_no_harm():
    [summary] = sent([[data_parallel(rank, world=2, steps=3) for rank in range(2)]])
    refused = set()
    for name, table in (("settled_calls", SETTLED_CALLS), ("settled_ranks", SETTLED_RANKS)):
        for column in table.names:
            for value in (np.iinfo(table.dtype[column]).min, np.iinfo(table.dtype[column]).max):
                rows = getattr(summary, name).copy()
                rows[column] = value
                try:
                    result = result_of([msgspec.structs.replace(summary, **{name: rows})])
                except InputError:
                    refused.add(column)
                else:
                    assert result.waited_seconds.min() >= 0
                    assert all(min(total) >= 0 for total in result.bus_totals.values())
    assert refused >= {"rank", "end_ns", "algorithm", "waited_for_ns"}
