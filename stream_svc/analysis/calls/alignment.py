"""Gives sequence numbers to calls that have none.

Each lane has a timeline, which begins with the calls of one seat. Once the offset of another seat's clock
is known, its calls take the numbers of the timeline's calls of the same kind that ended at the same moment,
and whichever seat has got furthest extends the timeline. So ranks may begin and stop recording at different
calls and lose records, and position never decides. When most of a seat's calls stop fitting, its offset is
sought again.
"""

import numpy as np

from stream_svc.analysis.calls.batch import Batch, joined
from stream_svc.analysis.calls.lanes import LONGEST_DELAY_S, Lanes, SeatPlacement
from stream_svc.analysis.calls.matcher import CallMatcher
from stream_svc.analysis.calls.offset_estimator import OffsetEstimator
from stream_svc.analysis.calls.offset_search import kinds_of
from stream_svc.analysis.calls.queues import Queues, best_of_each
from stream_svc.analysis.calls.timeline import ALWAYS_KEPT, LaneTimeline
from stream_svc.model.columns import UNKNOWN, Ints, ranges

# Calls of seats that have no offset yet: 30 MiB.
MAX_WAITING = 500_000
# Sets the numbers given here apart from those that a source gave.
FIRST_SEQ = 1 << 39
# Offsets that a seat may try in vain at once: its old one, a borrowed one, and two searched for.
_PLACEMENTS = 4
# At the end, seats that fit no timeline are tried against each other so many times.
_FINAL_TIMELINES = 3
_KEPT_BEHIND_NS = 10_000_000


