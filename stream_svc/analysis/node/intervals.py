import numpy as np

from stream_svc.model.columns import Ints


class Intervals:
    """The union of spans of time."""

    def __init__(self, starts: Ints, ends: Ints) -> None:
        if np.any(starts[1:] < starts[:-1]):
            order = np.argsort(starts, kind="stable")
            starts, ends = starts[order], ends[order]
        reach = np.maximum.accumulate(ends)
        opens = np.ones(len(starts), bool)
        opens[1:] = starts[1:] > reach[:-1]
        self.starts: Ints = starts[opens]
        self.ends: Ints = reach[np.roll(opens, -1)]
        self._total = np.concatenate(([0], np.cumsum(self.ends - self.starts)))

    def __len__(self) -> int:
        return len(self.starts)

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals(np.concatenate((self.starts, other.starts)), np.concatenate((self.ends, other.ends)))

    def within(self, starts: Ints, ends: Ints) -> Ints:
        """The time covered inside each of the given spans."""
        return self._until(ends) - self._until(starts)

    def gaps_ended_by(self, times: Ints) -> "Intervals":
        """`times` is sorted, and each lies in an interval."""
        at = np.searchsorted(self.starts, times, side="right") - 1
        at = at[(at > 0) & (self.starts[at] == times)]
        return Intervals(self.ends[at - 1], self.starts[at])

    def _until(self, times: Ints) -> Ints:
        if not len(self):
            return np.zeros(len(times), np.int64)
        begun = np.searchsorted(self.starts, times, side="right")
        still_to_run = np.where(begun > 0, np.maximum(self.ends[begun - 1] - times, 0), 0)
        covered: Ints = self._total[begun] - still_to_run
        return covered
