"""When a job last gave data and last advanced, on the aggregator's clock."""

from collections import deque

LOST_AFTER_S = 15.0
LOST_AFTER_STEPS = 5


class Pulse:
    def __init__(self, now_s: float, window_s: float) -> None:
        self.data_s = self.progress_s = now_s
        self.over_since_s: float | None = None
        self._window_s = window_s
        self._pauses_s: deque[float] = deque([0.0], maxlen=8)

    def data_came(self, now_s: float) -> None:
        if now_s - self.data_s > self._window_s:
            self._pauses_s.append(now_s - self.data_s)
        self.data_s, self.over_since_s = now_s, None

    def patience_s(self, step_ns: float | None) -> float:
        """The silence that means something. Some sources deliver once a minute, and teach us so."""
        usual_pause_s = min(max(self._pauses_s), 300)
        steps_s = LOST_AFTER_STEPS * (step_ns or 0) / 1e9
        return max(LOST_AFTER_S, 3 * self._window_s, steps_s, 2.5 * usual_pause_s)
