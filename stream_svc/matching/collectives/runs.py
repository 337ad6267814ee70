"""Gathers the device tasks of each run of a collective, and gives the run out once all have ended.

A collective is one launch by the host, and its *members* are its tasks. It runs once, or at every replay if
it is part of a graph.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from stream_svc.matching.collectives.details import DETAIL_COLUMNS, WAIT, pick_details
from stream_svc.matching.collectives.rank_resolver import Places
from stream_svc.matching.naming import roles
from stream_svc.matching.naming.host_tasks import LaunchedWork
from stream_svc.matching.naming.string_table import StringTable
from stream_svc.model.arrays import (
    MAX_TIME,
    MIN_TIME,
    count_below,
    distinct,
    find,
    largest_in_runs,
    latest_before,
    ordinals,
)
from stream_svc.model.columns import UNKNOWN, Columns, Ints, Mask, Rows, Table, run_lengths, run_starts
from stream_svc.model.job import MAX_RANKS
from stream_svc.model.state import Shape

# Ended tasks of unfinished runs. An all-to-all of thousands of ranks has tens of thousands.
MAX_OPEN_MEMBERS = 1 << 17
# Groups of one rank. Real jobs have some tens.
MAX_GROUPS = 4096

# `serial` identifies a task within a run. `weight` is what its end adds to the count that finishes a run.
MEMBERS = Table(
    op="i8",
    serial="i8",
    weight="u1",
    tier="u1",
    role="u1",
    start="i8",
    end="i8",
    described="?",
    **DETAIL_COLUMNS,
)
_OPS = Table(
    op="i8",
    op_type="i4",
    group="u8",
    count="i8",
    data_type="u1",
    algorithm="i4",
    stream="u2",
    tasks="i8",  # how many the host launched
    bounded="?",  # the AICPU has named its first and last task
    index="i4",
    runs="i4",  # given out so far
    ended_ns="i8",  # the end of the latest of those
)
_DETAILS = Table(key="i8", op="i8", **DETAIL_COLUMNS)

_UNNUMBERED = -2
_BOUNDS = 2


@dataclass
class RunUpdate:
    touched: Columns  # every run that has a task so far, with the columns of its collective
    run_of_new: Ints  # for each new member, its row in `touched`
    finished: Columns  # those that are given out
    members: Columns  # of the finished ones, with their row there as `run`


class RunCollectorState(Shape):
    ops: Annotated[Columns, _OPS] = _OPS.field()  # collectives that may yet run
    details: Annotated[Columns, _DETAILS] = _DETAILS.field()  # of their tasks, by `member_key`
    open: Annotated[Columns, MEMBERS] = MEMBERS.field()  # ended tasks of unfinished runs
    counts: dict[int, int] = {}  # by group: the collectives numbered so far
    places: Places = {}


class RunCollector:
    def __init__(self, names: StringTable, begin_ns: int, state: RunCollectorState) -> None:
        self._names, self._begin_ns, self.state, self.places = names, begin_ns, state, state.places

    def add(self, launched: LaunchedWork) -> None:
        count = launched.collectives.size
        unrun = {"bounded": False, "index": _UNNUMBERED, "runs": 0, "ended_ns": MIN_TIME}
        fresh = {name: np.full(count, value, _OPS.dtype[name]) for name, value in unrun.items()}
        self.state.ops = self.state.ops.plus(Columns(launched.collectives, **fresh))
        self.state.details = self.state.details.plus(launched.details)
        self.add_places(launched.places)

    def add_places(self, records: Columns) -> None:
        note_places(self.places, records)

    def complete_from_device(self, described: Columns) -> None:
        """What the AICPU says of collectives whose description on the host is missing."""
        rows = find(self.state.ops["op"], described["op"])
        lacking = self.state.ops.pick("count", rows, 0) == UNKNOWN
        described = described.where(lacking)
        described["algorithm"] = self._names.algorithm_numbers(described["algorithm"])
        for name in ("group", "count", "data_type", "algorithm"):
            self.state.ops[name][rows[lacking]] = described[name]

    def await_bounds(self, ops: Ints) -> Rows:
        """Note that these end with a task of the AICPU's. Returns their groups."""
        rows = find(self.state.ops["op"], ops)
        self.state.ops["bounded"][rows[rows >= 0]] = True
        return self.state.ops.pick("group", rows, 0)

    def lack_names(self, ops: Ints) -> Mask:
        """Which of these have a string that the dictionary has yet to give."""
        awaited, known = self._names.are_awaited, self.state.ops
        groups = self._names.numbers(known["group"])
        lacking = awaited(known["op_type"]) | awaited(known["algorithm"]) | awaited(groups)
        return np.append(lacking, False)[find(known["op"], ops)]

    def details(self, keys: Ints) -> Columns:
        rows = find(self.state.details["key"], keys)
        return Columns(pick_details(self.state.details, rows), described=rows >= 0)

    @property
    def has_open_runs(self) -> bool:
        return self.state.open.size > 0

    def earliest_open_end(self, since_ns: int) -> int:
        """The earliest that an open run can turn out to end. Runs with no task since then are left out."""
        if not self.state.open.size:
            return MAX_TIME
        ends = np.maximum.reduceat(self.state.open["end"], run_starts(self.state.open["op"]))
        return int(ends[ends >= since_ns].min(initial=MAX_TIME))

    def advance(self, new: Columns, *, last: bool) -> RunUpdate:
        """`new` are members in the order of their ends. With `last`, unfinished runs are given out too."""
        members = self.state.open.plus(new)
        order = members["op"].argsort(kind="stable")
        members = members.take(order)
        starts = run_starts(members["op"])
        rows = self._rows_of(members["op"].take(starts))
        if self._may_replay(members, starts, rows):
            starts = _replay_starts(members, starts)
            rows = self._rows_of(members["op"].take(starts))
        lengths = run_lengths(starts, members.size)
        runs = Columns(self.state.ops.take(rows), **_measure(members, starts, lengths))
        runs["index"] = self._number(rows, runs)
        runs["run"] = runs["runs"] + ordinals(rows) + 1

        has_both_ends = runs["opened"] & runs["closed"] & ~runs["bounded"]
        runs["is_partial"] = (runs["weight"] < _due(runs)) & ~has_both_ends

        over = np.ones(runs.size, bool) if last else _are_over(runs, lengths)
        # Late tasks of a run that has been given out are no run of their own.
        given = (
            over
            & (runs["start"] >= runs["ended_ns"])
            & ((runs["tier"] > roles.OTHER_TIER) | (runs["weight"] > 0))
        )
        self.state.ops["runs"][rows[given]] = runs["run"][given]
        self.state.ops["ended_ns"][rows[given]] = runs["end"][given]

        run_of_member = np.empty(members.size, np.int64)
        run_of_member[order] = np.repeat(np.arange(runs.size), lengths)
        run_of_new = run_of_member[self.state.open.size :]
        self.state.open = members.where((~over).repeat(lengths))
        done = members.only("start", "end", "described", *DETAIL_COLUMNS).where(given.repeat(lengths))
        done["run"] = np.repeat(np.arange(given.sum()), lengths[given])
        return RunUpdate(runs, run_of_new, runs.where(given), done)

    def _rows_of(self, ops: Ints) -> Ints:
        """Of collectives that are all known, given in order."""
        return count_below(self.state.ops["op"], ops)

    def _may_replay(self, members: Columns, starts: Ints, rows: Ints) -> bool:
        due = _due(self.state.ops).take(rows)
        ended = np.add.reduceat(members["weight"], starts, dtype=np.int64)
        return bool((ended > due).any() or (members["role"] & roles.LASTING).any())

    def _number(self, rows: Ints, runs: Columns) -> Ints:
        """Each group's collectives count from 0 in the order of launch, as far as they run at all."""
        firsts = run_starts(rows)
        firsts = firsts[runs["index"][firsts] == _UNNUMBERED]
        for group in distinct(runs["group"][firsts])[0].tolist():
            new = firsts[runs["group"][firsts] == group]
            counts = self.state.counts.get(group, 0) + np.cumsum(runs["start"][new] >= self._begin_ns)
            self.state.ops["index"][rows[new]] = counts - 1
            if group in self.state.counts or len(self.state.counts) < MAX_GROUPS:
                self.state.counts[group] = int(counts[-1])
        return self.state.ops["index"][rows]

    def keep_only(self, *ops: Ints) -> None:
        """Forget the collectives that are none of these and have no run open."""
        state = self.state
        if state.ops.size:
            wanted = np.concatenate([*ops, state.open["op"]])
            kept = np.zeros(state.ops.size + 1, bool)
            kept[find(state.ops["op"], wanted[wanted >= 0])] = True
            starts = run_starts(state.details["op"])
            owners = state.ops["op"].searchsorted(state.details["op"].take(starts))
            state.details = state.details.where(
                np.repeat(kept[owners], run_lengths(starts, state.details.size))
            )
            state.ops = state.ops.where(kept[:-1])


