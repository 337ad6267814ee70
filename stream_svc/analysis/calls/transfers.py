"""How long each lane's calls take without waiting, by op, algorithm and size."""

from collections.abc import Iterator

import numpy as np

from stream_svc.analysis.calls.keys import KeyTable, PackedKey
from stream_svc.analysis.calls.lanes import Lanes
from stream_svc.model.columns import Columns, Floats, Ints, Table
from stream_svc.model.ops import OP_BY_NUMBER, SIZE_CLASSES, Op, bus_factors, size_classes

MAX_KINDS = 1 << 19

# The algorithm and the size class count from 1; 0 is unknown.
KIND_KEY = PackedKey(lane=32, op=8, algorithm=6, size_class=3)

_TOTALS = Table(calls="u8", bytes="f8", transfer_ns="f8", fastest_bytes="u8", fastest_ns="u8")


class Transfers:
    def __init__(self) -> None:
        self._totals = KeyTable(MAX_KINDS, _TOTALS.rows(1))
        self._reported: Floats = np.zeros((2, 0))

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


def as_sums(calls: Columns) -> Columns:
    """Each call as a sum of one. Its `duration_ns` is its members' shortest."""
    times = dict.fromkeys(("transfer_ns", "fastest_ns", "typical_ns"), calls["duration_ns"])
    kept = calls.only("lane", "op", "algorithm", "bytes", "end_ns")
    return Columns(kept, calls=np.ones(calls.size, np.uint32), **times)


def kind_keys(lanes: Ints, calls: Columns) -> Ints:
    size_class = np.where(calls["bytes"] >= 0, size_classes(calls["bytes"]) + 1, 0)
    return KIND_KEY.pack(lane=lanes, op=calls["op"], algorithm=calls["algorithm"] + 1, size_class=size_class)


def describe_kinds(keys: Ints, lanes: Lanes) -> Iterator[tuple[int, Op, int, str | None]]:
    """The group, the op, the algorithm's number or UNKNOWN, and the size class of each."""
    groups = lanes.lanes["group"][KIND_KEY.field(keys, "lane")].tolist()
    fields = (KIND_KEY.field(keys, name).tolist() for name in ("op", "algorithm", "size_class"))
    for group, op, algorithm, size_class in zip(groups, *fields, strict=True):
        yield group, OP_BY_NUMBER[op], algorithm - 1, SIZE_CLASSES[size_class - 1] if size_class else None
