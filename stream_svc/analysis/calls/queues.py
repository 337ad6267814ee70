"""Calls without a number, as a queue for each endpoint."""

import numpy as np

from stream_svc.analysis.calls.lanes import MAX_ENDPOINTS
from stream_svc.model.arrays import stable_sort
from stream_svc.model.columns import Columns, Ints, ranges, run_lengths, run_starts


class CallQueues:
    """Queue `i` belongs to `endpoint[i]` in `lane[i]`. It holds `calls` from `head[i]` up to `stop[i]`."""

    def __init__(self, calls: Columns) -> None:
        _, order = stable_sort(calls["endpoint"], MAX_ENDPOINTS.bit_length())
        if np.any((np.diff(calls["end_ns"][order]) < 0) & (np.diff(calls["endpoint"][order]) == 0)):
            order = np.lexsort((calls["end_ns"], calls["endpoint"]))
        self.calls = calls.take(order)
        self.head = run_starts(self.calls["endpoint"])
        self.stop = self.head + run_lengths(self.head, calls.size)
        self.endpoint, self.lane = self.calls["endpoint"][self.head], self.calls["lane"][self.head]

    def filled(self) -> Ints:
        return np.flatnonzero(self.head < self.stop)

    def lengths(self, queues: Ints) -> Ints:
        return self.stop[queues] - self.head[queues]

    def rows(self, queues: Ints) -> Ints:
        return ranges(self.head[queues], self.lengths(queues))

    def end_ns(self, queues: Ints, place: int = 0) -> Ints:
        """Of the call at a place in each queue, or of its last if it is shorter."""
        return self.calls["end_ns"][np.minimum(self.head[queues] + place, self.stop[queues] - 1)]

    def count_until(self, queues: Ints, until_ns: Ints) -> Ints:
        """How many calls of each queue end by its time: a binary search in all of them at once."""
        ends, low, high = self.calls["end_ns"], self.head[queues], self.stop[queues]
        low = np.where(ends[high - 1] <= until_ns, high, low)
        high = np.where(self.end_ns(queues) > until_ns, low, high)
        while len(undecided := np.flatnonzero(low < high)):
            middle = (low[undecided] + high[undecided]) // 2
            within = ends[middle] <= until_ns[undecided]
            low[undecided[within]], high[undecided[~within]] = middle[within] + 1, middle[~within]
        return low - self.head[queues]


def best_of_each(lanes: Ints, merits: Ints) -> Ints:
    """For each distinct lane, the place of its greatest merit."""
    order = np.lexsort((-merits, lanes))
    return order[run_starts(lanes[order])]
