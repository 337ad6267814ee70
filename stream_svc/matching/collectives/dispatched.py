"""Collectives that an AICPU kernel dispatches. Their tasks have no host records.

The kernel is a host task, and so leads to the collective. `aicpu.data` names the first and the last task
of each run of it, and all that runs on the group's streams between those two is a member.
"""

import numpy as np

from stream_svc.formats.capture import aicpu, host, streams
from stream_svc.formats.capture.control import Control
from stream_svc.formats.capture.records import Records, no_records
from stream_svc.matching.collectives.details import describe, pick_details
from stream_svc.matching.collectives.runs import MAX_GROUPS, Collectives
from stream_svc.matching.naming.launch_table import LaunchTable
from stream_svc.matching.naming.lookup import around
from stream_svc.matching.saved import Saved
from stream_svc.matching.stats import CaptureStats
from stream_svc.model.arrays import MAX_TIME, MIN_TIME
from stream_svc.model.columns import Columns, Ints, Mask, Rows

# Rows of each table that wait for their tasks. `aicpu.data` comes in bursts of up to 32,768 entries.
MAX_WAITING_ROWS = 1 << 17
# A record may be stamped this long after the task that it describes has ended.
MAX_REPORT_DELAY_NS = 250_000_000

_NO_STREAM = 0xFFFF


