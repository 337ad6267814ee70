"""Puts a rank's calls and steps in order and on one time axis.

Invariants of the lines that come out:
- A step follows its calls, and starts no earlier than the one before it ended.
- A step that lacks a call, or a time that others have, is left out: its waits would pass for work.
- Of a step that is left out, the last call of each group is still written, to show where the rank stands.
- A call is written as in flight only when it has been open a while, and is then written again when it ends.
"""

from __future__ import annotations

from collections import deque
from typing import Literal

from stream_svc.probe.calls import Call
from stream_svc.probe.marks import MarkedStep

# A call is written as in flight once it has been open this long; most end sooner, and need one line.
IN_FLIGHT_NS = 1_000_000_000
# A host runs far ahead of a stuck device, and only the oldest calls tell where that stands.
MAX_IN_FLIGHT = 32
# Steps and calls that may wait for the device. A host cannot run further ahead of it.
MAX_WAITING_STEPS = 4096
MAX_WAITING_CALLS = 131_072
# Periods of the watchdog that stay in a host's own time, so that its error is under 7% of that.
_MARGIN_PERIODS = 15
_FINISHED = ',"finished":true'
_OVERLAPPED = ',"overlapped":true'

# What gives a call on a device its times: nothing, the device's clock, or mspti in lines of its own.
DeviceTimes = Literal["none", "events", "mspti"]


