"""Finds rows by a 32-bit id, which may recur, and a time."""

import numpy as np

from stream_svc.model.arrays import MIN_TIME, stable_sort
from stream_svc.model.columns import Ints

_ID_BITS = 32
# Each stream's ids count up, so they fill a stretch of a table. This spreads the stretches apart.
_STREAM_STRIDE = 0x9E3779B1
_SHARED = -2


def around(row_ids: Ints, row_times: Ints, ids: Ints, times: Ints) -> tuple[Ints, Ints]:
    """For each id, its latest row up to that time and its earliest after it, or -1.

    The rows are in the order of their times. Most have a slot of a hash table to themselves, which is
    several times faster than a search.
    """
    size = 2 << len(row_ids).bit_length()
    table, slots, rows = np.full(size, -1, np.int32), _slots(row_ids, size), np.arange(len(row_ids))
    table[slots] = rows
    table[slots.compress(table.take(slots) != rows)] = _SHARED
    only = table.take(_slots(ids, size)).astype(np.int64)
    is_found = np.append(row_ids, [-1, -1]).take(only) == ids
    is_later = np.append(row_times, [MIN_TIME, MIN_TIME]).take(only) > times
    before, after = (only + 1) * (is_found & ~is_later) - 1, (only + 1) * (is_found & is_later) - 1
    if len(unsure := np.flatnonzero(only == _SHARED)):
        rows = np.flatnonzero(table.take(slots) == _SHARED)
        found = _search(row_ids[rows], row_times[rows], ids[unsure], times[unsure])
        before[unsure], after[unsure] = np.append(rows, -1)[found]
    return before, after


def _slots(ids: Ints, size: int) -> Ints:
    slots = ids >> 16
    slots *= _STREAM_STRIDE
    slots += ids
    slots &= size - 1
    return slots


def _search(row_ids: Ints, row_times: Ints, ids: Ints, times: Ints) -> Ints:
    sorted_ids, rows = stable_sort(row_ids, _ID_BITS + 1)
    shift = 62 - _ID_BITS
    earlier = np.searchsorted(row_times, times, "right")
    places = np.searchsorted(sorted_ids << shift | rows, ids << shift | earlier) + np.array([[-1], [0]])
    return np.where(np.append(sorted_ids, -1)[places] == ids, np.append(rows, -1)[places], -1)
