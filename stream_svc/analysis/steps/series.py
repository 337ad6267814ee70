"""Tells a rank that stays above its baseline, or keeps rising above it, from one that noise has put there."""

import math
from functools import cached_property
from statistics import NormalDist

import numpy as np

from stream_svc.analysis import thresholds
from stream_svc.analysis.robust import left_justified, median, sampled, step_noise, student_threshold
from stream_svc.analysis.thresholds import MIN_STEPS, RECENT_STEPS
from stream_svc.model.columns import Floats, Ints, Mask

# A rank's last so many steps are each tried as the time since its fault began.
_SPANS = np.array([MIN_STEPS, 5, 6, 8, 10, 14, 20, 28, 40, RECENT_STEPS])
_IN_SPAN = np.arange(RECENT_STEPS) >= RECENT_STEPS - _SPANS[:, None]
# No real job is steadier, and few steps cannot prove that this one is.
_LEAST_NOISE = 0.004
_PRIOR_DEGREES = 8
# Of the spread of sound ranks, that a slow one stands above them.
_DEVIATIONS = 3.4
_RANKS_SAMPLED = 256
# Ranks that are looked at closely in one window, the highest first.
MAX_SUSPECTS = 256


class Series:
    """Each rank's excess over a baseline, step by step, as a logarithm. NaN where it is not known."""

    def __init__(
        self, values: Floats, least: float, independent_share: float, *, lingers: bool = True
    ) -> None:
        """`independent_share` is the share of the rows that tell something new about the noise.

        `lingers` says that load can be part of the noise, and so keep a rank high for many steps.
        """
        self.values, self.least = values, least
        known = np.isfinite(values)
        self._counts = np.zeros((len(values), values.shape[1] + 1), np.int32)
        np.cumsum(known, axis=1, out=self._counts[:, 1:])
        self._packed = values if known.all() else left_justified(values)
        self._sample = sampled(len(values), _RANKS_SAMPLED)
        packed = self._packed[self._sample]
        noise, differences = step_noise(packed)
        self.noise = max(noise, _LEAST_NOISE)
        # Noise that lingers shows only between blocks of steps. What exceeds a random walk is a fault.
        for block in (4, 12):
            if lingers and self.steps.max(initial=0) >= 6 * block:
                between = step_noise(packed, block)[0]
                self.noise = max(self.noise, between * (between < block * noise))
        self._degrees = _PRIOR_DEGREES + 0.6 * differences * independent_share

    @property
    def steps(self) -> Ints:
        return self._counts[:, -1].astype(np.int64)

    def allow_for_spread(self, has_peers: Mask) -> None:
        """Raise `least` where sound ranks are seen to differ by more than it allows for."""
        rows = self._sample[(self.steps > 0)[self._sample] & has_peers[self._sample]]
        levels = np.sort(median(self.values[rows, -RECENT_STEPS:]))
        by_chance = self.noise**2 / np.clip(np.median(self.steps), 1, RECENT_STEPS)
        # A few ranks move the expected spread only a little, and the highest is the one in question.
        sound = levels[:-1][np.abs(levels[:-1]) < self.least]
        variance = (3 * (self.least / _DEVIATIONS) ** 2 + (sound**2 - by_chance).sum()) / (3 + len(sound))
        if len(levels) >= 6:
            # A wide spread shows both in the faster ranks and in the middle ones; slow ranks upset only one.
            # In a normal distribution, these quantiles lie 1.39 and 0.77 deviations apart.
            low, lower, upper, high = np.quantile(levels, (0.05, 0.35, 0.4, 0.65))
            wide = float(min((upper - low) / 1.39, (high - lower) / 0.77))
            variance = max(variance, wide**2 - 1.6 * by_chance) if wide > self.least / 2 else variance
        self.least = max(_DEVIATIONS * math.sqrt(max(variance, 0)), self.least)

    def recent(
        self, end: int, firsts: Ints | int = 0, steps: int = RECENT_STEPS, rows: Ints | None = None
    ) -> Floats:
        """Each rank's last known values before column `end`, from its column in `firsts` on."""
        rows = np.arange(len(self.values)) if rows is None else rows
        places = self._counts[rows, end, None] + np.arange(-steps, 0)
        values = self._packed[rows[:, None], np.maximum(places, 0)]
        earliest = self._counts[rows, np.broadcast_to(firsts, len(self.values))[rows]]
        return np.where(places >= earliest[:, None], values, np.nan)

    def visible(self, chance: float) -> float:
        """About the least excess that would be found in the steps that there are."""
        steps = np.clip(np.median(self.steps), 1, RECENT_STEPS)
        return max(self.least, float(self._threshold(chance) * self.noise / math.sqrt(steps)))

    def _threshold(self, chance: float) -> float:
        return student_threshold(-NormalDist().inv_cdf(chance), self._degrees)

    def steady(self, end: int, firsts: Ints, chance: float, *, is_last: bool = False) -> dict[int, int]:
        """Rows whose excess is large, steady and beyond chance, and still so; each with its span of steps."""
        now = median(self.recent(end, firsts, MIN_STEPS - 1))
        rows = np.flatnonzero(now >= 0.6 * self.least)
        if not len(rows):
            return {}
        recent = self.recent(end, firsts, rows=rows)
        averages = np.cumsum(recent[:, ::-1], axis=1)[:, _SPANS - 1] / _SPANS
        error = self.noise / np.sqrt(_SPANS)
        bar = self.least / 2 + self._threshold(chance) * error
        if is_last:
            # Over many looks, a sound rank's own level meets the worst noise. In one look it seldom does.
            bar = np.hypot(self.least, np.maximum(bar - 0.9 * self.least, 0))
        likely = np.flatnonzero((averages >= np.maximum(bar, self.least)).any(axis=1))
        if not len(likely):
            return {}
        likely = likely[np.argsort(-now[rows[likely]])[: 4 * MAX_SUSPECTS]]
        spans = np.where(_IN_SPAN, recent[likely, None], np.nan)
        level = median(spans)
        raised = (spans > 0.5 * level[..., None]).sum(axis=2)
        # A pause lifts the mean and not the median, whose own error is a quarter larger.
        passes = (level >= self.least) & (np.minimum(averages[likely], level + 0.5 * error) >= bar)
        passes &= (raised >= np.maximum(0.7 * _SPANS, MIN_STEPS)) & (
            median(recent[likely, 1 - MIN_STEPS :])[:, None] > 0.5 * level
        )
        found = {}
        for at, span in zip(*np.nonzero(passes), strict=True):
            row, steps, height = int(rows[likely[at]]), int(_SPANS[span]), 0.7 * level[at, span]
            if row not in found:
                # Rare long batches or pauses are no normal noise: a few in a row must be unlikely too.
                rises, cells = self._others_rises(row, height)
                highs = int((spans[at, span] >= height).sum())
                if _binomial_tail(highs, steps, rises / cells) <= chance:
                    found[row] = steps
        return found

    def bursting(self, end: int, firsts: Ints, chance: float, doubt: float) -> dict[int, int]:
        """Rows that are high far more often than the others; each with the steps since its first burst.

        The others' bursts are taken to be `doubt` deviations more frequent than was seen.
        """
        if not len(self._spiky):
            return {}
        recent = self.recent(end, firsts, rows=self._spiky)
        high = recent >= self._burst_height
        starts = _starts(high).sum(axis=1)
        usual = np.median(starts) if 2 * len(self._spiky) > len(self.values) > 3 else 0
        likely = np.flatnonzero((starts >= 2 * max(usual, 1)) & high[:, -8:].any(axis=1))
        found: dict[int, int] = {}
        for at in likely[np.argsort(-starts[likely])[:MAX_SUSPECTS]].tolist():
            row, height = int(self._spiky[at]), max(self._burst_height, 0.6 * np.median(recent[at, high[at]]))
            rises, cells = self._others_rises(row, height)
            rate = (rises + doubt * (1 + math.sqrt(rises))) / cells
            for steps in {min(span, int(np.isfinite(recent[at]).sum())) for span in (20, 40, RECENT_STEPS)}:
                above = recent[at, -steps:] >= height
                # A long burst is one event more than it is many.
                highs = min(int(above.sum()), 2 * int(_starts(above).sum()))
                is_often = highs >= thresholds.MIN_BURST_STEPS and above.mean() >= thresholds.MIN_BURST_SHARE
                if is_often and _binomial_tail(highs, steps, rate) <= chance:
                    found[row] = max(found.get(row, 0), steps - int(above.argmax()))
        return found

    @cached_property
    def _burst_height(self) -> float:
        # Among few ranks, the bursts themselves make most of the changes from step to step.
        usual = 1.48 * median(np.abs(self.values[self._sample, -RECENT_STEPS:]).ravel())
        return max(thresholds.BURST_EXCESS, 2 * self.least, 4.5 * min(self.noise, float(usual)))

    @cached_property
    def _spiky(self) -> Ints:
        return np.flatnonzero(_starts(self._packed >= self._burst_height).sum(axis=1) > 1)

    def _others_rises(self, row: int, height: float) -> tuple[int, int]:
        """How often other ranks rose to that height while this one did not, and in how many steps."""
        others = self.values[self._sample[self._sample != row]]
        rises = (
            _starts(others >= height)[:, 1:] & ~(self.values[row, 1:] >= height) & (others[:, :-1] < height)
        )
        quiet = np.isfinite(others[:, 1:]) & ~(self.values[row, 1:] >= height)
        return int(rises.sum()), max(int(quiet.sum()), 1)


def _starts(high: Mask) -> Mask:
    starts = high.copy()
    starts[..., 1:] &= ~high[..., :-1]
    return starts


def _binomial_tail(hits: int, tries: int, rate: float) -> float:
    rate = min(rate, 1.0)
    return sum(math.comb(tries, k) * rate**k * (1 - rate) ** (tries - k) for k in range(hits, tries + 1))
