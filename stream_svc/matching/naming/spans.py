"""Host records carry no links. One belongs to the innermost span of its thread that encloses it."""

import numpy as np

from stream_svc.model.arrays import MAX_TIME, count_below, distinct, find
from stream_svc.model.columns import Columns, Ints, Mask, run_lengths, run_starts

_STAMP_BITS = 51
_MAX_THREADS = 2047
_PLACES = (("stamp", "at"), ("begin", "from"))
# Earlier siblings stepped over in search of an enclosing span, before settling for the outermost.
_MAX_SIBLINGS = 16


class ThreadSpans:
    """Lays the threads that launched some tasks end to end on one axis, so that one search serves all."""

    def __init__(self, tasks: Columns) -> None:
        threads = tasks["thread"]
        self._threads = distinct(threads[run_starts(threads)])[0][:_MAX_THREADS]
        self._origin = int(tasks["stamp"][tasks.size // 2]) - (1 << _STAMP_BITS - 1)

    def place(self, records: Columns) -> Columns:
        """The records in the order of `at`, their place on the axis. A span also gets `from`."""
        if len(self._threads) == 1:
            placed = records.where(records["thread"] == self._threads[0])
            placed.update({place: placed[stamp] for stamp, place in _PLACES if stamp in placed})
            return placed.sorted_by("at")
        starts = run_starts(records["thread"])
        lanes = np.repeat(
            find(self._threads, records["thread"][starts]) + 1, run_lengths(starts, records.size)
        )
        placed = Columns(records)
        offsets = lanes << _STAMP_BITS
        for stamp, place in _PLACES:
            if stamp in records:
                placed[place] = (records[stamp] - self._origin).clip(0, (1 << _STAMP_BITS) - 1) + offsets
        if (lanes[1:] < lanes[:-1]).any():
            placed = placed.take(np.argsort(lanes.astype(np.uint16), kind="stable"))
        return placed.sorted_by("at")


def innermost(spans: Columns, at: Ints) -> Ints:
    """For each place, the innermost of the placed spans that encloses it, or -1. The places are in order."""
    if not (spans.size and len(at)):
        return np.full(len(at), -1)
    are_apart = not np.count_nonzero(spans["from"][1:] < spans["at"][:-1])
    if are_apart and spans.size >= len(at) and _hold_one_each(spans, at):
        return np.arange(len(at))
    if are_apart and spans.size * 3 <= len(at):
        return _by_edges(spans, at)
    begins, found = np.append(spans["from"], MAX_TIME), count_below(spans["at"], at)
    missed = (begins.take(found) >= at).nonzero()[0]
    candidates = found[missed]
    found[missed] = -1
    if are_apart:
        return found
    earliest = np.minimum.accumulate(begins[::-1])[::-1]
    enclosed = earliest[candidates] < at[missed]
    missed, candidates = missed[enclosed], candidates[enclosed]
    for _ in range(_MAX_SIBLINGS):
        candidates += 1
        hit = begins[candidates] < at[missed]
        found[missed[hit]] = candidates[hit]
        missed, candidates = missed[~hit], candidates[~hit]
        if not len(missed):
            return found
    outer = np.flatnonzero(begins == earliest)
    found[missed] = outer[np.searchsorted(outer, candidates)]
    return found


def _hold_one_each(spans: Columns, at: Ints) -> bool:
    """As launches hold their operators, unless a record is lost."""
    begins, ends = spans["from"][: len(at)], spans["at"][: len(at)]
    return bool(at[-1] <= ends[-1] and ((begins < at) & (at <= ends)).all())


def _by_edges(spans: Columns, at: Ints) -> Ints:
    """`innermost` for a few spans that do not overlap: searching for their edges is quicker."""
    edges = np.full(2 * spans.size + 2, len(at))
    edges[0] = 0
    edges[1:-1:2], edges[2:-1:2] = spans["from"], spans["at"]
    edges[1:-1] = count_below(at, edges[1:-1] + 1)
    owners = np.full(2 * spans.size + 1, -1)
    owners[1::2] = np.arange(spans.size)
    return owners.repeat(edges[1:] - edges[:-1])


def outermost(spans: Columns) -> Columns:
    if not np.count_nonzero(spans["from"][1:] <= spans["from"][:-1]):
        return spans
    later_begins = np.append(np.minimum.accumulate(spans["from"][::-1])[::-1][1:], MAX_TIME)
    return spans.where(spans["from"] < later_begins[: spans.size])


def first_within(spans: Columns, owners: Ints) -> Ints:
    """For each span, the first record that `owners` gives it, or -1."""
    first = np.full(spans.size + 1, -1)
    first[owners[::-1]] = np.arange(len(owners) - 1, -1, -1)
    return first[:-1]


def is_followed(spans: Columns, at: Ints) -> Mask:
    """Whether a span begins after each place, on its thread."""
    if not len(at):
        return np.zeros(0, bool)
    begins = np.append(np.sort(spans["from"], kind="stable"), -1)
    followed: Mask = begins[np.searchsorted(begins[:-1], at)] >> _STAMP_BITS == at >> _STAMP_BITS
    return followed
