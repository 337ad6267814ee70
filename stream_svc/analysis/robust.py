"""Statistics that skip NaN, resist outliers, and stay quick on many short rows."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stream_svc.model.columns import Floats, Ints


def quantile(values: Floats, share: float, axis: int = -1) -> Floats:
    """NaN where there is no value."""
    ordered = np.sort(np.moveaxis(values, axis, -1), axis=-1)
    if not ordered.shape[-1]:
        return np.full(ordered.shape[:-1], np.nan)
    place = np.maximum(np.isfinite(ordered).sum(axis=-1, keepdims=True) - 1, 0) * share
    below = np.take_along_axis(ordered, np.floor(place).astype(int), -1)
    above = np.take_along_axis(ordered, np.ceil(place).astype(int), -1)
    result: Floats = (below + (above - below) * (place % 1))[..., 0]
    return result


def median(values: Floats, axis: int = -1) -> Floats:
    return quantile(values, 0.5, axis)


def mean(values: Floats, axis: int = -1) -> Floats:
    count = np.isfinite(values).sum(axis=axis)
    return np.where(count > 0, np.nansum(values, axis=axis) / np.maximum(count, 1), np.nan)


def median_of_others(values: Floats, sets: Ints) -> Floats:
    """For each cell, the median of its column over the other rows of the same set. A set below 0 has none."""
    result = np.full(values.shape, np.nan)
    order = np.argsort(sets, kind="stable")
    labels, firsts, sizes = np.unique(sets[order], return_index=True, return_counts=True)
    for size in np.unique(sizes[(labels >= 0) & (sizes > 1)]).tolist():
        rows = order[firsts[(sizes == size) & (labels >= 0), None] + np.arange(size)]
        block = np.ascontiguousarray(values[rows].transpose(0, 2, 1))
        ordered = np.sort(block, axis=-1)
        others = np.isfinite(block).sum(axis=-1, keepdims=True) - 1
        middles = []
        for place in (np.maximum(others - 1, 0) // 2, np.maximum(others, 0) // 2):
            at, following = (
                np.take_along_axis(ordered, np.minimum(i, size - 1), -1) for i in (place, place + 1)
            )
            middles.append(np.where(block <= at, following, at))
        middle = np.where(np.isfinite(block) & (others > 0), (middles[0] + middles[1]) / 2, np.nan)
        result[rows] = middle.transpose(0, 2, 1)
    return result


def right_justified(values: Floats, *alongside: Floats) -> list[Floats]:
    """Each row's known values moved to its end, so that `[:, -k:]` is every rank's last k steps."""
    order = np.argsort(np.isfinite(values), axis=1, kind="stable")
    known = np.take_along_axis(np.isfinite(values), order, 1)
    return [np.where(known, np.take_along_axis(each, order, 1), np.nan) for each in (values, *alongside)]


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
