"""Tells a rank that stays above its yardstick from one that noise has put there."""

import math

import numpy as np

from stream_svc.analysis.robust import mean, median, quantile, right_justified, step_noise, student_threshold
from stream_svc.model.columns import Floats, Mask

# Healthy cards differ by a few percent, so less is never a fault.
MIN_EXCESS = 0.055
# A finding lasts until the excess falls below this.
CLEAR_EXCESS = 0.03
MIN_STEPS = 4
# With fewer steps: in one real step, innocent ranks stand 6% above their peers.
SHORT_EXCESS = {1: 0.15, 2: 0.13, 3: 0.11}
WINDOWS = (4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48)
# No real job is steadier, and few steps cannot prove that this one is.
_LEAST_NOISE = 0.004
_PRIOR_DEGREES = 8


class Series:
    """Each rank's excess over a yardstick, step by step."""

    def __init__(self, excess: Floats, chances: float, independent_share: float = 1.0) -> None:
        """`chances` is how many ranks and steps have had the chance to look slow by luck."""
        self.values = right_justified(excess)[0][:, -WINDOWS[-1] :]
        self.steps = np.isfinite(self.values).sum(axis=1)
        self._logs = np.log1p(np.maximum(self.values, -0.9))
        noise, differences = step_noise(self._logs)
        self.noise = max(noise, _LEAST_NOISE)
        degrees = _PRIOR_DEGREES + 0.6 * differences * independent_share
        self._threshold = student_threshold(math.sqrt(2 * math.log(max(chances, 1) * 300)), degrees)

    def level(self, steps: int) -> Floats:
        return median(self.values[:, -steps:])

    def spread(self) -> float:
        """How far healthy ranks differ for good, judged by the faster half."""
        levels = self.level(WINDOWS[-1])
        if np.isfinite(levels).sum() < 16:
            return 0.0
        observed = float(quantile(levels, 0.3) - quantile(levels, 0.05)) / 1.12
        return math.sqrt(max(observed**2 - 1.6 * self.noise**2 / max(np.median(self.steps), 1), 0))

    def persistent(self, least: float, yardstick_steps: float = math.inf) -> Mask:
        """Large, steady, beyond chance, and still so now."""
        found = np.zeros(len(self.values), bool)
        rows = np.flatnonzero(self.level(MIN_STEPS - 1) >= 0.6 * least)
        for steps in WINDOWS:
            rows = rows[self.steps[rows] >= steps]
            values, logs = self.values[rows, -steps:], self._logs[rows, -steps:]
            error = self.noise * math.sqrt(1 / steps + 1.6 / yardstick_steps)
            # A pause lifts the mean and not the median, whose own error is a quarter larger.
            effect = np.minimum(mean(logs), median(logs) + 0.5 * error)
            steady = np.mean(values > 0.4 * np.maximum(median(values), least)[:, None], axis=1) >= 0.8
            found[rows] |= (median(values) >= least) & steady & (effect >= self._threshold * error)
        return found

    def brief(self) -> Mask:
        """Large enough to report although there are too few steps to show that it lasts."""
        least = np.array([SHORT_EXCESS.get(steps, np.inf) for steps in range(MIN_STEPS + 1)])
        lowest = quantile(self.values, 0.0)
        beyond_noise = self.level(MIN_STEPS) * np.sqrt(self.steps) >= 5 * self.noise
        found: Mask = (lowest >= least[np.minimum(self.steps, MIN_STEPS)]) & beyond_noise
        return found

    def has_cleared(self, row: int, excess: float) -> bool:
        """Noise must not end a finding, so a small excess needs more steps to clear."""
        steps = int(
            np.clip((4 * self.noise / max(excess - CLEAR_EXCESS, 0.02)) ** 2, MIN_STEPS + 1, WINDOWS[-1])
        )
        return bool(median(self.values[row, -steps:]) < CLEAR_EXCESS)


def onset(excess: Floats) -> int:
    """The column from which one rank's excess has been raised."""
    known = np.flatnonzero(np.isfinite(excess))
    level = max(float(np.median(excess[known[-MIN_STEPS:]])), MIN_EXCESS)
    gains = np.cumsum(np.clip(excess[known[::-1]], -level, 2 * level) - level / 2)
    return int(known[::-1][max(int(np.argmax(gains)), min(MIN_STEPS - 1, len(known)) - 1)])
