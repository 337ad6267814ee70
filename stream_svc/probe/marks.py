"""What the training thread tells the probe: ends of steps, and phases. Each mark is an append."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

# Marks that may wait for the probe's thread: two seconds' worth of the fastest plausible loop.
MAX_WAITING = 4096
# Steps of another optimizer, with none of the leading one, after which that other one leads.
LEAD_PATIENCE = 8

T = TypeVar("T")


def drain(queue: deque[T]) -> list[T]:
    """Takes what is there, while another thread may be appending."""
    return [queue.popleft() for _ in range(len(queue))]


class Marks:
    def __init__(self) -> None:
        self.phases: deque[dict[str, Any]] = deque(maxlen=MAX_WAITING)
        self.open_phases: dict[int, dict[str, Any]] = {}
        self.restart(lambda: None, lambda: None)

    def restart(self, on_first_step: Callable[[], None], on_phase: Callable[[], None]) -> None:
        self.steps: deque[tuple[int, int]] = deque(maxlen=MAX_WAITING)  # number, end in ns
        self._count = 0
        self._by_script = False
        self._lead: int | None = None
        self._lead_entered = False
        self._steps_without_lead: dict[int, int] = {}
        self._on_first_step = on_first_step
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

    def step_by_script(self) -> None:
        counted_by_optimizer = not self._by_script and self._count > 0
        self._by_script = True
        if not counted_by_optimizer:
            self._end_step()

    def _end_step(self) -> None:
        self.steps.append((self._count, time.time_ns()))
        self._count += 1
        if self._count == 1:
            self._on_first_step()

    def open_phase(self, name: str) -> dict[str, Any]:
        opened = {"kind": "phase", "name": name, "start_ns": time.time_ns()}
        self.open_phases[id(opened)] = opened
        self.phases.append(opened)
        self._on_phase()
        return opened

    def close_phase(self, opened: dict[str, Any]) -> None:
        self.open_phases.pop(id(opened), None)
        self.phases.append({**opened, "end_ns": time.time_ns()})
