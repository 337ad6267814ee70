"""Any producer can send a summary, so none is trusted to stay within the limits."""

from operator import attrgetter

import numpy as np

from stream_svc.model.bounded import BoundedDict
from stream_svc.model.columns import Rows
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
    calls, steps, operators, pending = summary.calls, summary.steps, summary.operators, summary.pending
    for rows in (calls, summary.settled_calls):
        if len(rows):
            _below(rows["rank"], MAX_RANKS, "a call's rank")
            _below(rows["end_ns"], MAX_TIME_NS, "a call's time")
            _below(rows["algorithm"] + 1, len(summary.strings) + 1, "a call's algorithm")
    if len(summary.settled_calls):
        _below(summary.settled_calls["transfer_ns"], 2**63, "a sum of calls")
    if len(sums := summary.settled_ranks):
        _below(sums["rank"], MAX_RANKS, "a call's rank")
        _below(sums["duration_ns"] | sums["waited_for_ns"], 2**63, "a sum of calls")
    if len(calls):
        _require(max(_highest(calls["peer"]), _highest(calls["wait_peer"])) < MAX_RANKS, "a call's peer")
    if len(steps):
        _below(steps["rank"], MAX_RANKS, "a step's rank")
        _below(steps["serial"], MAX_SERIAL, "a step's serial")
        _below(steps["end_ns"] + 1, MAX_TIME_NS, "a step's time")
        times = steps["operator_ns"].ravel()
        _require(times[times.argmin()] >= 0 and _highest(times) <= MAX_TIME_NS * 2**20, "an operator's time")
    if len(operators):
        _below(operators["name"], len(summary.strings), "an operator's name")
    if len(pending):
        _require(_highest(pending["peer"]) < MAX_RANKS, "an unfinished call's peer")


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


def _below(column: Rows, beyond: int, what: str) -> None:
    """And not negative. Made unsigned, a negative number is a huge one, so one pass finds both."""
    _require(_highest(column.astype(np.uint64)) < beyond, what)


def _highest(column: Rows) -> float:
    """On so few rows, this takes a third of the time of `max`."""
    highest: float = column.item(column.argmax())
    return highest


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise InputError(f"{what} is out of range")
