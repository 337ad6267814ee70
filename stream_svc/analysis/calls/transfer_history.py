"""How long each kind of call has taken from one period to the next. A period is about a step.

A running job is judged as it goes, so its last periods are enough. Files are lined up in any order and
judged at the end, so all of their periods are kept too, and merged in pairs when there are too many.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from stream_svc.analysis.calls.keys import KeyTable, PackedKey
from stream_svc.analysis.validation import MAX_TIME_NS
from stream_svc.model.columns import Columns, Floats, Ints, Table, run_starts

MAX_KINDS = 1 << 17
RECENT_PERIODS = 16
# Of a finished job: its periods, and its sums of a kind in a period, which take 40 bytes each.
MAX_PERIODS = 256
MAX_SUMS = 1 << 18

_KEY = PackedKey(lane=32, op=8, size_step=8)
_VALUES = ("calls", "log_cost", "ns")
# Calls of one kind that follow each other in a period. `end_ns` is that of any of them.
_SUMS = Table(key="i8", end_ns="i8", calls="f8", log_cost="f8", ns="f8")
_RING = np.dtype([("period", "i8", RECENT_PERIODS), *((name, "f4", RECENT_PERIODS) for name in _VALUES)])


@dataclass(frozen=True)
class RecentTransfers:
    """A row for each kind of call, and a column for each period in which it ran, the latest last."""

    lane: Ints
    op: Ints
    size_step: Ints  # sizes within a factor of the square root of two share one; 0 where unknown
    cost: Floats  # ns for each byte, or for each call where the size is unknown; NaN where none
    time_ns: Floats  # all the transfer time in the period
    calls: Floats
    end_ns: Ints  # of the period
    period_ns: int


class _Ring:
    """The last periods of each kind."""

    def __init__(self, period_ns: int) -> None:
        self.period_ns, self._kinds = period_ns, KeyTable(MAX_KINDS, np.zeros(1, _RING))

    def add(self, sums: Columns) -> None:
        kinds = self._kinds
        rows = kinds.numbers(sums["key"])
        rows, sums = rows[rows >= 0], sums.where(rows >= 0)
        periods = sums["end_ns"] // self.period_ns
        cells = (rows, periods % RECENT_PERIODS)
        before = kinds["period"][cells]
        np.maximum.at(kinds["period"], cells, periods)
        renewed, current = kinds["period"][cells] != before, kinds["period"][cells] == periods
        for name in _VALUES:
            kinds[name][cells[0][renewed], cells[1][renewed]] = 0
            np.add.at(kinds[name], cells, np.where(current, sums[name], 0).astype(np.float32))

    def recent(self) -> RecentTransfers:
        kinds = self._kinds
        order = np.argsort(np.where(kinds["calls"] > 0, kinds["period"], -1), axis=1)
        periods, calls, log_cost, time_ns = (
            np.take_along_axis(kinds[name], order, 1) for name in ("period", *_VALUES)
        )
        calls = np.where(calls > 0, calls, np.nan)
        return RecentTransfers(
            **{name: _KEY.field(kinds.keys, name) for name in ("lane", "op", "size_step")},
            cost=np.exp(log_cost / calls),
            time_ns=np.where(calls > 0, time_ns, np.nan),
            calls=calls,
            end_ns=(periods + 1) * self.period_ns,
            period_ns=self.period_ns,
        )


class TransferHistory:
    def __init__(self, *, live: bool) -> None:
        self._ring = _Ring(0)
        self._all = None if live else _SUMS.columns()
        self._all_period_ns = 1

    def add(self, whole: Columns, step_ns: float | None) -> None:
        """Only calls with every member: without the last to come, the shortest duration holds waiting."""
        step_ns = step_ns or self._ring.period_ns or 1e9
        if not self._ring.period_ns / 4 < step_ns < self._ring.period_ns * 4:
            self._ring = _Ring(min(max(int(step_ns), 10**6), MAX_TIME_NS))
        whole = whole.where(whole["typical_ns"] > 0)
        if not whole.size:
            return
        size, calls = np.maximum(whole["bytes"], 1), whole["calls"].astype(float)
        firsts = run_starts(whole["lane"], whole["op"], size, whole["end_ns"] // self._ring.period_ns)
        kinds = whole.only("lane", "op").take(firsts)
        sums = Columns(
            key=_KEY.pack(**kinds, size_step=size_steps(size[firsts])),
            end_ns=whole["end_ns"][firsts],
            calls=np.add.reduceat(calls, firsts),
            log_cost=np.add.reduceat(calls * np.log(whole["typical_ns"] / size), firsts),
            ns=np.add.reduceat(whole["transfer_ns"].astype(float), firsts),
        )
        self._ring.add(sums)
        if self._all is not None:
            self._all = self._all.plus(sums)
            if self._all.size > 2 * MAX_SUMS:
                self._all = self._merged(self._all)

    def recent(self) -> RecentTransfers:
        return self._ring.recent()

    def past(self, stride: int) -> Iterator[RecentTransfers]:
        """What `recent` would have given in a finished job, after every `stride` periods but the last."""
        if self._all is None or not self._all.size:
            return
        sums, ring = self._merged(self._all), _Ring(self._all_period_ns)
        starts = run_starts(sums["end_ns"] // ring.period_ns)[::stride].tolist()
        for first, stop in pairwise(starts):
            ring.add(sums.take(slice(first, stop)))
            yield ring.recent()

    def _merged(self, sums: Columns) -> Columns:
        """One for each kind and period, in order of time, with periods as long as the bounds need."""
        self._all_period_ns = max(self._all_period_ns, self._ring.period_ns)
        while True:
            periods = sums["end_ns"] // self._all_period_ns
            order = np.lexsort((sums["key"], periods))
            sums, periods = sums.take(order), periods[order]
            firsts, count = run_starts(periods, sums["key"]), len(run_starts(periods))
            added = {name: np.add.reduceat(sums[name], firsts) for name in _VALUES}
            sums = Columns(sums.only("key", "end_ns").take(firsts), **added)
            # Periods in which too many kinds ran are not worth merging further: the oldest go instead.
            if count <= (MAX_PERIODS if sums.size <= MAX_SUMS else RECENT_PERIODS):
                return sums.newest(MAX_SUMS)
            self._all_period_ns *= 2


def size_steps(sizes: Ints) -> Ints:
    return np.round(2 * np.log2(np.maximum(sizes, 1))).astype(np.int64)
