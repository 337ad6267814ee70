"""Finds the offset from a seat's clock to its lane's, in the cheapest way that works.

The seat may share the clock of a seat that is placed, its rank's clock may be known from other lanes,
and otherwise the offset is searched for. A borrowed offset is only a guess until calls have fitted it.
"""

import numpy as np

from stream_svc.analysis.calls.clocks import Clocks
from stream_svc.analysis.calls.lanes import Lanes, SeatPlacement
from stream_svc.analysis.calls.offset_search import find_offset
from stream_svc.analysis.calls.queues import Queues
from stream_svc.analysis.calls.timeline import LaneTimeline
from stream_svc.model.columns import UNKNOWN, Ints, Mask, ranges

# Live, searches are rationed, so that a large job's first window does not take a minute.
SEARCHES_PER_S = 150
MAX_SEARCHES_AT_ONCE = 600
# Links between clocks are worked out anew this often, as the clocks drift.
CLOCKS_VALID_S = 5.0
# Two seats share a clock when nine in ten of their calls end this close, over so long and so many calls.
SHARED_CLOCK_NS = 100_000
SHARED_CLOCK_SPAN_NS = 2 * 10**9
SHARED_CLOCK_CALLS = 8


class OffsetEstimator:
    def __init__(self, lanes: Lanes, timeline: LaneTimeline, *, live: bool) -> None:
        self._lanes, self._seats, self._timeline, self._live = lanes.lanes, lanes.seats, timeline, live
        self._searches, self._searched_s = 0.0, -np.inf
        self._clocks, self._clocks_s = Clocks(), -np.inf

    def place(self, queues: Queues, now_s: float, *, final: bool) -> bool:
        """Says whether any seat has been given an offset."""
        seats, due = self._seats, queues.filled()
        # A search that failed is repeated once either side has grown.
        evidence = queues.lengths(due) + self._lanes["next_seq"][queues.lane[due]]
        is_due = final | (evidence >= seats["retry_at"][queues.seat[due]])
        due = due[is_due & (seats["placement"][queues.seat[due]] == SeatPlacement.NONE)]
        if not len(due):
            return False
        self._renew(now_s)
        references = self._lanes["reference"][queues.lane[due]]
        shared = self._shares_clock(queues, due, seats["offset_ns"][references])
        for seat, reference in zip(queues.seat[due[shared]], references[shared], strict=True):
            self._set(seat, reference, int(seats["offset_ns"][reference]), SeatPlacement.SURE)
        # Long records of collectives give the surest offsets, and the others can then borrow them.
        others = due[~shared]
        is_of_sends = self._lanes["source"][queues.lane[others]] >= 0
        for queue in others[np.lexsort((-queues.lengths(others), is_of_sends))].tolist():
            self._borrow_or_search(queues, queue, final)
        return bool(np.any(seats["placement"][queues.seat[due]] != SeatPlacement.NONE))

    def _renew(self, now_s: float) -> None:
        earned = self._searches + abs(now_s - self._searched_s) * SEARCHES_PER_S
        self._searches, self._searched_s = min(earned, MAX_SEARCHES_AT_ONCE), now_s
        if self._live and abs(now_s - self._clocks_s) < CLOCKS_VALID_S:
            return
        seats = self._seats.values
        seats = seats[(seats["placement"] == SeatPlacement.SURE) & (self._lanes["source"][seats["lane"]] < 0)]
        references = self._seats.values[self._lanes["reference"][seats["lane"]]]
        offsets = seats["offset_ns"] - references["offset_ns"]
        self._clocks, self._clocks_s = Clocks.of(seats["rank"], references["rank"], offsets), now_s

    def _shares_clock(self, queues: Queues, due: Ints, offsets: Ints) -> Mask:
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

    def _borrow_or_search(self, queues: Queues, queue: int, final: bool) -> None:
        seats, seat, lane = self._seats, queues.seat[queue], queues.lane[queue]
        reference = self._lanes["reference"][lane]
        between = self._clocks.between(int(seats["rank"][seat]), int(seats["rank"][reference]))
        if between is not None and not seats["misplaced"][seat]:
            self._set(seat, reference, between + int(seats["offset_ns"][reference]), SeatPlacement.GUESSED)
            return
        if self._live and self._searches < 1:
            return
        self._searches -= 1
        own = queues.calls.take(slice(queues.head[queue], queues.stop[queue]))
        known = self._timeline.calls.take(slice(*self._timeline.bounds(lane)))
        if (fit := find_offset(own, known, final=final)) is not None:
            self._set(seat, reference, fit.offset_ns, SeatPlacement.SURE)
            seats["matched_ns"][seat] = fit.at_ns
        else:
            growth = min((len(own) + len(known)) // 4, 4096) + 1
            seats["retry_at"][seat] = len(own) + self._lanes["next_seq"][lane] + growth
            seats["misplaced"][seat] = False

    def _set(self, seat: int, reference: int, offset_ns: int, placement: SeatPlacement) -> None:
        seats = self._seats
        # Only absurd times in the input take it out of range.
        seats["offset_ns"][seat] = offset_ns = min(max(offset_ns, -(2**61)), 2**61)
        seats["placement"][seat], seats["matched_ns"][seat], seats["retry_at"][seat] = placement, UNKNOWN, 0
        if placement == SeatPlacement.SURE and self._lanes["source"][seats["lane"][seat]] < 0:
            between = offset_ns - int(seats["offset_ns"][reference])
            self._clocks.link(int(seats["rank"][seat]), int(seats["rank"][reference]), between)
