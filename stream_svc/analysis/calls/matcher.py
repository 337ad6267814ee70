"""Numbers the calls of seats that have an offset, follows their clocks' drift, and notices a wrong offset."""

import numpy as np

from stream_svc.analysis.calls.lanes import Lanes, SeatPlacement
from stream_svc.analysis.calls.offset_search import DRIFT, END_SPREAD_NS, spread_ns
from stream_svc.analysis.calls.queues import Queues
from stream_svc.analysis.calls.timeline import LaneTimeline
from stream_svc.model.columns import Ints, Mask, ranges, run_starts

# Offsets are renewed after this much data, well before drift outgrows the distance between calls.
SLICE_NS = 6 * 10**9
# But a slice has so many calls at least, so that a sparse lane's fit can be judged.
SLICE_CALLS = 8
# The share of calls that must fit. The ends of a send and its receive agree less often than others.
NEEDED_SHARE, NEEDED_SHARE_OF_SENDS = 0.5, 0.2
# Fewer calls than this may miss by chance, so the seat keeps them until it has more.
CALLS_TO_FAIL = 4
# Once the offset is right, a call that ended this many spreads off is still the same call.
_LOOSE_FIT = 4


class CallMatcher:
    def __init__(self, lanes: Lanes, timeline: LaneTimeline) -> None:
        self._lanes, self._seats, self._timeline = lanes.lanes, lanes.seats, timeline

    def fit(self, queues: Queues, *, final: bool) -> None:
        """Take from the queues all that the timelines have reached, a slice of time at once."""
        active = queues.filled()
        active = active[self._seats["placement"][queues.seat[active]] != SeatPlacement.NONE]
        while len(active):
            _, last_ns = self._timeline.span_ns(queues.lane[active])
            reach_ns = last_ns - self._seats["offset_ns"][queues.seat[active]] + 2 * END_SPREAD_NS
            slice_ns = np.maximum(queues.end_ns(active) + SLICE_NS, queues.end_ns(active, SLICE_CALLS - 1))
            lengths = queues.count_until(active, np.minimum(reach_ns, slice_ns))
            goes_on = (reach_ns > slice_ns)[lengths > 0]
            active, lengths = active[lengths > 0], lengths[lengths > 0]
            if len(active):
                taken = self._fit_slice(queues, active, lengths, final | goes_on)
                queues.head[active] += taken
                active = active[goes_on & (taken > 0) & (queues.lengths(active) > 0)]

    def _fit_slice(self, queues: Queues, active: Ints, lengths: Ints, must_decide: Mask) -> Ints:
        """How many calls of each queue are dealt with: numbered, or found to have no counterpart."""
        seats, seat, lanes = self._seats, queues.seat[active], queues.lane[active]
        rows, firsts = ranges(queues.head[active], lengths), np.cumsum(lengths) - lengths
        ends = queues.calls["end_ns"][rows]
        times = ends + np.repeat(seats["offset_ns"][seat], lengths)
        at, residual = self._timeline.nearest(lanes, lengths, times, queues.calls["kind"][rows])
        since_ns = np.where(seats["matched_ns"][seat] > 0, seats["matched_ns"][seat], ends[firsts])
        drift = np.abs(ends - np.repeat(since_ns, lengths)) * DRIFT
        spread, distance = spread_ns(queues.calls["duration_ns"][rows]), np.abs(residual) - drift
        close = distance <= spread
        if drift.max() > 2 * END_SPREAD_NS:
            # After a long pause any neighbour is within the drift, so the rhythm must agree too.
            close &= _steady(residual, ends, spread, firsts) | (drift <= spread)

        first_ns, last_ns = self._timeline.span_ns(lanes)
        early = queues.count_until(active, first_ns - seats["offset_ns"][seat] - 2 * END_SPREAD_NS)
        within = np.minimum(queues.count_until(active, last_ns - seats["offset_ns"][seat]), lengths)
        agreed = np.add.reduceat(close, firsts, dtype=np.int64)
        # An offset that was searched for after a failure may hold only later, as when a clock was set.
        skips = (seats["misplaced"][seat] == 1) & (within == lengths) & (queues.lengths(active) > lengths)
        skips &= ends[firsts + lengths - 1] < seats["matched_ns"][seat]
        holds = self._judge(seat, lanes, np.maximum(within - early, 0), agreed, must_decide, skips)

        seqs = self._timeline.calls["seq"][at]
        fits = (distance <= _LOOSE_FIT * spread) & np.repeat(holds, lengths)
        fits &= seqs > np.repeat(seats["matched_seq"][seat], lengths)
        chosen = _closest_of_rivals(np.flatnonzero(fits), at, residual, queues.calls["seat"][rows])
        queues.calls["seq"][rows[chosen]] = seqs[chosen]

        bounds = np.searchsorted(chosen, (firsts, firsts + lengths))
        matched = bounds[1] > bounds[0]
        last = chosen[bounds[1][matched] - 1]
        seats["matched_ns"][seat[matched]], seats["matched_seq"][seat[matched]] = ends[last], seqs[last]
        sure = chosen[close[chosen]]
        queue_of = np.repeat(np.arange(len(seat)), np.diff(np.searchsorted(sure, firsts), append=len(sure)))
        sums, counts = (np.bincount(queue_of, weights, len(seat)) for weights in (residual[sure], None))
        seats["offset_ns"][seat] += (sums // np.maximum(counts, 1)).astype(np.int64)
        # What lies past the timeline's end and fits nothing is a new call, and stays in the queue.
        within[matched] = np.maximum(within[matched], last - firsts[matched] + 1)
        return np.where(holds | skips, within, 0)

    def _judge(
        self, seat: Ints, lanes: Ints, judged: Ints, agreed: Ints, must_decide: Mask, spared: Mask
    ) -> Mask:
        """Whose offsets hold. One that clearly does not is taken away."""
        needed = np.where(self._lanes["source"][lanes] >= 0, NEEDED_SHARE_OF_SENDS, NEEDED_SHARE)
        holds: Mask = agreed >= needed * judged
        failed, proven = (
            seat[~holds & ~spared & (must_decide | (judged >= CALLS_TO_FAIL))],
            seat[holds & (agreed > 0)],
        )
        self._seats["placement"][failed], self._seats["misplaced"][failed] = SeatPlacement.NONE, True
        self._seats["placement"][proven], self._seats["misplaced"][proven] = SeatPlacement.SURE, False
        return holds


def _steady(residual: Ints, ends: Ints, spread: Ints, firsts: Ints) -> Mask:
    """Whether each call is as far from its counterpart as the call before it was."""
    steady = np.abs(np.diff(residual, prepend=0)) <= spread + np.abs(np.diff(ends, prepend=0)) * DRIFT
    steady[firsts] = True
    return steady


def _closest_of_rivals(fitting: Ints, at: Ints, residual: Ints, seats: Ints) -> Ints:
    """Of a seat's calls that fit the same call of the timeline, only the closest is it."""
    firsts = run_starts(at[fitting], seats[fitting])
    if len(firsts) == len(fitting):
        return fitting
    order = fitting[np.lexsort((np.abs(residual[fitting]), at[fitting], seats[fitting]))]
    return np.sort(order[run_starts(at[order], seats[order])])
