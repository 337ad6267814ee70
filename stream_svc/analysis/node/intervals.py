import numpy as np

from stream_svc.model.arrays import MIN_TIME
from stream_svc.model.columns import Ints

_NEVER = np.array([MIN_TIME])


class Intervals:
    """The union of spans of time."""

    def __init__(self, starts: Ints, ends: Ints) -> None:
        if np.count_nonzero(starts[1:] < starts[:-1]):
            order = starts.argsort(kind="stable")
            starts, ends = starts.take(order), ends.take(order)
        if np.count_nonzero(ends[1:] < ends[:-1]):
            ends = np.maximum.accumulate(ends)
        are_apart = starts[1:] > ends[:-1]
        if np.count_nonzero(are_apart) < len(are_apart):
            edges = np.concatenate(([True], are_apart, [True])).nonzero()[0]
            starts, ends = starts.take(edges[:-1]), ends.take(edges[1:] - 1)
        # By the number of intervals that have begun: where the last of them ends, and their time together.
        self._reach = np.concatenate((_NEVER, ends))
        self.starts, self.ends = starts, self._reach[1:]
        self._total = np.zeros(len(starts) + 1, np.int64)
        np.add.accumulate(ends - starts, out=self._total[1:])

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
        begun = self.starts.searchsorted(times, "right")
        still_to_run = np.maximum(self._reach.take(begun), times) - times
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
        reach = np.maximum(self._reach[:-1], other._reach.take(other.starts.searchsorted(self.starts)))
        gaps = ((reach < self.starts) & (reach != MIN_TIME)).nonzero()[0]
        return Intervals(reach.take(gaps), self.starts.take(gaps))
