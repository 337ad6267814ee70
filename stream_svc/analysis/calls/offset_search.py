"""Finds how two ranks' records of one lane fit together, with no sequence number and no common clock.

Members leave a call within microseconds of each other, so the uneven rhythm of the ends is the same on both.
"""

from typing import NamedTuple

import numpy as np

from stream_svc.model.columns import Columns, Floats, Ints, Mask, Rows
from stream_svc.model.ops import IS_POINT_TO_POINT, Op, op_table

# Nodes disagree by seconds, and a device clock drifts by 100 ms an hour either way on top of that.
MAX_SKEW_NS = 600 * 10**9
DRIFT = 70e-6
# How far apart the members' ends of one call may lie, beyond a share of its duration.
END_SPREAD_NS = 500_000

# Each call of the same kind suggests an offset. All are tried on a few calls, and the best on `_PROBES`.
_MAX_CANDIDATES = 8192
_FINALISTS = 24
_PROBES = 48
_PROBED_SPAN_NS = 10 * 10**9
# The misfit is the mean distance between matching ends, as a share of what is allowed.
# One so small that no other offset is worth trying.
_CONVINCING = 0.12

_SIZE_VARIES = op_table(
    Op.ALL_TO_ALL, Op.ALL_TO_ALL_V, Op.ALL_TO_ALL_VC, Op.ALL_GATHER_V, Op.REDUCE_SCATTER_V, Op.BATCH_SEND_RECV
)
_SEEN_FROM_EITHER_SIDE = np.where(IS_POINT_TO_POINT, Op.SEND, np.arange(256))


def kinds_of(ops: Rows, sizes: Ints) -> Ints:
    """What the members' records of a call have in common: the op in the low byte, and the size above it."""
    ops = ops.astype(np.intp)
    kinds: Ints = (np.clip(sizes, 0, 1 << 54) * ~_SIZE_VARIES[ops]) << 8 | _SEEN_FROM_EITHER_SIDE[ops]
    return kinds


def same_kind(first: Ints, second: Ints) -> Mask:
    """A size of 0 fits any."""
    either_unsized = (first < 256) | (second < 256)
    same: Mask = (first == second) | (either_unsized & ((first & 255) == (second & 255)))
    return same


def spread_ns(duration_ns: Ints) -> Ints:
    spread: Ints = END_SPREAD_NS + np.minimum(duration_ns // 64, 20 * END_SPREAD_NS)
    return spread


class OffsetFit(NamedTuple):
    offset_ns: int
    at_ns: int  # the own time at which it holds; clocks drift
    misfit: float


def find_offset(own: Columns, known: Columns, *, final: bool) -> OffsetFit | None:
    """What to add to `own` times to get the `known` ones. Both have `end_ns` and `kind`, in order of end."""
    # The first of `own` may precede what is known, and the last may not be delivered there yet.
    last, overlap = own.size - 1, np.searchsorted(own["end_ns"], known["end_ns"][0] + _PROBED_SPAN_NS)
    fits = []
    for pivot in sorted({0, last // 4, last // 2, last, min(int(overlap), last)}):
        if (fit := _best_fit(own, known, pivot, final)) is not None:
            fits.append(fit)
            if fit.misfit < _CONVINCING:
                break
    if not fits:
        return None
    least = min(fit.misfit for fit in fits)
    # Fitting begins with the first calls, so take the earliest that is about as good as any.
    return next(fit for fit in fits if fit.misfit <= least * 1.3)


def _best_fit(own: Columns, known: Columns, pivot: int, final: bool) -> OffsetFit | None:
    pivot_ns = own["end_ns"][pivot]
    offsets = known["end_ns"][same_kind(known["kind"], own["kind"][pivot])] - pivot_ns
    offsets = offsets[np.argsort(np.abs(offsets), kind="stable")[:_MAX_CANDIDATES]]
    offsets = offsets[np.abs(offsets) <= MAX_SKEW_NS]
    if not len(offsets):
        return None
    first, last = np.searchsorted(own["end_ns"], (pivot_ns - _PROBED_SPAN_NS, pivot_ns + _PROBED_SPAN_NS))
    near = own.take(slice(max(min(first, pivot - 4), 0), max(last, pivot + 5)))
    if len(offsets) > _FINALISTS:
        neighbours = own.take(slice(max(pivot - 16, 0), pivot + 17))
        costs, _, _ = _score(_sample(neighbours, 5), pivot_ns, known, offsets)
        offsets = offsets[np.sort(np.argsort(costs, kind="stable")[:_FINALISTS])]
    costs, compared, agreed = _score(_sample(near, _PROBES), pivot_ns, known, offsets)
    # One call that agrees proves nothing, unless the clocks agree as well.
    enough = np.where(np.abs(offsets) <= 4 * END_SPREAD_NS, 1, 2 if final else 4)
    # Micro-batches repeat, so a few calls that fit loosely may be of another. More will come.
    is_sparse = near["end_ns"][-1] - near["end_ns"][0] > 2 * _PROBED_SPAN_NS
    is_clear = is_sparse | (enough < 4) | (agreed >= 16) | (costs <= 0.4)
    verified = np.flatnonzero((agreed >= enough) & (agreed >= 0.7 * compared) & is_clear)
    if not len(verified):
        return None
    # A job without jitter fits at many shifts, and they are as good as each other: take the smallest.
    best = verified[costs[verified] <= costs[verified].min() * 1.1][0]
    return OffsetFit(int(offsets[best]), int(pivot_ns), float(costs[best]))


def _sample(rows: Columns, count: int) -> Columns:
    return rows if rows.size <= count else rows.take(np.arange(count) * (rows.size - 1) // (count - 1))


def _score(probes: Columns, pivot_ns: int, known: Columns, offsets: Ints) -> tuple[Floats, Ints, Ints]:
    """For each offset: the misfit, the probes that fall within the known calls, and those that agree."""
    ends = known["end_ns"]
    times = probes["end_ns"] + offsets[:, None]
    after = np.minimum(np.searchsorted(ends, times), len(ends) - 1)
    before = np.maximum(after - 1, 0)
    nearest = np.where(np.abs(ends[before] - times) < np.abs(ends[after] - times), before, after)
    allowed = spread_ns(probes["duration_ns"]) + np.abs(probes["end_ns"] - pivot_ns) * DRIFT
    misfit = np.where(
        same_kind(known["kind"][nearest], probes["kind"]), np.abs(ends[nearest] - times) / allowed, 1
    )
    inside = (times >= ends[0] - allowed) & (times <= ends[-1] + allowed)
    compared = inside.sum(axis=1)
    # Every offset starts with two misfits, so that a short overlap cannot win by luck.
    costs = (np.where(inside, np.minimum(misfit, 1), 0).sum(axis=1) + 2) / (compared + 2)
    return costs, compared, (inside & (misfit < 1)).sum(axis=1)
