"""When a job last gave data and last advanced, on the aggregator's clock."""

from collections import deque

LOST_AFTER_S = 15.0
LOST_AFTER_STEPS = 5
# No source is taken to deliver less often than this.
LONGEST_USUAL_PAUSE_S = 300.0


class Liveness:
    def __init__(self, now_s: float, window_s: float) -> None:
        self.data_s = self.progress_s = now_s
        self.over_since_s: float | None = None
        self._window_s = window_s
        self._silences_s: deque[float] = deque([0.0], maxlen=8)
        # The longest standstill in each of the last windows that saw progress.
        self._standstills_s: deque[float] = deque([0.0, 0.0], maxlen=8)
        self._window_began_s = self._first_s = now_s

    def data_came(self, now_s: float) -> None:
        if now_s - self.data_s > self._window_s:
            self._silences_s.append(now_s - self.data_s)
        self.data_s, self.over_since_s = now_s, None

    def advanced(self, now_s: float) -> None:
        if now_s - self._window_began_s >= self._window_s:
            self._standstills_s.append(0.0)
            self._window_began_s = now_s
        self._standstills_s[-1] = max(self._standstills_s[-1], now_s - self.progress_s)
        self.progress_s = now_s

    @property
    def has_advanced(self) -> bool:
        """After the first window, in which the senders report data that may be old."""
        return self.progress_s - self._first_s >= self._window_s / 2

    def watched_s(self, now_s: float) -> float:
        return now_s - self._first_s

    def usual_pause_s(self) -> float:
        """Between two signs of progress. The longest is left out, since it may have been a stall."""
        return max(min(sorted(self._standstills_s)[-2], LONGEST_USUAL_PAUSE_S), self._window_s)

    def patience_s(self, step_ns: float | None) -> float:
        """The silence after which the job is lost. It is longer for a source that delivers seldom."""
        usual_silence_s = min(max(self._silences_s), LONGEST_USUAL_PAUSE_S)
        steps_s = LOST_AFTER_STEPS * (step_ns or 0) / 1e9
        return max(LOST_AFTER_S, 3 * self._window_s, steps_s, 2.5 * usual_silence_s)