class Dispatched(Saved):
    SAVED = ("_ops", "_bounds", "_linked", "_entries", "_streams", "in_use", "_running", "complete_ns")

    def __init__(self, control: Control, collectives: Collectives, journal: CaptureStats) -> None:
        self._control, self._collectives, self._journal = control, collectives, journal
        self._ops, self._bounds, self._entries = self._decode(no_records(256))
        self._linked = Columns(self._bounds, **Columns.empty(op="i8", group="u8"))  # with their collective
        self._streams: dict[int, list[int]] = {}  # by group
        self.in_use = False  # the host has launched such a collective
        self._running: dict[int, int] = {}  # by group: the collective whose first task has ended
        self.complete_ns = MIN_TIME  # tasks that end before this time are described, if they ever will be

    def _decode(self, records: Records) -> tuple[Columns, Columns, Columns]:
        mode, clock = {"v6": self._control.v6, "expanded": self._control.expanded}, self._control.device_clock
        ops, bounds, entries = (
            decode(records, **mode) for decode in (aicpu.ops, aicpu.bounds, aicpu.communication_tasks)
        )
        self._collectives.add_places(entries)
        entries = Columns(
            describe(entries), **{name: entries[name] for name in ("id", "stream", "group", "tick")}
        )
        ops, bounds, entries = (
            table.where(self._journal.timely(streams.AICPU, table["tick"], clock))
            for table in (ops, bounds, entries)
        )
        for table in (ops, bounds, entries):
            table["ns"] = clock.to_ns(table.pop("tick"))
        return ops, bounds, entries

    def add(self, records: Records) -> None:
        ops, bounds, entries = self._decode(records)
        self._note_streams(entries["stream"], entries["group"])
        self._ops, self._bounds, self._entries = (
            table.plus(more).sorted_by("ns").newest(MAX_WAITING_ROWS)
            for table, more in ((self._ops, ops), (self._bounds, bounds), (self._entries, entries))
        )
        self.complete_ns = int(bounds["ns"][~bounds["is_last"]].max(initial=self.complete_ns))

    def add_streams(self, records: Records) -> None:
        listed = host.aicpu_streams(records)
        self._collectives.add_places(listed)
        self._note_streams(listed["stream"], listed["group"])

    def _note_streams(self, task_streams: Rows, groups: Rows) -> None:
        for group in np.unique(groups).tolist():
            if group in self._streams or len(self._streams) < MAX_GROUPS:
                known = {*self._streams.get(group, ()), *np.unique(task_streams[groups == group]).tolist()}
                self._streams[group] = sorted(known)

    @property
    def buffered(self) -> int:
        return max(self._bounds.size, self._entries.size)

    def on_known_streams(self, task_streams: Rows) -> Mask:
        return np.isin(task_streams, [stream for known in self._streams.values() for stream in known])

    def link(self, ledger: LaunchTable, through_ns: int) -> None:
        """Find the collective of each record up to that time, by way of its kernel."""
        self._ops, ops = _linked(self._ops, ledger, through_ns)
        self._collectives.complete_from_device(ops)
        self._bounds, bounds = _linked(self._bounds, ledger, through_ns)
        bounds["group"] = self._collectives.await_bounds(bounds["op"])
        self._note_streams(bounds["stream"], bounds["group"])
        self._linked = self._linked.plus(bounds).sorted_by("ns").newest(MAX_WAITING_ROWS)

    def claim(self, tasks: Columns) -> Columns:
        """Of tasks without a host record, in the order of their ends: `stream`, whether each `communicates`,
        its `op`, whether it is its `first` or `last`, and its details."""
        first, last = (self._take_bound(tasks, is_last=is_last) for is_last in (False, True))
        entries = around(self._entries["id"], self._entries["ns"], tasks["id"], _latest_report(tasks))[0]
        task_streams = tasks["stream"]
        if self._control.v6:
            task_streams = np.minimum(self._entries.pick("stream", entries, _NO_STREAM), first["stream"])
            task_streams = np.minimum(task_streams, last["stream"])
        claimed = Columns(
            pick_details(self._entries, entries),
            described=entries >= 0,
            stream=task_streams,
            communicates=self.on_known_streams(task_streams),
            op=self._ops_running(task_streams, self._entries.pick("group", entries, 0), first, last),
            first=first["op"] >= 0,
            last=last["op"] >= 0,
        )
        self._entries = _without(self._entries, entries)
        return claimed

    def _take_bound(self, tasks: Columns, *, is_last: bool) -> Columns:
        rows = np.flatnonzero(self._linked["is_last"] == is_last)
        # On V6 a bound has only the low 16 bits of a task id.
        ids = tasks["id"] & 0xFFFF if self._control.v6 else tasks["id"]
        found = around(self._linked["id"][rows], self._linked["ns"][rows], ids, _latest_report(tasks))[0]
        found = np.append(rows, -1)[found]
        missing = {"op": -1, "group": 0, "stream": _NO_STREAM}
        bounds = Columns({name: self._linked.pick(name, found, value) for name, value in missing.items()})
        self._linked = _without(self._linked, found)
        return bounds

    def _ops_running(self, task_streams: Rows, groups: Rows, first: Columns, last: Columns) -> Ints:
        """A task of no stated group goes to the latest collective that runs in any group of its stream."""
        bounds = np.maximum(first["op"], last["op"])
        groups = np.where(bounds >= 0, np.maximum(first["group"], last["group"]), groups)
        ops = np.full(len(bounds), -1)
        for group, known in self._streams.items():
            rows = np.flatnonzero((groups == group) | ((groups == 0) & np.isin(task_streams, known)))
            is_bound = bounds[rows] >= 0
            afterwards = np.where(last["op"][rows] >= 0, -1, bounds[rows])[is_bound]
            running = np.append(self._running.get(group, -1), afterwards)
            ops[rows] = np.maximum(ops[rows], running[np.cumsum(is_bound)])
            self._running[group] = int(running[-1])
        return np.where(bounds >= 0, bounds, ops)

    def forget_before(self, time_ns: int) -> None:
        """Records whose kernel has not turned up by now never will."""
        self._ops, self._bounds = (
            table.rest(table.count_through("ns", time_ns - MAX_REPORT_DELAY_NS))
            for table in (self._ops, self._bounds)
        )

    @property
    def awaited_ops(self) -> Ints:
        return np.append(self._linked["op"], np.array(list(self._running.values()), np.int64))


def _latest_report(tasks: Columns) -> Ints:
    return tasks["end"] + MAX_REPORT_DELAY_NS


def _without(table: Columns, rows: Ints) -> Columns:
    kept = np.ones(table.size + 1, bool)
    kept[rows] = False
    return table.where(kept[:-1])


def _linked(records: Columns, ledger: LaunchTable, through_ns: int) -> tuple[Columns, Columns]:
    """The records that must wait, and the others with their `op`."""
    due = records.take(slice(records.count_through("ns", min(MAX_TIME, through_ns + MAX_REPORT_DELAY_NS))))
    if not due.size:
        return records, Columns(due, op=np.empty(0, np.int64))
    ops = ledger.rows.pick("op", ledger.launches_of(due["kernel"], due["ns"]), -1)
    return _without(records, np.flatnonzero(ops >= 0)), Columns(due, op=ops).where(ops >= 0)
