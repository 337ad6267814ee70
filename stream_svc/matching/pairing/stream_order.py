"""Follows the tasks of each V4 stream in order, to find their batch ids and the FFTS+ parents.

A task id has 16 bits. At a *flip* a stream begins its ids anew, mostly because they have run out: a *wrap*.
A task's batch id counts the flips before it. The log itself shows the wraps; only the host's records and
the device's track show the other flips. A parent is a task that ends right after a sub-task of its own id.
"""

from typing import Annotated

import numpy as np

from stream_svc.model.arrays import MIN_TIME
from stream_svc.model.columns import Columns, Ints, Mask, Rows, Table, run_lengths, run_starts
from stream_svc.model.state import Shape

# Flips of the device that are kept: those of a week, at one wrap in ten seconds.
MAX_FLIPS = 1 << 16
# From here on an id is among the last before a wrap.
_LAST_IDS = 65_000
# Ids that fall by more than this have wrapped.
_NEARLY_ALL_IDS = 60_000
# Where ids were counting up one by one, half their range is enough: records were lost in between.
_HALF_RANGE = 1 << 15
_FLIPS = Table(ns="i8", stream="u2")


class StreamOrderState(Shape):
    last: dict[int, list[int]] = {}  # by stream, of its latest task: id, wraps, and whether it was a sub-task
    trend: dict[int, list[int]] = {}  # by stream: that task's end, and its id less the one before
    other_flips: dict[int, int] = {}  # by stream: flips that were no wrap
    flips: Annotated[Columns, _FLIPS] = _FLIPS.field()  # that the device reported


class StreamOrder:
    def __init__(self, state: StreamOrderState) -> None:
        self.state = state

    def add_flips(self, flips: Columns) -> None:
        self.state.flips = self.state.flips.plus(flips).sorted_by("ns").newest(MAX_FLIPS)

    def follow(self, tasks: Columns, is_sub_task: Mask) -> tuple[Rows, Mask]:
        """For tasks in the order of their ends: the wraps before each, and which have sub-tasks."""
        order = tasks["stream"].argsort(kind="stable")
        task_streams = tasks["stream"].take(order)
        ids, subs = tasks["id"].astype(np.uint16).take(order), is_sub_task.take(order)
        starts = run_starts(task_streams)
        lengths = run_lengths(starts, len(order))
        present = task_streams[starts].tolist()
        firsts = zip(present, ids[starts].tolist(), strict=True)
        last = np.array([self.state.last.get(stream, (first, 0, 0)) for stream, first in firsts], np.int32)

        steps = np.empty(len(ids), np.int32)
        np.subtract(ids[1:], ids[:-1], out=steps[1:], dtype=np.int32)
        steps[starts] = ids[starts] - last[:, 0]
        wraps = last[:, 1].repeat(lengths)
        if len(leaps := (np.abs(steps) > _HALF_RANGE).nonzero()[0]):
            turns = np.zeros_like(steps)
            turns[leaps] = self._turns(leaps, steps, tasks.only("stream", "start", "end").take(order))
            total = np.cumsum(turns, dtype=np.int32)
            wraps += total - np.repeat((total - turns)[starts], lengths)
        follows_sub = np.empty_like(subs)
        follows_sub[1:] = subs[:-1]
        follows_sub[starts] = last[:, 2]

        ends = starts + lengths - 1
        for known, values in (
            (self.state.last, (ids[ends], wraps[ends], subs[ends])),
            (self.state.trend, (tasks["end"][order[ends]], steps[ends])),
        ):
            known.update(zip(present, np.array(values).T.tolist(), strict=True))
        all_wraps, is_parent = np.empty_like(wraps), np.zeros(len(subs), bool)
        all_wraps[order] = wraps
        is_parent[order.compress(follows_sub & (steps == 0) & ~subs)] = True
        return all_wraps, is_parent

    def _turns(self, leaps: Ints, steps: Rows, tasks: Columns) -> Rows:
        """For each leap of the ids: 1 at a wrap, and -1 at a task from before one that ended after it."""
        end_before, step_before = tasks["end"][leaps - 1], steps[leaps - 1]
        task_streams = tasks["stream"][leaps]
        for first in np.flatnonzero((leaps == 0) | (tasks["stream"][leaps - 1] != task_streams)):
            end_before[first], step_before[first] = self.state.trend.get(
                int(task_streams[first]), (MIN_TIME, -1)
            )
        was_counting = (step_before == 0) | (step_before == 1)
        wrapped = -steps[leaps] > np.where(was_counting, _HALF_RANGE, _NEARLY_ALL_IDS)
        straggles = (steps[leaps] > _LAST_IDS) & (tasks["start"][leaps] < end_before)
        turns: Rows = wrapped.astype(np.int32) - straggles
        return turns

    def batches(self, tasks: Columns, host_flips: Rows) -> Rows:
        """`host_flips` are those of its stream that the host wrote before each task, or 0."""
        task_streams, wraps = tasks["stream"], tasks["wraps"]
        flips = self._with_device_flips(tasks, host_flips)
        known = np.zeros(int(task_streams.max()) + 1, np.int32)
        for stream, count in self.state.other_flips.items():
            known[stream : stream + 1] = count
        others = known.take(task_streams) if self.state.other_flips else np.zeros_like(wraps)
        unexplained = flips - wraps
        if (unexplained > others).any():
            # The last ids before a wrap may be launched after its flip, by another thread.
            unexplained *= tasks["id"] & 0xFFFF < _LAST_IDS
            for stream in np.unique(task_streams[unexplained > others]).tolist():
                rows = np.flatnonzero(task_streams == stream)
                others[rows] = np.maximum(others[rows], np.maximum.accumulate(unexplained[rows]))
                self.state.other_flips[stream] = int(others[rows[-1]])
        batches: Rows = np.maximum(wraps + others, flips)
        return batches

    def _with_device_flips(self, tasks: Columns, flips: Rows) -> Rows:
        earlier = self.state.flips.take(slice(self.state.flips.count_through("ns", int(tasks["end"][-1]))))
        for stream in set(earlier["stream"].tolist()):
            rows = (tasks["stream"] == stream).nonzero()[0]
            counted = earlier["ns"][earlier["stream"] == stream].searchsorted(tasks["start"].take(rows))
            flips[rows] = np.maximum(flips.take(rows), counted)
        return flips
