"""Steps that the framework marked in the device's track."""

from typing import Annotated

import msgspec
import numpy as np

from stream_svc.model.activity import STEP_MARKS
from stream_svc.model.bounded import BoundedDict
from stream_svc.model.columns import Columns, Rows
from stream_svc.model.state import Shape

# Marked steps that wait for their tasks, and starts that wait for their ends.
MAX_WAITING_STEPS = 1 << 16


class MarkedStepsState(Shape):
    begun: dict[int, int] = {}  # by step: its start
    steps: Annotated[Rows, STEP_MARKS] = msgspec.field(default_factory=STEP_MARKS.rows)


class MarkedSteps:
    def __init__(self, state: MarkedStepsState) -> None:
        self.state = state
        state.begun = BoundedDict(MAX_WAITING_STEPS, state.begun)

    @property
    def buffered(self) -> int:
        return len(self.state.steps)

    def add(self, marks: Columns) -> None:
        steps = []
        for step, time_ns, is_end in zip(
            *(marks[name].tolist() for name in ("step", "ns", "is_end")), strict=True
        ):
            start_ns = self.state.begun.pop(step, None)
            if not is_end:
                self.state.begun[step] = time_ns
            elif start_ns is not None and start_ns <= time_ns:
                steps.append((step, start_ns, time_ns))
        number, starts, ends = np.array(steps, np.int64).reshape(-1, 3).T
        new = STEP_MARKS.rows(len(steps), step=number, start_ns=starts, end_ns=ends)
        self.state.steps = STEP_MARKS.join([self.state.steps, new])[-MAX_WAITING_STEPS:]

    def take(self, through_ns: int) -> Rows:
        """Those that have begun by then."""
        begun = self.state.steps["start_ns"] <= through_ns
        taken, self.state.steps = self.state.steps[begun], self.state.steps[~begun]
        return taken
