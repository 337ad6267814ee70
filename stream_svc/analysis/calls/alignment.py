"""Gives sequence numbers to calls that have none.

Each lane has a timeline, which begins with the calls of one endpoint (one rank in that lane). Once the
offset of another endpoint's clock is known, its calls take the numbers of the timeline's calls of the same
kind that ended at the same moment, and whichever endpoint has got furthest extends the timeline. So ranks
may begin and stop recording at different calls and lose records, and position never decides. When most of
an endpoint's calls stop fitting, its offset is sought again.
"""

import numpy as np

from stream_svc.analysis.calls.lanes import LONGEST_DELAY_S, Lanes, OffsetState
from stream_svc.analysis.calls.matcher import CallMatcher
from stream_svc.analysis.calls.offset_estimator import OffsetEstimator
from stream_svc.analysis.calls.offset_search import kinds_of
from stream_svc.analysis.calls.queues import CallQueues, best_of_each
from stream_svc.analysis.calls.timeline import ALWAYS_KEPT, LaneTimeline
from stream_svc.model.columns import UNKNOWN, Columns, Ints, Table, ranges

# Calls of endpoints that have no offset yet: 30 MiB.
MAX_WAITING = 500_000
# Sets the numbers given here apart from those that a source gave.
FIRST_SEQ = 1 << 39
# Offsets that an endpoint may try in vain at once: its old one, a borrowed one, and two searched for.
_OFFSET_TRIES = 4
# At the end, endpoints that fit no timeline are tried against each other so many times.
_FINAL_TIMELINES = 3
# A timeline keeps this much before the point that all its endpoints have passed, since offsets are inexact.
_KEPT_BEHIND_NS = 10_000_000
_NO_CALLS = Table(seq="i8").columns()


