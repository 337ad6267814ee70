"""Lanes: the sequences of calls that can be lined up.

A group's collectives are one lane. Its sends and receives form one lane for each sender and receiver.
An endpoint is one rank in one lane. Both are numbered from 0, and have a row in a table.
"""

import enum
from collections.abc import Mapping

import numpy as np

from stream_svc.analysis.calls.clocks import Clocks
from stream_svc.analysis.calls.keys import KeyTable
from stream_svc.model.columns import UNKNOWN, Floats, Ints, Mask, Rows, Table, run_lengths, run_starts
from stream_svc.model.job import MAX_RANKS, Group
from stream_svc.model.ops import Op, op_table

# A job of 100,000 ranks has about 60,000 groups and 200,000 pipeline lanes.
MAX_LANES = 1 << 19
MAX_ENDPOINTS = 1 << 21
# Longer than the delay of any source that is followed live.
LONGEST_DELAY_S = 150.0
# Members that have not been seen at all are awaited for longer: ranks' exports appear minutes apart.
NEWCOMER_PATIENCE_S = 600.0


class OffsetState(enum.IntEnum):
    """How well the offset from an endpoint's clock to its lane's is known."""

    NONE = 0
    GUESSED = 1
    SURE = 2


_LANES = Table(
    group="u8",
    source="i4",  # with `target`: of a lane of sends; else UNKNOWN
    target="i4",
    size="u4",  # 0: unknown
    endpoints="u4",
    joined_s="f8",  # when its latest endpoint appeared
    # For alignment:
    reference="i8",  # the endpoint that last extended its timeline
    extended_s="f8",
    next_seq="i8",
)
_ENDPOINTS = Table(
    lane="i4",
    rank="i4",
    active="u4",  # 0 once its recording has turned out to be another rank's
    clock_rank="i4",  # a rank that left a call at the same moment, and how far ahead its clock is
    clock_offset_ns="i8",
    # For alignment:
    offset_ns="i8",  # to the lane's clock
    matched_ns="i8",  # the end, on the endpoint's own clock, and the number of the last call that was aligned
    matched_seq="i8",
    waiting_since_s="f8",  # since when its calls have matched nothing; else 0
    retry_at="i8",  # a failed search is repeated once its queue and the timeline hold so many calls
    state="u4",  # `OffsetState`
    failed="u4",  # an offset has just failed here, so the next must come from the endpoint's own calls
)

_DIRECTED = op_table(Op.SEND, Op.RECEIVE)
# Spreads the pairs of ranks over all 64 bits, so that their keys do not meet those of other groups.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Lanes:
    def __init__(self) -> None:
        self.lanes = KeyTable(MAX_LANES, _LANES.rows(1))
        self.endpoints = KeyTable(MAX_ENDPOINTS, _ENDPOINTS.rows(1))
        self._sized = 0  # lanes whose size is as their groups state it

    def assign(self, calls: Rows, groups: Mapping[int, Group], now_s: float) -> tuple[Ints, Ints, Mask]:
        """Each call's lane and endpoint, UNKNOWN past the limits, and whether it can be lined up."""
        # Like calls come in runs, and each run is looked up once.
        firsts = run_starts(*(calls[name].copy() for name in ("group", "rank", "op", "peer")))
        heads, lengths = calls.take(firsts), run_lengths(firsts, len(calls))
        lanes = self._lanes_of(heads)
        self._learn_sizes(groups)
        endpoints = self._endpoints_of(lanes, heads["rank"], now_s)
        usable = self._can_line_up(heads, lanes)
        return np.repeat(lanes, lengths), np.repeat(endpoints, lengths), np.repeat(usable, lengths)

    def of_groups(self, groups: Rows) -> Ints:
        """The lane of each group's collectives; UNKNOWN where it has none yet."""
        return self.lanes.find(groups.view(np.int64))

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

    def _endpoints_of(self, lanes: Ints, ranks: Ints, now_s: float) -> Ints:
        known = len(self.endpoints)
        endpoints = np.full(len(lanes), UNKNOWN)
        laned = lanes >= 0
        endpoints[laned] = self.endpoints.numbers((lanes * MAX_RANKS + ranks)[laned])
        if len(self.endpoints) > known:
            added = self.endpoints.values[known:]
            added["lane"], added["rank"] = np.divmod(self.endpoints.keys[known:], MAX_RANKS)
        found = endpoints[endpoints >= 0]
        if len(new := np.unique(found[self.endpoints["active"][found] == 0])):
            self.endpoints["active"][new] = True
            np.add.at(self.lanes["endpoints"], self.endpoints["lane"][new], 1)
            self.lanes["joined_s"][self.endpoints["lane"][new]] = now_s
        return endpoints

    def remove_ranks(self, ranks: list[int]) -> None:
        endpoints = np.isin(self.endpoints["rank"], ranks) & (self.endpoints["active"] == 1)
        self.endpoints["active"][endpoints] = False
        np.subtract.at(self.lanes["endpoints"], self.endpoints["lane"][endpoints], 1)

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
        has_room = (lanes["size"] == 0) | (lanes["endpoints"] < lanes["size"])
        awaits: Mask = has_room & (now_s - lanes["joined_s"] <= NEWCOMER_PATIENCE_S)
        return awaits

    def awaited_since_s(self, now_s: float) -> Floats:
        """For each lane: a call first heard of before this time will get no more members."""
        settled = ~self.awaits_members(now_s) & (now_s - self.lanes["joined_s"] > LONGEST_DELAY_S)
        return now_s - np.where(settled, LONGEST_DELAY_S, NEWCOMER_PATIENCE_S)

    def clocks(self) -> Clocks:
        endpoints = self.endpoints.values[self.endpoints["clock_rank"] >= 0]
        return Clocks.of(endpoints["rank"], endpoints["clock_rank"], endpoints["clock_offset_ns"])

    def reporters(self) -> dict[int, list[int]]:
        """The ranks seen in each group."""
        found: dict[int, set[int]] = {}
        endpoints = self.endpoints.values[self.endpoints["active"] == 1]
        groups = self.lanes["group"][endpoints["lane"]].tolist()
        for group, rank in zip(groups, endpoints["rank"].tolist(), strict=True):
            found.setdefault(group, set()).add(rank)
        return {group: sorted(ranks) for group, ranks in found.items() if group}
