"""What the training thread tells the probe: ends of steps, what they were spent on, and phases."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from stream_svc.probe.device_clock import TimedStep

# Marks that may wait for the probe's thread: two seconds' worth of the fastest plausible loop.
MAX_WAITING = 4096
# Steps of another optimizer, with none of the leading one, after which that other one leads.
LEAD_PATIENCE = 8

# A pause that the probe recognises by itself is a phase from this length on. A step with a phase is not
# judged, and some scripts save a small file in every step.
SHORTEST_PAUSE_NS = 50_000_000

T = TypeVar("T")


def drain(queue: deque[T]) -> list[T]:
    """Takes what is there, while another thread may be appending."""
    return [queue.popleft() for _ in range(len(queue))]


class MarkedStep:
    """Filled in while it runs."""

    end_ns = 0
    sampled = True
    timed: TimedStep | None = None
    loader_ns: int | None = None
    gc_ns = 0
    # Three ways to know the work, the best first.
    stated_work: int | None = None
    model_work = 0
    loader_work = 0

    def __init__(self, number: int) -> None:
        self.number = number

    def fields(self) -> str:
        work = self.model_work or self.loader_work or None if self.stated_work is None else self.stated_work
        known = (("work", work), ("loader_ns", self.loader_ns), ("gc_ns", self.gc_ns))
        return "".join(f',"{key}":{value}' for key, value in known if value is not None)


class Marks:
    def __init__(self) -> None:
        self.pauses: dict[int, dict[str, Any]] = {}  # phases that may prove too short to write
        self.phases: deque[dict[str, Any]] = deque(maxlen=MAX_WAITING)
        self.open_phases: dict[int, dict[str, Any]] = {}
        self.restart(lambda _ended, _next: None, lambda: None)

    def restart(
        self, on_step: Callable[[MarkedStep, MarkedStep], None], on_phase: Callable[[], None]
    ) -> None:
        self.steps: deque[MarkedStep] = deque(maxlen=MAX_WAITING)
        self.step = MarkedStep(0)  # the one in progress
        self._by_script = False
        self._lead: int | None = None
        self._lead_entered = False
        self._steps_without_lead: dict[int, int] = {}
        self._on_step = on_step
        self._on_phase = on_phase

    def optimizer_entered(self, optimizer: int) -> None:
        if self._lead is None:
            self._lead = optimizer
        if optimizer != self._lead:
            count = self._steps_without_lead[optimizer] = self._steps_without_lead.get(optimizer, 0) + 1
            if count < LEAD_PATIENCE and len(self._steps_without_lead) < MAX_WAITING:
                return
            self._lead = optimizer
        self._lead_entered = True
        self._steps_without_lead.clear()

    def optimizer_left(self, optimizer: int) -> None:
        """One optimizer leads, so that several in a step, side by side or nested, count once.

        The rule looks at the order of calls alone, and so gives the same numbers on every rank.
        """
        if optimizer == self._lead and self._lead_entered and not self._by_script:
            self._lead_entered = False
            self._end_step()

    def step_by_script(self, work: int | None = None) -> None:
        counted_by_optimizer = not self._by_script and self.step.number > 0
        self._by_script = True
        if not counted_by_optimizer:
            self.step.stated_work = work
            self._end_step()

    def _end_step(self) -> None:
        ended, following = self.step, MarkedStep(self.step.number + 1)
        ended.end_ns = time.time_ns()
        if ended.loader_ns is not None:
            following.loader_ns = 0
        self._on_step(ended, following)
        # In this order the probe's thread never takes a call of one step for one of the next.
        self.steps.append(ended)
        self.step = following

    def open_pause(self, name: str) -> dict[str, Any]:
        opened = {"kind": "phase", "name": name, "start_ns": time.time_ns()}
        self.pauses[id(opened)] = opened
        return opened

    def close_pause(self, opened: dict[str, Any]) -> None:
        was_written = self.pauses.pop(id(opened), None) is None
        if was_written or time.time_ns() - opened["start_ns"] >= SHORTEST_PAUSE_NS:
            self.close_phase(opened)

    def take_phases(self, now_ns: int) -> list[dict[str, Any]]:
        """For the probe's thread."""
        begun = []
        for key, opened in list(self.pauses.items()):
            if now_ns - opened["start_ns"] >= SHORTEST_PAUSE_NS:
                self.open_phases[key] = opened
                if self.pauses.pop(key, None) is None:  # it has ended this very moment
                    self.open_phases.pop(key, None)
                else:
                    begun.append(opened)
        return begun + drain(self.phases)

    def open_phase(self, name: str) -> dict[str, Any]:
        opened = {"kind": "phase", "name": name, "start_ns": time.time_ns()}
        self.open_phases[id(opened)] = opened
        self.phases.append(opened)
        self._on_phase()
        return opened

    def close_phase(self, opened: dict[str, Any]) -> None:
        self.open_phases.pop(id(opened), None)
        self.phases.append({**opened, "end_ns": time.time_ns()})
