"""Turns what the taps, the recorders and mspti hold into one rank's lines of progress."""

from __future__ import annotations

import bisect
from collections import deque

from stream_svc.probe.ascend import Mspti
from stream_svc.probe.calls import Call, CallKind
from stream_svc.probe.capture import CaptureWatch
from stream_svc.probe.groups import Groups
from stream_svc.probe.guard import harmless, warn_once
from stream_svc.probe.marks import MarkedStep, Marks, drain
from stream_svc.probe.ring_watch import RingWatch
from stream_svc.probe.timeline import IN_FLIGHT_NS, Timeline
from stream_svc.probe.waits import MAX_ENDED, Waits

# A rank has stopped when it has launched nothing for this long, nor for two steps' time.
_STOPPED_NS = 4_000_000_000
# A host's queue of launches is short. If it has gone on for this long, and for two steps, the device has too.
_RUN_AHEAD_NS = 4_000_000_000
# A step waits this long for mspti to report the device's work in it.
_MSPTI_PATIENCE_NS = 60_000_000_000
# Steps that made no call, or were not timed, before the user is told.
_PATIENCE_STEPS = 5
# Ends of steps that are remembered, to tell which step a call in the ring belongs to.
_RECENT_STEPS = 256


class Collector:
    def __init__(
        self, rank: int, groups: Groups, marks: Marks, waits: Waits, capture: CaptureWatch, start_ns: int
    ) -> None:
        self.progress_ns = start_ns
        self.accelerated = False
        self._rank = rank
        self._groups, self._marks, self._waits, self._capture = groups, marks, waits, capture
        self._timeline = Timeline(rank, start_ns)
        # The ring outlives a process group, so it may hold the calls of an earlier one.
        self._rings = RingWatch(waits, groups, capture, start_ns)
        self._mspti: Mspti | None = None
        self._step_ends: deque[int] = deque(maxlen=_RECENT_STEPS)
        self._steps = 0
        self._has_calls = self._has_device_calls = self._has_native_calls = False

    @property
    def clock(self) -> str:
        """`host` whenever the lines could hide a slow card, so that they never pass for healthy."""
        blind = self._steps > _PATIENCE_STEPS and not self._has_calls
        return "host" if blind or (self.accelerated and self._timeline.device_times == "none") else "device"

    def start_mspti(self) -> bool:
        with harmless("mspti is off"):
            mspti = Mspti(self._rank, self._groups)
            mspti.start()
            self._mspti = mspti
        return self._mspti is not None

    def stop_mspti(self) -> None:
        mspti, self._mspti = self._mspti, None
        if mspti is not None:
            with harmless("mspti did not stop"):
                mspti.stop()

    def lines(self, now_ns: int, *, final: bool = False, clean: bool = False) -> list[str]:
        timeline = self._timeline
        current = self._take(now_ns)
        idle_ns = now_ns - self.progress_ns
        ends = self._step_ends
        step_ns = ends[-1] - ends[-2] if len(ends) > 1 else 0
        patience_ns = max(_STOPPED_NS, 2 * step_ns)
        stopped = final or idle_ns > patience_ns
        overdue = stopped or (bool(ends) and now_ns - ends[-1] > patience_ns)
        # With long steps a reading costs little, and its times show how long the host waited for the device.
        quiet = final or max(idle_ns, step_ns if self._has_device_calls else 0) >= IN_FLIGHT_NS
        with self._capture.reading:
            self._rings.drop_unsafe()
            due = self._rings.is_due(now_ns, self._steps, self.progress_ns, quiet=quiet, stopped=stopped)
            if due and not self._capture.active:
                self._read_rings(now_ns)
            lines = [] if self._capture.active else self._mspti_lines()
        self._settle(now_ns, clean=clean)

        ready_ns = now_ns
        if self._mspti is not None:
            timeline.device_times = "mspti"
            ready_ns = now_ns if stopped else max(self._mspti.reached_ns, now_ns - _MSPTI_PATIENCE_NS)
        else:
            timeline.device_times = "events" if self._waits.clock.running else "none"
        timeline.watchdog_ns = self._rings.watchdog_ns
        lines += timeline.lines(current, now_ns, ready_ns, stopped=stopped, overdue=overdue)
        # Without steps there is no telling which thread trains.
        blocked = [call for call in self._waits.blocked_calls() if not (call.in_background and ends)]
        lines += timeline.in_flight([] if clean else blocked, now_ns, final=final)
        self._advise()
        return lines

    def _take(self, now_ns: int) -> MarkedStep:
        """Takes the steps before the calls, so that no step lacks one. Returns the step in progress."""
        current = self._marks.step
        steps = drain(self._marks.steps)
        calls = drain(self._waits.ended)
        self._waits.forget_unwaited()
        if len(calls) == MAX_ENDED:
            self._timeline.lose_calls(calls[0].end_ns)
        self._timeline.add(calls, steps)
        self._steps += len(steps)
        self._step_ends.extend(step.end_ns for step in steps)
        self._has_calls = self._has_calls or bool(calls)
        if not self._has_device_calls and self._groups.accelerated() and any(c.kind.on_device for c in calls):
            self._has_device_calls = self.accelerated = True
        last_call_ns = next((call.end_ns for call in reversed(calls) if not call.in_background), 0)
        self.progress_ns = min(max(self.progress_ns, last_call_ns, steps[-1].end_ns if steps else 0), now_ns)
        return self._marks.step if steps and steps[-1] is current else current

    def _read_rings(self, now_ns: int) -> None:
        if self._rings.watchdog_ns:
            for call in self._timeline.calls:
                # Unless the ring shows otherwise: it has left the ring, or was never recorded.
                if call.end_ns < now_ns and not call.native:
                    call.running = False
        native = self._rings.read(now_ns)
        self._rings.note_native_steps(self._steps_of(native), self._steps)
        if not native:
            return
        self.progress_ns = max(self.progress_ns, *(call.launch_ns for call in native))
        # One that stays alone, such as DDP's broadcast of its buckets, matters only while the rank is in it.
        native = [
            call
            for call in native
            if call.running or self._rings.has_native_calls or not self._waits.launches
        ]
        for call in native:
            twin = self._groups.twin(call.kind.group, "native", accelerated=call.kind.on_device)
            call.kind = CallKind(twin, call.kind.op)
        self._timeline.add_native(native)
        self._has_native_calls = self._has_native_calls or bool(native)
        self._has_calls = self._has_calls or bool(native)

    def _steps_of(self, calls: list[Call]) -> int:
        """In how many steps they were made. Those of the start-up hide nothing."""
        ends = list(self._step_ends)
        return len({bisect.bisect_left(ends, call.launch_ns) for call in calls} - {0})

    def _settle(self, now_ns: int, *, clean: bool) -> None:
        """Takes calls for finished when the script has gone far past them, or when nothing can tell."""
        if self._has_device_calls:
            self._rings.note_device_calls()
        elif not (clean or self._has_native_calls):
            return
        ends = self._step_ends
        passed_ns = min(ends[-3], self.progress_ns - _RUN_AHEAD_NS) if len(ends) > 2 else 0
        unknowable = not self._rings.watchdog_ns
        for call in self._timeline.calls:
            just_seen = call.running and self._rings.read_at_ns == now_ns
            if clean or (call.end_ns < passed_ns and not just_seen) or (unknowable and call.kind.on_device):
                call.running = False

    def _mspti_lines(self) -> list[str]:
        if self._mspti is not None:
            with harmless("mspti is off"):
                return self._mspti.lines()
            self.stop_mspti()
        return []

    def _advise(self) -> None:
        if self._rank != 0 or self._steps <= _PATIENCE_STEPS:
            return
        if not self._has_calls:
            warn_once("collectives are not reported", "the probe sees none; it may not know this backend")
        elif self.clock == "host":
            warn_once(
                "a slow card cannot be seen",
                "the host enqueues ahead of the device; add --timing for the device's own times",
            )
