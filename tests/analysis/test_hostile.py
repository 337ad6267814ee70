"""Any value in a summary is refused with an `InputError`, or does no harm."""

import contextlib
import copy
import random

import msgspec
import numpy as np
import pytest

from stream_svc.model.activity import IN_FLIGHT, TRANSFERS, Phase
from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_RANKS, LayoutHint
from stream_svc.model.state import pack_state
from stream_svc.model.summary import TABLES
from stream_svc.outputs.publication import publish
from stream_svc.simulator.spec import Job
from tests.support.activities import Halves, data_parallel, pieces, simulated

NUMBERS = (0, 1, -1, -2, 255, MAX_RANKS - 1, 2**31 - 1, 2**40 - 1, 2**62 - 2, 2**63 - 1, -(2**63), 2**64 - 1)
ROUNDS = 30


def summaries_of(stated):
    halves, summaries = Halves(), []
    ranks = simulated(Job(tp=2, dp=2, pp=2, cards=(4,), steps=8, layers=1), numbered=stated, marked=stated)
    for rank in ranks:
        rank.transfers = TRANSFERS.rows(1, source=rank.info.rank, target=0, bytes=9, duration_ns=9, link=1)
    for parts in zip(*(pieces(each, 2) for each in ranks), strict=True):
        parts[0].collectives["end_ns"][-1] = IN_FLIGHT
        summaries += [halves.summary("node0", *parts[:4]), halves.summary("node1", *parts[4:])]
    return summaries


def spoil_column(summary, chance):
    name = chance.choice([name for name in TABLES if len(getattr(summary, name))])
    column = getattr(summary, name)[chance.choice(TABLES[name].names)]
    limits = np.iinfo(column.dtype if column.dtype.kind in "iu" else np.int64)
    column[:: chance.choice((1, 2, 1000))] = min(max(chance.choice(NUMBERS), limits.min), limits.max)


def spoil_field(summary, chance):
    items = chance.choice(
        [[summary], summary.progress, summary.ranks, summary.groups, summary.totals.collectives]
    )
    number, text = chance.choice(NUMBERS), chance.choice(("", '\n{x}"' * 40, "pp"))
    for index in range(0, len(items), chance.choice((1, 1000))):
        field = chance.choice(msgspec.structs.fields(items[index]))
        kind = str(field.type).removesuffix(" | None").removeprefix("<class '").removesuffix("'>")
        values = {"int": number, "str": text, "bool": True, "tuple[int, ...]": (0, number, 0)}
        values["float"] = chance.choice((float("nan"), float("inf"), -1.0, 1e300))
        values[f"{LayoutHint.__module__}.LayoutHint"] = LayoutHint(tp=number, dp=number, order=text)
        if kind in values and field.name != "job":
            msgspec.structs.force_setattr(items[index], field.name, values[kind])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stated", [True, False])
def test_spoilt_summaries(stated):
    clean = summaries_of(stated)
    for seed in range(ROUNDS):
        chance, summaries, halves = random.Random(seed), copy.deepcopy(clean), Halves(live=False)
        for _ in range(6):
            chance.choice((spoil_column, spoil_field))(chance.choice(summaries), chance)
        for summary in summaries:
            with contextlib.suppress(InputError):
                halves.ingest(summary)
        if result := halves.result(final=True):
            publish([result])
            pack_state(halves.aggregator.save())
            assert np.all(result.waited_seconds >= 0), seed
            assert all(min(total) >= 0 for total in result.bus_totals.values()), seed


@pytest.mark.parametrize(
    ("table", "column", "value"),
    [
        ("calls", "rank", -1),
        ("calls", "wait_peer", MAX_RANKS),
        ("calls", "algorithm", 500),
        ("calls", "end_ns", 2**62),
        ("steps", "serial", -1),
        ("operators", "name", -1),
    ],
)
def test_a_refused_summary_leaves_nothing_behind(table, column, value):
    halves, summary = Halves(), summaries_of(True)[-1]
    getattr(summary, table)[column][0] = value
    with pytest.raises(InputError, match="out of range"):
        halves.ingest(summary)
    assert halves.result() is None


def test_an_absurd_time_in_a_recording_costs_only_its_row():
    halves, activity = Halves(), data_parallel(0)
    activity.collectives["end_ns"][2] = 2**62
    activity.phases, activity.heartbeat_ns = [Phase("checkpoint", 2**62)], 2**62
    halves.send("node0", activity)
    report = halves.result().report
    assert (report.counts.collectives, report.counts.rejected, report.steps_seen) == (5, 1, 6)
    assert [notice.reason for notice in report.notices] == ["bad_time"]
