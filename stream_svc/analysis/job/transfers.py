"""How long each lane's calls take without waiting, by op, algorithm and size."""

from dataclasses import dataclass

import numpy as np

from stream_svc.analysis.job.index import Index
from stream_svc.analysis.job.lineup import SEQ_BITS
from stream_svc.model.columns import Floats, Ints, Rows, Table
from stream_svc.model.ops import size_classes

MAX_KINDS = 1 << 19
# Periods of about a step that are remembered for each kind of call.
PERIODS = 16
MAX_ALGORITHMS = 63

_TOTALS = Table(calls="u8", bytes="f8", transfer_ns="f8", fastest_bytes="u8", fastest_ns="u8")
_RECENT = np.dtype(
    [("period", "i8", PERIODS), ("calls", "f4", PERIODS), ("log_cost", "f4", PERIODS), ("ns", "f4", PERIODS)]
)


@dataclass(frozen=True)
class RecentTransfers:
    """A row for each kind of call, and a column for each period in which it ran, the latest last."""

    lane: Ints
    op: Ints
    size_step: Ints  # sizes within a factor of the square root of two share one; 0 where unknown
    cost: Floats  # ns for each byte, or for each call where the size is unknown; NaN where none
    time_ns: Floats  # all the transfer time in the period
    period_ns: int


class Transfers:
    def __init__(self) -> None:
        self.totals = Index(MAX_KINDS, _TOTALS.rows(1))
        self._recent = Index(MAX_KINDS // 4, np.zeros(1, _RECENT))
        self._period_ns = 0

    def add_totals(self, joined: Rows) -> None:
        joined = joined.compress((joined["bytes"] >= 0) & (joined["shortest_ns"] > 0))
        keys = total_keys(joined["key"] >> SEQ_BITS, joined["op"], joined["algorithm"], joined["bytes"])
        rows = self.totals.numbers(keys)
        joined, rows = joined.compress(rows >= 0), rows[rows >= 0]
        totals, count = self.totals, len(self.totals)
        totals["calls"][:] += np.bincount(rows, minlength=count).astype(np.uint64)
        totals["bytes"][:] += np.bincount(rows, joined["bytes"], count)
        totals["transfer_ns"][:] += np.bincount(rows, joined["shortest_ns"], count)
        speed = joined["bytes"] / joined["shortest_ns"]
        best = totals["fastest_bytes"] / np.maximum(totals["fastest_ns"], 1)
        np.maximum.at(best, rows, speed)
        fastest = speed >= best[rows]
        totals["fastest_bytes"][rows[fastest]] = joined["bytes"][fastest]
        totals["fastest_ns"][rows[fastest]] = joined["shortest_ns"][fastest]

    def add_recent(self, whole: Rows, step_ns: float | None) -> None:
        """Only calls with every member: without the last to come, the shortest duration holds waiting."""
        step_ns = step_ns or self._period_ns or 1e9
        if not self._period_ns / 4 < step_ns < self._period_ns * 4:
            self._period_ns = max(int(step_ns), 10**6)
            self._recent.values[:] = 0
        whole = whole.compress(whole["shortest_ns"] > 0)
        size = np.maximum(whole["bytes"], 1)
        size_step = np.round(2 * np.log2(size)).astype(np.int64)
        rows = self._recent.numbers(
            (whole["key"] >> SEQ_BITS) << 16 | whole["op"].astype(np.int64) << 8 | size_step
        )
        known = rows >= 0
        rows, size, durations = rows[known], size[known], whole["shortest_ns"][known]
        periods = whole["end_ns"][known] // self._period_ns
        cells, recent = (rows, periods % PERIODS), self._recent
        before = recent["period"][cells]
        np.maximum.at(recent["period"], cells, periods)
        renewed = recent["period"][cells] != before
        current = recent["period"][cells] == periods
        for name, values in (("calls", 1), ("log_cost", np.log(durations / size)), ("ns", durations)):
            recent[name][cells[0][renewed], cells[1][renewed]] = 0
            np.add.at(recent[name], cells, np.where(current, values, 0).astype(np.float32))

    def recent(self) -> RecentTransfers:
        recent, keys = self._recent, self._recent.keys
        order = np.argsort(recent["period"], axis=1)
        calls, log_cost, time_ns = (
            np.take_along_axis(recent[name], order, 1) for name in ("calls", "log_cost", "ns")
        )
        cost = np.where(calls > 0, np.exp(log_cost / np.maximum(calls, 1)), np.nan)
        time_ns = np.where(calls > 0, time_ns, np.nan)
        return RecentTransfers(keys >> 16, keys >> 8 & 255, keys & 255, cost, time_ns, self._period_ns)


def total_keys(lanes: Ints, ops: Rows, algorithms: Rows, sizes: Ints) -> Ints:
    size_class = np.where(sizes >= 0, size_classes(sizes) + 1, 0)
    keys: Ints = ((lanes << 8 | ops) << 6 | algorithms + 1) << 3 | size_class
    return keys


def split_total_key(key: int) -> tuple[int, int, int, int]:
    """The lane, op, algorithm and size class; the last two may be UNKNOWN."""
    return key >> 17, key >> 9 & 255, (key >> 3 & 63) - 1, (key & 7) - 1
