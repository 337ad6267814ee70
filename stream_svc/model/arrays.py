"""Array operations that several stages share."""

import numpy as np

from stream_svc.model.columns import Ints, Mask, Rows, run_lengths, run_starts

# Earlier and later than any time, with room to add to them.
MIN_TIME = -(1 << 62)
MAX_TIME = 1 << 62

_FEW = 1024


def find(sorted_keys: Rows, keys: Rows) -> Ints:
    """Where each key is in `sorted_keys`, or -1."""
    if not len(sorted_keys):
        return np.full(len(keys), -1)
    places = sorted_keys.searchsorted(keys)
    places[sorted_keys.take(places, mode="clip") != keys] = -1
    return places


def count_below(values: Ints, limits: Ints) -> Ints:
    """How many of the values lie below each limit. Both are in order, and none is negative."""
    if len(limits) < _FEW or len(limits) * 8 < len(values):
        return values.searchsorted(limits)
    # A stable sort merges the two runs in one pass. The lowest bit tells them apart.
    merged = np.concatenate((limits, values)).view(np.uint64)
    merged <<= 1
    merged[len(limits) :] |= 1
    merged.sort(kind="stable")
    counts: Ints = (merged.astype(np.uint8) & 1 == 0).nonzero()[0]
    counts -= np.arange(len(limits))
    return counts


def distinct(values: Rows) -> tuple[Rows, Ints]:
    """The values that occur, in order, and which of them each is. For few, it beats `np.unique`."""
    found = np.sort(values, kind="stable")
    found = found.take(run_starts(found))
    return found, found.searchsorted(values)


def median(values: Ints) -> float:
    """`np.median` is a hundred times slower on some processors where most values are equal."""
    ordered = np.sort(values, kind="stable")
    return (float(ordered[(len(values) - 1) // 2]) + float(ordered[len(values) // 2])) / 2


def stable_sort(keys: Rows, key_bits: int) -> tuple[Rows, Ints]:
    """The keys in order, and where each came from.

    Sorting words that hold both key and position is several times faster than a stable `argsort`,
    and twice as fast again where 32 bits hold both. For keys that are nearly in order, `argsort` is faster.
    """
    width = 32 if (len(keys) + 1) << key_bits <= 1 << 32 else 64
    position_bits, unsigned = width - key_bits, np.dtype(f"u{width // 8}")
    if len(keys) > 1 << position_bits:
        order = np.argsort(keys, kind="stable")
        return keys[order], order
    words = keys.astype(unsigned)
    words <<= position_bits
    words |= np.arange(len(keys), dtype=unsigned)
    words.sort()
    order = (words & (1 << position_bits) - 1).view(f"i{width // 8}").astype(np.int64, copy=False)
    words >>= position_bits
    return words.view(f"i{width // 8}"), order


def ordinals(sorted_keys: Rows) -> Ints:
    """How many equal keys precede each."""
    starts = run_starts(sorted_keys)
    return np.arange(len(sorted_keys)) - starts.repeat(run_lengths(starts, len(sorted_keys)))


def latest_before(marked: Mask) -> Ints:
    """For each position, the last marked one before it, or -1."""
    latest = np.full(len(marked), -1)
    latest[1:] = np.maximum.accumulate(np.where(marked, np.arange(len(marked)), -1))[:-1]
    return latest


def largest_in_runs(values: Ints, starts: Ints) -> Ints:
    """The position of the first largest value in each run."""
    largest = np.maximum.reduceat(values, starts).repeat(run_lengths(starts, len(values)))
    candidates: Ints = (values == largest).nonzero()[0]
    return candidates if len(candidates) == len(starts) else candidates[candidates.searchsorted(starts)]


def keep_freed_memory() -> None:
    """Call it once in a process that works through batch after batch of arrays.

    glibc hands freed memory back to the system, to be faulted in again by the next batch, until it has seen
    a block as large as a batch freed. This block is never touched, so it takes no memory.
    """
    np.empty(24 << 20, np.uint8)