class Aligner:
    def __init__(self, lanes: Lanes, *, live: bool) -> None:
        self._all, self._lanes, self._seats = lanes, lanes.lanes, lanes.seats
        self._timeline = LaneTimeline()
        self._placer = OffsetEstimator(lanes, self._timeline, live=live)
        self._fitter = CallMatcher(lanes, self._timeline)
        self._waiting = Batch()

    @property
    def held_rows(self) -> int:
        return len(self._waiting) + len(self._timeline.calls)

    def align(self, calls: Batch, now_s: float, *, final: bool) -> tuple[Batch, int]:
        """Those of the calls, new or waiting, that have their number now, and how many were given up."""
        if not len(calls) and not len(self._waiting):
            self._forget_passed(now_s)
            return calls, 0
        calls["kind"], calls["seq"] = kinds_of(calls["op"], calls["bytes"]), np.full(len(calls), UNKNOWN)
        queues = Queues(joined([self._waiting, calls]))
        heads = queues.head.copy()
        self._advance(queues, self._abandoned_lanes(queues, now_s), now_s, final)
        for _ in range(_FINAL_TIMELINES if final else 0):
            lanes, seats_left = np.unique(queues.lane[queues.filled()], return_counts=True)
            if np.any(seats_left > 1):
                self._advance(queues, lanes[seats_left > 1], now_s, final)
        self._seats["waiting_since_s"][queues.seat[queues.head > heads]] = 0
        self._waiting = Batch() if final else self._still_waiting(queues, now_s)
        self._forget_passed(now_s)
        numbered = queues.calls.where(queues.calls["seq"] >= 0)
        return numbered, len(queues.calls) - len(numbered) - len(self._waiting)

    def _abandoned_lanes(self, queues: Queues, now_s: float) -> Ints:
        """Those whose timeline has stopped where the seats that still report cannot reach it."""
        since_s = self._seats["waiting_since_s"][queues.seat]
        waited_s = now_s - np.maximum(since_s, self._lanes["extended_s"][queues.lane])
        has_enough = queues.stop - queues.head >= ALWAYS_KEPT
        references = self._lanes["reference"][queues.lane]
        is_void = (references >= 0) & (self._seats["taken"][references] == 0)
        return np.unique(queues.lane[((since_s > 0) & (waited_s > LONGEST_DELAY_S) & has_enough) | is_void])

    def _advance(self, queues: Queues, lanes_to_renew: Ints, now_s: float, final: bool) -> None:
        if len(lanes_to_renew):
            self._timeline.clear(lanes_to_renew)
            self._lanes["reference"][lanes_to_renew] = UNKNOWN
            seats = np.isin(self._seats["lane"], lanes_to_renew)
            self._seats["placement"][seats], self._seats["retry_at"][seats] = SeatPlacement.NONE, 0
        self._begin_timelines(queues, now_s)
        tries = _PLACEMENTS
        while True:
            heads = queues.head.sum()
            self._fitter.fit(queues, final=final)
            if self._extend_timelines(queues, now_s):
                self._fitter.fit(queues, final=final)
            tries = _PLACEMENTS if queues.head.sum() > heads else tries - 1
            if not tries or not self._placer.place(queues, now_s, final=final):
                return

    def _begin_timelines(self, queues: Queues, now_s: float) -> None:
        new = queues.filled()
        new = new[self._lanes["reference"][queues.lane[new]] == UNKNOWN]
        if len(new):
            busiest = new[best_of_each(queues.lane[new], queues.lengths(new))]
            self._seats["placement"][queues.seat[busiest]] = SeatPlacement.SURE
            self._seats["offset_ns"][queues.seat[busiest]] = 0
            self._append(queues, busiest, now_s)

    def _extend_timelines(self, queues: Queues, now_s: float) -> bool:
        ahead = queues.filled()
        ahead = ahead[self._seats["placement"][queues.seat[ahead]] == SeatPlacement.SURE]
        _, last_ns = self._timeline.span_ns(queues.lane[ahead])
        ahead = ahead[queues.end_ns(ahead) + self._seats["offset_ns"][queues.seat[ahead]] > last_ns]
        if len(ahead):
            reach_ns = queues.end_ns(ahead, len(queues.calls)) + self._seats["offset_ns"][queues.seat[ahead]]
            self._append(queues, ahead[best_of_each(queues.lane[ahead], reach_ns)], now_s)
        return bool(len(ahead))

    def _append(self, queues: Queues, chosen: Ints, now_s: float) -> None:
        """Empty one queue of each of some lanes into its timeline."""
        calls, rows, lengths = queues.calls, queues.rows(chosen), queues.lengths(chosen)
        lanes, seats, last = queues.lane[chosen], queues.seat[chosen], queues.stop[chosen] - 1
        calls["seq"][rows] = ranges(FIRST_SEQ + self._lanes["next_seq"][lanes], lengths)
        self._timeline.extend(
            Batch(
                end_ns=calls["end_ns"][rows] + np.repeat(self._seats["offset_ns"][seats], lengths),
                arrived_s=np.full(len(rows), now_s, float),
                **{name: calls[name][rows] for name in ("lane", "kind", "seq")},
            )
        )
        self._lanes["next_seq"][lanes] += lengths
        self._lanes["reference"][lanes], self._lanes["extended_s"][lanes] = seats, now_s
        self._seats["matched_ns"][seats] = calls["end_ns"][last]
        self._seats["matched_seq"][seats] = calls["seq"][last]
        queues.head[chosen] = queues.stop[chosen]

    def _still_waiting(self, queues: Queues, now_s: float) -> Batch:
        left, since_s = queues.filled(), self._seats["waiting_since_s"]
        seats = queues.seat[left]
        since_s[seats[since_s[seats] == 0]] = now_s
        overdue = now_s - since_s[seats] > 2 * LONGEST_DELAY_S
        since_s[seats[overdue]], self._seats["retry_at"][seats[overdue]] = 0, 0
        lengths = queues.lengths(left)
        lengths[overdue] = np.minimum(lengths[overdue], ALWAYS_KEPT)
        if lengths.sum() > MAX_WAITING:
            lengths = lengths * MAX_WAITING // lengths.sum()
        return queues.calls.take(ranges(queues.stop[left] - lengths, lengths))

    def _forget_passed(self, now_s: float) -> None:
        seats, calls = self._seats, self._timeline.calls
        if not len(calls):
            return
        passed_ns = np.where(self._all.awaits_members(now_s), 0, np.iinfo(np.int64).max)
        has_matched = (seats["placement"] == SeatPlacement.SURE) & (seats["matched_ns"] > 0)
        reached_ns = np.where(has_matched, seats["matched_ns"] + seats["offset_ns"], 0)
        taken = seats["taken"] == 1
        np.minimum.at(passed_ns, seats["lane"][taken].astype(np.intp), reached_ns[taken])
        needed = calls["end_ns"] >= passed_ns[calls["lane"]] - _KEPT_BEHIND_NS
        self._timeline.keep(needed & (calls["arrived_s"] >= self._all.awaited_since_s(now_s)[calls["lane"]]))
