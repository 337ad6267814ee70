"""For each lane, the calls known so far: when each ended on the lane's clock, and the number it was given."""

import numpy as np

from stream_svc.analysis.calls.lanes import MAX_LANES
from stream_svc.analysis.calls.offset_search import same_kind
from stream_svc.model.arrays import stable_sort
from stream_svc.model.columns import Columns, Ints, Mask, Table

# Calls that wait for the other members' records: 35 MiB.
MAX_CALLS = 1_000_000
# So many of its last calls stay however old, so that a lane of rare calls can be aligned too.
ALWAYS_KEPT = 8
# The distance to the nearest call of the same kind, where there is none.
FAR_NS = 1 << 60


class LaneTimeline:
    def __init__(self) -> None:
        self._set(Table(lane="i8", end_ns="i8", kind="i8", seq="i8", arrived_s="f8").columns())

    def _set(self, calls: Columns) -> None:
        self.calls = calls
        self._index: tuple[Ints, Ints] | None = None

    def extend(self, calls: Columns) -> None:
        """Each call must be later than those that its lane has."""
        calls = self.calls.plus(calls)
        self._set(calls.take(stable_sort(calls["lane"], MAX_LANES.bit_length())[1]))

    def keep(self, wanted: Mask) -> None:
        if np.count_nonzero(wanted) > MAX_CALLS:
            wanted = wanted & (self.calls["end_ns"] > np.sort(self.calls["end_ns"][wanted])[-MAX_CALLS - 1])
        lanes, is_recent = self.calls["lane"], np.ones(len(wanted), bool)
        is_recent[:-ALWAYS_KEPT] = lanes[:-ALWAYS_KEPT] != lanes[ALWAYS_KEPT:]
        self._set(self.calls.where(wanted | is_recent))

    def clear(self, lanes: Ints) -> None:
        self._set(self.calls.where(~np.isin(self.calls["lane"], lanes)))

    def bounds(self, lanes: Ints) -> tuple[Ints, Ints]:
        """Where each lane's calls begin and end in `calls`."""
        own = self.calls["lane"]
        return np.searchsorted(own, lanes), np.searchsorted(own, lanes, "right")

    def span_ns(self, lanes: Ints) -> tuple[Ints, Ints]:
        """The ends of each lane's first and last call. The lanes must have calls."""
        first, stop = self.bounds(lanes)
        return self.calls["end_ns"][first], self.calls["end_ns"][stop - 1]

    def nearest(self, lanes: Ints, lengths: Ints, times: Ints, kinds: Ints) -> tuple[Ints, Ints]:
        """For `lengths[i]` calls in each of `lanes`: the closest of their kind, and how much later it is."""
        ends = self.calls["end_ns"]
        axis, shifts = self._one_axis()
        first, stop = self.bounds(lanes)
        after = np.searchsorted(axis, times + np.repeat(shifts[first], lengths))
        lowest, highest = np.repeat(first, lengths), np.repeat(stop - 1, lengths)
        after = np.minimum(np.maximum(after, lowest), highest)
        before = np.maximum(after - 1, lowest)
        best = np.where(times - ends[before] < ends[after] - times, before, after)
        residual = ends[best] - times
        unlike = np.flatnonzero(self.calls["kind"][best] != kinds)
        if len(unlike):
            around = np.clip(after[unlike] + np.arange(-2, 2)[:, None], lowest[unlike], highest[unlike])
            alike = same_kind(self.calls["kind"][around], kinds[unlike])
            residuals = np.where(alike, ends[around] - times[unlike], FAR_NS)
            chosen = np.abs(residuals).argmin(axis=0), np.arange(len(unlike))
            best[unlike], residual[unlike] = around[chosen], residuals[chosen]
        return best, residual

    def _one_axis(self) -> tuple[Ints, Ints]:
        """The lanes laid end to end, so that one search serves them all, and what that adds to each time."""
        if self._index is None:
            ends = self.calls["end_ns"]
            gaps = np.diff(ends, prepend=ends[:1])
            axis = np.cumsum(np.where(np.diff(self.calls["lane"], prepend=-1) == 0, gaps, 1))
            self._index = axis, axis - ends
        return self._index
