"""Finds the offset from an endpoint's clock to its lane's, in the cheapest way that works.

The endpoint may share the clock of one whose offset is known, or other lanes may have shown its rank's
clock. Otherwise the offset is searched for. A borrowed offset is a guess until calls have fitted it.
"""

import numpy as np

from stream_svc.analysis.calls.clocks import Clocks
from stream_svc.analysis.calls.lanes import Lanes, OffsetState
from stream_svc.analysis.calls.offset_search import find_offset
from stream_svc.analysis.calls.queues import CallQueues
from stream_svc.analysis.calls.timeline import LaneTimeline
from stream_svc.model.columns import UNKNOWN, Ints, Mask, ranges

# Live, searches are rationed, so that a large job's first window does not take a minute.
SEARCHES_PER_S = 150
MAX_SEARCHES_AT_ONCE = 600
# Links between clocks are worked out anew this often, as the clocks drift.
CLOCKS_VALID_S = 5.0
# Two endpoints share a clock when nine in ten of their calls end this close, over so long and so many calls.
SHARED_CLOCK_NS = 100_000
SHARED_CLOCK_SPAN_NS = 2 * 10**9
SHARED_CLOCK_CALLS = 8


class OffsetEstimator:
    def __init__(self, lanes: Lanes, timeline: LaneTimeline, *, live: bool) -> None:
        self._lanes, self._endpoints = lanes.lanes, lanes.endpoints
        self._timeline, self._live = timeline, live
        self._searches, self._searched_s = 0.0, -np.inf
        self._clocks, self._clocks_s = Clocks(), -np.inf

    def estimate(self, queues: CallQueues, now_s: float, *, final: bool) -> bool:
        """Says whether any endpoint has been given an offset."""
        endpoints, due = self._endpoints, queues.filled()
        # A search that failed is repeated once either side has grown.
        evidence = queues.lengths(due) + self._lanes["next_seq"][queues.lane[due]]
        is_due = final | (evidence >= endpoints["retry_at"][queues.endpoint[due]])
        due = due[is_due & (endpoints["state"][queues.endpoint[due]] == OffsetState.NONE)]
        if not len(due):
            return False
        self._renew(now_s)
        references = self._lanes["reference"][queues.lane[due]]
        shared = self._shares_clock(queues, due, endpoints["offset_ns"][references])
        for endpoint, reference in zip(queues.endpoint[due[shared]], references[shared], strict=True):
            self._set(endpoint, reference, int(endpoints["offset_ns"][reference]), OffsetState.SURE)
        # Long records of collectives give the surest offsets, and the others can then borrow them.
        others = due[~shared]
        is_of_sends = self._lanes["source"][queues.lane[others]] >= 0
        for queue in others[np.lexsort((-queues.lengths(others), is_of_sends))].tolist():
            self._borrow_or_search(queues, queue, final)
        return bool(np.any(endpoints["state"][queues.endpoint[due]] != OffsetState.NONE))

    def _renew(self, now_s: float) -> None:
        earned = self._searches + abs(now_s - self._searched_s) * SEARCHES_PER_S
        self._searches, self._searched_s = min(earned, MAX_SEARCHES_AT_ONCE), now_s
        if self._live and abs(now_s - self._clocks_s) < CLOCKS_VALID_S:
            return
        rows = self._endpoints.values
        rows = rows[(rows["state"] == OffsetState.SURE) & (self._lanes["source"][rows["lane"]] < 0)]
        references = self._endpoints.values[self._lanes["reference"][rows["lane"]]]
        offsets = rows["offset_ns"] - references["offset_ns"]
        self._clocks, self._clocks_s = Clocks.of(rows["rank"], references["rank"], offsets), now_s

    def _shares_clock(self, queues: CallQueues, due: Ints, offsets: Ints) -> Mask:
        first_ns, last_ns = self._timeline.span_ns(queues.lane[due])
        skipped = queues.count_until(due, first_ns - offsets - SHARED_CLOCK_NS)
        since_ns = np.maximum(first_ns - offsets, queues.end_ns(due))
        enough = np.maximum(
            queues.count_until(due, since_ns + SHARED_CLOCK_SPAN_NS), skipped + 2 * SHARED_CLOCK_CALLS
        )
        lengths = np.minimum(enough, queues.count_until(due, last_ns - offsets + SHARED_CLOCK_NS)) - skipped
        lengths = np.where(lengths >= SHARED_CLOCK_CALLS, lengths, 0)
        rows = ranges(queues.head[due] + skipped, lengths)
        ends = queues.calls["end_ns"][rows]
        _, residual = self._timeline.nearest(
            queues.lane[due], lengths, ends + np.repeat(offsets, lengths), queues.calls["kind"][rows]
        )
        # Where calls are dense, any time is close to one of them.
        close = np.abs(residual) <= np.minimum(SHARED_CLOCK_NS, np.abs(np.diff(ends, prepend=0)) // 8)
        agreed = np.bincount(np.repeat(np.arange(len(due)), lengths), close, len(due))
        shared: Mask = (lengths > 0) & (agreed >= 0.9 * lengths)
        return shared

    def _borrow_or_search(self, queues: CallQueues, queue: int, final: bool) -> None:
        table, endpoint, lane = self._endpoints, queues.endpoint[queue], queues.lane[queue]
        reference = self._lanes["reference"][lane]
        between = self._clocks.between(int(table["rank"][endpoint]), int(table["rank"][reference]))
        if between is not None and not table["failed"][endpoint]:
            self._set(endpoint, reference, between + int(table["offset_ns"][reference]), OffsetState.GUESSED)
            return
        if self._live and self._searches < 1:
            return
        self._searches -= 1
        own = queues.calls.take(slice(queues.head[queue], queues.stop[queue]))
        known = self._timeline.calls.take(slice(*self._timeline.bounds(lane)))
        if (fit := find_offset(own, known, final=final)) is not None:
            self._set(endpoint, reference, fit.offset_ns, OffsetState.SURE)
            table["matched_ns"][endpoint] = fit.at_ns
        else:
            growth = min((own.size + known.size) // 4, 4096) + 1
            table["retry_at"][endpoint] = own.size + self._lanes["next_seq"][lane] + growth
            table["failed"][endpoint] = False

    def _set(self, endpoint: int, reference: int, offset_ns: int, state: OffsetState) -> None:
        table = self._endpoints
        # Only absurd times in the input take it out of range.
        table["offset_ns"][endpoint] = offset_ns = min(max(offset_ns, -(2**61)), 2**61)
        table["state"][endpoint], table["matched_ns"][endpoint], table["retry_at"][endpoint] = (
            state,
            UNKNOWN,
            0,
        )
        if state == OffsetState.SURE and self._lanes["source"][table["lane"][endpoint]] < 0:
            between = offset_ns - int(table["offset_ns"][reference])
            self._clocks.link(int(table["rank"][endpoint]), int(table["rank"][reference]), between)
