from collections import deque
from functools import reduce

import numpy as np

from stream_svc.analysis.calls.totals import plus
from stream_svc.model.columns import Floats, Ints

RECENT_STEPS = 16


class RecentTimes:
    """Time booked to ranks or endpoints, as its mean in a step over about the last `RECENT_STEPS`."""

    def __init__(self) -> None:
        self._open: Floats = np.zeros(0)
        self._windows: deque[tuple[int, Floats]] = deque()  # steps and times

    def add(self, numbers: Ints, times_ns: Ints) -> None:
        self._open = plus(self._open, np.bincount(numbers, times_ns))

    def close_window(self, new_steps: int) -> None:
        """A window in which no step ended counts with the next."""
        if new_steps <= 0:
            return
        self._windows.append((new_steps, self._open))
        self._open = np.zeros(0)
        while self._steps() - self._windows[0][0] >= RECENT_STEPS:
            self._windows.popleft()

    def per_step(self, length: int = 0) -> Floats:
        return reduce(plus, (times for _, times in self._windows), np.zeros(length)) / max(self._steps(), 1)

    def _steps(self) -> int:
        return sum(steps for steps, _ in self._windows)
