"""Joins the members' records of each call. An open call is a few sums, however many members it has."""

import numpy as np

from stream_svc.analysis.job.lanes import Lanes
from stream_svc.model.columns import Rows, Table, run_lengths, run_starts
from stream_svc.model.ops import POINT_TO_POINT, Op, op_table

SEATED = Table(
    lane="i4",
    seat="i4",
    seq="i8",
    end_ns="i8",
    duration_ns="i8",
    bytes="i8",
    arrived_s="f8",
    algorithm="i2",
    op="u1",
    booked="u1",  # its wait is already booked to a peer that it named
)

JOINED = Table(
    key="i8",  # the lane and the number
    members="i4",
    last_seat="i4",  # the member that spent the least time in the call, and so came last
    shortest_ns="i8",
    end_ns="i8",  # on the clock of `last_seat`
    unbooked="i4",  # members whose wait is not booked yet, and their time in the call
    unbooked_ns="i8",
    bytes="i8",
    arrived_s="f8",
    algorithm="i2",
    op="u1",
)
SEQ_BITS = 40

# 60 MiB. Past it, the oldest calls are settled with the members they have.
MAX_OPEN_CALLS = 1_000_000
# Longer than the delay of any source.
MAX_OPEN_S = 150.0

_ENDS_APART = op_table(*POINT_TO_POINT, Op.BROADCAST, Op.REDUCE, Op.SCATTER, Op.GATHER, Op.OTHER)


class Lineup:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes, self._seats = lanes.lanes, lanes.seats
        self._open = JOINED.rows()

    def join(self, calls: Rows, now_s: float, *, grace_s: float, final: bool) -> Rows:
        """The calls settled now. One that has every rank seen in its lane waits `grace_s` for others."""
        calls = calls.compress(calls["seq"] > self._lanes["settled_seq"][calls["lane"]])
        joined = self._merge(calls) if len(calls) else self._open
        lanes = joined["key"] >> SEQ_BITS
        size, age_s = self._lanes["size"][lanes], now_s - joined["arrived_s"]
        whole = (size > 0) & (joined["members"] >= size)
        all_seen = (joined["members"] >= np.maximum(self._lanes["seats"][lanes], 2)) & (age_s >= grace_s)
        given_up = ~whole & (all_seen | (age_s > MAX_OPEN_S) | final)
        still_open = np.flatnonzero(~whole & ~given_up)
        if len(still_open) > MAX_OPEN_CALLS:
            given_up[still_open[np.argsort(joined["end_ns"][still_open])[:-MAX_OPEN_CALLS]]] = True
        seqs = joined["key"][given_up] & ((1 << SEQ_BITS) - 1)
        np.maximum.at(self._lanes["settled_seq"], lanes[given_up], seqs)
        self._open = joined.compress(~whole & ~given_up)
        return joined.compress((whole | given_up) & (joined["members"] > 1))

    def _merge(self, calls: Rows) -> Rows:
        opened = self._open
        keys = np.concatenate((opened["key"], calls["lane"].astype(np.int64) << SEQ_BITS | calls["seq"]))
        order = np.argsort(keys, kind="stable")
        firsts = run_starts(keys[order])
        lengths = run_lengths(firsts, len(keys))

        def column(name: str, new: Rows) -> Rows:
            return np.concatenate((opened[name], new))

        durations = column("shortest_ns", calls["duration_ns"])[order]
        shortest = np.minimum.reduceat(durations, firsts)
        is_shortest = np.flatnonzero(durations == np.repeat(shortest, lengths))
        last = order[is_shortest[np.searchsorted(is_shortest, firsts)]]
        unbooked = 1 - calls["booked"].astype(np.int32)
        joined = JOINED.rows(
            len(firsts),
            key=keys[last],
            members=np.add.reduceat(column("members", np.ones(len(calls), np.int32))[order], firsts),
            last_seat=column("last_seat", calls["seat"])[last],
            shortest_ns=shortest,
            unbooked=np.add.reduceat(column("unbooked", unbooked)[order], firsts),
            unbooked_ns=np.add.reduceat(
                column("unbooked_ns", calls["duration_ns"] * unbooked)[order], firsts
            ),
            arrived_s=column("arrived_s", calls["arrived_s"])[order[firsts]],
            **{name: column(name, calls[name])[last] for name in ("end_ns", "bytes", "algorithm", "op")},
        )
        self._link_clocks(calls, order, firsts, lengths)
        return joined

    def _link_clocks(self, calls: Rows, order: Rows, firsts: Rows, lengths: Rows) -> None:
        """Tie each seat's clock to that of the first member heard from, by the seat's latest call."""
        latest = np.full(len(self._seats), -1)
        timed = np.flatnonzero(~_ENDS_APART[calls["op"]])
        latest[calls["seat"][timed]] = timed
        seats = np.flatnonzero(latest >= 0)
        first_of = np.empty(len(order), np.int64)
        first_of[order] = np.repeat(order[firsts], lengths)
        others = first_of[latest[seats] + len(self._open)]
        other_seats = np.concatenate((self._open["last_seat"], calls["seat"]))[others]
        other_ends = np.concatenate((self._open["end_ns"], calls["end_ns"]))[others]
        linked = other_seats != seats
        self._seats["clock_rank"][seats[linked]] = self._seats["rank"][other_seats[linked]]
        self._seats["clock_offset_ns"][seats[linked]] = (other_ends - calls["end_ns"][latest[seats]])[linked]