def note_places(places: Places, records: Columns) -> None:
    """Add the place and size that records of communication tasks state for each group. Neither changes."""
    firsts = run_starts(records["group"])
    if places.keys() >= set(records["group"].take(firsts).tolist()):
        return
    records = records.take(firsts)
    place, size = records["place"], records["size"]
    records = records.where((place >= 0) & (place < size) & (size <= MAX_RANKS))
    for row in np.unique(records["group"], return_index=True)[1][: MAX_GROUPS - len(places)]:
        places.setdefault(int(records["group"][row]), [int(records["place"][row]), int(records["size"][row])])


def _due(ops: Columns) -> Ints:
    """The weight of a whole run."""
    due: Ints = ops["tasks"] + ops["bounded"] * _BOUNDS
    return due


def _closes(members: Columns) -> Mask:
    closes: Mask = (members["role"] & roles.CLOSES > 0) & (members["weight"] > 0)
    return closes


def _replay_starts(members: Columns, starts: Ints) -> Ints:
    """A collective of a graph runs anew when one of its tasks does, or its first follows its last."""
    order = members["serial"].argsort(kind="stable")
    serials = members["serial"].take(order)
    ended = latest_before(members["weight"][order] > 0)
    repeats = (ended >= 0) & (serials[ended] == serials) & (members["serial"][order] != UNKNOWN)
    earlier = np.full(members.size, -1)
    earlier[order[repeats]] = order[ended[repeats]]
    # Where a run lost a record, a repeat alone would put all later runs out of step.
    closers = latest_before(_closes(members))
    reopens = members["role"] & (roles.OPENS | roles.LASTING) == roles.OPENS | roles.LASTING
    earlier = np.maximum(earlier, np.where(reopens & (members["op"][closers] == members["op"]), closers, -1))
    earlier[(members["start"] < members["end"][earlier]) | (members["end"] <= members["end"][earlier])] = -1
    if earlier.max(initial=-1) < 0:
        return starts
    positions = np.arange(members.size)
    next_op = np.repeat(np.append(starts[1:], members.size), run_lengths(starts, members.size))
    next_start = np.minimum(np.searchsorted(np.maximum.accumulate(earlier), positions), next_op)
    found = [0]
    while (start := next_start.item(found[-1])) < members.size:
        found.append(start)
    return np.array(found)


