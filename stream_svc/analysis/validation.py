"""Any producer can send a summary, so none is trusted to stay within the limits."""

from operator import attrgetter

import numpy as np

from stream_svc.model.bounded import BoundedDict
from stream_svc.model.columns import UNKNOWN, Rows
from stream_svc.model.errors import InputError
from stream_svc.model.job import LARGE_GROUP, LARGE_GROUPS_KEPT, MAX_RANKS
from stream_svc.model.summary import COUNTERS, DURATION_BUCKETS_NS, Summary, Totals
from stream_svc.model.text import MAX_NAME_CHARS

# Keys of one counter, and kinds of collective, from one node. Each is a series.
MAX_LABEL_VALUES = 128
# The year 2116. Below it, the sum or difference of two times fits in 64 bits.
MAX_TIME_NS = 2**62
MAX_SERIAL = 1 << 40

_TIMES = attrgetter("started_ns", "former_end_ns", "progress_ns", "heartbeat_ns", "last_call_ns", "rival_ns")
# By their `id`: the codec gives the same tuple for the same large group.
_sound_members = BoundedDict[int, tuple[int, ...]](LARGE_GROUPS_KEPT)


def validate(summary: Summary) -> None:
    _require(min(summary.epoch, summary.sequence) >= 0, "the epoch or sequence")
    _require(0 <= (summary.last_data_s or 0) < MAX_TIME_NS / 1e9, "the time of the last data")
    _validate_ranks(summary)
    _validate_tables(summary)
    _validate_totals(summary.totals)


def _validate_ranks(summary: Summary) -> None:
    ranks, times = [], [0]
    for each in (*summary.progress, *(ending.progress for ending in summary.endings)):
        ranks.append(each.rank)
        times += filter(None, _TIMES(each))
        if each.exit or each.stack:
            times.append(each.alive_ns)
        if phases := each.phase_times:
            times += (phases.began_ns, phases.startup_ns, phases.checkpoint_ns)
    for ending in summary.endings:
        _require(all(0 <= op < 256 and peer < MAX_RANKS for *_, peer, op, _ in ending.pending), "a last call")
    for log in summary.logs:
        ranks += (log.rank, (log.call and log.call.peer) or 0)
        _require(log.call is None or 0 <= log.call.op < 256, "a logged call")
    for group in summary.groups:
        _require(0 <= group.key < 2**64 and 0 <= (group.size or 0) <= MAX_RANKS, "a group's key or size")
        _validate_members(group.ranks)
    infos = (*summary.ranks, *(ending.info for ending in summary.endings))
    for size in (*(info.world_size for info in infos), *(log.world_size for log in summary.logs)):
        _require(0 <= (size or 0) <= MAX_RANKS, "the world size")
    _require(not ranks or 0 <= min(ranks) <= max(ranks) < MAX_RANKS, "a rank")
    _require(min(times) > -MAX_TIME_NS and max(times) < MAX_TIME_NS, "a rank's time")


def _validate_members(ranks: tuple[int, ...]) -> None:
    if ranks and _sound_members.get(id(ranks)) is not ranks:
        _require(0 <= min(ranks) <= max(ranks) < MAX_RANKS, "a rank")
        if len(ranks) > LARGE_GROUP:
            _sound_members[id(ranks)] = ranks


def _validate_tables(summary: Summary) -> None:
    """A table has few rows, so the columns that have one limit are checked together."""
    calls, settled, sums, steps = summary.calls, summary.settled_calls, summary.settled_ranks, summary.steps
    _within(
        0, MAX_RANKS, "a call's or a step's rank", calls["rank"], settled["rank"], sums["rank"], steps["rank"]
    )
    _within(0, MAX_TIME_NS, "a call's time", calls["end_ns"], settled["end_ns"])
    _within(UNKNOWN, len(summary.strings), "a call's algorithm", calls["algorithm"], settled["algorithm"])
    _within(0, 2**63, "a sum of calls", settled["transfer_ns"], sums["duration_ns"], sums["waited_for_ns"])
    _within(-(2**31), MAX_RANKS, "a call's peer", calls["peer"], calls["wait_peer"], summary.pending["peer"])
    if len(steps):
        _within(0, MAX_SERIAL, "a step's serial", steps["serial"])
        _within(UNKNOWN, MAX_TIME_NS - 1, "a step's time", steps["end_ns"])
        _within(0, MAX_TIME_NS * 2**20, "an operator's time", steps["operator_ns"])
    if len(summary.operators):
        _within(0, len(summary.strings), "an operator's name", summary.operators["name"])


def _validate_totals(totals: Totals) -> None:
    for name in COUNTERS:
        if counter := getattr(totals, name):
            short = len(counter) <= MAX_LABEL_VALUES and max(map(len, counter)) <= MAX_NAME_CHARS
            _require(short and min(counter.values()) >= 0, f"the total of {name}")
    _require(len(totals.collectives) <= MAX_LABEL_VALUES, "the number of kinds of collective")
    for total in totals.collectives:
        _require(len(total.buckets) == len(DURATION_BUCKETS_NS) + 1, "the number of buckets")
        _require(
            min(total.calls, total.bytes, total.duration_ns, *total.buckets) >= 0, "a total of collectives"
        )
        _require(max(len(total.op), len(total.algorithm), len(total.role)) <= MAX_NAME_CHARS, "a label")


def _within(lowest: int, beyond: int, what: str, *columns: Rows) -> None:
    values = np.concatenate(columns)
    # On so few rows, these take a third of the time of `min` and `max`. Both find a NaN.
    if len(values) and not lowest <= values.item(values.argmin()) <= values.item(values.argmax()) < beyond:
        raise InputError(f"{what} is out of range")


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise InputError(f"{what} is out of range")
