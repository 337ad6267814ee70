"""Compares ranks operator by operator, and finds the references: the operators on which sound peers agree.

Load changes some operators and leaves others: long documents lengthen attention, and a hot expert its own
matmul. Which those are is learnt from the steps, never from a name. A slow card slows the references too.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from stream_svc.analysis.robust import (
    by_label,
    mean,
    median,
    median_of_others,
    sampled,
    weighted_quantile,
)
from stream_svc.analysis.steps.history import StepGrid
from stream_svc.analysis.steps.workload import Compare, WorkModel
from stream_svc.analysis.thresholds import (
    BURST_EXCESS,
    HEALTHY_SPREAD,
    ODDLY_FAST,
    RECENT_STEPS,
    REFERENCE_CORRELATION,
    REFERENCE_SPREAD,
)
from stream_svc.model.columns import Floats, Ints, Mask

# Operators that are compared in one job. Its stages have a dozen each, mostly the same.
MAX_OPERATORS = 32
# Ranks that the references are learnt from, and peers that one rank's operators are held against.
_RANKS_SAMPLED = 256
_PEERS_SAMPLED = 16


class Operators:
    def __init__(self, grid: StepGrid, usable: Mask, sets: Ints, work: Sequence[Floats]) -> None:
        """`sets` labels like peers, and `work` is as for `WorkModel`."""
        self._grid, self._usable, self._sets, self._work = grid, usable, sets, work
        self._sample = _some_of_each(sets)
        keys, times = (each[self._sample].ravel() for each in (grid.operator_keys, grid.operator_ns))
        present, key_of = np.unique(keys, return_inverse=True)
        totals = np.bincount(key_of, times * (keys > 0))
        self.keys = present[
            np.argsort(-totals, kind="stable")[: min(np.count_nonzero(totals), MAX_OPERATORS)]
        ]
        self._places = np.full(1 << 16, len(self.keys), np.uint8)
        self._places[self.keys] = np.arange(len(self.keys))

    def times(self, rows: Ints, columns: Ints) -> Floats:
        """By rank, step and operator."""
        cells = np.ix_(rows, columns)
        times = np.full((len(rows), len(columns), len(self.keys) + 1), np.nan)
        places = self._places[self._grid.operator_keys[cells]].astype(np.intp)
        np.put_along_axis(times, places, self._grid.operator_ns[cells], -1)
        return np.where(self._usable[cells][..., None] & (times > 0), times, np.nan)[..., :-1]

    def beside_peers(self, row: int, columns: Ints) -> tuple[Floats, Floats]:
        """By step and operator: the rank's times, and its like peers'."""
        times = self.times(self._with_peers(row), columns)
        return times[0], median(times[1:], axis=0)

    def excess(self, row: int, columns: Ints) -> Floats:
        """By step and operator: the logarithm over its like peers, less what stated work explains."""
        rows = self._with_peers(row)
        times, work = np.log(self.times(rows, columns)), [each[np.ix_(rows, columns)] for each in self._work]
        excess: Floats = self._model.unexplained(
            times, work, lambda each: each[:1] - median(each[1:], axis=0)
        )[0]
        return excess

    def time_to_spare(self, row: int, columns: Ints) -> Floats:
        """By step: how long the rank would wait if it met its peers after each operator, noise apart."""
        times = self.times(self._with_peers(row), columns)
        spare = np.fmax.reduce(times) - times[0] * (1 + 2 * HEALTHY_SPREAD)
        total: Floats = np.fmax(spare, 0).sum(axis=1)
        return total

    def _with_peers(self, row: int) -> Ints:
        peers = np.flatnonzero((self._sets == self._sets[row]) & (np.arange(len(self._sets)) != row))
        return np.append(row, peers[sampled(len(peers), _PEERS_SAMPLED)])

    @cached_property
    def _learnt_columns(self) -> Ints:
        columns = np.flatnonzero(self._usable[self._sample].any(axis=0))
        return columns[-2 * RECENT_STEPS :]

    @cached_property
    def _sample_times(self) -> Floats:
        return self.times(self._sample, self._learnt_columns)

    @cached_property
    def _usual(self) -> Floats:
        """By sampled rank and operator."""
        return mean(self._sample_times, axis=1)

    def _compare(self, values: Floats) -> Floats:
        return values - median_of_others(values, self._sets[self._sample])

    @cached_property
    def _lessons(self) -> tuple[Floats, list[Floats], Compare]:
        """The sample, as `WorkModel` takes it."""
        cells = np.ix_(self._sample, self._learnt_columns)
        return np.log(self._sample_times), [each[cells] for each in self._work], self._compare

    @cached_property
    def _model(self) -> WorkModel:
        return WorkModel(*self._lessons)

    def _differences(self, excess: Floats) -> Floats:
        """By rank and operator, signed. What a rank's operators share may be its card, and is left out."""
        levels, weights = median(excess, axis=1), np.nan_to_num(self._usual)
        slower, faster = (weighted_quantile(side, weights, 1 / 3) for side in (levels, -levels))
        common = np.maximum(np.maximum(slower, faster), 0)[:, None]
        return levels - np.clip(levels, -common, common)

    @property
    def is_dense(self) -> Mask:
        """References on which no single rank stands out either, as the one with a hot expert does."""
        stands_out = np.abs(self._differences(self._compare(self._lessons[0]))) > BURST_EXCESS
        dense: Mask = self.is_reference & ~stands_out.any(axis=0)
        return dense

    @cached_property
    def is_reference(self) -> Mask:
        excess = self._model.unexplained(*self._lessons)
        # A fault that begins moves its rank against its peers, and one of the whole job moves every time.
        # Load moves both, and in sound ranks too.
        varies = np.fmin(_variation(excess), _variation(self._lessons[0]))
        differences = self._differences(excess)
        spread = np.fmax(
            weighted_quantile(varies.T, np.ones(len(varies)), 0.3), median(np.abs(differences), axis=0)
        )
        # No fault makes an operator faster. The others may wait in it, as in a collective that is not known.
        spread[(differences < -ODDLY_FAST).any(axis=0)] = np.inf
        # Every set of peers needs some, so the bar is that of the set whose best operator is worst.
        best = np.fmin.reduce(np.where(self._is_common, spread, np.nan), axis=1, initial=np.nan)
        agree: Mask = ~(spread > np.fmax.reduce(1.5 * best, initial=REFERENCE_SPREAD))
        if not agree.all():
            steady = agree & ~(_correlation(excess, int(np.nanargmax(spread))) > REFERENCE_CORRELATION)
            agree = steady if (self._is_common & steady)[np.isfinite(best)].any(axis=1).all() else agree
        return agree

    @cached_property
    def _is_common(self) -> Mask:
        """By set of peers and operator: whether nearly all of its ranks' steps have it."""
        known = np.isfinite(self._sample_times)
        presence = known.sum(axis=1) / np.maximum(known.any(axis=2).sum(axis=1), 1)[:, None]
        presence[~known.any(axis=(1, 2))] = np.nan
        return by_label(presence, self._sets[self._sample], mean) >= 0.9

    def time_in(self, operators: Mask) -> Floats:
        """Each step's time in those of the operators that are common among its peers."""
        sets, is_common = self._sets, self._is_common
        usual = np.zeros((sets.max(initial=0) + 2, len(self.keys) + 1))
        usual[: len(is_common), :-1] = np.where(
            is_common & operators, by_label(self._usual, sets[self._sample], median), 0
        )
        places, counted = self._places[self._grid.operator_keys], usual > 0
        in_cell = counted[sets[:, None, None], places]
        times = np.einsum("rso,rso->rs", self._grid.operator_ns, in_cell).astype(float)
        # A rank may run another kernel for one of them, or not count it among its costliest.
        rows, columns = np.nonzero(in_cell.sum(axis=2) < counted.sum(axis=1)[sets, None])
        share = usual[sets[rows, None], places[rows, columns]].sum(axis=1) / usual.sum(axis=1)[sets[rows]]
        times[rows, columns] /= np.where(share > 0.5, share, np.nan)
        return np.where(self._usable & (times > 0), times, np.nan)


def _some_of_each(sets: Ints) -> Ints:
    labels = np.unique(sets[sets >= 0])
    if len(sets) <= _RANKS_SAMPLED or not 0 < 4 * len(labels) < len(sets):
        return np.arange(len(sets))
    members = (np.flatnonzero(sets == label) for label in labels)
    return np.concatenate(
        [rows[sampled(len(rows), max(_RANKS_SAMPLED // len(labels), 4))] for rows in members]
    )


def _variation(values: Floats) -> Floats:
    """By rank and operator: the deviation over the steps, which a few odd ones do not move."""
    return 1.48 * median(np.abs(values - median(values, axis=1)[:, None]), axis=1)


def _correlation(excess: Floats, operator: int) -> Floats:
    """Of each operator's changes from step to step with this one's. By their signs, which no fault sways."""
    signs = np.sign(np.diff(excess, axis=1)).reshape(-1, excess.shape[-1])
    agreement = signs * signs[:, operator, None]
    doubt = 1 / np.sqrt(np.maximum(np.isfinite(agreement).sum(axis=0), 1))
    correlation: Floats = np.sin(np.pi / 2 * (mean(agreement, axis=0) - doubt))
    return correlation