def _measure(members: Columns, starts: Ints, lengths: Ints) -> Columns:
    tier = np.maximum.reduceat(members["tier"], starts)
    timing = (members["tier"] > roles.OTHER_TIER) | np.repeat(tier == roles.OTHER_TIER, lengths)
    on_peer = (members["kind"] == WAIT) & (members["peer"] >= 0)
    waits = np.where(on_peer, members["end"] - members["start"], UNKNOWN)
    longest = largest_in_runs(waits, starts)
    return Columns(
        tier=tier,
        opened=np.logical_or.reduceat(members["role"] & roles.OPENS > 0, starts),
        closed=np.logical_or.reduceat(_closes(members), starts),
        weight=np.add.reduceat(members["weight"], starts, dtype=np.int64),
        start=np.minimum.reduceat(np.where(timing, members["start"], MAX_TIME), starts),
        end=np.maximum.reduceat(np.where(timing, members["end"], MIN_TIME), starts),
        wait=waits[longest],
        wait_peer=np.where(on_peer[longest], members["peer"][longest], UNKNOWN),
        peer=np.maximum.reduceat(members["peer"], starts),
    )


def _are_over(runs: Columns, lengths: Ints) -> Mask:
    """Runs that are whole, or that lost a record, which shows once a later run on their stream ends."""
    whole = runs["weight"] >= _due(runs)
    over: Mask = whole | np.append(runs["op"][1:] == runs["op"][:-1], False)[: runs.size]
    lanes = runs["group"] ^ runs["stream"]
    finished = whole | (runs["closed"] & ~runs["bounded"])
    for lane in set(lanes[~over]):
        on_lane = lanes == lane
        over |= on_lane & (runs["end"] < runs["start"][on_lane & finished].max(initial=MIN_TIME))
    open_members = np.cumsum((lengths * ~over)[::-1])[::-1]
    return over | (open_members > MAX_OPEN_MEMBERS)
