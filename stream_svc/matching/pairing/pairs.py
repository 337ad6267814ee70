"""Pairs start records with end records.

Records of one key are taken in time order. A start replaces the start that is waiting, and an end pairs
with it. On one tick an end goes first if a start is waiting and last otherwise, so that both back-to-back
runs and runs of no length come out whole.

Invariant: records added = 2 * tasks + unmatched starts + unmatched ends + `pending`.
"""

import itertools
from typing import Annotated

import msgspec
import numpy as np

from stream_svc.formats.capture.control import Clock
from stream_svc.formats.capture.task_log import END, in_launch_order
from stream_svc.model.arrays import MAX_TIME, MIN_TIME, find
from stream_svc.model.columns import Columns, Ints, Mask, Table
from stream_svc.model.state import Shape

# A record may come this many records later than its time says. As many are held back until a flush.
REORDER_RECORDS = 256
# Records held back. More means that the log is in no order at all, and holding would not mend that.
MAX_HELD_RECORDS = 1 << 15
# Starts and ends without a partner. A device runs a few thousand tasks at once at the very most.
MAX_WAITING_RECORDS = 1 << 16
# HCCL gives up on a wait after about half an hour, so a start that waits this long has lost its end.
MAX_TASK_NS = 3600 * 10**9
# An end waits this long for a start that is further out of order than `REORDER_RECORDS`.
MAX_END_WAIT_NS = 10**9

_RECORDS = Table(key="i8", tick="i8", code="u1")


class PairMatcherState(Shape):
    waiting: Annotated[Columns, _RECORDS] = _RECORDS.field()  # for a partner
    held: Annotated[Columns, _RECORDS] = _RECORDS.field()  # in case earlier records are yet to come
    recent_ticks: Ints = msgspec.field(default_factory=lambda: np.empty(0, np.int64))
    complete_tick: int = MIN_TIME  # every task that ends by now has been given out


class PairMatcher:
    def __init__(self, clock: Clock, state: PairMatcherState | None = None) -> None:
        self.state = state or PairMatcherState()
        self._max_task_ticks = clock.ticks_in(MAX_TASK_NS)
        self._max_end_wait_ticks = clock.ticks_in(MAX_END_WAIT_NS)
        self.unmatched_starts = self.unmatched_ends = 0

    @property
    def pending(self) -> int:
        return self.state.waiting.size + self.state.held.size

    @property
    def holds_back(self) -> bool:
        return self.state.held.size > 0

    def add(self, records: Columns) -> Columns:
        """The tasks that these records complete, in the order of their ends."""
        recent = np.concatenate([self.state.recent_ticks, records["tick"][-REORDER_RECORDS:]])
        self.state.recent_ticks = recent[-REORDER_RECORDS:]
        known = len(recent) >= REORDER_RECORDS
        return self._match(records, int(self.state.recent_ticks.min()) - 1 if known else MIN_TIME)

    def flush(self) -> Columns:
        """The log has paused: wait no longer for records that are out of order."""
        return self._match(self.state.held.take(slice(0)), MAX_TIME)

    def finish(self) -> Columns:
        tasks = self.flush()
        self._keep(self.state.waiting, np.zeros(self.state.waiting.size, bool))
        return tasks

    def _match(self, records: Columns, through_tick: int) -> Columns:
        records = self.state.waiting.plus(self.state.held, records).sorted_by("tick")
        ready = max(records.count_through("tick", through_tick), records.size - MAX_HELD_RECORDS)
        self.state.held, records = records.rest(ready), records.take(slice(ready))
        if ready:
            # Capped at the last record written, so that one damaged time cannot move it far ahead.
            self.state.complete_tick = min(int(records["tick"][-1]), int(self.state.recent_ticks[-1]))

        keys, order, is_end = _arrange(records)
        has_next = keys[:-1] == keys[1:]
        opens = has_next & ~is_end[:-1] & is_end[1:]
        tasks = self._tasks(records, order, opens.nonzero()[0])

        alone = _unpaired(opens, len(keys)).nonzero()[0]
        replaced = ~is_end[alone] & np.append(has_next, False)[alone]
        self.unmatched_starts += int(replaced.sum())
        self._wait(records.take(np.sort(order[alone[~replaced]])))
        return tasks

    def _tasks(self, records: Columns, order: Ints, opening: Ints) -> Columns:
        start_of = np.full(records.size, -1)
        start_of[order[1:].take(opening)] = order.take(opening)
        ends = (start_of >= 0).nonzero()[0]
        starts = start_of.take(ends)
        ticks = records["tick"]
        tasks = Columns(
            key=records["key"].take(ends),
            start=ticks.take(starts),
            end=ticks.take(ends),
            code=records["code"].take(starts),
        )
        if tasks.size and ticks[-1] - ticks[0] > self._max_task_ticks:
            tasks = tasks.where(tasks["end"] - tasks["start"] <= self._max_task_ticks)
            self.unmatched_starts += len(ends) - tasks.size
            self.unmatched_ends += len(ends) - tasks.size
        return tasks

    def _wait(self, records: Columns) -> None:
        max_wait = np.where(records["code"] >= END, self._max_end_wait_ticks, self._max_task_ticks)
        wanted = records["tick"] + max_wait >= self.state.complete_tick
        wanted[:-MAX_WAITING_RECORDS] = False
        self._keep(records, wanted)

    def _keep(self, records: Columns, wanted: Mask) -> None:
        dropped_is_end = records["code"][~wanted] >= END
        self.unmatched_ends += int(dropped_is_end.sum())
        self.unmatched_starts += int((~dropped_is_end).sum())
        self.state.waiting = records.where(wanted)


def _unpaired(opens: Mask, count: int) -> Mask:
    alone = np.ones(count, bool)
    alone[:-1] &= ~opens
    alone[1:] &= ~opens
    return alone


def _arrange(records: Columns) -> tuple[Ints, Ints, Mask]:
    """Ranked keys, positions and which are ends: key by key, in the order in which the records count."""
    keys = in_launch_order(records["key"])
    order = keys.argsort(kind="stable")
    keys = keys.take(order)
    is_end = records["code"].take(order) >= END
    has_next = keys[:-1] == keys[1:]
    # Where a key's records alternate from a start, the file has its ties right. That is the usual case.
    disorderly = is_end.copy()
    disorderly[1:] = is_end[1:] == (is_end[:-1] | ~has_next)
    if disorderly.any():
        ticks = records["tick"].take(order)
        tied = keys[1:][has_next & (ticks[:-1] == ticks[1:])]
        for key in set(tied[find(keys[disorderly], tied) >= 0].tolist()):
            run = slice(np.searchsorted(keys, key), np.searchsorted(keys, key, "right"))
            untied = _untie(ticks[run].tolist(), is_end[run].tolist())
            order[run], is_end[run] = order[run][untied], is_end[run][untied]
    return keys, order, is_end


def _untie(ticks: list[int], is_end: list[bool]) -> list[int]:
    """An order of one key's records in which those of a tick alternate as far as they can."""
    order: list[int] = []
    for _, tied in itertools.groupby(range(len(ticks)), ticks.__getitem__):
        positions = list(tied)
        starts = [position for position in positions if not is_end[position]]
        ends = [position for position in positions if is_end[position]]
        start_is_waiting = bool(order) and not is_end[order[-1]]
        turns = itertools.zip_longest(*((ends, starts) if start_is_waiting else (starts, ends)))
        order += [position for turn in turns for position in turn if position is not None]
    return order
