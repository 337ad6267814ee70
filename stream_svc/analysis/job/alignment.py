"""Gives sequence numbers to calls that have none.

One seat of each lane leads, and its calls are numbered as they come. Another seat's call takes the number of
the leader's call of the same kind that ended at the same moment, once the offset between their clocks has
been found. So ranks may begin recording at different calls and lose records, and position never decides.
When most of a seat's calls stop fitting, its offset is sought again.
"""

import numpy as np

from stream_svc.analysis.job.clocks import Clocks
from stream_svc.analysis.job.lanes import Lanes
from stream_svc.analysis.job.lineup import SEATED
from stream_svc.analysis.job.offset_search import find_offset, same_kind, tolerance_ns
from stream_svc.model.columns import UNKNOWN, Ints, Mask, Rows, Table, run_lengths, run_starts
from stream_svc.model.ops import IS_POINT_TO_POINT, Op, op_table

# Calls that wait for their leader's, and leaders' calls that wait for the others: 80 and 50 MiB.
MAX_WAITING = 1_000_000
# Longer than the delay of any source; after it, a leader is taken to have stopped.
MAX_WAIT_S = 150.0
# Offsets are renewed after this much data, well before drift outgrows the tolerance.
_SLICE_NS = 30 * 10**9
# Sets these numbers apart from those that a source gave.
_FIRST_SEQ = 1 << 39

_LED = Table(lane="i4", end_ns="i8", kind="i8", seq="i8", arrived_s="f8")
_SEARCHED = Table(end_ns="i8", kind="i8", duration_ns="i8")
_SIZE_VARIES = op_table(
    Op.ALL_TO_ALL, Op.ALL_TO_ALL_V, Op.ALL_TO_ALL_VC, Op.ALL_GATHER_V, Op.REDUCE_SCATTER_V, Op.BATCH_SEND_RECV
)


