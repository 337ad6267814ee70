"""Lanes: the sequences of calls that can be lined up.

A group's collectives are one lane. Its sends and receives form one lane for each sender and receiver.
A seat is one rank in one lane.
"""

import enum
from collections.abc import Mapping

import numpy as np

from stream_svc.analysis.calls.clocks import Clocks
from stream_svc.analysis.calls.index import Index
from stream_svc.model.columns import UNKNOWN, Floats, Ints, Mask, Rows, Table, run_lengths, run_starts
from stream_svc.model.job import MAX_RANKS, Group
from stream_svc.model.ops import Op, op_table

# A job of 100,000 ranks has about 60,000 groups and 200,000 pipeline lanes.
MAX_LANES = 1 << 19
MAX_SEATS = 1 << 21
# Longer than the delay of any source that is followed live.
LONGEST_DELAY_S = 150.0
# Members that have not been seen at all are awaited for longer: ranks' exports appear minutes apart.
NEWCOMER_PATIENCE_S = 600.0


class SeatPlacement(enum.IntEnum):
    """How well the offset from a seat's clock to its lane's is known."""

    NONE = 0
    GUESSED = 1
    SURE = 2


_LANES = Table(
    group="u8",
    source="i4",  # with `target`: of a lane of sends; else UNKNOWN
    target="i4",
    size="u4",  # 0: unknown
    seats="u4",
    seated_s="f8",  # when its latest seat appeared
    # For alignment:
    reference="i8",  # the seat that last extended its timeline
    extended_s="f8",
    next_seq="i8",
)
_SEATS = Table(
    lane="i4",
    rank="i4",
    taken="u4",  # 0 once its rank has proved to be another
    clock_rank="i4",  # a rank that left a call at the same moment, and how far ahead its clock is
    clock_offset_ns="i8",
    # For alignment:
    offset_ns="i8",  # to the lane's clock
    matched_ns="i8",  # the end, on the seat's own clock, and the number of the last call that was aligned
    matched_seq="i8",
    waiting_since_s="f8",  # 0 unless its calls wait in vain
    retry_at="i8",  # the calls in its queue and its lane's timeline at which a search is worth repeating
    placement="u4",
    misplaced="u4",  # an offset has just failed here, so the next must come from the seat's own calls
)

_DIRECTED = op_table(Op.SEND, Op.RECEIVE)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Lanes:
    def __init__(self) -> None:
        self.lanes = Index(MAX_LANES, _LANES.rows(1))
        self.seats = Index(MAX_SEATS, _SEATS.rows(1))
        self._sized = 0  # lanes whose size is as their groups state it

    def seat(self, calls: Rows, groups: Mapping[int, Group], now_s: float) -> tuple[Ints, Ints, Mask]:
        """Each call's lane and seat, UNKNOWN past the limits, and whether it can be lined up."""
        # Like calls come in runs, and each run is looked up once.
        firsts = run_starts(*(calls[name].copy() for name in ("group", "rank", "op", "peer")))
        heads, lengths = calls.take(firsts), run_lengths(firsts, len(calls))
        lanes = self._lanes_of(heads)
        self._learn_sizes(groups)
        seats = self._seats_of(lanes, heads["rank"], now_s)
        usable = self._can_line_up(heads, lanes)
        return np.repeat(lanes, lengths), np.repeat(seats, lengths), np.repeat(usable, lengths)

    def _lanes_of(self, calls: Rows) -> Ints:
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
            self.lanes["next_seq"][known:] = 0
            new = lanes >= known
            self.lanes["group"][lanes[new]] = calls["group"][new]
            new = lanes[directed] >= known
            self.lanes["source"][lanes[directed][new]] = source[new]
            self.lanes["target"][lanes[directed][new]] = target[new]
        return lanes

    def _seats_of(self, lanes: Ints, ranks: Ints, now_s: float) -> Ints:
        known = len(self.seats)
        seats = np.full(len(lanes), UNKNOWN)
        laned = lanes >= 0
        seats[laned] = self.seats.numbers((lanes * MAX_RANKS + ranks)[laned])
        if len(self.seats) > known:
            self.seats["lane"][known:], self.seats["rank"][known:] = np.divmod(
                self.seats.keys[known:], MAX_RANKS
            )
        seated = seats[seats >= 0]
        if len(new := np.unique(seated[self.seats["taken"][seated] == 0])):
            self.seats["taken"][new] = True
            np.add.at(self.lanes["seats"], self.seats["lane"][new], 1)
            self.lanes["seated_s"][self.seats["lane"][new]] = now_s
        return seats

    def vacate(self, ranks: list[int]) -> None:
        seats = np.isin(self.seats["rank"], ranks) & (self.seats["taken"] == 1)
        self.seats["taken"][seats] = False
        np.subtract.at(self.lanes["seats"], self.seats["lane"][seats], 1)

    def groups_changed(self) -> None:
        self._sized = 0

    def _learn_sizes(self, groups: Mapping[int, Group]) -> None:
        first = self._sized
        keys = self.lanes["group"][first:].tolist()
        sizes = np.array([min(groups[key].size or 0, MAX_RANKS) if key in groups else 0 for key in keys])
        self.lanes["size"][first:] = np.where(self.lanes["source"][first:] >= 0, 2, sizes)
        self._sized = len(self.lanes)

    def _can_line_up(self, calls: Rows, lanes: Ints) -> Mask:
        """Not a group of one, an unknown group, or sends whose other side cannot be told."""
        size = self.lanes["size"][lanes]
        undirected = self.lanes["source"][lanes] < 0
        ambiguous = _DIRECTED[calls["op"]] | ((calls["op"] == Op.BATCH_SEND_RECV) & (size != 2))
        usable: Mask = (size != 1) & (calls["group"] != 0) & ~(undirected & ambiguous)
        return usable

    def awaits_members(self, now_s: float) -> Mask:
        """For each lane, whether a rank that it has not seen may still come."""
        lanes = self.lanes
        has_room = (lanes["size"] == 0) | (lanes["seats"] < lanes["size"])
        awaits: Mask = has_room & (now_s - lanes["seated_s"] <= NEWCOMER_PATIENCE_S)
        return awaits

    def awaited_since_s(self, now_s: float) -> Floats:
        """For each lane: a call first heard of before this time will get no more members."""
        settled = ~self.awaits_members(now_s) & (now_s - self.lanes["seated_s"] > LONGEST_DELAY_S)
        return now_s - np.where(settled, LONGEST_DELAY_S, NEWCOMER_PATIENCE_S)

    def clocks(self) -> Clocks:
        seats = self.seats.values[self.seats["clock_rank"] >= 0]
        return Clocks.of(seats["rank"], seats["clock_rank"], seats["clock_offset_ns"])

    def reporters(self) -> dict[int, list[int]]:
        """The ranks seen in each group."""
        found: dict[int, set[int]] = {}
        seats = self.seats.values[self.seats["taken"] == 1]
        for group, rank in zip(
            self.lanes["group"][seats["lane"]].tolist(), seats["rank"].tolist(), strict=True
        ):
            found.setdefault(group, set()).add(rank)
        return {group: sorted(ranks) for group, ranks in found.items() if group}
