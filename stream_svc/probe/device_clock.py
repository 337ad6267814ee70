"""Times sampled steps, and the waits in them, with events on the device's compute stream.

On an accelerator a wait blocks that stream, not the host. An event on each side of it gives the time for
which the device really stood still. Events are read only once they have been reached, so nothing
synchronises; and together, at a step's end, because each reading makes torch_npu drain its task queues.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from stream_svc.probe.calls import Call
from stream_svc.probe.capture import CaptureWatch
from stream_svc.probe.guard import warn_once
from stream_svc.probe.identity import accelerator_in_use

# Events of one step, and of all that are unread. A device has a limited number, which the job needs too.
MAX_EVENTS = 8192
# Samples in a row that needed more, before timing is given up. A single one may hold an evaluation.
MAX_OVERFLOWS = 8
# Samples that wait for the device. While there are this many, no step is timed.
MAX_UNREAD = 8


class TimedStep:
    def __init__(self, start: Any) -> None:
        self.events = [start]  # all of them, the step's end last
        self.waits: dict[Call, list[Any]] = {}  # two events for each wait
        self.times: dict[Call, tuple[int, int]] = {}  # when in the step the device waited, and how long
        self.span_ns: int | None = None  # set last, once the calls have their times
        self.spoiled = False


class DeviceClock:
    def __init__(self, capture: CaptureWatch) -> None:
        self.wanted = False
        self.running = False
        self.sample: TimedStep | None = None  # of the step in progress
        self._capture = capture
        self._module: Any = None
        self._stream: Any = None
        self._aside: Call | None = None  # the step's latest call on another stream
        self._unread: deque[TimedStep] = deque()
        self._spare: list[Any] = []
        self._overflows = 0

    def step_ended(self, *, time_next: bool) -> TimedStep | None:
        """Returns the sample of the step that has ended. It is filled in at the end of a later one."""
        sample, self.sample, self._aside = self.sample, None, None
        if not self.wanted:
            return sample
        try:
            self._module = self._module or accelerator_in_use()[1]
            self.running = self._module is not None
            if self.running and not self._capture.active:
                self._turn(sample, time_next)
            elif sample is not None:
                sample.spoiled = True
        except Exception as error:
            self._give_up(error, sample)
        return sample

    def _turn(self, sample: TimedStep | None, time_next: bool) -> None:
        if sample is not None:
            sample.events.append(self._record())
            self._unread.append(sample)
            self._overflows = 0
        # The start comes before the reading, whose time would otherwise belong to no step.
        unread_events = sum(len(each.events) for each in self._unread)
        if time_next and len(self._unread) < MAX_UNREAD and unread_events < MAX_EVENTS:
            self._stream = self._module.current_stream()
            self.sample = TimedStep(self._record())
        while self._unread and self._unread[0].events[-1].query():
            self._read(self._unread[0])
            self._spare += self._unread.popleft().events

    def before(self, call: Call) -> None:
        sample = self.sample
        if sample is None or self._capture.active:
            return
        try:
            if len(sample.events) >= MAX_EVENTS:
                self._overflow(sample)
                return
            if self._module.current_stream() != self._stream:
                self._aside, call.overlapped = call, True
            self._mark(call, sample)
        except Exception as error:
            self._give_up(error, sample)

    def after(self, call: Call) -> None:
        sample = self.sample
        if sample is not None and len(sample.waits.get(call, ())) % 2 and not self._capture.active:
            try:
                self._mark(call, sample)
            except Exception as error:
                self._give_up(error, sample)

    def stream_waits(self, stream: Any, wait: Callable[[], Any]) -> Any:
        """FSDP and others communicate on streams of their own, and make the compute stream wait for those."""
        call = self._aside
        if call is None or self._capture.active or stream != self._stream:
            return wait()
        self.before(call)
        try:
            return wait()
        finally:
            self.after(call)

    def _overflow(self, sample: TimedStep) -> None:
        self.sample = self._aside = None
        self._spare += sample.events
        self._overflows += 1
        if self._overflows == MAX_OVERFLOWS:
            raise OverflowError(f"a step would need more than {MAX_EVENTS} device events")

    def _mark(self, call: Call, sample: TimedStep) -> None:
        event = self._record()
        sample.events.append(event)
        sample.waits.setdefault(call, []).append(event)

    def _record(self) -> Any:
        event = self._spare.pop() if self._spare else self._module.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def _read(self, sample: TimedStep) -> None:
        start = sample.events[0]
        for call, events in sample.waits.items():
            waited_ns = sum(map(_elapsed_ns, events[::2], events[1::2]))
            # A call that was overlapped is placed at its wait, and not at its launch.
            first = events[2 if call.overlapped and len(events) > 2 else 0]
            sample.times[call] = _elapsed_ns(start, first), waited_ns
        sample.span_ns = _elapsed_ns(start, sample.events[-1])

    def _give_up(self, error: Exception, sample: TimedStep | None) -> None:
        warn_once("--timing is off", f"{type(error).__name__}: {error}")
        self.wanted = self.running = False
        for each in filter(None, (sample, self.sample, *self._unread)):
            each.spoiled = True
        self.sample = self._aside = None


def _elapsed_ns(first: Any, second: Any) -> int:
    return max(0, round(float(first.elapsed_time(second)) * 1_000_000))
