"""Turns rows of many ranks, read from many files, into activities that are in order for each rank.

Rows are held for each attempt of each rank. They leave once they lie before the watermark, which is the
earliest time that an unread line can have. A rank's earlier attempts leave before its later ones.
"""

import copy
from collections.abc import Callable, Collection, Iterable
from typing import Any

import msgspec
import numpy as np

from stream_svc.formats.lines.attempt_rows import UNORDERED, AttemptRows
from stream_svc.model.activity import COLLECTIVES, IN_FLIGHT, Activity
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.bounded import BoundedDict
from stream_svc.model.columns import UNKNOWN, Rows, Strings, run_starts
from stream_svc.model.job import MAX_RANKS, Group, RankInfo, group_key
from stream_svc.model.name_table import NameTable
from stream_svc.model.read_stats import ReadStats
from stream_svc.model.reading import Reading
from stream_svc.model.state import Shape
from stream_svc.model.text import clipped

# A model has hundreds of kernel names. Names that hold a counter overflow this, and share one.
MAX_NAMES = 1 << 15
OVERFLOW_NAME = "(other)"
# Of one folder or subscription: a few groups for each rank of a large job. The oldest are forgotten.
MAX_GROUPS = 1 << 16
MAX_ATTEMPTS = MAX_RANKS
# The name of the probe's files, without digits. It samples a busy job, so its gaps are no loss.
_PROBE_FAMILY = "events--rank"


class _Memo(dict[Any, int]):
    """A function's results, looked up at the speed of a dict."""

    def __init__(self, function: Callable[[Any], int]) -> None:
        self._function = function

    def __missing__(self, key: str | None) -> int:
        value = self._function(key)
        if len(self) < MAX_NAMES and (key is None or key == clipped(key)):
            self[key] = value
        return value


class AttemptIndex(Shape):
    attempts: dict[int, AttemptRows] = msgspec.field(default_factory=dict, name="tracks")  # by number
    # For each rank: the numbers of its attempts, of all jobs, oldest first.
    by_rank: dict[int, list[int]] = msgspec.field(default_factory=dict, name="attempts")
    names: dict[int, str] = {}  # of groups
    groups: dict[str, dict[int, Group]] = {}  # by job; the empty string stands for any
    counter: int = 0
    rejected_lines: int = 0  # each may explain a gap in `seq`, and must not count twice

    def __post_init__(self) -> None:
        self.names = BoundedDict(MAX_GROUPS, self.names)
        self.groups = {job: BoundedDict(MAX_GROUPS, groups) for job, groups in self.groups.items()}


class ReorderBufferState(Shape):
    index: AttemptIndex = msgspec.field(name="book")
    strings: list[str]