class Timeline:
    def __init__(self, rank: int, start_ns: int) -> None:
        self.device_times: DeviceTimes = "none"
        self.watchdog_ns = 0
        self.calls: deque[Call] = deque()  # in the order in which the host left them
        self.steps: deque[MarkedStep] = deque(maxlen=MAX_WAITING_STEPS)
        self._rank = rank
        self._next_step = 0
        self._start_ns = start_ns  # of the step whose calls are being written
        self._noticed_ns = 0
        self._lost_until_ns = 0  # steps that began before this lack calls
        self._host_start_ns = start_ns
        self._skipped: dict[str, Call] = {}  # the last of each group

    def add(self, calls: list[Call], steps: list[MarkedStep]) -> None:
        self.calls.extend(calls)
        self.steps.extend(steps)
        while len(self.calls) > MAX_WAITING_CALLS:
            self.lose_calls(self.calls.popleft().end_ns)

    def add_native(self, calls: list[Call]) -> None:
        """They come late, so those of steps that have been written are dropped."""
        calls = [call for call in calls if call.running or call.launch_ns > self._host_start_ns]
        if calls:
            self.calls = deque(sorted([*self.calls, *calls], key=lambda call: call.end_ns))

    def lose_calls(self, until_ns: int) -> None:
        self._lost_until_ns = until_ns

    def lines(
        self, current: MarkedStep, now_ns: int, ready_ns: int, *, stopped: bool, overdue: bool
    ) -> list[str]:
        """All calls that ended by `now_ns` must have been added, and all steps before `current`.

        Steps that ended after `ready_ns` are held back. When a step is `overdue`, none waits any
        longer for the device's times, since a call that seems to stay in flight would pass for a stall.
        """
        lines: list[str] = []
        while self.steps and self.steps[0].end_ns <= ready_ns and self._write_step(lines, now_ns, overdue):
            pass
        if not self.steps and (overdue or not self._awaits_times(current)):
            if self._awaits_times(current):
                self.lose_calls(now_ns)
            self._write_calls(lines, current, now_ns)
        if stopped or self.device_times != "mspti":
            lines += self._positions()
        return lines

    def in_flight(self, blocked: list[Call], now_ns: int, *, final: bool) -> list[str]:
        running = [call for call in self.calls if call.running or call.failed][:MAX_IN_FLIGHT]
        lines = []
        for call in (*running, *blocked):
            if not call.announced and (final or call.failed or now_ns - call.start_ns >= IN_FLIGHT_NS):
                call.announced = True
                lines += self._line(call, max(call.start_ns, self._start_ns), "")
        return lines

    def _awaits_times(self, step: MarkedStep) -> bool:
        return self.device_times == "events" and step.sampled

    def _write_step(self, lines: list[str], now_ns: int, overdue: bool) -> bool:
        """False if it has to wait."""
        step, timed = self.steps[0], self.steps[0].timed
        whole = step.sampled and step.number == self._next_step and self._host_start_ns >= self._lost_until_ns
        if timed is not None and timed.span_ns is not None:
            end_ns = self._write_timed_calls(lines, step, timed.times, timed.span_ns, now_ns)
        elif (timed is not None and not (timed.spoiled or overdue)) or not self._write_calls(
            lines, step, step.end_ns
        ):
            return False
        else:
            whole = whole and self.device_times != "events"
            end_ns = max(step.end_ns + self._wait_for_device(step.end_ns, now_ns), self._start_ns)
        if whole:
            if self.device_times != "mspti":
                self._skipped.clear()  # this step's calls tell more
            times = f'"start_ns":{self._start_ns},"end_ns":{end_ns}'
            lines.append(
                f'{{"kind":"step","rank":{self._rank},"step":{step.number},{times}{step.fields()}}}\n'
            )
        self.steps.popleft()
        self._next_step, self._start_ns, self._host_start_ns = step.number + 1, end_ns, step.end_ns
        return True

    def _write_calls(self, lines: list[str], step: MarkedStep, until_ns: int) -> bool:
        """False if a call that the device may not have finished holds up those after it."""
        calls, rank, floor_ns = self.calls, self._rank, self._start_ns
        wanted = step.sampled and self.device_times != "events"
        while calls and calls[0].end_ns <= until_ns:
            call = calls[0]
            on_device = call.kind.on_device
            if call.running or (on_device and call.running is None and not call.failed):
                return False
            calls.popleft()
            if call.failed:
                lines += [] if call.announced else self._line(call, max(call.start_ns, floor_ns), "")
            elif not (call.announced or (wanted and not (on_device and self.device_times == "mspti"))):
                if call.kind.peer is None:
                    self._skipped[call.kind.group.name] = call
            elif on_device or call.native or not wanted:
                self._noticed_ns = max(self._noticed_ns, call.noticed_ns)
                lines += self._line(call, max(call.start_ns, floor_ns), _FINISHED)
            else:
                start_ns = call.start_ns if call.start_ns > floor_ns else floor_ns
                end_ns = call.end_ns if call.end_ns > start_ns and not call.in_background else start_ns
                ending = f',"end_ns":{end_ns}{_OVERLAPPED if call.overlapped else ""}'
                if call.others:
                    lines += self._line(call, start_ns, ending)
                else:
                    lines.append(call.line(rank, start_ns, ending))
        return True

    def _write_timed_calls(
        self,
        lines: list[str],
        step: MarkedStep,
        times: dict[Call, tuple[int, int]],
        span_ns: int,
        now_ns: int,
    ) -> int:
        """Returns the step's end. Waits are laid one after the other, so that their union is their sum."""
        # The two clocks drift, so a run of timed steps could otherwise move into the future.
        step_end_ns = max(min(self._start_ns + span_ns, now_ns), self._start_ns)
        calls = []
        while self.calls and self.calls[0].end_ns <= step.end_ns:
            calls.append(self.calls.popleft())
        end_ns = self._start_ns
        for call in sorted(calls, key=lambda call: times.get(call, (0, 0))):
            offset_ns, waited_ns = times.get(call, (0, 0))
            start_ns = max(min(self._start_ns + offset_ns, step_end_ns - waited_ns), end_ns)
            end_ns = start_ns + waited_ns
            ending = f',"end_ns":{end_ns}{_OVERLAPPED if call.overlapped else ""}'
            lines += self._line(call, start_ns, _FINISHED if call.native else ending)
        return max(step_end_ns, end_ns)

    def _positions(self) -> list[str]:
        calls, self._skipped = self._skipped.values(), {}
        return [call.line(self._rank, call.start_ns, _FINISHED) for call in calls]

    def _line(self, call: Call, start_ns: int, ending: str) -> list[str]:
        return [each.line(self._rank, start_ns, ending) for each in (call, *call.others)]

    def _wait_for_device(self, host_end_ns: int, now_ns: int) -> int:
        """How long after its optimizer the host may have stood waiting for the step's last call.

        A loop that reads its loss waits there for the slowest rank. Booked to the next step, that wait
        would make every host look as slow as the slowest. The watchdog's time is coarse, and can be late
        on one rank step after step, so only the part of the wait beyond a margin is taken out.
        """
        if not self.watchdog_ns or self.device_times != "none":
            return 0
        next_call_ns = self.calls[0].start_ns if self.calls else now_ns
        next_step_ns = self.steps[1].end_ns if len(self.steps) > 1 else now_ns
        wait_ns = min(self._noticed_ns, next_call_ns - 1, next_step_ns - 1) - host_end_ns
        return max(wait_ns - _MARGIN_PERIODS * self.watchdog_ns, 0)
