"""Takes out of a rank's excess what its stated work explains: tokens, shapes, and bytes for its experts."""

from collections.abc import Callable, Sequence

import numpy as np

from stream_svc.analysis.thresholds import MAX_WORK_EXPONENT
from stream_svc.model.columns import Floats

# Changes of work, from one step to the next, that it takes to learn how time follows them.
_FEWEST_CHANGES = 8

# Takes from each logarithm that of its peers.
Compare = Callable[[Floats], Floats]


class WorkModel:
    """How time grows with each measure of work, as the range of exponents that the job's steps allow.

    All values are logarithms, by rank and step; times may have a further axis. Within the range a rank gets
    the benefit of the doubt, so stated work can excuse it and never accuse it.
    """

    def __init__(self, times: Floats, measures: Sequence[Floats], compare: Compare) -> None:
        self._exponents: list[tuple[Floats, Floats]] = []
        for measure in measures:
            # Against the same peers as the times.
            known = np.isfinite(times).reshape(*measure.shape, -1).any(axis=2)
            more = _like(compare(np.where(known, measure, np.nan)), times)
            self._exponents.append(_exponents(self.unexplained(times, measures, compare), more))

    def unexplained(self, times: Floats, measures: Sequence[Floats], compare: Compare) -> Floats:
        """Work is taken out first, since the peer with the median time need not have the median work."""
        doubt: Floats | int = 0
        for measure, (lowest, highest) in zip(measures, self._exponents, strict=False):
            times = times - _like(measure, times) * (lowest + highest) / 2
            doubt = doubt + np.abs(_like(compare(measure), times)) * (highest - lowest) / 2
        return compare(times) - doubt


def _like(measure: Floats, times: Floats) -> Floats:
    return measure.reshape(measure.shape + (1,) * (times.ndim - measure.ndim))


def _exponents(excess: Floats, measure: Floats) -> tuple[Floats, Floats]:
    """From changes within each rank, since between ranks a slow card could pass for a large batch."""
    work, time = np.broadcast_arrays(np.diff(measure, axis=1), np.diff(excess, axis=1))
    known = np.isfinite(work + time)
    work, time, count = np.where(known, work, 0), np.where(known, time, 0), known.sum(axis=(0, 1))
    variation = np.maximum((work**2).sum(axis=(0, 1)), 1e-12)
    slope = (work * time).sum(axis=(0, 1)) / variation
    scatter = ((time - slope * work) ** 2).sum(axis=(0, 1)) / np.maximum(count, 1)
    doubt = np.where((count < _FEWEST_CHANGES) | (variation < 1e-9), np.inf, 3 * np.sqrt(scatter / variation))
    # Work that hardly changes leaves a wide range. It need not excuse more than the busier ranks take.
    more = np.where(np.isfinite(excess) & (measure > 0), measure, 0)
    taken = np.nansum(more * excess, axis=(0, 1)) / np.maximum((more**2).sum(axis=(0, 1)), 1e-12)
    lowest, highest = (np.clip(each, 0, MAX_WORK_EXPONENT) for each in (slope - doubt, slope + doubt))
    return lowest, np.clip(taken, lowest, highest)
