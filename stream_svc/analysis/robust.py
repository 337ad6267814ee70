"""Statistics that skip NaN, resist outliers, and stay quick on many short rows."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stream_svc.model.columns import Floats, Ints, Mask

_ENOUGH_FOR_A_MEDIAN = 255
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def quantile(values: Floats, share: float, axis: int = -1) -> Floats:
    """NaN where there is no value."""
    ordered = np.moveaxis(values, axis, -1).copy()
    ordered.sort()
    if not ordered.shape[-1]:
        return np.full(ordered.shape[:-1], np.nan)
    place = np.maximum(np.isfinite(ordered).sum(axis=-1) - 1, 0) * share
    firsts = np.arange(0, ordered.size, ordered.shape[-1]).reshape(ordered.shape[:-1])
    lower = place.astype(int)
    below, above = (ordered.take(firsts + at) for at in (lower, lower + (place > lower)))
    return np.asarray(below + (above - below) * (place - lower))


def median(values: Floats, axis: int = -1) -> Floats:
    return quantile(values, 0.5, axis)


def mean(values: Floats, axis: int = -1) -> Floats:
    count = np.isfinite(values).sum(axis=axis)
    return np.where(count > 0, np.nansum(values, axis=axis) / np.maximum(count, 1), np.nan)


def weighted_quantile(values: Floats, weights: Floats, share: float) -> Floats:
    """Along the last axis: the least value with that share of the weight at or below it."""
    order = np.argsort(values, axis=-1)
    ordered = np.take_along_axis(values, order, -1)
    weights = np.take_along_axis(np.broadcast_to(weights, values.shape), order, -1)
    running = np.cumsum(np.where(np.isfinite(ordered), weights, 0), axis=-1)
    place = np.argmax(running >= share * running[..., -1:], axis=-1)
    return np.take_along_axis(ordered, place[..., None], -1)[..., 0]


def correlation(first: Floats, second: Floats) -> float:
    """Over all cells; an unknown one counts as the mean."""
    first, second = (np.nan_to_num(each - mean(each.ravel())) for each in (first, second))
    return float(np.sum(first * second) / max(math.sqrt(np.sum(first**2) * np.sum(second**2)), 1e-12))


def sampled(count: int, limit: int) -> Ints:
    """Up to `limit` of `range(count)`, always the same. A fixed stride would follow one axis of a layout."""
    if count <= limit:
        return np.arange(count)
    return np.unique((np.arange(limit) * _GOLDEN_RATIO % 1 * count).astype(np.int64))


def median_of_others(values: Floats, sets: Ints) -> Floats:
    """For each cell, the median of its column over the other rows of the same set. A set below 0 has none."""
    if len(sets) > _ENOUGH_FOR_A_MEDIAN and sets.min() == sets.max() >= 0:  # no rows need be moved
        middle = median(values[sampled(len(sets), _ENOUGH_FOR_A_MEDIAN)], axis=0)
        return np.where(np.isfinite(values), middle, np.nan)
    result = np.full(values.shape, np.nan)
    order = np.argsort(sets, kind="stable")
    labels, firsts, sizes = np.unique(sets[order], return_index=True, return_counts=True)
    for size in np.unique(sizes[(labels >= 0) & (sizes > 1)]).tolist():
        rows = order[firsts[(sizes == size) & (labels >= 0), None] + np.arange(size)]
        if size > _ENOUGH_FOR_A_MEDIAN:
            middle = median(values[rows[:, sampled(size, _ENOUGH_FOR_A_MEDIAN)]], axis=1)[:, None]
            result[rows] = np.where(np.isfinite(values[rows]), middle, np.nan)
            continue
        block = np.ascontiguousarray(np.moveaxis(values[rows], 1, -1))
        ordered = np.sort(block, axis=-1)
        others = np.isfinite(block).sum(axis=-1, keepdims=True) - 1
        middles = []
        for place in (np.maximum(others - 1, 0) // 2, np.maximum(others, 0) // 2):
            at, following = (
                np.take_along_axis(ordered, np.minimum(i, size - 1), -1) for i in (place, place + 1)
            )
            middles.append(np.where(block <= at, following, at))
        middle = np.where(np.isfinite(block) & (others > 0), (middles[0] + middles[1]) / 2, np.nan)
        result[rows] = np.moveaxis(middle, -1, 1)
    return result


def over_peers(times: Floats, sets: Ints) -> Floats:
    """The logarithm of each time over the median of the others in its set. NaN where either is 0."""
    times = np.where(times > 0, times, np.nan)
    return np.log(times / median_of_others(times, sets))


def by_label(values: Floats, labels: Ints, statistic: Callable[[Floats], Floats]) -> Floats:
    """A row for each label from 0. `statistic` reduces the last axis, which holds the rows of a label."""
    sizes = np.bincount(labels + 1, minlength=1)[1:]
    order = np.argsort(labels, kind="stable")[len(labels) - sizes.sum() :]
    firsts, result = np.cumsum(sizes) - sizes, np.full((len(sizes), *values.shape[1:]), np.nan)
    for size in np.unique(sizes[sizes > 0]).tolist():
        rows = order[firsts[sizes == size, None] + sampled(size, _ENOUGH_FOR_A_MEDIAN)]
        result[sizes == size] = statistic(np.moveaxis(values[rows], 1, -1))
    return result


def right_justified(values: Floats, *alongside: Floats) -> list[Floats]:
    """Each row's known values moved to its end, so that `[:, -k:]` is every rank's last k steps."""
    known = np.isfinite(values)
    places = np.arange(values.shape[1])[::-1] < known.sum(axis=1)[:, None]
    return [_moved(each, known, places) for each in (values, *alongside)]


def left_justified(values: Floats) -> Floats:
    known = np.isfinite(values)
    return _moved(values, known, np.arange(values.shape[1]) < known.sum(axis=1)[:, None])


def _moved(values: Floats, sources: Mask, targets: Mask) -> Floats:
    """Masks are several times faster than places."""
    moved = np.full(values.shape, np.nan)
    moved[targets] = values[sources]
    return moved


def step_noise(values: Floats, block: int = 1) -> tuple[float, int]:
    """The deviation of a value from step to step, and the differences that it rests on.

    Taken from successive differences, so that neither a rank's level nor its onset counts as noise.
    Between sums of `block` steps, it also takes in noise that lingers.
    """
    if values.shape[1] < 2 * block:
        return 0.0, 0
    sums = sliding_window_view(values, block, axis=1).sum(axis=-1) / math.sqrt(block)
    differences = np.abs(sums[:, block:] - sums[:, :-block])
    differences = differences[np.isfinite(differences)]
    if not len(differences):
        return 0.0, 0
    capped = np.minimum(differences, 4.5 * np.median(differences))
    return math.sqrt(float(np.mean(capped**2)) / 2), len(differences)


def student_threshold(z: float, degrees: float) -> float:
    """The t that is about as unlikely as `z`, with so many degrees of freedom."""
    return math.sqrt(degrees * math.expm1(z * z / (degrees - 0.5)))
