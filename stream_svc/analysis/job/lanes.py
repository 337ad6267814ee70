"""Lanes: the sequences of calls that can be lined up.

A group's collectives are one lane. Its sends and receives form one lane for each sender and receiver.
A seat is one rank in one lane.
"""

from collections.abc import Mapping

import numpy as np

from stream_svc.analysis.job.index import Index
from stream_svc.model.columns import UNKNOWN, Ints, Mask, Rows, Table
from stream_svc.model.job import MAX_RANKS, Group
from stream_svc.model.ops import Op, op_table

# A job of 100,000 ranks has about 60,000 groups and 200,000 pipeline lanes.
MAX_LANES = 1 << 19
MAX_SEATS = 1 << 21

_LANES = Table(
    group="u8",
    source="i4",  # with `target`: of a lane of sends; else UNKNOWN
    target="i4",
    size="u4",  # 0: unknown
    seats="u4",
    settled_seq="i8",  # calls up to it were given up on
    leader="i4",  # the seat that the others are aligned to
    next_seq="u8",
)
_SEATS = Table(
    lane="i4",
    rank="i4",
    duration_ns="f8",  # since the last window
    clock_rank="i4",  # a rank that left a call at the same moment, and how far ahead its clock is
    clock_offset_ns="i8",
    aligned="u1",
    misaligned="u1",  # an offset has failed here, so the next must come from the seat's own calls
    offset_ns="i8",  # to the leader's clock
    matched_ns="i8",  # the last call that was aligned, on the seat's own clock
    retry_at_rows="u4",
)

_DIRECTED = op_table(Op.SEND, Op.RECEIVE)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Lanes:
    def __init__(self) -> None:
        self.lanes = Index(MAX_LANES, _LANES.rows(1))
        self.seats = Index(MAX_SEATS, _SEATS.rows(1))
        self._sized = 0

    def seat(self, calls: Rows) -> tuple[Ints, Ints]:
        """The lane and the seat of each call; UNKNOWN past the limits."""
        keys = np.array(calls["group"])
        directed = np.flatnonzero(_DIRECTED[calls["op"]] & (calls["peer"] >= 0))
        rank, peer, sends = calls["rank"][directed], calls["peer"][directed], calls["op"][directed] == Op.SEND
        source, target = np.where(sends, rank, peer), np.where(sends, peer, rank)
        keys[directed] += (
            source.astype(np.uint64) * np.uint64(MAX_RANKS) + target.astype(np.uint64) + 1
        ) * _GOLDEN

        known = len(self.lanes)
        lanes = self.lanes.numbers(keys.view(np.int64))
        if len(self.lanes) > known:
            new = lanes >= known
            self.lanes["group"][lanes[new]] = calls["group"][new]
            new = lanes[directed] >= known
            self.lanes["source"][lanes[directed][new]] = source[new]
            self.lanes["target"][lanes[directed][new]] = target[new]

        known = len(self.seats)
        seats = np.full(len(calls), UNKNOWN)
        laned = lanes >= 0
        seats[laned] = self.seats.numbers((lanes * MAX_RANKS + calls["rank"])[laned])
        if len(self.seats) > known:
            self.seats["lane"][known:], self.seats["rank"][known:] = np.divmod(
                self.seats.keys[known:], MAX_RANKS
            )
            np.add.at(self.lanes["seats"], self.seats["lane"][known:], 1)
        return lanes, seats

    def learn_sizes(self, groups: Mapping[int, Group], *, changed: bool) -> None:
        first = 0 if changed else self._sized
        keys = self.lanes["group"][first:].tolist()
        sizes = np.array([min(groups[key].size or 0, MAX_RANKS) if key in groups else 0 for key in keys])
        self.lanes["size"][first:] = np.where(self.lanes["source"][first:] >= 0, 2, sizes)
        self._sized = len(self.lanes)

    def can_line_up(self, calls: Rows, lanes: Ints) -> Mask:
        """Not a group of one, an unknown group, or sends whose other side cannot be told."""
        size = self.lanes["size"][lanes]
        undirected = self.lanes["source"][lanes] < 0
        ambiguous = _DIRECTED[calls["op"]] | ((calls["op"] == Op.BATCH_SEND_RECV) & (size != 2))
        usable: Mask = (size != 1) & (calls["group"] != 0) & ~(undirected & ambiguous)
        return usable

    def reporters(self) -> dict[int, list[int]]:
        """The ranks seen in each group."""
        found: dict[int, set[int]] = {}
        groups = self.lanes["group"][self.seats["lane"]].tolist()
        for group, rank in zip(groups, self.seats["rank"].tolist(), strict=True):
            found.setdefault(group, set()).add(rank)
        return {group: sorted(ranks) for group, ranks in found.items() if group}
