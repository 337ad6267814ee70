"""Steps that the framework marked in the device's track."""

from stream_svc.matching.saved import Saved
from stream_svc.model.activity import STEP_MARKS
from stream_svc.model.columns import Columns, Rows

# Marked steps that wait for their tasks, and starts that wait for their ends.
MAX_WAITING_STEPS = 1 << 16


class MarkedSteps(Saved):
    SAVED = ("_begun", "_steps")

    def __init__(self) -> None:
        self._begun: dict[int, int] = {}
        self._steps = STEP_MARKS.rows()

    @property
    def buffered(self) -> int:
        return len(self._steps)

    def add(self, marks: Columns) -> None:
        steps = []
        for step, time_ns, is_end in zip(
            *(marks[name].tolist() for name in ("step", "ns", "is_end")), strict=True
        ):
            start_ns = self._begun.pop(step, None)
            if not is_end:
                if len(self._begun) >= MAX_WAITING_STEPS:
                    self._begun.clear()
                self._begun[step] = time_ns
            elif start_ns is not None and start_ns <= time_ns:
                steps.append((step, start_ns, time_ns))
        new = STEP_MARKS.rows(len(steps))
        new[:] = steps
        self._steps = STEP_MARKS.join([self._steps, new])[-MAX_WAITING_STEPS:]

    def take(self, through_ns: int) -> Rows:
        """Those that have begun by then."""
        begun = self._steps["start_ns"] <= through_ns
        taken, self._steps = self._steps[begun], self._steps[~begun]
        return taken