class ReorderBuffer:
    def __init__(self, origin: str, *, hold_ns: int = 0, quiet_ns: int) -> None:
        """Rows stay `hold_ns` behind their rank's slowest lane, until it has been silent for `quiet_ns`."""
        self._origin, self._hold_ns, self._quiet_ns = origin, hold_ns, quiet_ns
        self._stats = ReadStats()
        self.load(ReorderBufferState(AttemptIndex(), []))

    def save(self) -> ReorderBufferState:
        return ReorderBufferState(copy.deepcopy(self._index), list(self._strings.values))

    def load(self, state: ReorderBufferState) -> None:
        self._index, self.attempts = state.index, state.index.attempts
        self._strings = Strings(state.strings)
        self._names = NameTable(self._strings.values)
        self.string_number = _Memo(self._string_number).__getitem__
        self.group_key = _Memo(self._group_key).__getitem__
        self.held_rows = sum(attempt.held.size for attempt in self.attempts.values())

    def numbers_of(self, rank: int) -> list[int]:
        return self._index.by_rank.get(rank, [])

    def begin(self, rank: int, info: RankInfo, family: str = "") -> int:
        """The number of a new attempt."""
        index = self._index
        if len(self.attempts) >= MAX_ATTEMPTS:
            oldest = next(iter(index.by_rank))
            self.drop(oldest, index.by_rank[oldest][0])
        index.counter += 1
        self.attempts[index.counter] = AttemptRows(info=info, family=family)
        index.by_rank.setdefault(rank, []).append(index.counter)
        return index.counter

    def drop(self, rank: int, number: int) -> None:
        del self.attempts[number]
        self._index.by_rank[rank].remove(number)
        if not self._index.by_rank[rank]:
            del self._index.by_rank[rank]

    def fix_order(self, attempt: AttemptRows) -> None:
        """Fix its place among its rank's attempts."""
        if attempt.order == UNORDERED:
            attempt.order = self._index.counter = self._index.counter + 1

    def hold(
        self,
        table: str,
        rows: Rows,
        ranks: list[int],
        attempt_of: Callable[[int], AttemptRows | None],
        lane: str,
    ) -> int:
        """Keep the rows, each with its rank's attempt. Returns how many had none."""
        if not len(rows):
            return 0
        starts, owners = [0], ranks[:1]
        if ranks.count(ranks[0]) < len(ranks):
            column = np.fromiter(ranks, np.int64)
            if (column[1:] < column[:-1]).any():
                order = np.argsort(column, kind="stable")
                rows, column = rows.take(order), column[order]
            starts = run_starts(column).tolist()
            owners = column[starts].tolist()
        times = np.maximum(rows["start_ns"], rows["end_ns"])
        firsts = np.minimum.reduceat(times, starts).tolist()
        latests = np.maximum.reduceat(np.where(rows["end_ns"] == IN_FLIGHT, -1, times), starts).tolist()
        bounds, unowned = [*starts, len(rows)], 0
        for index, rank in enumerate(owners):
            if attempt := attempt_of(rank):
                self.fix_order(attempt)
                attempt.hold(
                    table, rows[bounds[index] : bounds[index + 1]], lane, firsts[index], latests[index]
                )
            else:
                unowned += bounds[index + 1] - bounds[index]
        self.held_rows += len(rows) - unowned
        return unowned

    def define(self, job: str | None, group: Group) -> bool:
        """Tell the members, and later every attempt that uses the group. Returns whether it is new."""
        known = self._index.groups.setdefault(job or "", BoundedDict(MAX_GROUPS))
        if known.get(group.key) == group:
            return False
        known[group.key] = group
        for rank in group.ranks:
            for attempt in map(self.attempts.__getitem__, self.numbers_of(rank)):
                if not job or attempt.info.job == job:
                    attempt.new_groups[group.key], attempt.changed = group, True
        return True

    def release(self, watermark_ns: int, busy: Collection[int], now_ns: int | None) -> Reading:
        """All that is due. Nothing unread starts before the watermark; `busy` attempts have unread lines.

        Without the time now, no more is expected, and nothing waits for a lane.
        """
        activities: list[Activity] = []
        for rank, numbers in list(self._index.by_rank.items()):
            jobs: dict[str | None, list[int]] = {}
            for number in numbers:
                jobs.setdefault(self.attempts[number].info.job, []).append(number)
            for of_job in jobs.values():
                activities += self._release_rank(rank, of_job, watermark_ns, busy, now_ns)
        self.held_rows = sum(attempt.held.size for attempt in self.attempts.values())
        stats, self._stats = self._stats, ReadStats()
        return Reading(activities=activities, stats=stats)

    def _release_rank(
        self, rank: int, numbers: list[int], watermark_ns: int, busy: Collection[int], now_ns: int | None
    ) -> Iterable[Activity]:
        *older, current = self._in_order(numbers)
        for number in older:
            if number in busy or (self.attempts[current].order == UNORDERED and watermark_ns != MAX_TIME):
                current = number
                break
            yield from self._take(self.attempts[number], MAX_TIME, with_status=True)
            self._count_gaps(self.attempts[number], COLLECTIVES.rows(), final=True)
            self.drop(rank, number)
        attempt = self.attempts[current]
        horizon = watermark_ns
        heard_lately = now_ns is not None and now_ns - attempt.heard_ns < self._quiet_ns
        if heard_lately and attempt.held and not attempt.ended:
            horizon = min(horizon, attempt.lagging_ns())
            if self._hold_ns:
                horizon = min(horizon, min(attempt.lagging_ns(), attempt.latest_ns or 0) - self._hold_ns)
        yield from self._take(attempt, horizon, with_status=watermark_ns == MAX_TIME)

    def _in_order(self, numbers: list[int]) -> list[int]:
        """By when they began. Where they overlap in the reading, by their `attempt` if that is a number."""
        if len(numbers) == 1:
            return numbers
        ordered = sorted(numbers, key=lambda number: self.attempts[number].order)
        attempts = [self.attempts[number] for number in ordered]
        spans = [min(attempt.lanes.values(), default=(MAX_TIME,))[0] for attempt in attempts]
        overlap = any(
            first <= (attempt.latest_ns or 0) for attempt, first in zip(attempts, spans[1:], strict=False)
        )
        if overlap and all((attempt.info.attempt or "").isdecimal() for attempt in attempts):
            ordered.sort(key=lambda number: int(self.attempts[number].info.attempt or 0))
        return ordered

    def _take(self, attempt: AttemptRows, horizon_ns: int, *, with_status: bool) -> Iterable[Activity]:
        if not (attempt.held or attempt.changed or attempt.phases):
            return
        if activity := attempt.take(horizon_ns, self._origin, with_status=with_status):
            for key in set(activity.collectives["group"].tolist()) - attempt.used_groups:
                attempt.new_groups[key] = self._group_for(attempt.info, key)
                if len(attempt.used_groups) < MAX_GROUPS:
                    attempt.used_groups.add(key)
            activity.groups, attempt.new_groups = list(attempt.new_groups.values()), {}
            activity.strings, activity.kernel_names = self._strings.values, self._names
            yield activity
            self._count_gaps(attempt, activity.collectives, final=activity.ended or attempt.exited)

    def note_rejected(self, lines: int) -> None:
        self._index.rejected_lines += lines

    def _count_gaps(self, attempt: AttemptRows, calls: Rows, *, final: bool) -> None:
        missing = 0 if attempt.family == _PROBE_FAMILY else attempt.seq_gaps.count(calls, final=final)
        explained = min(missing, self._index.rejected_lines)
        self._index.rejected_lines -= explained
        if missing > explained:
            cause = f"rank {attempt.info.rank} skips numbers in `seq`, so lines were lost or never written"
            self._stats.reject(
                self._origin.rpartition("#")[0] or self._origin, "seq_gap", cause, missing - explained
            )

    def _group_for(self, info: RankInfo, key: int) -> Group:
        for job in (info.job or "", ""):
            if group := self._index.groups.get(job, {}).get(key):
                return group
        return Group(
            key=key, name=self._index.names.get(key), ranks=() if info.rank is None else (info.rank,)
        )

    def _string_number(self, value: str | None) -> int:
        if not value:
            return UNKNOWN
        value = clipped(value)
        fits = value in self._strings or len(self._strings.values) < MAX_NAMES
        return self._strings.number(value if fits else OVERFLOW_NAME)

    def _group_key(self, name: str) -> int:
        name = clipped(name)
        self._index.names[group_key(name)] = name
        return group_key(name)
