"""Holds device tasks until what describes them has come, then names them and hands them to collectives."""

from collections.abc import Callable
from typing import Annotated

import msgspec
import numpy as np

from stream_svc.formats.capture import streams, task_log
from stream_svc.formats.capture.control import Control
from stream_svc.matching.collectives.details import WAIT
from stream_svc.matching.collectives.dispatched import DispatchedCollectives, DispatchedCollectivesState
from stream_svc.matching.collectives.rank_resolver import Places, RankResolver
from stream_svc.matching.collectives.run_rows import add_runs
from stream_svc.matching.collectives.runs import MEMBERS, RunCollector, RunCollectorState
from stream_svc.matching.naming import roles
from stream_svc.matching.naming.host_tasks import HostTasks, HostTasksState, member_key
from stream_svc.matching.naming.launch_table import LaunchTable, LaunchTableState
from stream_svc.matching.naming.string_table import ActivityStrings, StringTable, StringTableState
from stream_svc.matching.pairing.stream_order import StreamOrder, StreamOrderState
from stream_svc.matching.pairing.watermarks import Watermarks
from stream_svc.matching.stats import CaptureStats
from stream_svc.model.activity import TASKS, Activity, TaskClass
from stream_svc.model.arrays import MAX_TIME, MIN_TIME
from stream_svc.model.columns import UNKNOWN, Columns, Ints, Mask, Rows, Table
from stream_svc.model.state import Shape

# Tasks named at once. It is less than a wrap of ids, so that no id comes round twice among them.
BATCH_TASKS = 50_000

_HELD = Table(id="i8", stream="u2", context="i4", code="u1", start="i8", end="i8", wraps="i4", is_parent="?")

# Says from the groups seen so far which rank this is, or gives None to have the tasks held until it can.
Identify = Callable[[Places], RankResolver | None]


class TaskLabellerState(Shape):
    held: Annotated[Columns, _HELD] = _HELD.field()
    names: StringTableState = msgspec.field(default_factory=StringTableState)
    host_tasks: HostTasksState = msgspec.field(default_factory=HostTasksState)
    collectives: RunCollectorState = msgspec.field(default_factory=RunCollectorState)
    dispatched: DispatchedCollectivesState = msgspec.field(default_factory=DispatchedCollectivesState)
    stream_order: StreamOrderState = msgspec.field(default_factory=StreamOrderState, name="sequence")
    launch_table: LaunchTableState = msgspec.field(default_factory=LaunchTableState, name="ledger")


