"""How long each lane's calls take without waiting, by op, algorithm and size."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stream_svc.analysis.calls.keys import KeyTable, PackedKey
from stream_svc.analysis.calls.lanes import Lanes
from stream_svc.analysis.validation import MAX_TIME_NS
from stream_svc.model.columns import Columns, Floats, Ints, Table, run_starts
from stream_svc.model.ops import OP_BY_NUMBER, SIZE_CLASSES, Op, bus_factors, size_classes

MAX_KINDS = 1 << 19
# Periods of about a step that are remembered for each kind of call.
PERIODS = 16

# The algorithm and the size class count from 1; 0 is unknown.
KIND_KEY = PackedKey(lane=32, op=8, algorithm=6, size_class=3)
_RECENT_KEY = PackedKey(lane=32, op=8, size_step=8)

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
        self._totals = KeyTable(MAX_KINDS, _TOTALS.rows(1))
        self._reported: Floats = np.zeros((2, 0))
        self._recent = KeyTable(MAX_KINDS // 4, np.zeros(1, _RECENT))
        self._period_ns = 0

    def add_totals(self, sums: Columns) -> None:
        """`sums` has a lane for each row, and the columns of `SETTLED_CALLS`."""
        sums, totals = sums.where((sums["bytes"] >= 0) & (sums["fastest_ns"] > 0)), self._totals
        rows = totals.numbers(kind_keys(sums["lane"], sums))
        sums, rows = sums.where(rows >= 0), rows[rows >= 0]
        sizes, fastest_ns = sums["bytes"], sums["fastest_ns"]
        totals["calls"][:] += np.bincount(rows, sums["calls"], len(totals)).astype(np.uint64)
        totals["bytes"][:] += np.bincount(rows, sizes.astype(float) * sums["calls"], len(totals))
        totals["transfer_ns"][:] += np.bincount(rows, sums["transfer_ns"], len(totals))
        speed = sizes / fastest_ns
        best = totals["fastest_bytes"] / np.maximum(totals["fastest_ns"], 1)
        np.maximum.at(best, rows, speed)
        fastest = speed >= best[rows]
        totals["fastest_bytes"][rows[fastest]] = sizes[fastest]
        totals["fastest_ns"][rows[fastest]] = fastest_ns[fastest]

    def totals_of(self, keys: Ints) -> list[tuple[int, float, float, int, int]]:
        """Calls, bytes, ns, and the fastest call's bytes and ns; zeros where none was lined up."""
        return list(np.append(self._totals.values, _TOTALS.rows(1))[self._totals.find(keys)].tolist())

    def take_added(self, lanes: Lanes) -> tuple[Ints, Floats, Floats]:
        """The kinds that have had calls since the last time, and those calls' bus bytes and ns."""
        current = np.stack((self._totals["bytes"], self._totals["transfer_ns"]))
        added = current.copy()
        added[:, : self._reported.shape[1]] -= self._reported
        self._reported = current
        keys, (sizes, times_ns) = self._totals.keys[added[1] > 0], added[:, added[1] > 0]
        lane = lanes.lanes.values[KIND_KEY.field(keys, "lane")]
        members = np.maximum(lane["size"], lane["endpoints"]).astype(np.int64)
        return keys, sizes * bus_factors(KIND_KEY.field(keys, "op"), members), times_ns

    def add_recent(self, whole: Columns, step_ns: float | None) -> None:
        """Only calls with every member: without the last to come, the shortest duration holds waiting."""
        step_ns = step_ns or self._period_ns or 1e9
        if not self._period_ns / 4 < step_ns < self._period_ns * 4:
            self._period_ns = min(max(int(step_ns), 10**6), MAX_TIME_NS)
            self._recent.values[:] = 0
        whole = whole.where(whole["typical_ns"] > 0)
        size = np.maximum(whole["bytes"], 1)
        if not whole.size:
            return
        # Like calls come in runs, which are added up first.
        calls, periods = whole["calls"].astype(float), whole["end_ns"] // self._period_ns
        firsts = run_starts(whole["lane"], whole["op"], size, periods)
        sums = Columns(
            calls=np.add.reduceat(calls, firsts),
            log_cost=np.add.reduceat(calls * np.log(whole["typical_ns"] / size), firsts),
            ns=np.add.reduceat(whole["transfer_ns"].astype(float), firsts),
        )
        kinds = {
            "lane": whole["lane"][firsts],
            "op": whole["op"][firsts],
            "size_step": size_steps(size[firsts]),
        }
        rows = self._recent.numbers(_RECENT_KEY.pack(**kinds))
        rows, periods, sums = rows[rows >= 0], periods[firsts][rows >= 0], sums.where(rows >= 0)
        cells, recent = (rows, periods % PERIODS), self._recent
        before = recent["period"][cells]
        np.maximum.at(recent["period"], cells, periods)
        renewed = recent["period"][cells] != before
        current = recent["period"][cells] == periods
        for name, values in sums.items():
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
        lane, op, size_step = (_RECENT_KEY.field(keys, name) for name in ("lane", "op", "size_step"))
        return RecentTransfers(lane, op, size_step, cost, time_ns, self._period_ns)


def as_sums(calls: Columns) -> Columns:
    """Each call as a sum of one. Its `duration_ns` is its members' shortest."""
    times = dict.fromkeys(("transfer_ns", "fastest_ns", "typical_ns"), calls["duration_ns"])
    kept = calls.only("lane", "op", "algorithm", "bytes", "end_ns")
    return Columns(kept, calls=np.ones(calls.size, np.uint32), **times)


def size_steps(sizes: Ints) -> Ints:
    return np.round(2 * np.log2(np.maximum(sizes, 1))).astype(np.int64)


def kind_keys(lanes: Ints, calls: Columns) -> Ints:
    size_class = np.where(calls["bytes"] >= 0, size_classes(calls["bytes"]) + 1, 0)
    return KIND_KEY.pack(lane=lanes, op=calls["op"], algorithm=calls["algorithm"] + 1, size_class=size_class)


def describe_kinds(keys: Ints, lanes: Lanes) -> Iterator[tuple[int, Op, int, str | None]]:
    """The group, the op, the algorithm's number or UNKNOWN, and the size class of each."""
    groups = lanes.lanes["group"][KIND_KEY.field(keys, "lane")].tolist()
    fields = (KIND_KEY.field(keys, name).tolist() for name in ("op", "algorithm", "size_class"))
    for group, op, algorithm, size_class in zip(groups, *fields, strict=True):
        yield group, OP_BY_NUMBER[op], algorithm - 1, SIZE_CLASSES[size_class - 1] if size_class else None