class CallAligner:
    def __init__(self, lanes: Lanes, *, live: bool) -> None:
        self._all, self._lanes, self._endpoints = lanes, lanes.lanes, lanes.endpoints
        self._timeline = LaneTimeline()
        self._estimator = OffsetEstimator(lanes, self._timeline, live=live)
        self._matcher = CallMatcher(lanes, self._timeline)
        self._waiting = _NO_CALLS

    @property
    def held_rows(self) -> int:
        return self._waiting.size + self._timeline.calls.size

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting.size)

    def align(self, calls: Columns, now_s: float, *, final: bool) -> tuple[Columns, int]:
        """Those of the calls, new or waiting, that have their number now, and how many were given up."""
        if not calls.size and not self._waiting.size:
            self._forget_passed(now_s)
            return calls, 0
        calls["kind"], calls["seq"] = kinds_of(calls["op"], calls["bytes"]), np.full(calls.size, UNKNOWN)
        queues = CallQueues(self._waiting.plus(calls) if self._waiting.size else calls)
        heads = queues.head.copy()
        self._advance(queues, self._abandoned_lanes(queues, now_s), now_s, final)
        for _ in range(_FINAL_TIMELINES if final else 0):
            lanes, endpoints_left = np.unique(queues.lane[queues.filled()], return_counts=True)
            if np.any(endpoints_left > 1):
                self._advance(queues, lanes[endpoints_left > 1], now_s, final)
        self._endpoints["waiting_since_s"][queues.endpoint[queues.head > heads]] = 0
        self._waiting = _NO_CALLS if final else self._still_waiting(queues, now_s)
        self._forget_passed(now_s)
        numbered = queues.calls.where(queues.calls["seq"] >= 0)
        return numbered, queues.calls.size - numbered.size - self._waiting.size

    def _abandoned_lanes(self, queues: CallQueues, now_s: float) -> Ints:
        """Lanes whose timeline must begin anew: its rank went quiet, and nobody else's calls overlap it."""
        since_s = self._endpoints["waiting_since_s"][queues.endpoint]
        waited_s = now_s - np.maximum(since_s, self._lanes["extended_s"][queues.lane])
        has_enough = queues.stop - queues.head >= ALWAYS_KEPT
        references = self._lanes["reference"][queues.lane]
        lost_reference = (references >= 0) & (self._endpoints["active"][references] == 0)
        is_stuck = (since_s > 0) & (waited_s > LONGEST_DELAY_S) & has_enough
        return np.unique(queues.lane[is_stuck | lost_reference])

    def _advance(self, queues: CallQueues, lanes_to_renew: Ints, now_s: float, final: bool) -> None:
        if len(lanes_to_renew):
            self._timeline.clear(lanes_to_renew)
            self._lanes["reference"][lanes_to_renew] = UNKNOWN
            endpoints = np.isin(self._endpoints["lane"], lanes_to_renew)
            self._endpoints["state"][endpoints] = OffsetState.NONE
            self._endpoints["retry_at"][endpoints] = 0
        self._begin_timelines(queues, now_s)
        tries = _OFFSET_TRIES
        while True:
            heads = queues.head.sum()
            self._matcher.fit(queues, final=final)
            if self._extend_timelines(queues, now_s):
                self._matcher.fit(queues, final=final)
            tries = _OFFSET_TRIES if queues.head.sum() > heads else tries - 1
            if not tries or not self._estimator.estimate(queues, now_s, final=final):
                return

    def _begin_timelines(self, queues: CallQueues, now_s: float) -> None:
        new = queues.filled()
        new = new[self._lanes["reference"][queues.lane[new]] == UNKNOWN]
        if len(new):
            busiest = new[best_of_each(queues.lane[new], queues.lengths(new))]
            self._endpoints["state"][queues.endpoint[busiest]] = OffsetState.SURE
            self._endpoints["offset_ns"][queues.endpoint[busiest]] = 0
            self._append(queues, busiest, now_s)

    def _extend_timelines(self, queues: CallQueues, now_s: float) -> bool:
        ahead = queues.filled()
        ahead = ahead[self._endpoints["state"][queues.endpoint[ahead]] == OffsetState.SURE]
        _, last_ns = self._timeline.span_ns(queues.lane[ahead])
        offsets_ns = self._endpoints["offset_ns"][queues.endpoint]
        ahead = ahead[queues.end_ns(ahead) + offsets_ns[ahead] > last_ns]
        if len(ahead):
            reach_ns = queues.end_ns(ahead, queues.calls.size) + offsets_ns[ahead]
            self._append(queues, ahead[best_of_each(queues.lane[ahead], reach_ns)], now_s)
        return bool(len(ahead))

    def _append(self, queues: CallQueues, chosen: Ints, now_s: float) -> None:
        """Empty one queue of each of some lanes into its timeline."""
        calls, rows, lengths = queues.calls, queues.rows(chosen), queues.lengths(chosen)
        lanes, endpoints, last = queues.lane[chosen], queues.endpoint[chosen], queues.stop[chosen] - 1
        calls["seq"][rows] = ranges(FIRST_SEQ + self._lanes["next_seq"][lanes], lengths)
        added = calls.only("lane", "kind", "seq", "end_ns").take(rows)
        added["end_ns"] += np.repeat(self._endpoints["offset_ns"][endpoints], lengths)
        self._timeline.extend(Columns(added, arrived_s=np.full(len(rows), now_s, float)))
        self._lanes["next_seq"][lanes] += lengths
        self._lanes["reference"][lanes], self._lanes["extended_s"][lanes] = endpoints, now_s
        self._endpoints["matched_ns"][endpoints] = calls["end_ns"][last]
        self._endpoints["matched_seq"][endpoints] = calls["seq"][last]
        queues.head[chosen] = queues.stop[chosen]

    def _still_waiting(self, queues: CallQueues, now_s: float) -> Columns:
        left, since_s = queues.filled(), self._endpoints["waiting_since_s"]
        endpoints = queues.endpoint[left]
        since_s[endpoints[since_s[endpoints] == 0]] = now_s
        overdue = now_s - since_s[endpoints] > 2 * LONGEST_DELAY_S
        since_s[endpoints[overdue]], self._endpoints["retry_at"][endpoints[overdue]] = 0, 0
        lengths = queues.lengths(left)
        lengths[overdue] = np.minimum(lengths[overdue], ALWAYS_KEPT)
        if lengths.sum() > MAX_WAITING:
            lengths = lengths * MAX_WAITING // lengths.sum()
        return queues.calls.take(ranges(queues.stop[left] - lengths, lengths))

    def _forget_passed(self, now_s: float) -> None:
        endpoints, calls = self._endpoints, self._timeline.calls
        if not calls.size:
            return
        passed_ns = np.where(self._all.awaits_members(now_s), 0, np.iinfo(np.int64).max)
        has_matched = (endpoints["state"] == OffsetState.SURE) & (endpoints["matched_ns"] > 0)
        reached_ns = np.where(has_matched, endpoints["matched_ns"] + endpoints["offset_ns"], 0)
        active = endpoints["active"] == 1
        np.minimum.at(passed_ns, endpoints["lane"][active].astype(np.intp), reached_ns[active])
        needed = calls["end_ns"] >= passed_ns[calls["lane"]] - _KEPT_BEHIND_NS
        self._timeline.keep(needed & (calls["arrived_s"] >= self._all.awaited_since_s(now_s)[calls["lane"]]))