class TaskLabeller:
    def __init__(
        self, control: Control, watermarks: Watermarks, stats: CaptureStats, state: TaskLabellerState
    ) -> None:
        self._control, self._watermarks, self.state = control, watermarks, state
        self._type_classes = task_log.type_classes(v6=control.v6)
        self.names = StringTable(task_log.type_names(v6=control.v6), stats, state.names)
        self.host_tasks = HostTasks(control, self.names, watermarks, stats, state.host_tasks)
        self.collectives = RunCollector(self.names, control.begin_ns, state.collectives)
        self.dispatched = DispatchedCollectives(control, self.collectives, stats, state.dispatched)
        self.stream_order = StreamOrder(state.stream_order)
        self._launch_table = LaunchTable(control.device_clock.unix_ns, state.launch_table)

    @property
    def held(self) -> Columns:
        return self.state.held

    def save(self) -> TaskLabellerState:
        return msgspec.structs.replace(self.state, host_tasks=self.host_tasks.save())

    def hold(self, paired: Columns) -> None:
        """Tasks as the device's log gives them."""
        if not paired.size:
            return
        paired = _sub_tasks_first(paired)
        keys, clock = paired["key"], self._control.device_clock
        tasks = Columns(
            code=paired["code"], start=clock.to_ns(paired["start"]), end=clock.to_ns(paired["end"])
        )
        is_sub_task = paired["code"] >= task_log.SUB_TASK
        tasks["context"] = (keys >> 32).astype(np.int32) - ~is_sub_task  # UNKNOWN for a whole task
        if self._control.v6:
            tasks.update(id=keys, stream=np.full(len(keys), task_log.NO_STREAM, np.uint16))
            tasks.update(wraps=np.zeros(len(keys), np.int32), is_parent=is_sub_task)
        else:
            ids = keys & task_log.SUB_TASK_KEY - 1
            tasks.update(id=ids, stream=(ids >> 16).astype(np.uint16))
            wraps, is_parent = self.stream_order.follow(tasks, is_sub_task)
            tasks.update(wraps=wraps, is_parent=is_parent)
        self.state.held = self.held.plus(tasks)

    @property
    def needed_through_ns(self) -> int | None:
        """The time, on the host's clock, of the latest launch that the next tasks can be runs of."""
        if not self.held.size:
            return None
        end_ns = int(self.held["end"][min(self.held.size, BATCH_TASKS) - 1])
        return end_ns + self._launch_table.reach_ns(end_ns)

    def release(self, origin: str, identify: Identify, *, last: bool) -> Activity | None:
        """The oldest tasks, as far as they can be named. With `last`, no more will come to be held."""
        tasks = self._locate_ready()
        last = last and tasks.size == self.held.size
        if not (tasks.size or (last and self.collectives.has_open_runs)):
            return None
        if (resolver := identify(self.collectives.places)) is None:
            return None
        self.state.held = self.held.rest(tasks.size)
        members, positions = self._name(tasks) if tasks.size else (MEMBERS.columns(), np.empty(0, int))
        activity = Activity(
            info=resolver.info, origin=origin, strings=self.names.values, kernel_names=self.names.table
        )
        if members.size or self.collectives.has_open_runs:
            runs = self.collectives.advance(members, last=last)
            activity.strings = strings = ActivityStrings(self.names.values, runs.touched)
            if members.size:
                named = np.where(tasks["is_parent"][positions], UNKNOWN, strings.first_run + runs.run_of_new)
                tasks["name"][positions] = named
            if runs.finished.size:
                add_runs(activity, runs, self.names, self.collectives.places, resolver)
        if tasks.size:
            activity.tasks = self._rows(tasks)
            self._forget(tasks)
        return activity

    def _locate_ready(self) -> Columns:
        """The oldest held tasks whose records have all come, each with its `row` in the launch table."""
        tasks = self.held.take(slice(BATCH_TASKS))
        if (needed_ns := self.needed_through_ns) is None:
            return tasks
        launched, host_ns = self.host_tasks.take(needed_ns)
        if launched is not None:
            self._launch_table.add(launched)
            if self._control.v6:
                self._launch_table.keep_first_streams()
            self.collectives.add(launched)
            self.dispatched.state.in_use |= bool(launched.collectives["by_aicpu"].any())
        covered = tasks["start"] + (needed_ns - int(tasks["end"][-1])) <= host_ns
        if not self._watermarks.host_is_read:
            tasks = tasks.take(slice(_leading(covered)))
            if not tasks.size:
                return tasks
        tasks["row"], tasks["fresh"] = self._launch_table.locate(tasks["id"], tasks["start"], tasks["wraps"])
        ready = covered[: tasks.size] | tasks["fresh"]
        if not ready.all():
            ready |= self._need_no_launch(tasks, host_ns)
        return tasks.take(slice(_leading(ready & ~self._lack_records(tasks))))

    def _need_no_launch(self, tasks: Columns, host_ns: int) -> Mask:
        """Tasks for which the host will write no new record: replays of a graph, and the AICPU's."""
        replayed = self._launch_table.rows.pick("role", tasks["row"], 0) & roles.LASTING > 0
        if not self.dispatched.state.in_use or host_ns == MIN_TIME:
            return replayed
        return replayed | ((tasks["row"] < 0) & self.dispatched.on_known_streams(tasks["stream"]))

    def _lack_records(self, tasks: Columns) -> Mask:
        rows, found, watermarks = self._launch_table.rows, tasks["row"], self._watermarks
        lacking = np.zeros(tasks.size, bool)
        if self.names.state.awaited and not watermarks.is_given_up(streams.DICTIONARY):
            lacking |= self.names.are_awaited(rows.pick("name", found, UNKNOWN))
            lacking |= self.collectives.lack_names(rows.pick("op", found, -1))
        if (found < 0).any() and not watermarks.is_given_up(streams.both(streams.HOST_TASKS)[1]):
            # A graph's records have old stamps, so only waiting shows that there are none.
            is_work = (self._type_classes[tasks["code"]] == TaskClass.COMPUTE) | (tasks["context"] >= 0)
            lacking |= (found < 0) & is_work
        if self.dispatched.state.in_use and not watermarks.is_given_up(streams.AICPU):
            by_aicpu = rows.pick("role", found, roles.BY_AICPU) & roles.BY_AICPU > 0
            lacking |= by_aicpu & (tasks["end"] >= self.dispatched.state.complete_ns)
        if self.dispatched.state.in_use and not self._control.detailed:
            # At level 0 only the host's lists of streams show who is a member, and nothing marks their end.
            lacking |= (found < 0) & (
                not all(map(watermarks.is_given_up, streams.both(streams.AICPU_STREAMS)))
            )
        return lacking

    def _name(self, tasks: Columns) -> tuple[Columns, Ints]:
        """Adds the columns that the host's records give. Returns the members of collectives, and where."""
        rows, found = self._launch_table.rows, tasks["row"]
        role, ops = rows.pick("role", found, 0), rows.pick("op", found, -1)
        tasks["name"] = self._launch_table.sub_task_names(
            found, tasks["context"], rows.pick("name", found, UNKNOWN)
        )
        tasks["is_parent"] = tasks["is_parent"] | ((role & roles.PARENT > 0) & (tasks["context"] < 0))
        classes, by_type = rows.pick("task_class", found, 0), self._type_classes.take(tasks["code"])
        by_host = (classes == TaskClass.COMMUNICATION) | ((classes > 0) & (by_type == TaskClass.OTHER))
        tasks["task_class"] = (classes * by_host + by_type * ~by_host) * ~tasks["is_parent"]
        if self._control.v6:
            tasks["stream"] = rows.pick("stream", found, task_log.NO_STREAM)
            tasks["batch"] = tasks["wraps"]
        else:
            tasks["batch"] = self.stream_order.batches(tasks, rows.pick("batch", found, 0))
        positions = (ops >= 0).nonzero()[0]
        members = self._members(tasks, positions, ops.take(positions), role.take(positions))
        if self.dispatched.state.in_use:
            self.dispatched.link(self._launch_table, int(tasks["end"][-1]))
            more, more_positions = self._dispatched_members(tasks, np.flatnonzero(found < 0))
            merged = Columns(members.plus(more), position=np.append(positions, more_positions))
            merged = merged.sorted_by("position")
            return merged, merged.pop("position")
        return members, positions

    def _members(self, tasks: Columns, positions: Ints, ops: Ints, role: Rows) -> Columns:
        tasks = tasks.only("row", "context", "is_parent", "start", "end").take(positions)
        serials = self._launch_table.rows["serial"][tasks["row"]]
        return Columns(
            self.collectives.details(member_key(serials, tasks["context"])),
            op=ops,
            serial=serials,
            weight=(tasks["context"] < 0).view(np.uint8),
            tier=((role & roles.MASTER > 0) & ~tasks["is_parent"]) * roles.MASTER_TIER,
            role=role,
            start=tasks["start"],
            end=tasks["end"],
        )

    def _dispatched_members(self, tasks: Columns, positions: Ints) -> tuple[Columns, Ints]:
        unhosted = tasks.take(positions)
        claimed = Columns(self.dispatched.claim(unhosted), start=unhosted["start"], end=unhosted["end"])
        tasks["stream"][positions] = claimed["stream"]
        tasks["task_class"][positions[claimed["communicates"]]] = TaskClass.COMMUNICATION
        weight = claimed["first"].astype(np.uint8) + claimed["last"]
        claimed.update(
            # Numbers that no host task has, so that a replay shows as a repeat of the same task.
            serial=np.where(weight > 0, -2 - 2 * claimed["op"] - claimed["last"], UNKNOWN),
            weight=weight,
            # The first task waits for the host's stream to reach the call, perhaps from long before it.
            tier=(claimed["last"] & ~claimed["first"]) * roles.MASTER_TIER,
            start=np.where(claimed["first"] & (claimed["kind"] == WAIT), claimed["end"], claimed["start"]),
            role=np.zeros(claimed.size, np.uint8),
        )
        return claimed.where(claimed["op"] >= 0), positions[claimed["op"] >= 0]

    def _rows(self, tasks: Columns) -> Rows:
        rows = np.zeros(tasks.size, TASKS.dtype)
        rows["start_ns"], rows["end_ns"] = tasks["start"], tasks["end"]
        rows["task_type"] = tasks["code"]
        rows["task_id"] = tasks["id"] if self._control.v6 else tasks["id"] & 0xFFFF
        rows["context"] = tasks["context"].view(np.uint32)  # UNKNOWN becomes NO_CONTEXT
        for name in ("name", "stream", "batch", "task_class"):
            rows[name] = tasks[name]
        return rows

    def _forget(self, given: Columns) -> None:
        self._launch_table.note_runs(given)
        self.dispatched.forget_before(int(given["end"][-1]))
        self.collectives.keep_only(self._launch_table.rows["op"], self.dispatched.awaited_ops)

    def complete_ns(self, log_ns: int) -> int:
        """The time by which all has been given out, if the log has been paired up to `log_ns`."""
        held_ns = min(log_ns, int(self.held["end"].min(initial=MAX_TIME)) - 1)
        # A run whose last task is a second overdue is waiting for a peer, or has lost a record.
        return min(held_ns, self.collectives.earliest_open_end(held_ns - 10**9) - 1)


def _sub_tasks_first(paired: Columns) -> Columns:
    """Of tasks that end on one tick, a parent must come last: its end closes the launch."""
    ends, is_sub_task = paired["end"], paired["code"] >= task_log.SUB_TASK
    tied = ends[1:] == ends[:-1]
    if not (tied & is_sub_task[1:] & ~is_sub_task[:-1]).any():
        return paired
    is_tied = np.zeros(len(ends), bool)
    is_tied[1:] = tied
    is_tied[:-1] |= tied
    rows = is_tied.nonzero()[0]
    reordered = rows[np.argsort(ends[rows] * 2 - is_sub_task[rows], kind="stable")]
    for column in paired.values():
        column[rows] = column.take(reordered)
    return paired


def _leading(flags: Mask) -> int:
    return len(flags) if flags.all() else int(flags.argmin())
