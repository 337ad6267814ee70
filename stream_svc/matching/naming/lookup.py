"""Finds rows by a 32-bit id, which may recur, and a time."""

import numpy as np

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
    if not len(row_ids):
        return np.full(len(ids), -1), np.full(len(ids), -1)
    size = 4 << len(row_ids).bit_length()
    table, slots, rows = np.full(size, -1, np.int32), _slots(row_ids, size), np.arange(len(row_ids))
    table[slots] = rows
    table[slots.compress(table.take(slots) != rows)] = _SHARED
    entries = table.take(_slots(ids, size)).astype(np.int64)
    only = np.maximum(entries, -1)
    only[row_ids.take(only) != ids] = -1
    before = np.where(row_times.take(only) > times, -1, only)
    after = only - before - 1
    if len(unsure := (entries == _SHARED).nonzero()[0]):
        rows = (table.take(slots) == _SHARED).nonzero()[0]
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
    rows = row_ids.argsort(kind="stable")
    sorted_ids = row_ids.take(rows)
    shift = 62 - _ID_BITS
    earlier = np.searchsorted(row_times, times, "right")
    places = np.searchsorted(sorted_ids << shift | rows, ids << shift | earlier) + np.array([[-1], [0]])
    return np.where(np.append(sorted_ids, -1)[places] == ids, np.append(rows, -1)[places], -1)
