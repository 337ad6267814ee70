"""When to read the recorders, and what follows when they cannot be read.

A ring can only be read whole, with the GIL held. While steps go by it has little to add, so it is read
seldom; as soon as the rank stands still, at every tick.
"""

from __future__ import annotations

import os

from stream_svc.probe.blind_spots import NATIVE_CALLS, no_recorder
from stream_svc.probe.calls import Call
from stream_svc.probe.capture import CaptureWatch
from stream_svc.probe.groups import Groups
from stream_svc.probe.guard import harmless
from stream_svc.probe.recorder import Recorder, open_recorders
from stream_svc.probe.ring_switch import buffer_size
from stream_svc.probe.settings import MAX_POLLED_BUFFER
from stream_svc.probe.waits import MAX_LAUNCHES, Waits

_SELDOM_NS = 30_000_000_000
# A ring too large to poll is read when the job has stopped, and then again after each such pause.
_LARGE_RING_PAUSE_NS = 60_000_000_000
# Steps in which every tick reads, so that calls past the taps are known before there is a verdict.
_EARLY_STEPS = 10
# Steps with such calls before they are a blind spot.
_NOTABLE_STEPS = 4


class RingWatch:
    def __init__(self, waits: Waits, groups: Groups, capture: CaptureWatch, since_ns: int) -> None:
        self.read_at_ns = 0
        self._waits, self._capture = waits, capture
        self._native_steps = 0  # steps that made calls past the taps, as far as readings show
        self._last_native_step = 0
        self._large = (buffer_size(os.environ) or 0) > MAX_POLLED_BUFFER
        self._groups = groups
        self._recorders: dict[str, Recorder] = {}  # by backend
        self._unreadable: dict[str, str] = {}
        with harmless("Flight Recorder is not read"):
            self._recorders, self._unreadable = open_recorders(groups, since_ns)

    def _in_use(self) -> dict[str, Recorder]:
        # Backends without a ring of their own share gloo's.
        return {
            name: each for name, each in self._recorders.items() if name in {"gloo", *self._groups.backends}
        }

    @property
    def watchdog_ns(self) -> int:
        """Of the recorder that follows the device; 0 when there is none."""
        return max((recorder.watchdog_ns for recorder in self._in_use().values()), default=0)

    @property
    def has_native_calls(self) -> bool:
        return self._native_steps >= _NOTABLE_STEPS

    def is_due(self, now_ns: int, steps: int, progress_ns: int, *, quiet: bool, stopped: bool) -> bool:
        if self._large:
            return stopped and (
                self.read_at_ns < progress_ns or now_ns - self.read_at_ns > _LARGE_RING_PAUSE_NS
            )
        busy = quiet or steps < _EARLY_STEPS or self.has_native_calls
        return busy or not 0 <= now_ns - self.read_at_ns < _SELDOM_NS

    def read(self, now_ns: int) -> list[Call]:
        """The calls that no tap saw. The caller keeps graph capture from starting."""
        native: list[Call] = []
        for name, recorder in self._in_use().items():
            try:
                native += recorder.read(self._launches, now_ns)
            except Exception as error:
                self._drop(name, f"reading it failed ({type(error).__name__}: {error})")
            # The variables may not tell: each version of PyTorch heeds other ones.
            self._large = self._large or recorder.held > MAX_POLLED_BUFFER
        self.read_at_ns = now_ns
        return native

    def drop_unsafe(self) -> None:
        if self._capture.has_captured:
            for name in [name for name, recorder in self._recorders.items() if recorder.watchdog_ns]:
                self._drop(name, "the script has captured a graph, and reading it could then crash the job")

    def _drop(self, backend: str, reason: str) -> None:
        del self._recorders[backend]
        self._unreadable[backend] = reason

    def note_native_steps(self, count: int, step: int) -> None:
        """A reading at `step` has shown calls past the taps in `count` steps. Rare ones do not add up."""
        if count:
            self._native_steps, self._last_native_step = self._native_steps + count, step
        elif step - self._last_native_step > _EARLY_STEPS and not self.has_native_calls:
            self._native_steps = 0
        if self.has_native_calls:
            self._waits.blind_spots.add(NATIVE_CALLS)

    def note_device_calls(self) -> None:
        """The rank makes calls on a device. Says so if nothing can tell when they end."""
        if not self.watchdog_ns:
            reasons = (reason for name, reason in self._unreadable.items() if name in self._groups.backends)
            self._waits.blind_spots.add(no_recorder(next(reasons, "this PyTorch has none for the backend")))

    def _launches(self) -> tuple[list[Call], int]:
        calls = list(self._waits.launches)
        return calls, calls[0].launch_ns if len(calls) == MAX_LAUNCHES else 0
