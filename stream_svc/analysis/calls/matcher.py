"""Matches an endpoint's calls with its lane's timeline, once the offset between their clocks is known.

A matched call takes the timeline's number. What is left of the distance corrects the offset for drift.
"""

import numpy as np

from stream_svc.analysis.calls.lanes import Lanes, OffsetState
from stream_svc.analysis.calls.offset_search import DRIFT, END_SPREAD_NS, spread_ns
from stream_svc.analysis.calls.queues import CallQueues
from stream_svc.analysis.calls.timeline import LaneTimeline
from stream_svc.model.columns import Ints, Mask, ranges, run_starts

# Offsets are renewed after this much data, well before drift outgrows the distance between calls.
SLICE_NS = 6 * 10**9
# But a slice has so many calls at least, so that a sparse lane's fit can be judged.
SLICE_CALLS = 8
# The share of calls that must fit. The ends of a send and its receive agree less often than others.
NEEDED_SHARE, NEEDED_SHARE_OF_SENDS = 0.5, 0.2
# Fewer calls than this may miss by chance, so the endpoint keeps them until it has more.
CALLS_TO_FAIL = 4
# Once the offset is right, a call that ended this many spreads off is still the same call.
_LOOSE_FIT = 4


class CallMatcher:
    def __init__(self, lanes: Lanes, timeline: LaneTimeline) -> None:
        self._lanes, self._endpoints, self._timeline = lanes.lanes, lanes.endpoints, timeline

    def fit(self, queues: CallQueues, *, final: bool) -> None:
        """Take from the queues all that the timelines have reached, a slice of time at once."""
        active = queues.filled()
        active = active[self._endpoints["state"][queues.endpoint[active]] != OffsetState.NONE]
        while len(active):
            _, last_ns = self._timeline.span_ns(queues.lane[active])
            reach_ns = last_ns - self._endpoints["offset_ns"][queues.endpoint[active]] + 2 * END_SPREAD_NS
            slice_ns = np.maximum(queues.end_ns(active) + SLICE_NS, queues.end_ns(active, SLICE_CALLS - 1))
            lengths = queues.count_until(active, np.minimum(reach_ns, slice_ns))
            goes_on = (reach_ns > slice_ns)[lengths > 0]
            active, lengths = active[lengths > 0], lengths[lengths > 0]
            if len(active):
                taken = self._fit_slice(queues, active, lengths, final | goes_on)
                queues.head[active] += taken
                active = active[goes_on & (taken > 0) & (queues.lengths(active) > 0)]

    def _fit_slice(self, queues: CallQueues, active: Ints, lengths: Ints, must_decide: Mask) -> Ints:
        """How many calls of each queue are dealt with: numbered, or found to have no counterpart."""
        table, owners, lanes = self._endpoints, queues.endpoint[active], queues.lane[active]
        rows, firsts = ranges(queues.head[active], lengths), np.cumsum(lengths) - lengths
        ends = queues.calls["end_ns"][rows]
        times = ends + np.repeat(table["offset_ns"][owners], lengths)
        at, residual = self._timeline.nearest(lanes, lengths, times, queues.calls["kind"][rows])
        since_ns = np.where(table["matched_ns"][owners] > 0, table["matched_ns"][owners], ends[firsts])
        drift = np.abs(ends - np.repeat(since_ns, lengths)) * DRIFT
        spread, distance = spread_ns(queues.calls["duration_ns"][rows]), np.abs(residual) - drift
        close = distance <= spread
        if drift.max() > 2 * END_SPREAD_NS:
            # After a long pause any neighbour is within the drift, so the gaps between calls must agree too.
            close &= _steady(residual, ends, spread, firsts) | (drift <= spread)

        first_ns, last_ns = self._timeline.span_ns(lanes)
        early = queues.count_until(active, first_ns - table["offset_ns"][owners] - 2 * END_SPREAD_NS)
        within = np.minimum(queues.count_until(active, last_ns - table["offset_ns"][owners]), lengths)
        agreed = np.add.reduceat(close, firsts, dtype=np.int64)
        # An offset that was searched for after a failure may hold only later, as when a clock was set.
        skips = (table["failed"][owners] == 1) & (within == lengths) & (queues.lengths(active) > lengths)
        skips &= ends[firsts + lengths - 1] < table["matched_ns"][owners]
        holds = self._judge(owners, lanes, np.maximum(within - early, 0), agreed, must_decide, skips)

        seqs = self._timeline.calls["seq"][at]
        fits = (distance <= _LOOSE_FIT * spread) & np.repeat(holds, lengths)
        fits &= seqs > np.repeat(table["matched_seq"][owners], lengths)
        chosen = _closest_of_rivals(np.flatnonzero(fits), at, residual, queues.calls["endpoint"][rows])
        queues.calls["seq"][rows[chosen]] = seqs[chosen]

        bounds = np.searchsorted(chosen, (firsts, firsts + lengths))
        matched = bounds[1] > bounds[0]
        last = chosen[bounds[1][matched] - 1]
        table["matched_ns"][owners[matched]] = ends[last]
        table["matched_seq"][owners[matched]] = seqs[last]
        sure = chosen[close[chosen]]
        queue_of = np.repeat(np.arange(len(owners)), np.diff(np.searchsorted(sure, firsts), append=len(sure)))
        sums, counts = (np.bincount(queue_of, weights, len(owners)) for weights in (residual[sure], None))
        table["offset_ns"][owners] += (sums // np.maximum(counts, 1)).astype(np.int64)
        # What lies past the timeline's end and fits nothing is a new call, and stays in the queue.
        within[matched] = np.maximum(within[matched], last - firsts[matched] + 1)
        return np.where(holds | skips, within, 0)

    def _judge(
        self, owners: Ints, lanes: Ints, judged: Ints, agreed: Ints, must_decide: Mask, spared: Mask
    ) -> Mask:
        """Whose offsets hold. One that clearly does not is taken away."""
        needed = np.where(self._lanes["source"][lanes] >= 0, NEEDED_SHARE_OF_SENDS, NEEDED_SHARE)
        holds: Mask = agreed >= needed * judged
        failed = owners[~holds & ~spared & (must_decide | (judged >= CALLS_TO_FAIL))]
        proven = owners[holds & (agreed > 0)]
        self._endpoints["state"][failed] = OffsetState.NONE
        self._endpoints["failed"][failed] = True
        self._endpoints["state"][proven] = OffsetState.SURE
        self._endpoints["failed"][proven] = False
        return holds


def _steady(residual: Ints, ends: Ints, spread: Ints, firsts: Ints) -> Mask:
    """Whether each call is as far from its counterpart as the call before it was."""
    steady = np.abs(np.diff(residual, prepend=0)) <= spread + np.abs(np.diff(ends, prepend=0)) * DRIFT
    steady[firsts] = True
    return steady


def _closest_of_rivals(fitting: Ints, at: Ints, residual: Ints, endpoints: Ints) -> Ints:
    """Of an endpoint's calls that fit the same call of the timeline, only the closest is it."""
    firsts = run_starts(at[fitting], endpoints[fitting])
    if len(firsts) == len(fitting):
        return fitting
    order = fitting[np.lexsort((np.abs(residual[fitting]), at[fitting], endpoints[fitting]))]
    return np.sort(order[run_starts(at[order], endpoints[order])])
