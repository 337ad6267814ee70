"""Summaries that come twice, late or never; snapshots, epochs, saved state and expiry."""

import random

import pytest
from msgspec.structs import replace

from stream_svc.analysis import aggregator
from stream_svc.analysis import job_analysis as job
from stream_svc.analysis.job import senders
from stream_svc.analysis.node.summariser import Summariser
from stream_svc.model.activity import Exit
from stream_svc.model.errors import InputError
from stream_svc.model.state import pack_state, unpack_state
from tests.support.activities import SECOND, START_NS, Halves, between, data_parallel, summarise, waited
from tests.support.state import load_state

STEP_COUNT = 12


def sent(halves, steps=STEP_COUNT, **stated):
    """A summary of each step from each of two nodes, in order."""
    ranks = [data_parallel(rank, steps=steps, **stated) for rank in range(4)]
    spans = [(START_NS + step * SECOND, START_NS + (step + 1) * SECOND) for step in range(steps)]
    return [
        halves.summary(node, *(between(each, *span) for each in own))
        for span in spans
        for node, own in (("a", ranks[:2]), ("b", ranks[2:]))
    ]


def outcome(result):
    report = result.report
    return report.counts, waited(result), [each.id for each in report.findings], report.ranks, lost(result)


def lost(result):
    return sum(node.lost_messages for node in result.report.nodes)


def delivered(*summaries, state=None):
    halves = Halves()
    if state:
        load_state(halves.aggregator, unpack_state(pack_state(state.aggregator.save())))
    halves.ingest(*summaries)
    return halves


@pytest.mark.parametrize("seed", range(8))
def test_duplicates_and_reordering_change_nothing(seed):
    summaries, chance = sent(Halves()), random.Random(seed)
    expected = outcome(delivered(*summaries).result())
    assert expected[1:3] == ({1: 7.2}, ["slow_rank/1"])
    shuffled = summaries + chance.sample(summaries, 10)
    chance.shuffle(shuffled)
    assert outcome(delivered(*shuffled).result()) == expected


def test_a_gap_is_counted_and_the_totals_are_repaired():
    summaries = sent(Halves())
    halves = delivered(*summaries[:4], *summaries[8:])
    result = halves.result()
    assert (lost(result), result.report.counts.collectives, waited(result)) == (4, 48, {1: 6.0})
    halves.ingest(*summaries[4:8])
    result = halves.result()
    assert (lost(result), result.report.counts.collectives, waited(result)) == (4, 48, {1: 7.2})


def test_old_gaps_are_written_off(monkeypatch):
    monkeypatch.setattr(senders, "MAX_GAPS", 2)
    own = sent(Halves())[::2]
    halves = delivered(*own[::2], own[1], own[9])
    assert lost(halves.result()) == 4


def test_a_snapshot_gives_the_verdict_and_held_summaries_still_give_their_calls():
    sidecars = Halves()
    summaries = sent(sidecars, steps=80)
    halves = delivered(*(sidecar.snapshot() for sidecar in sidecars.sidecars.values()))
    counts, waits, findings, ranks, _ = outcome(halves.result())
    assert (counts.collectives, waits, findings) == (320, {}, ["slow_rank/1"])
    halves.ingest(*summaries[-2:], *summaries)
    assert outcome(halves.result()) == (counts, {1: 48.0}, findings, ranks, 0)


@pytest.mark.parametrize("order", [1, -1])
def test_the_totals_of_a_sender_s_epochs_add_up(order):
    epochs = [summarise(Summariser("job", "a", n), data_parallel(0, start_s=10 * n)) for n in (1, 2, 3)]
    assert delivered(*epochs[::order], *epochs).result().report.counts.collectives == 18


def test_epochs_that_are_long_past_stay_counted_and_count_once():
    epochs = [summarise(Summariser("job", "a", n), data_parallel(0, start_s=10 * n)) for n in range(9)]
    assert delivered(*epochs, *epochs).result().report.counts.collectives == 54


def test_a_restarted_aggregator_keeps_its_totals_and_knows_what_it_has_counted():
    sidecars = Halves()
    summaries = sent(sidecars)
    before = delivered(*summaries[:10])
    before.result()
    unheard = delivered(state=before)
    assert unheard.result(after_s=5) is None
    snapshots = [sidecar.snapshot() for sidecar in sidecars.sidecars.values()]
    result = delivered(*snapshots, *summaries[6:], state=unheard).result()
    assert (waited(result), lost(result)) == ({1: 7.2}, 0)
    assert result.bus_totals == {("all_reduce", "unknown", "dp", "1MiB"): pytest.approx((18 << 20, 4.8))}


def test_saved_totals_of_a_job_that_never_returns_expire():
    halves = delivered(state=delivered(*sent(Halves())))
    halves.result(), halves.result(after_s=601)
    assert halves.aggregator.save().jobs == {}


def test_a_job_expires_stays_away_for_old_messages_and_returns_with_new_data():
    halves = Halves(expire_s=60)
    ranks = [data_parallel(rank, attempt="0") for rank in range(4)]
    for each in ranks:
        each.exit = Exit(0)
    halves.send("a", *ranks)
    assert halves.result().report.status == halves.result(after_s=59).report.status == "finished"
    assert halves.result(after_s=2) is None
    snapshot = halves.sidecars["a"].snapshot()
    halves.ingest(snapshot)
    assert halves.result() is None
    assert delivered(snapshot, state=halves).result() is None
    halves.send("a", *(data_parallel(rank, start_s=70, attempt="1") for rank in range(4)))
    report = halves.result().report
    assert (report.ranks_seen, report.world_size, report.counts.collectives) == (4, 4, 48)


def test_jobs_are_limited(monkeypatch):
    monkeypatch.setattr(aggregator, "MAX_JOBS", 1)
    [first, second, *_] = sent(Halves())
    halves = delivered(first)
    with pytest.raises(InputError, match="more than 1 jobs"):
        halves.ingest(replace(second, job="another"))
    halves.ingest(second)
    assert halves.result().report.ranks_seen == 4


def test_senders_are_limited(monkeypatch):
    monkeypatch.setattr(job, "MAX_SENDERS", 1)
    with pytest.raises(InputError, match="more than 1 senders"):
        delivered(*sent(Halves(), steps=1))


def test_kinds_of_collective_are_limited_over_all_senders(monkeypatch):
    monkeypatch.setattr(senders, "MAX_COLLECTIVE_KINDS", 3)
    summaries = [summarise(Summariser("job", f"node{rank}", 1), data_parallel(rank, 8)) for rank in range(8)]
    for summary in summaries:
        summary.totals.collectives[0].algorithm = summary.node
    result = delivered(*summaries).result()
    assert (len(result.totals.collectives), result.report.counts.collectives) == (4, 48)
