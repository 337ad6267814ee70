"""Finds how two ranks' records of one lane fit together, with no sequence number and no common clock.

Members leave a call within microseconds of each other, so the uneven rhythm of the ends is the same on both.
"""

import numpy as np

from stream_svc.model.columns import Floats, Ints, Mask, Rows

# Nodes disagree by seconds, and a device clock drifts by 100 ms an hour on top of that.
MAX_SKEW_NS = 600 * 10**9
DRIFT = 50e-6
# How far apart the members' ends of one call may lie, beyond a share of its duration.
END_SPREAD_NS = 500_000

_MAX_CANDIDATES = 8192
_FINALISTS = 24
_PROBES = 48
_PROBED_SPAN_NS = 30 * 10**9


def same_kind(first: Ints, second: Ints) -> Mask:
    """A kind is the op in its low byte and the size above it; a size of 0 fits any."""
    either_unsized = (first < 256) | (second < 256)
    same: Mask = (first == second) | (either_unsized & ((first & 255) == (second & 255)))
    return same


def tolerance_ns(duration_ns: Ints, elapsed_ns: Ints) -> Floats:
    spread: Floats = END_SPREAD_NS + np.minimum(duration_ns * 0.02, 20 * END_SPREAD_NS)
    return spread + np.abs(elapsed_ns) * DRIFT


def find_offset(own: Rows, leader: Rows, *, final: bool) -> int | None:
    """What to add to `own` times to get the leader's. Both have `end_ns` and `kind`, in order of end."""
    # The first of `own` may precede the leader's recording, and the last may not be delivered there yet.
    pivots = np.unique(np.linspace(0, len(own) - 1, 5).astype(int)[[0, 1, 2, 4]])
    fits = [fit for pivot in pivots if (fit := _best_fit(own, leader, int(pivot), final)) is not None]
    if not fits:
        return None
    best = min(cost for cost, _ in fits)
    return min((offset for cost, offset in fits if cost <= best * 1.1), key=abs)


def _best_fit(own: Rows, leader: Rows, pivot: int, final: bool) -> tuple[float, int] | None:
    pivot_ns = own["end_ns"][pivot]
    offsets = leader["end_ns"][same_kind(leader["kind"], own["kind"][pivot])] - pivot_ns
    offsets = offsets[np.argsort(np.abs(offsets), kind="stable")[:_MAX_CANDIDATES]]
    offsets = offsets[np.abs(offsets) <= MAX_SKEW_NS]
    if not len(offsets):
        return None
    first, last = np.searchsorted(own["end_ns"], (pivot_ns - _PROBED_SPAN_NS, pivot_ns + _PROBED_SPAN_NS))
    near = own[max(min(first, pivot - 4), 0) : max(last, pivot + 5)]
    if len(offsets) > _FINALISTS:
        neighbours = own[max(pivot - 16, 0) : pivot + 17]
        costs, _, _ = _score(_spread(neighbours, 5), pivot_ns, leader, offsets)
        offsets = offsets[np.sort(np.argsort(costs, kind="stable")[:_FINALISTS])]
    costs, compared, agreed = _score(_spread(near, _PROBES), pivot_ns, leader, offsets)
    # One call that agrees proves nothing, unless the clocks agree as well.
    enough = np.where(np.abs(offsets) <= 4 * END_SPREAD_NS, 1, 2 if final else 4)
    verified = np.flatnonzero((agreed >= enough) & (agreed >= 0.7 * compared))
    if not len(verified):
        return None
    # A job without jitter fits at many shifts, and they are as good as each other: take the smallest.
    best = verified[costs[verified] <= costs[verified].min() * 1.1][0]
    return float(costs[best]), int(offsets[best])


def _spread(rows: Rows, count: int) -> Rows:
    return rows if len(rows) <= count else rows.take(np.linspace(0, len(rows) - 1, count).astype(int))


def _score(probes: Rows, pivot_ns: int, leader: Rows, offsets: Ints) -> tuple[Floats, Ints, Ints]:
    """For each offset: the misfit, the probes that fall within the leader's calls, and those that agree."""
    ends = np.ascontiguousarray(leader["end_ns"])
    times = probes["end_ns"] + offsets[:, None]
    after = np.minimum(np.searchsorted(ends, times), len(ends) - 1)
    before = np.maximum(after - 1, 0)
    nearest = np.where(np.abs(ends[before] - times) < np.abs(ends[after] - times), before, after)
    allowed = tolerance_ns(probes["duration_ns"], probes["end_ns"] - pivot_ns)
    misfit = np.where(
        same_kind(leader["kind"][nearest], probes["kind"]), np.abs(ends[nearest] - times) / allowed, 1
    )
    inside = (times >= ends[0] - allowed) & (times <= ends[-1] + allowed)
    compared = inside.sum(axis=1)
    # Two imagined misfits keep a short overlap from winning by luck.
    costs = (np.where(inside, np.minimum(misfit, 1), 0).sum(axis=1) + 2) / (compared + 2)
    return costs, compared, (inside & (misfit < 1)).sum(axis=1)
