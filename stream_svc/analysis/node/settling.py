"""Settles the calls whose members are all on this node, so that the aggregator need not join them.

Most calls of a large job are in such groups. The sums are those that the aggregator would have reached.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from stream_svc.model.arrays import largest_in_runs, median
from stream_svc.model.columns import Columns, Ints, Mask, Rows, run_lengths, run_starts
from stream_svc.model.job import NO_GROUP, Group
from stream_svc.model.ops import IS_POINT_TO_POINT, size_classes
from stream_svc.model.summary import CALLS, SETTLED_CALLS, SETTLED_RANKS

# A smaller job costs the aggregator less to join than to judge.
MIN_WORLD_SIZE = 128
# Links are followed step by step, so transfers are added up over a small part of one.
STRETCHES_IN_A_STEP = 8
# A step's length is the median of so many, or until there are any, that of a short one.
RECENT_STEPS, _SHORT_STEP_NS = 9, 10**8

_COLUMNS = ("rank", "group", "seq", "end_ns", "duration_ns", "bytes", "algorithm", "op")
_ALIKE = ("group", "op", "algorithm", "bytes")


class Settlement(NamedTuple):
    calls: Rows  # left to the aggregator
    settled_calls: Rows
    settled_ranks: Rows
    held: Rows  # for the next summary, which should have their other members


def settle(calls: Rows, groups: Mapping[int, Group], steps: Rows) -> Settlement:
    """`steps` are some recent ones."""
    rows = _by_call(calls)
    firsts = run_starts(rows["group"], rows["seq"])
    members = run_lengths(firsts, rows.size)
    is_whole = _is_whole(rows, firsts, members, groups) if rows.size else np.zeros(0, bool)
    if not is_whole.any():
        return Settlement(calls, SETTLED_CALLS.rows(), SETTLED_RANKS.rows(), CALLS.rows())
    held = rows["place"][np.repeat(_is_ahead(rows["group"][firsts], is_whole), members)]
    rows = rows.where(np.repeat(is_whole, members))
    # A rank that falls ever further behind must not make the others' calls pile up.
    held = np.sort(held) if len(held) <= rows.size else held[:0]
    rows = rows.where(~_is_sample(rows, members[is_whole]))
    is_left = np.ones(len(calls), bool)
    is_left[rows["place"]] = is_left[held] = False
    step_ns = int(median(steps["span_ns"])) if len(steps) else _SHORT_STEP_NS
    sums = _sums(rows, max(step_ns // STRETCHES_IN_A_STEP, 1))
    return Settlement(CALLS.take(calls, np.flatnonzero(is_left)), *sums, CALLS.take(calls, held))


def _by_call(calls: Rows) -> Columns:
    """The records that can be settled, with those of each call together, and their places in `calls`."""
    names_peer = (calls["wait_peer"] >= 0) & (calls["wait_ns"] >= 0)
    is_known = (calls["seq"] >= 0) & (calls["duration_ns"] >= 0) & (calls["group"] != NO_GROUP)
    places = np.flatnonzero(is_known & ~names_peer & ~IS_POINT_TO_POINT[calls["op"]])
    places = places[np.lexsort((calls["seq"][places], calls["group"][places]))]
    return Columns({name: calls[name][places] for name in _COLUMNS}, place=places)


def _is_whole(rows: Columns, firsts: Ints, members: Ints, groups: Mapping[int, Group]) -> Mask:
    keys, group_of = np.unique(rows["group"][firsts], return_inverse=True)
    sizes = np.array([groups[key].size or 0 if key in groups else 0 for key in keys.tolist()])
    # Records that share a number and no moment may be of two attempts, which the aggregator tells apart.
    last_start_ns = np.maximum.reduceat(rows["end_ns"] - rows["duration_ns"], firsts)
    overlap = last_start_ns <= np.minimum.reduceat(rows["end_ns"], firsts)
    is_whole: Mask = (members == sizes[group_of]) & (members > 1) & overlap
    return is_whole


def _is_ahead(groups: Rows, is_whole: Mask) -> Mask:
    """Calls after their group's last whole one. Ranks write their files at moments of their own."""
    firsts, places = run_starts(groups), np.arange(len(groups))
    last_whole = np.maximum.reduceat(np.where(is_whole, places, -1), firsts)
    last_whole = np.repeat(last_whole, run_lengths(firsts, len(groups)))
    is_ahead: Mask = (last_whole >= 0) & (places > last_whole)
    return is_ahead


def _is_sample(rows: Columns, members: Ints) -> Mask:
    """The records of each rank's latest call of each kind, which are sent as they are.

    They tell the aggregator who is in the group, which algorithm each reports, and how their clocks differ.
    """
    size_class = np.where(rows["bytes"] >= 0, size_classes(rows["bytes"]), -1)
    kind = (rows["group"], rows["rank"], rows["op"], rows["algorithm"], size_class)
    order = np.lexsort(kind)[::-1]
    latest = order[run_starts(*(column[order] for column in kind))]
    call_of = np.repeat(np.arange(len(members)), members)
    return np.isin(call_of, call_of[latest])


def _sums(rows: Columns, stretch_ns: int) -> tuple[Rows, Rows]:
    if not rows.size:
        return SETTLED_CALLS.rows(), SETTLED_RANKS.rows()
    firsts, durations = run_starts(rows["group"], rows["seq"]), rows["duration_ns"]
    last = largest_in_runs(-durations, firsts)
    calls = rows.take(last)
    calls["end_ns"] = np.minimum.reduceat(rows["end_ns"], firsts)
    came_last, waited_ns = np.zeros((2, rows.size), np.int64)
    came_last[last] = 1
    waited_ns[last] = np.add.reduceat(durations, firsts) - run_lengths(firsts, rows.size) * durations[last]

    order = np.lexsort((rows["rank"], rows["group"]))
    firsts = run_starts(rows["group"][order], rows["rank"][order])
    ranks = SETTLED_RANKS.rows(
        len(firsts),
        rank=rows["rank"][order[firsts]],
        group=rows["group"][order[firsts]],
        end_ns=np.maximum.reduceat(rows["end_ns"][order], firsts),
        duration_ns=np.add.reduceat(durations[order], firsts),
        last_arrivals=np.add.reduceat(came_last[order], firsts),
        waited_for_ns=np.add.reduceat(waited_ns[order], firsts),
    )
    return _transfers(calls.where(calls["duration_ns"] > 0), stretch_ns), ranks


def _transfers(calls: Columns, stretch_ns: int) -> Rows:
    if not calls.size:
        return SETTLED_CALLS.rows()
    calls["stretch"] = calls["end_ns"] // stretch_ns
    calls = calls.take(np.lexsort([calls[name] for name in ("stretch", *_ALIKE)]))
    firsts, durations = run_starts(*calls.only("stretch", *_ALIKE).values()), calls["duration_ns"]
    counts = run_lengths(firsts, calls.size)
    return SETTLED_CALLS.rows(
        len(firsts),
        **calls.only("rank", *_ALIKE).take(firsts),
        end_ns=np.maximum.reduceat(calls["end_ns"], firsts),
        calls=counts,
        transfer_ns=np.add.reduceat(durations, firsts),
        fastest_ns=np.minimum.reduceat(durations, firsts),
        typical_ns=np.exp(np.add.reduceat(np.log(durations), firsts) / counts).round(),
    )