class Aligner:
    def __init__(self, lanes: Lanes) -> None:
        self.given_up = 0
        self._lanes, self._seats = lanes.lanes, lanes.seats
        self._waiting = SEATED.rows()
        self._led = _LED.rows()

    def align(self, calls: Rows, now_s: float, *, final: bool) -> Rows:
        """Those of the calls, new or waiting, that have their number now."""
        calls = SEATED.join([self._waiting, calls])
        calls = calls.take(np.lexsort((calls["end_ns"], calls["seat"])))
        self._choose_leaders(calls, now_s)
        leads = self._lanes["leader"][calls["lane"]] == calls["seat"]
        numbered = [self._lead(calls.compress(leads))]
        calls = calls.compress(~leads)
        # A second round serves the seats whose offset failed in the first.
        for _ in range(2):
            self._find_offsets(calls, final)
            calls = self._follow(calls, numbered)
        keep = (now_s - calls["arrived_s"] <= 2 * MAX_WAIT_S) & (not final)
        self._waiting = _newest(calls.compress(keep))
        self.given_up += len(calls) - len(self._waiting)
        self._forget_passed(now_s)
        return SEATED.join(numbered)

    def _choose_leaders(self, calls: Rows, now_s: float) -> None:
        leader = self._lanes["leader"]
        heard = np.zeros(len(self._lanes), bool)
        heard[self._led["lane"]] = True
        heard[calls["lane"][leader[calls["lane"]] == calls["seat"]]] = True
        overdue = ~heard[calls["lane"]] & (now_s - calls["arrived_s"] > MAX_WAIT_S)
        leader[calls["lane"][overdue]] = UNKNOWN
        firsts = run_starts(calls["seat"])
        busiest_last = firsts[np.argsort(run_lengths(firsts, len(calls)), kind="stable")]
        chosen = calls.take(busiest_last[leader[calls["lane"][busiest_last]] == UNKNOWN])
        if len(chosen):
            leader[chosen["lane"]] = chosen["seat"]
            self._seats["aligned"][np.isin(self._seats["lane"], chosen["lane"])] = False

    def _lead(self, calls: Rows) -> Rows:
        firsts = run_starts(calls["lane"])
        lengths = run_lengths(firsts, len(calls))
        lanes = calls["lane"][firsts]
        first_seq = self._lanes["next_seq"][lanes].astype(np.int64) + _FIRST_SEQ
        calls["seq"] = np.repeat(first_seq - firsts, lengths) + np.arange(len(calls))
        self._lanes["next_seq"][lanes] += lengths.astype(np.uint64)
        copied = {name: calls[name] for name in ("lane", "end_ns", "seq", "arrived_s")}
        led = _LED.join([self._led, _LED.rows(len(calls), kind=_kinds(calls), **copied)])
        self._led = led.take(np.lexsort((led["end_ns"], led["lane"]))) if len(calls) else led
        return calls

    def _find_offsets(self, calls: Rows, final: bool) -> None:
        seats = self._seats
        firsts = run_starts(calls["seat"])
        lengths = run_lengths(firsts, len(calls))
        heads = calls["seat"][firsts]
        due = np.flatnonzero(
            (seats["aligned"][heads] == 0) & (final | (lengths >= seats["retry_at_rows"][heads]))
        )
        if not len(due):
            return
        clocks = self._known_clocks()
        bounds = np.searchsorted(self._led["lane"], np.arange(len(self._lanes) + 1))
        # The longest records give the surest offsets, and the short ones can then borrow them.
        for run in due[np.argsort(-lengths[due], kind="stable")].tolist():
            seat, own = seats.values[heads[run]], calls[firsts[run] : firsts[run] + lengths[run]]
            led = self._led[bounds[seat["lane"]] : bounds[seat["lane"] + 1]]
            rank, leader = int(seat["rank"]), int(seats["rank"][self._lanes["leader"][seat["lane"]]])
            offset = None if seat["misaligned"] else clocks.between(rank, leader)
            if offset is None and len(led):
                searched = _SEARCHED.rows(
                    len(own), end_ns=own["end_ns"], kind=_kinds(own), duration_ns=own["duration_ns"]
                )
                offset = find_offset(searched, led, final=final)
            if offset is None:
                seat["retry_at_rows"] = min(len(own) * 5 // 4, len(own) + 4096) if seat["misaligned"] else 0
                seat["misaligned"] = len(led) > 8
                continue
            seat["aligned"], seat["offset_ns"], seat["matched_ns"] = True, offset, UNKNOWN
            if self._lanes["source"][seat["lane"]] < 0:
                clocks.link(rank, leader, offset)

    def _known_clocks(self) -> Clocks:
        seats = self._seats.values
        seats = seats[(seats["aligned"] == 1) & (self._lanes["source"][seats["lane"]] < 0)]
        leaders = self._seats["rank"][self._lanes["leader"][seats["lane"]]]
        clocks = Clocks()
        for link in zip(seats["rank"].tolist(), leaders.tolist(), seats["offset_ns"].tolist(), strict=True):
            clocks.link(*link)
        return clocks

    def _follow(self, calls: Rows, numbered: list[Rows]) -> Rows:
        """Number the calls that the leaders have reached, a slice of time at once, and return the rest."""
        if not len(self._led) or not len(calls):
            return calls
        search = _LeaderCalls(self._led, len(self._lanes))
        firsts = run_starts(calls["seat"])
        seat_of_run, lane_of_run = calls["seat"][firsts], calls["lane"][firsts]
        next_row, stop = firsts.copy(), firsts + run_lengths(firsts, len(calls))
        own = _Timeline(np.repeat(np.arange(len(firsts)), stop - firsts), calls["end_ns"], len(firsts))
        done = np.zeros(len(calls), bool)
        while len(runs := np.flatnonzero((next_row < stop) & (self._seats["aligned"][seat_of_run] == 1))):
            reach_ns = search.last_ns[lane_of_run[runs]] - self._seats["offset_ns"][seat_of_run[runs]] + 10**6
            # Eight calls at least, so that a sparse lane's fit can be judged.
            slice_ns = np.maximum(
                calls["end_ns"][next_row[runs]] + _SLICE_NS,
                calls["end_ns"][np.minimum(next_row[runs] + 8, stop[runs]) - 1],
            )
            until = np.clip(own.after(runs, np.minimum(reach_ns, slice_ns)), next_row[runs], stop[runs])
            lengths = until - next_row[runs]
            rows = np.repeat(next_row[runs] - np.cumsum(lengths) + lengths, lengths) + np.arange(
                lengths.sum()
            )
            next_row[runs] = np.where(reach_ns <= slice_ns, stop[runs], np.maximum(until, next_row[runs] + 1))
            if len(rows):
                done[rows] = self._match(calls.take(rows), search, numbered)
        return calls.compress(~done)

    def _match(self, calls: Rows, search: "_LeaderCalls", numbered: list[Rows]) -> Mask:
        """Which calls are dealt with: all but those of seats whose offset has just failed."""
        seats, seat = self._seats, calls["seat"]
        firsts = run_starts(seat)
        lengths = run_lengths(firsts, len(calls))
        times = calls["end_ns"] + seats["offset_ns"][seat]
        since_ns = np.where(
            seats["matched_ns"][seat] > 0,
            seats["matched_ns"][seat],
            np.repeat(calls["end_ns"][firsts], lengths),
        )
        allowed = tolerance_ns(calls["duration_ns"], calls["end_ns"] - since_ns)
        at, residual = search.nearest(calls["lane"], times, _kinds(calls))
        fits = (at >= 0) & (np.abs(residual) <= 4 * allowed)
        close = fits & (np.abs(residual) <= allowed)
        judged = np.add.reduceat(times >= search.first_ns[calls["lane"]] - allowed, firsts, dtype=np.int64)
        agreed = np.add.reduceat(close, firsts, dtype=np.int64)
        # The ends of a send and its receive agree less often than those of a collective.
        needed = np.where(self._lanes["source"][calls["lane"][firsts]] >= 0, 0.2, 0.5)
        failed = (agreed < needed * judged) & ((judged >= 4) | (seats["misaligned"][seat[firsts]] == 0))
        seats["aligned"][seat[firsts][failed]] = False
        seats["misaligned"][seat[firsts][failed]] = True
        kept = ~np.repeat(failed, lengths)

        fits &= kept
        order = np.flatnonzero(fits)
        order = order[np.lexsort((np.abs(residual[order]), at[order], seat[order]))]
        chosen = order[run_starts(seat[order], at[order])]
        matched = calls.take(chosen)
        matched["seq"] = self._led["seq"][at[chosen]]
        numbered.append(matched)
        self.given_up += int(kept.sum()) - len(chosen)

        close &= kept
        drift = np.add.reduceat(np.where(close, residual, 0), firsts) // np.maximum(agreed, 1)
        seats["offset_ns"][seat[firsts]] += drift
        seats["matched_ns"][seat[close]] = calls["end_ns"][close]
        return kept

    def _forget_passed(self, now_s: float) -> None:
        lanes, seats, led = self._lanes, self._seats, self._led
        passed_ns = np.where(lanes["seats"] == lanes["size"], np.iinfo(np.int64).max, 0)
        follows = lanes["leader"][seats["lane"]] != np.arange(len(seats))
        reached = np.where(seats["aligned"] == 1, seats["matched_ns"] + seats["offset_ns"], 0)
        np.minimum.at(passed_ns, seats["lane"][follows], reached[follows])
        needed = (led["end_ns"] >= passed_ns[led["lane"]] - 10**7) & (now_s - led["arrived_s"] <= MAX_WAIT_S)
        self._led = _newest(led.compress(needed))


class _Timeline:
    """Rows sorted by run and then by time, searchable by both at once."""

    def __init__(self, runs: Ints, times: Ints, run_count: int) -> None:
        self.first_ns, self.last_ns = np.zeros((2, run_count), np.int64)
        self.first_ns[runs[::-1]], self.last_ns[runs] = times[::-1], times
        self._keys = self._key(runs, times)

    def _key(self, runs: Ints, times: Ints) -> Ints:
        # 42 bits of microseconds are 52 days.
        within: Ints = np.clip(((times - self.first_ns[runs]) >> 10) + 1, 0, (1 << 42) - 1)
        return runs.astype(np.int64) << 42 | within

    def after(self, runs: Ints, times: Ints) -> Ints:
        return np.searchsorted(self._keys, self._key(runs, times), side="right")


class _LeaderCalls(_Timeline):
    def __init__(self, led: Rows, lane_count: int) -> None:
        super().__init__(led["lane"], led["end_ns"], lane_count)
        self._led = led

    def nearest(self, lanes: Ints, times: Ints, kinds: Ints) -> tuple[Ints, Ints]:
        """The closest call of the same lane and kind, or UNKNOWN, and how much later it ended."""
        after = self.after(lanes, times)
        best, residual = np.full(len(times), UNKNOWN), np.full(len(times), 1 << 60)
        for shift in (-2, -1, 0, 1):
            at = np.clip(after + shift, 0, len(self._led) - 1)
            distance = self._led["end_ns"][at] - times
            better = (self._led["lane"][at] == lanes) & same_kind(self._led["kind"][at], kinds)
            better &= np.abs(distance) < np.abs(residual)
            best, residual = np.where(better, at, best), np.where(better, distance, residual)
        return best, residual


def _kinds(calls: Rows) -> Ints:
    op = np.where(IS_POINT_TO_POINT[calls["op"]], Op.SEND, calls["op"]).astype(np.int64)
    size = np.where(_SIZE_VARIES[calls["op"]], 0, np.clip(calls["bytes"], 0, 1 << 54))
    return size << 8 | op


def _newest(rows: Rows) -> Rows:
    if len(rows) <= MAX_WAITING:
        return rows
    return rows.take(np.sort(np.argsort(rows["end_ns"])[-MAX_WAITING:]))
