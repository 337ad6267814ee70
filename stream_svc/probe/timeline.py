"""Puts a rank's calls and steps in order and on one time axis.

Invariants of the lines that come out:
- A step follows its calls, and starts where the one before it ended.
- A step that lacks a call, or a duration that others have, is left out: its waits would pass for work.
- A call is written as in flight only when it has been open a while, after all that ended before it.
"""

from __future__ import annotations

from collections import deque

from stream_svc.probe.calls import Call

# A call is written as in flight once it has been open this long; most end sooner, and need one line.
IN_FLIGHT_NS = 1_000_000_000
# Steps that may wait behind an unfinished call. A host cannot run further ahead of its device.
MAX_WAITING_STEPS = 4096
# Periods of the watchdog that stay in a host's own time, so that its error is under 7% of that.
_MARGIN_PERIODS = 15
_LAG_SMOOTHING_CALLS = 10


class Timeline:
    def __init__(self, rank: int, start_ns: int) -> None:
        self.timed = False  # the device's durations are known
        self.watchdog_ns = 0
        self.steps_left_out = 0  # in a row
        self._rank = rank
        self._calls: deque[Call] = deque()
        self._overtaken: list[Call] = []  # still open, though later calls have ended
        self._steps: deque[tuple[int, int]] = deque(maxlen=MAX_WAITING_STEPS)
        self._unseen: deque[tuple[int, int]] = deque(maxlen=MAX_WAITING_STEPS)
        self._next_step = 0
        self._start_ns = self._host_start_ns = start_ns
        self._whole = True
        self._busy_until_ns = 0
        self._noticed_ns = 0
        self._lag_ns = 0
        self._measured = False  # this step has calls with the device's own start and end

    def add(self, calls: list[Call], steps: list[tuple[int, int]], unseen: list[tuple[int, int]]) -> None:
        if calls:
            self._calls = deque(sorted([*self._calls, *calls], key=lambda call: call.created_ns))
        self._steps.extend(steps)
        self._unseen.extend(unseen)

    def waiting(self) -> list[Call]:
        return [*self._overtaken, *self._calls]

    def lines(self, now_ns: int, *, final: bool = False) -> list[str]:
        """All steps that ended by `now_ns` must have been added, and all calls made by then."""
        self.timed = self.timed or any(call.duration_ns is not None for call in self._calls)
        lines = [self._ended(call) for call in self._overtaken if call.settled]
        self._overtaken = [call for call in self._overtaken if not call.settled]
        newest_ended_ns = next((call.created_ns for call in reversed(self._calls) if call.settled), 0)
        while True:
            host_end_ns = self._steps[0][1] if self._steps else now_ns
            if not self._take_calls(lines, host_end_ns, newest_ended_ns, now_ns, final) or not self._steps:
                break
            if any(call.created_ns > self._host_start_ns for call in self._overtaken):
                if newest_ended_ns <= host_end_ns:
                    break
                self._whole = self._whole and not self.timed
            lines += self._end_step(now_ns)
        for call in self.waiting():
            old_enough = final or now_ns - call.created_ns >= IN_FLIGHT_NS
            if old_enough and call.done_at_ns is None and not call.announced:
                call.announced = True
                lines.append(call.line(self._rank))
        return lines

    def _take_calls(self, lines: list[str], until_ns: int, ended_ns: int, now_ns: int, final: bool) -> bool:
        """False if an open call holds up those after it."""
        while self._calls and self._calls[0].created_ns <= until_ns:
            call = self._calls[0]
            if call.settled or (final and call.done_at_ns is not None):
                lines.append(self._ended(call))
            elif call.created_ns < ended_ns and (final or now_ns - call.created_ns >= IN_FLIGHT_NS):
                call.start_ns = call.start_ns or max(call.created_ns, self._busy_until_ns)
                self._overtaken.append(call)
            else:
                return False
            self._calls.popleft()
        return True

    def _ended(self, call: Call) -> str:
        if call.end_ns is not None:
            self.timed = self._measured = True
        elif call.duration_ns is not None:
            self._lay_out(call, call.duration_ns)
        elif call.on_device and self.timed:
            self._whole = False
        self._busy_until_ns = max(self._busy_until_ns, call.end_ns or 0)
        self._noticed_ns = max(self._noticed_ns, call.noticed_ns or 0)
        return call.line(self._rank)

    def _lay_out(self, call: Call, duration_ns: int) -> None:
        """The recorder says how long the device took, not when. Calls are laid one after the other,
        so that their union is their sum, as far as the time at which each end was noticed allows.
        """
        if call.in_batch:
            end_ns = self._busy_until_ns
        else:
            if call.noticed_ns is not None:
                self._follow_lag(call.noticed_ns - duration_ns - call.created_ns)
            start_ns = call.start_ns or max(call.created_ns + self._lag_ns, self._busy_until_ns)
            end_ns = min(start_ns + duration_ns, call.noticed_ns or start_ns + duration_ns)
        call.start_ns, call.end_ns = end_ns - duration_ns, end_ns

    def _follow_lag(self, at_most_ns: int) -> None:
        """Estimates how far the device runs behind, never too far. It moves gently, and not at all within
        the watchdog's coarseness, which would otherwise become noise in the length of each step.
        """
        shortfall_ns = at_most_ns - 2 * self.watchdog_ns - self._lag_ns
        self._lag_ns += max(shortfall_ns, 0) // _LAG_SMOOTHING_CALLS
        self._lag_ns = max(min(self._lag_ns, at_most_ns - self.watchdog_ns), 0)

    def _end_step(self, now_ns: int) -> list[str]:
        number, host_end_ns = self._steps.popleft()
        if self._measured:
            end_ns = self._busy_until_ns
        elif self.timed:
            end_ns = max(host_end_ns, self._busy_until_ns)
        else:
            end_ns = host_end_ns + self._wait_for_device(host_end_ns, now_ns)
        start_ns, end_ns = self._start_ns, max(end_ns, self._start_ns)
        while self._unseen and self._unseen[0][1] <= self._host_start_ns:
            self._unseen.popleft()
        lacks_calls = any(since_ns < host_end_ns for since_ns, _ in self._unseen)
        whole = self._whole and number == self._next_step and not lacks_calls
        self._next_step, self._start_ns, self._host_start_ns = number + 1, end_ns, host_end_ns
        self._whole, self._measured = True, False
        self.steps_left_out = 0 if whole else self.steps_left_out + 1
        if not whole:
            return []
        fields = f'"rank":{self._rank},"step":{number},"start_ns":{start_ns},"end_ns":{end_ns}'
        return [f'{{"kind":"step",{fields}}}\n']

    def _wait_for_device(self, host_end_ns: int, now_ns: int) -> int:
        """How long after its optimizer the host may have stood waiting for the step's last call.

        A loop that reads its loss waits there for the slowest rank. Booked to the next step, that wait
        would make every host look as slow as the slowest. The watchdog's time is coarse, and can be late
        on one rank step after step, so only the part of the wait beyond a margin is taken out.
        """
        if not self.watchdog_ns:
            return 0
        next_call_ns = self._calls[0].created_ns if self._calls else now_ns
        next_step_ns = self._steps[0][1] if self._steps else now_ns
        wait_ns = min(self._noticed_ns, next_call_ns - 1, next_step_ns - 1) - host_end_ns
        return max(wait_ns - _MARGIN_PERIODS * self.watchdog_ns, 0)
