"""Collectives that an AICPU kernel dispatches. Their tasks have no host records.

The kernel is a host task, and so leads to the collective. `aicpu.data` names the first and the last task
of each run of it, its *bounds*, and all that runs on the group's streams between those is a member.
"""

import functools
from typing import Annotated

import numpy as np

from stream_svc.formats.capture import aicpu, host, streams
from stream_svc.formats.capture.control import Control
from stream_svc.formats.capture.records import Records
from stream_svc.formats.capture.task_log import NO_STREAM
from stream_svc.matching.collectives.details import DETAIL_COLUMNS, describe, pick_details
from stream_svc.matching.collectives.runs import MAX_GROUPS, RunCollector
from stream_svc.matching.naming.launch_table import LaunchTable
from stream_svc.matching.naming.lookup import around
from stream_svc.matching.stats import CaptureStats
from stream_svc.model.arrays import MAX_TIME, MIN_TIME
from stream_svc.model.columns import Columns, Ints, Mask, Rows, Table
from stream_svc.model.state import Shape

# Rows of each table that wait for their tasks. `aicpu.data` comes in bursts of up to 32,768 entries.
MAX_WAITING_ROWS = 1 << 17
# A record may be stamped this long after the task that it describes has ended.
MAX_REPORT_DELAY_NS = 250_000_000

_OPS = Table(data_type="u1", algorithm="u8", count="i8", group="u8", size="i4", kernel="i8", ns="i8")
_BOUND_COLUMNS = {"kernel": "i8", "id": "i8", "stream": "u2", "is_last": "?", "ns": "i8"}
_BOUNDS = Table(**_BOUND_COLUMNS)
_LINKED_BOUNDS = Table(**_BOUND_COLUMNS, op="i8", group="u8")
_ENTRIES = Table(**DETAIL_COLUMNS, id="i8", stream="u2", group="u8", ns="i8")


class DispatchedCollectivesState(Shape):
    ops: Annotated[Columns, _OPS] = _OPS.field()  # descriptions whose kernel has not been found yet
    bounds: Annotated[Columns, _BOUNDS] = _BOUNDS.field()  # the same for bounds
    linked: Annotated[Columns, _LINKED_BOUNDS] = _LINKED_BOUNDS.field()  # bounds that wait for their tasks
    entries: Annotated[Columns, _ENTRIES] = _ENTRIES.field()  # details that wait for their tasks
    streams: dict[int, list[int]] = {}  # by group
    in_use: bool = False  # the host has launched such a collective
    running: dict[int, int] = {}  # by group: the collective whose first task has ended
    complete_ns: int = MIN_TIME  # tasks that end before this time are described, if they ever will be


