"""Turns what the recorders, mspti and the script's marks hold into one rank's lines of progress."""

from __future__ import annotations

import os

from stream_svc.probe.ascend import Mspti
from stream_svc.probe.calls import Call
from stream_svc.probe.groups import Groups
from stream_svc.probe.guard import harmless, warn_once
from stream_svc.probe.pace import Pace
from stream_svc.probe.recorder import Recorder, open_recorders
from stream_svc.probe.settings import DEFAULT_BUFFER, MAX_POLLED_BUFFER, buffer_size, timing_is_on
from stream_svc.probe.timeline import Timeline

_TORCH_DEFAULT_BUFFER = 2000
# A ring too large to poll is read when no step has ended for this long, nor for two steps' time;
# and then again after each such pause.
_STOPPED_NS = 4_000_000_000
_LARGE_RING_PAUSE_NS = 60_000_000_000
# Steps in a row that were left out, or made no call, before the user is told.
_PATIENCE_STEPS = 5
_NO_CALLS = "collectives are not reported"


class Collector:
    def __init__(self, rank: int, groups: Groups, start_ns: int, calls_since_ns: int) -> None:
        buffer = buffer_size(os.environ) or _TORCH_DEFAULT_BUFFER
        self.pace = Pace(buffer)
        self.progress_ns = start_ns
        self.accelerated = False
        self._rank = rank
        self._timeline = Timeline(rank, start_ns)
        self._recorders: list[Recorder] = []
        self._mspti: Mspti | None = None
        self._read_at_ns = self._step_end_ns = start_ns
        self._step_ns = 0
        self._steps = self._calls = 0
        self._large_ring = False
        self._check_ring(buffer)
        with harmless(_NO_CALLS):
            self._recorders = open_recorders(groups, calls_since_ns, timing=timing_is_on(os.environ))

    def _check_ring(self, entries: int) -> None:
        if entries > MAX_POLLED_BUFFER:
            self._large_ring = True
            warn_once(
                "only steps and stalls are reported",
                f"reading a Flight Recorder of {entries} entries would hold up training; "
                f"set TORCH_FR_BUFFER_SIZE to {DEFAULT_BUFFER}, or at most {MAX_POLLED_BUFFER}",
            )

    @property
    def clock(self) -> str:
        """`host` whenever the lines could hide a slow card, so that they never pass for healthy."""
        blind = self._large_ring or not self._recorders or (self._steps > _PATIENCE_STEPS and not self._calls)
        return "host" if blind or (self.accelerated and not self._timeline.timed) else "device"

    def start_mspti(self) -> None:
        with harmless("mspti is off"):
            mspti = Mspti()
            mspti.start()
            self._mspti = mspti

    def stop_mspti(self) -> None:
        mspti, self._mspti = self._mspti, None
        if mspti is not None:
            with harmless("mspti did not stop"):
                mspti.stop()

    def lines(self, steps: list[tuple[int, int]], now_ns: int, *, final: bool, clean: bool) -> list[str]:
        """`steps` must have been taken after `now_ns` was, so that the ring holds all of their calls."""
        for _, end_ns in steps:
            self._step_ns, self._step_end_ns = end_ns - self._step_end_ns, end_ns
        self._steps += len(steps)
        self._timeline.add([], steps, [])
        if not self._large_ring or self._large_ring_is_due(bool(steps), now_ns):
            self._read(len(steps), now_ns)
        self.progress_ns = max(self.progress_ns, self._step_end_ns)
        if clean or not self._recorders:
            # The script has gone past these, or nothing will ever say that they ended.
            for call in self._timeline.waiting():
                call.settled, call.done_at_ns = True, now_ns
        lines = self._kernel_lines() + self._timeline.lines(now_ns, final=final)
        self._advise()
        return lines

    def _large_ring_is_due(self, stepped: bool, now_ns: int) -> bool:
        if stepped:
            return bool(self._timeline.waiting())
        stopped = now_ns - self._step_end_ns > max(_STOPPED_NS, 2 * self._step_ns if self._steps > 1 else 0)
        return stopped and (
            self._read_at_ns <= self._step_end_ns or now_ns - self._read_at_ns > _LARGE_RING_PAUSE_NS
        )

    def _read(self, steps: int, now_ns: int) -> None:
        made = 0
        recorders, self._recorders = self._recorders, []
        with harmless(_NO_CALLS):
            for recorder in recorders:
                reading = recorder.read(now_ns)
                made += reading.made
                # The variables may not tell: each version of PyTorch heeds other ones.
                self._check_ring(recorder.held)
                self._note(reading.calls, recorder)
                if self._large_ring:
                    self._timeline.add(self._latest(reading.calls), [], [])
                else:
                    self._timeline.add(reading.calls, [], [reading.unseen] if reading.unseen else [])
            self._recorders = recorders
        self.pace.observe(0 if self._large_ring else made, steps, (now_ns - self._read_at_ns) / 1e9)
        self._read_at_ns = now_ns

    def _latest(self, calls: list[Call]) -> list[Call]:
        """What a stall needs: the open calls, and the last one that ended in each group."""
        last_ended = {call.group.name: call for call in calls if call.settled}
        return [*last_ended.values(), *(call for call in calls if not call.settled)]

    def _note(self, calls: list[Call], recorder: Recorder) -> None:
        if calls:
            self._calls += len(calls)
            self.progress_ns = max(self.progress_ns, calls[-1].created_ns)
            self.accelerated = self.accelerated or calls[-1].on_device
            self._timeline.watchdog_ns = max(self._timeline.watchdog_ns, recorder.watchdog_ns)

    def _kernel_lines(self) -> list[str]:
        if self._mspti is not None:
            with harmless("mspti is off"):
                return self._mspti.collect(self._rank, self._timeline.waiting())
            self.stop_mspti()
        return []

    def _advise(self) -> None:
        if self._rank != 0 or self._steps <= _PATIENCE_STEPS or self._large_ring or not self._recorders:
            return
        if self._timeline.steps_left_out > _PATIENCE_STEPS:
            warn_once("steps are left out", "their collectives overflow Flight Recorder; raise --buffer")
        if not self._calls:
            warn_once(_NO_CALLS, "Flight Recorder is empty; it may be off, or lack this backend")
        elif self.clock == "host" and not timing_is_on(os.environ):
            warn_once(
                "a slow card cannot be seen",
                "the host enqueues ahead of the device; add --timing for the device's durations",
            )
