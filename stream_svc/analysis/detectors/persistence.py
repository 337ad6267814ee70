"""Tells a rank that stays above its baseline from one that noise has put there."""

import math
from functools import cached_property
from statistics import NormalDist

import numpy as np

from stream_svc.analysis.robust import mean, median, quantile, right_justified, step_noise, student_threshold
from stream_svc.model.columns import Floats, Ints, Mask

# Healthy cards differ by a few percent, so less is never a fault.
MIN_EXCESS = 0.06
# That much is no evidence, however steady it is.
HEALTHY_EXCESS = 0.02
# A finding lasts until the excess falls below this.
CLEAR_EXCESS = 0.04
MIN_STEPS = 4
# With fewer steps: in one real step, innocent ranks stand 6% above their peers.
SHORT_EXCESS = {1: 0.15, 2: 0.13, 3: 0.11}
WINDOWS = (4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48)
# No real job is steadier, and few steps cannot prove that this one is.
_LEAST_NOISE = 0.004
_PRIOR_DEGREES = 8
# Noise that lingers from step to step shows only in a history of this length.
_STEPS_TO_SEE_DRIFT = 24


class Series:
    """Each rank's excess over a baseline, step by step."""

    def __init__(self, excess: Floats, steps_seen: int, independent_share: float = 1.0) -> None:
        """`independent_share` is the share of the rows that tell something new about the noise."""
        self.values = right_justified(excess)[0][:, -WINDOWS[-1] :]
        self.steps = np.isfinite(self.values).sum(axis=1)
        self._logs = np.log1p(np.maximum(self.values, -0.9))
        noise, differences = step_noise(self._logs)
        if self.steps.max(initial=0) >= _STEPS_TO_SEE_DRIFT:
            noise = max(noise, step_noise(self._logs, block=MIN_STEPS)[0])
        self.noise = max(noise, _LEAST_NOISE)
        # Every rank has a chance to look slow in every step, and a long job must not add them up to an alarm.
        self._chance = 1 / (max(len(excess), 1) * max(15 * steps_seen * min(steps_seen, 1000), 1000))
        degrees = _PRIOR_DEGREES + 0.6 * differences * independent_share
        self._threshold = student_threshold(-NormalDist().inv_cdf(self._chance), degrees)

    def level(self, steps: int) -> Floats:
        return median(self.values[:, -steps:])

    def least_fault(self) -> float:
        """`MIN_EXCESS`, or more where the faster ranks show that healthy ones differ by more."""
        levels = self.level(WINDOWS[-1])
        if np.isfinite(levels).sum() < 16:
            return MIN_EXCESS
        # These two quantiles of a normal distribution lie 1.12 deviations apart.
        observed = float(quantile(levels, 0.3) - quantile(levels, 0.05)) / 1.12
        lasting = observed**2 - 1.6 * self.noise**2 / max(np.median(self.steps), 1)
        return min(max(4 * math.sqrt(max(lasting, 0)), MIN_EXCESS), 0.12)

    def persistent(self, least: float, baseline_steps: float = math.inf) -> Mask:
        """Large, steady, beyond chance, and still so now."""
        found = np.zeros(len(self.values), bool)
        rows = np.flatnonzero(self.level(MIN_STEPS - 1) >= 0.6 * least)
        for steps in WINDOWS:
            rows = rows[~found[rows] & (self.steps[rows] >= steps)]
            if not len(rows):
                break
            values, logs = self.values[rows, -steps:], self._logs[rows, -steps:]
            level = median(values)
            error = self.noise * math.sqrt(1 / steps + 1.6 / baseline_steps)
            # A pause lifts the mean and not the median, whose own error is a quarter larger.
            effect = np.minimum(mean(logs), median(logs) + 0.5 * error) - HEALTHY_EXCESS
            steady = np.mean(values > 0.4 * level[:, None], axis=1) >= (0.8 if steps < 10 else 0.7)
            likely = (level >= least) & steady & (effect >= self._threshold * error)
            if likely.any():
                found[rows[likely]] = self._outlasts_spikes(values[likely], 0.7 * level[likely])
        return found

    def _outlasts_spikes(self, values: Floats, bars: Floats) -> Mask:
        """Rare long batches or pauses are no normal noise: a few in a row must be unlikely too."""
        starts, lows, highs = self._rises
        rises = np.searchsorted(lows, bars) - np.searchsorted(highs, bars)
        # One of the rises is the suspect's own.
        rate = np.maximum(rises - 1, 0) / np.maximum(np.searchsorted(starts, bars), 1)
        unlikely: Mask = (
            _binomial_tail((values >= bars[:, None]).sum(axis=1), values.shape[1], rate) <= self._chance
        )
        return unlikely

    @cached_property
    def _rises(self) -> tuple[Floats, Floats, Floats]:
        """In order of size: every value that has a next one, and both ends of the pairs that rise."""
        before, after = self.values[:, :-1], self.values[:, 1:]
        return (
            np.sort(before[np.isfinite(before)]),
            np.sort(before[after > before]),
            np.sort(after[after > before]),
        )

    def brief(self) -> Mask:
        """Large enough to report although there are too few steps to show that it lasts."""
        least = np.array([SHORT_EXCESS.get(steps, np.inf) for steps in range(MIN_STEPS + 1)])
        lowest = quantile(self.values, 0.0)
        beyond_noise = self.level(MIN_STEPS) * np.sqrt(self.steps) >= 5 * self.noise
        found: Mask = (lowest >= least[np.minimum(self.steps, MIN_STEPS)]) & beyond_noise
        return found

    def still_raised(self, row: int, excess: float) -> bool:
        """Noise must not end a finding, so a small excess needs more steps to clear."""
        needed = (4 * self.noise / max(excess - CLEAR_EXCESS, 0.02)) ** 2
        steps = int(np.clip(needed, MIN_STEPS + 1, WINDOWS[-1]))
        return bool(median(self.values[row, -steps:]) >= CLEAR_EXCESS)


def _binomial_tail(hits: Ints, tries: int, rate: Floats) -> Floats:
    counts = np.arange(tries + 1)
    ways = np.array([math.comb(tries, count) for count in range(tries + 1)], float)
    chances = ways * rate[:, None] ** counts * (1 - rate[:, None]) ** (tries - counts)
    tail: Floats = (chances * (counts >= hits[:, None])).sum(axis=1)
    return tail


def onset(excess: Floats) -> int:
    """The column from which one rank's excess has been raised."""
    known = np.flatnonzero(np.isfinite(excess))
    level = max(float(np.median(excess[known[-MIN_STEPS:]])), MIN_EXCESS)
    gains = np.cumsum(np.clip(excess[known[::-1]], -level, 2 * level) - level / 2)
    return int(known[::-1][max(int(np.argmax(gains)), min(MIN_STEPS - 1, len(known)) - 1)])
