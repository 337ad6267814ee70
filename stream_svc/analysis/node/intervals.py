import numpy as np

from stream_svc.model.arrays import MIN_TIME
from stream_svc.model.columns import Ints


class Intervals:
    """The union of spans of time."""

    def __init__(self, starts: Ints, ends: Ints) -> None:
        if np.count_nonzero(starts[1:] < starts[:-1]):
            order = starts.argsort(kind="stable")
            starts, ends = starts.take(order), ends.take(order)
        if np.count_nonzero(ends[1:] < ends[:-1]):
            ends = np.maximum.accumulate(ends)
        is_edge = np.ones(len(starts) + 1, bool)
        is_edge[1:-1] = starts[1:] > ends[:-1]
        if np.count_nonzero(is_edge) <= len(starts):
            edges = is_edge.nonzero()[0]
            starts, ends = starts.take(edges[:-1]), ends.take(edges[1:] - 1)
        self.starts, self.ends = starts, ends
        self._total = np.zeros(len(starts) + 1, np.int64)
        (ends - starts).cumsum(out=self._total[1:])

    def __len__(self) -> int:
        return len(self.starts)

    def within(self, starts: Ints, ends: Ints) -> Ints:
        """The time covered inside each of the given spans."""
        if not len(self):
            return np.zeros(len(starts), np.int64)
        covered = self.until(np.concatenate((starts, ends)))
        return covered[len(starts) :] - covered[: len(starts)]

    def until(self, times: Ints) -> Ints:
        """The time covered before each of these."""
        if not len(self):
            return np.zeros(len(times), np.int64)
        begun = self.starts.searchsorted(times, "right")
        still_to_run = np.where(begun, np.maximum(self.ends.take(begun - 1) - times, 0), 0)
        covered: Ints = self._total.take(begun) - still_to_run
        return covered

    def shared_within(self, other: "Intervals", starts: Ints, ends: Ints) -> Ints:
        """The time covered by both inside each span. It is quick where `other` is the longer."""
        if not (len(self) and len(other)):
            return np.zeros(len(starts), np.int64)
        before, times = other.until(self.starts), np.concatenate((starts, ends))
        shared = other.until(self.ends) - before
        earlier = shared.cumsum() - shared
        latest = np.maximum(self.starts.searchsorted(times, "right") - 1, 0)
        part = np.maximum(other.until(times) - before[latest], 0)
        covered: Ints = earlier[latest] + np.minimum(part, shared[latest])
        return covered[len(starts) :] - covered[: len(starts)]

    def gaps_before(self, other: "Intervals") -> "Intervals":
        """The gaps in the union of both that one of these ends."""
        reach = np.full(len(self), MIN_TIME)
        reach[1:] = self.ends[:-1]
        if len(other):
            begun = other.starts.searchsorted(self.starts)
            reach = np.maximum(reach, np.where(begun, other.ends.take(begun - 1), MIN_TIME))
        gaps = ((reach < self.starts) & (reach != MIN_TIME)).nonzero()[0]
        return Intervals(reach.take(gaps), self.starts.take(gaps))