class DispatchedCollectives:
    def __init__(
        self,
        control: Control,
        collectives: RunCollector,
        stats: CaptureStats,
        state: DispatchedCollectivesState,
    ) -> None:
        self._control, self._collectives, self._stats, self.state = control, collectives, stats, state

    def add(self, records: Records) -> None:
        state, mode = self.state, {"v6": self._control.v6, "expanded": self._control.expanded}
        timed = functools.partial(self._stats.timed, streams.AICPU, clock=self._control.device_clock)
        ops, bounds = timed(aicpu.ops(records, **mode)), timed(aicpu.bounds(records, **mode))
        entries = aicpu.communication_tasks(records, **mode)
        self._collectives.add_places(entries)
        entries = timed(Columns(describe(entries), **entries.only("id", "stream", "group", "tick")))
        self._note_streams(entries["stream"], entries["group"])
        state.ops, state.bounds = _queued(state.ops, ops), _queued(state.bounds, bounds)
        state.entries = _queued(state.entries, entries)
        state.complete_ns = int(bounds["ns"][~bounds["is_last"]].max(initial=state.complete_ns))

    def add_streams(self, records: Records) -> None:
        listed = host.aicpu_streams(records)
        self._collectives.add_places(listed)
        self._note_streams(listed["stream"], listed["group"])

    def _note_streams(self, task_streams: Rows, groups: Rows) -> None:
        for group in np.unique(groups).tolist():
            if group in self.state.streams or len(self.state.streams) < MAX_GROUPS:
                known = {
                    *self.state.streams.get(group, ()),
                    *np.unique(task_streams[groups == group]).tolist(),
                }
                self.state.streams[group] = sorted(known)

    def wants_more(self, through_ns: int, max_rows: int) -> bool:
        state = self.state
        return state.complete_ns <= through_ns and max(state.bounds.size, state.entries.size) < max_rows

    def on_known_streams(self, task_streams: Rows) -> Mask:
        return np.isin(task_streams, [stream for known in self.state.streams.values() for stream in known])

    def link(self, launch_table: LaunchTable, through_ns: int) -> None:
        """Find the collective of each record up to that time, by way of its kernel."""
        self.state.ops, ops = _linked(self.state.ops, launch_table, through_ns)
        self._collectives.complete_from_device(ops)
        self.state.bounds, bounds = _linked(self.state.bounds, launch_table, through_ns)
        bounds["group"] = self._collectives.await_bounds(bounds["op"])
        self._note_streams(bounds["stream"], bounds["group"])
        self.state.linked = _queued(self.state.linked, bounds)

    def claim(self, tasks: Columns) -> Columns:
        """Describes tasks that have no host record, given in the order of their ends.

        Each gets its `stream`, whether it `communicates`, its collective as `op`, whether it is the `first`
        or `last` task of that, and its details.
        """
        first, last = (self._take_bound(tasks, is_last=is_last) for is_last in (False, True))
        waiting = self.state.entries
        entries = around(waiting["id"], waiting["ns"], tasks["id"], _latest_report(tasks))[0]
        task_streams = tasks["stream"]
        if self._control.v6:
            task_streams = np.minimum(waiting.pick("stream", entries, NO_STREAM), first["stream"])
            task_streams = np.minimum(task_streams, last["stream"])
        claimed = Columns(
            pick_details(waiting, entries),
            described=entries >= 0,
            stream=task_streams,
            communicates=self.on_known_streams(task_streams),
            op=self._ops_running(task_streams, waiting.pick("group", entries, 0), first, last),
            first=first["op"] >= 0,
            last=last["op"] >= 0,
        )
        self.state.entries = _without(waiting, entries)
        return claimed

    def _take_bound(self, tasks: Columns, *, is_last: bool) -> Columns:
        linked = self.state.linked
        rows = np.flatnonzero(linked["is_last"] == is_last)
        # On V6 a bound has only the low 16 bits of a task id.
        ids = tasks["id"] & 0xFFFF if self._control.v6 else tasks["id"]
        found = around(linked["id"][rows], linked["ns"][rows], ids, _latest_report(tasks))[0]
        found = np.append(rows, -1)[found]
        missing = {"op": -1, "group": 0, "stream": NO_STREAM}
        bounds = Columns({name: linked.pick(name, found, value) for name, value in missing.items()})
        self.state.linked = _without(linked, found)
        return bounds

    def _ops_running(self, task_streams: Rows, groups: Rows, first: Columns, last: Columns) -> Ints:
        """A task of no stated group goes to the latest collective that runs in any group of its stream."""
        bounds = np.maximum(first["op"], last["op"])
        groups = np.where(bounds >= 0, np.maximum(first["group"], last["group"]), groups)
        ops = np.full(len(bounds), -1)
        for group, known in self.state.streams.items():
            rows = np.flatnonzero((groups == group) | ((groups == 0) & np.isin(task_streams, known)))
            is_bound = bounds[rows] >= 0
            afterwards = np.where(last["op"][rows] >= 0, -1, bounds[rows])[is_bound]
            running = np.append(self.state.running.get(group, -1), afterwards)
            ops[rows] = np.maximum(ops[rows], running[np.cumsum(is_bound)])
            self.state.running[group] = int(running[-1])
        return np.where(bounds >= 0, bounds, ops)

    def forget_before(self, time_ns: int) -> None:
        """Records whose kernel has not turned up by now never will."""
        self.state.ops, self.state.bounds = (
            table.rest(table.count_through("ns", time_ns - MAX_REPORT_DELAY_NS))
            for table in (self.state.ops, self.state.bounds)
        )

    @property
    def awaited_ops(self) -> Ints:
        return np.append(self.state.linked["op"], np.array(list(self.state.running.values()), np.int64))


def _queued(table: Columns, more: Columns) -> Columns:
    return table.plus(more).sorted_by("ns").newest(MAX_WAITING_ROWS)


def _latest_report(tasks: Columns) -> Ints:
    return tasks["end"] + MAX_REPORT_DELAY_NS


def _without(table: Columns, rows: Ints) -> Columns:
    kept = np.ones(table.size + 1, bool)
    kept[rows] = False
    return table.where(kept[:-1])


def _linked(records: Columns, launch_table: LaunchTable, through_ns: int) -> tuple[Columns, Columns]:
    """The records that must wait, and the others with their `op`."""
    due = records.take(slice(records.count_through("ns", min(MAX_TIME, through_ns + MAX_REPORT_DELAY_NS))))
    if not due.size:
        return records, Columns(due, op=np.empty(0, np.int64))
    ops = launch_table.rows.pick("op", launch_table.launches_of(due["kernel"], due["ns"]), -1)
    return _without(records, np.flatnonzero(ops >= 0)), Columns(due, op=ops).where(ops >= 0)
