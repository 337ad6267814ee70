"""Finds the boxes that overlap, without comparing every pair.

Boxes are rows of two arrays, `starts` and `ends`, and both bounds are inclusive. They are first cut into
clusters that nothing joins on some axis, which takes a regular tiling apart completely. What is left is
swept along the axis that offers the fewest candidates.
"""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from stream_svc.model.errors import InputError

Integers = NDArray[np.int64]

# Candidate pairs in one sweep: a few seconds of work. Tilings need none; only a contrived graph gets near.
MAX_COMPARISONS = 200_000_000


def overlapping_pairs(starts: Integers, ends: Integers) -> Iterator[tuple[int, int]]:
    """Each overlapping pair once, as (earlier row, later row). Lazy, as there may be n²/2 of them."""
    count, rank = starts.shape
    if count < 2:
        return
    if rank == 0:  # scalars all write the one element
        starts = ends = np.zeros((count, 1), np.int64)
    order, candidates = _plan_sweep(starts, ends)
    starts, ends = starts[order], ends[order]
    active = np.flatnonzero(candidates)
    distance = compared = 0
    while active.size:
        distance += 1
        compared += active.size
        if compared > MAX_COMPARISONS:
            raise InputError(f"{count} pieces are too entangled to compare")
        other = active + distance
        hits = active[_meet(starts[active], ends[active], starts[other], ends[other])]
        for one, two in zip(order[hits].tolist(), order[hits + distance].tolist(), strict=True):
            yield min(one, two), max(one, two)
        active = active[candidates[active] > distance]


def first_pair(starts: Integers, ends: Integers) -> tuple[int, int] | None:
    """The pair met first by one who takes the rows in order and compares each with those before it."""

    def overlap_up_to(row: int) -> bool:
        return next(overlapping_pairs(starts[: row + 1], ends[: row + 1]), None) is not None

    some_pair = next(overlapping_pairs(starts, ends), None)
    if some_pair is None:
        return None
    later = bisect_left(range(some_pair[1]), True, key=overlap_up_to)
    return int(np.argmax(_meet(starts[:later], ends[:later], starts[later], ends[later]))), later


def _meet(
    starts: Integers, ends: Integers, other_starts: Integers, other_ends: Integers
) -> NDArray[np.bool_]:
    return np.asarray(((ends >= other_starts) & (other_ends >= starts)).all(axis=1))


def _plan_sweep(starts: Integers, ends: Integers) -> tuple[Integers, Integers]:
    """An order of the rows, and for each place in it how many of the next rows could overlap that one."""
    count = len(starts)
    # Ranks stand in for coordinates, so that a cluster and a coordinate fit in one sort key.
    axes = [
        np.unique(np.concatenate(bounds), return_inverse=True)[1].reshape(2, count)
        for bounds in zip(starts.T, ends.T, strict=True)
    ]
    cluster = np.zeros(count, np.int64)
    for axis in axes:
        order, low, high = _sort_within(cluster, axis)
        cluster[order] = np.cumsum(np.r_[False, low[1:] > np.maximum.accumulate(high)[:-1]])
    plans = []
    for axis in axes:
        order, low, high = _sort_within(cluster, axis)
        reach = np.searchsorted(low, high, side="right")
        plans.append((order, np.maximum(reach - np.arange(1, count + 1), 0)))
    return min(plans, key=lambda plan: int(plan[1].sum()))


def _sort_within(cluster: Integers, axis: Integers) -> tuple[Integers, Integers, Integers]:
    low, high = axis + cluster * axis.size
    order = np.argsort(low, kind="stable")
    return order, low[order], high[order]
