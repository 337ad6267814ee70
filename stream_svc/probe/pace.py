"""How often to read the recorder."""

from __future__ import annotations

import math

# Seconds between wake-ups: seldom enough to cost little, often enough to show a stall in time.
TICK_S = 2.0
FASTEST_S = 0.25
# A ring of more entries than this is read at every other wake-up, if it lasts that long.
_CHEAP_BUFFER = 512


class Pace:
    """Short steps are sampled at a fixed cost: each reading holds a few whole ones. A step that would
    not fit in the ring is followed by reading faster, at a cost that grows with its calls.
    """

    def __init__(self, buffer: int) -> None:
        self._buffer = buffer
        self._slowest_s = TICK_S if buffer <= _CHEAP_BUFFER else 2 * TICK_S
        self.interval_s = self._slowest_s
        self._peak_rate = 0.0
        self._calls_per_step = 0.0
        self._calls_since_step = 0

    def observe(self, calls: int, steps: int, seconds: float) -> None:
        # Calls come in bursts, so a peak is remembered for about a minute.
        self._peak_rate = max(calls / max(seconds, FASTEST_S), self._peak_rate * 0.5 ** (seconds / 60))
        self._calls_since_step += calls
        if steps:
            self._calls_per_step, self._calls_since_step = self._calls_since_step / steps, 0
        self.interval_s = self._slowest_s
        if max(self._calls_per_step, self._calls_since_step) > self._buffer / 2:
            lasts_s = 0.75 * self._buffer / max(self._peak_rate, 1)
            self.interval_s = min(max(2 ** math.floor(math.log2(lasts_s)), FASTEST_S), self._slowest_s)


def next_multiple(now_s: float, interval_s: float) -> float:
    """Ranks read at the same moments by the wall clock: they then sample the same steps, and a job
    pays once for the pause, not once for each rank.
    """
    return (now_s // interval_s + 1) * interval_s
