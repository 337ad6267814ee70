"""Joins the members' records of each call. An open call is a few sums, however many members it has.

The member that spent the least time in a call came last, and the others' extra time is their wait for it.
A call is settled when that wait is handed on to the totals.
"""

import numpy as np

from stream_svc.analysis.calls.keys import PackedKey
from stream_svc.analysis.calls.lanes import LONGEST_DELAY_S, NEWCOMER_PATIENCE_S, Lanes
from stream_svc.model.arrays import largest_in_runs
from stream_svc.model.columns import Columns, Ints, Table, run_lengths, run_starts
from stream_svc.model.ops import POINT_TO_POINT, Op, op_table

# 45 MiB. Past it, the oldest calls are settled with the members they have.
MAX_OPEN_CALLS = 500_000

_CALL_KEY = PackedKey(lane=23, seq=40)
# The members of these do not leave together, so their ends say nothing about their clocks.
_ENDS_APART = op_table(*POINT_TO_POINT, Op.BROADCAST, Op.REDUCE, Op.SCATTER, Op.GATHER, Op.OTHER)

# The columns of an open call, by where they come from when two parts of it are joined.
# The member that spent the least time in the call came last:
_OF_THE_LAST = ("lane", "seq", "endpoint", "duration_ns", "bytes", "algorithm", "op")
# The first that was heard from, whose clock the others are tied to:
_OF_THE_FIRST = ("first_endpoint", "first_end_ns", "arrived_s")
# `unbooked` counts the members that named no peer for their wait, and `unbooked_ns` is their time in the
# call. `settled_members` and `settled_ns` are the members and the wait that it was last settled with.
_SUMMED = ("members", "unbooked", "unbooked_ns", "settled_members", "settled_ns")
# And `end_ns` is the least of the members': it is on the same clock for all of a lane's whole calls.


def _keys(rows: Columns) -> Ints:
    return _CALL_KEY.pack(lane=rows["lane"], seq=rows["seq"])


class _RowsByCall:
    """Which rows are of the same call."""

    def __init__(self, rows: Columns) -> None:
        keys = _keys(rows)
        self._order = np.argsort(keys, kind="stable")
        self._starts = run_starts(keys[self._order])
        self.sizes = run_lengths(self._starts, len(keys))
        self.first = self._order[self._starts]
        self.shortest = self._order[largest_in_runs(-rows["duration_ns"][self._order], self._starts)]

    def sums(self, column: Ints) -> Ints:
        return np.add.reduceat(column[self._order], self._starts, dtype=np.int64)

    def least(self, column: Ints) -> Ints:
        return np.minimum.reduceat(column[self._order], self._starts)


class CallJoiner:
    def __init__(self, lanes: Lanes) -> None:
        self._all, self._lanes, self._endpoints = lanes, lanes.lanes, lanes.endpoints
        self._open = Table(seq="i8").columns()

    @property
    def held_rows(self) -> int:
        return self._open.size

    def join(self, records: Columns, now_s: float, *, grace_s: float, final: bool) -> Columns:
        """The calls settled now, with the `wait_ns` that is new. `is_new` marks a call's first time.

        A call that has every rank seen in its lane is settled after `grace_s`, though its group may have
        more. It stays open for those, and what they add to the wait is settled when they come.
        """
        if records.size:
            self._open = _merged(self._open, _calls_of(records, now_s))
            self._link_clocks(records)
        calls = self._open
        if not calls.size:
            return calls
        lanes, members = calls["lane"], calls["members"]
        size, all_seen = self._lanes["size"][lanes], members >= np.maximum(self._lanes["endpoints"][lanes], 2)
        over = ((size > 0) & (members >= size)) | (all_seen & ~self._all.awaits_members(now_s)[lanes])
        over |= final | (calls["arrived_s"] < self._all.awaited_since_s(now_s)[lanes])
        if len(still_open := np.flatnonzero(~over)) > MAX_OPEN_CALLS:
            over[still_open[np.argsort(calls["end_ns"][still_open])[:-MAX_OPEN_CALLS]]] = True
        due = over | (all_seen & (now_s - calls["arrived_s"] >= grace_s))
        due = np.flatnonzero(due & (members > np.maximum(calls["settled_members"], 1)))
        settled = calls.take(due)
        wait_ns = settled["unbooked_ns"] - settled["unbooked"] * settled["duration_ns"]
        settled["wait_ns"] = np.maximum(wait_ns - settled["settled_ns"], 0)
        settled["is_new"] = settled["settled_members"] == 0
        calls["settled_members"][due], calls["settled_ns"][due] = members[due], wait_ns
        self._open = calls.where(~over)
        return settled

    def moments_s(self, grace_s: float) -> set[float]:
        """When a call may be settled or closed though no record comes."""
        if not self._open.size:
            return set()
        since_s = np.unique(np.append(self._open["arrived_s"], self._lanes["joined_s"][self._open["lane"]]))
        return set(np.add.outer(since_s, (grace_s, LONGEST_DELAY_S, NEWCOMER_PATIENCE_S)).ravel().tolist())

    def _link_clocks(self, records: Columns) -> None:
        """Tie each endpoint's clock to that of the first member heard from, by the endpoint's latest call."""
        latest = np.full(len(self._endpoints), -1)
        timed = np.flatnonzero(~_ENDS_APART[records["op"]])
        latest[records["endpoint"][timed]] = timed
        own, calls = records.take(latest[latest >= 0]), self._open
        at = np.searchsorted(_keys(calls), _keys(own))
        linked = calls["first_endpoint"][at] != own["endpoint"]
        own, at = own.where(linked), at[linked]
        self._endpoints["clock_rank"][own["endpoint"]] = self._endpoints["rank"][calls["first_endpoint"][at]]
        self._endpoints["clock_offset_ns"][own["endpoint"]] = calls["first_end_ns"][at] - own["end_ns"]


def _calls_of(records: Columns, now_s: float) -> Columns:
    calls = _RowsByCall(records)
    count = len(calls.sizes)
    return Columns(
        first_endpoint=records["endpoint"][calls.first],
        first_end_ns=records["end_ns"][calls.first],
        arrived_s=np.full(count, now_s, float),
        end_ns=calls.least(records["end_ns"]),
        members=calls.sizes,
        unbooked=calls.sums(records["unbooked"]),
        unbooked_ns=calls.sums(records["duration_ns"] * records["unbooked"]),
        settled_members=np.zeros(count, np.int64),
        settled_ns=np.zeros(count, np.int64),
        **{name: records[name][calls.shortest] for name in _OF_THE_LAST},
    )


def _merged(known: Columns, new: Columns) -> Columns:
    if not known.size:
        return new
    parts = known.plus(new)
    calls = _RowsByCall(parts)
    return Columns(
        end_ns=calls.least(parts["end_ns"]),
        **{name: parts[name][calls.shortest] for name in _OF_THE_LAST},
        **{name: parts[name][calls.first] for name in _OF_THE_FIRST},
        **{name: calls.sums(parts[name]) for name in _SUMMED},
    )
