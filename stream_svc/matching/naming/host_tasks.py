"""Gathers the host's records, and gives out its tasks and collectives once each is whole."""

from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from stream_svc.formats.capture import host, streams
from stream_svc.formats.capture.control import Control
from stream_svc.formats.capture.records import Records, no_records
from stream_svc.matching.collectives.details import describe
from stream_svc.matching.naming import roles
from stream_svc.matching.naming.launches import LaunchBatch
from stream_svc.matching.naming.string_table import StringTable
from stream_svc.matching.pairing.watermarks import Watermarks
from stream_svc.matching.stats import CaptureStats
from stream_svc.model.activity import TaskClass
from stream_svc.model.arrays import MAX_TIME, MIN_TIME
from stream_svc.model.columns import UNKNOWN, Columns, Ints, Mask, Rows, Table, run_lengths, run_starts
from stream_svc.model.state import Shape

# Rows of each table that wait for the device. The host runs ahead by a burst of 16,384 or 32,768 tasks.
MAX_BUFFERED_ROWS = 1 << 18
# Rows of each table that are kept for graphs whose tasks have not come.
MAX_SPARE_GRAPH_ROWS = 1 << 15
# A task outside any launch span waits for one until the API stream is this much further.
LAUNCH_GRACE_NS = 500_000_000
# Pieces of a table that are kept apart, since joining them one by one would copy it again and again.
_MAX_ARRIVALS = 32


@dataclass
class LaunchedWork:
    """`serial` numbers the tasks of a capture, and `op` its collectives, both in the order of launch."""

    tasks: Columns
    context_names: Columns
    collectives: Columns
    details: Columns
    places: Columns


def member_key(serials: Ints, contexts: Ints) -> Ints:
    """Identifies a host task, or one of its contexts."""
    return serials << 17 | (contexts + 1) & 0x1FFFF


def _decode(stream: str, records: Records, *, device: int = 0, v6: bool = False) -> dict[str, Columns]:
    kind = streams.kind_of(stream)
    if kind == streams.HOST_TASKS:
        tables = {"tasks": host.tasks(records, device=device, v6=v6)}
    else:
        tables = {name: decode(records) for name, decode in host.TABLES[kind].items()}
    for table in tables.values():
        table["lasting"] = np.full(table.size, streams.is_lasting(stream))
    return tables


_TABLES = {
    name: Table.like(columns)
    for kind in (streams.HOST_TASKS, *host.TABLES)
    for name, columns in _decode(kind, no_records(streams.framing(kind, v6=False).size)).items()
}


class HostTables(Shape):
    """Decoded records that wait for the device to run their tasks."""

    tasks: Annotated[Columns, _TABLES["tasks"]]
    launches: Annotated[Columns, _TABLES["launches"]]
    hccl_spans: Annotated[Columns, _TABLES["hccl_spans"]]
    operators: Annotated[Columns, _TABLES["operators"]]
    ops: Annotated[Columns, _TABLES["ops"]]
    members: Annotated[Columns, _TABLES["members"]]
    context_ranges: Annotated[Columns, _TABLES["context_ranges"]]
    context_names: Annotated[Columns, _TABLES["context_names"]]


class HostTasksState(Shape):
    tables: HostTables | None = None
    flips: dict[int, int] = {}  # by stream
    next_serial: int = 0
    next_op: int = 0


class HostTasks:
    def __init__(
        self,
        control: Control,
        names: StringTable,
        watermarks: Watermarks,
        stats: CaptureStats,
        state: HostTasksState,
    ) -> None:
        self._control, self._clock = control, control.host_clock or control.device_clock
        self._names, self._watermarks, self._stats, self.state = names, watermarks, stats, state
        self._tables = {name: table.columns() for name, table in _TABLES.items()}
        if state.tables:
            self._tables, state.tables = msgspec.structs.asdict(state.tables), None
        self._arrivals: dict[str, list[Columns]] = {name: [] for name in _TABLES}

    def add(self, stream: str, records: Records) -> dict[str, Columns]:
        """Returns the tables that the records were decoded to."""
        tables = _decode(stream, records, device=self._control.device, v6=self._control.v6)
        for name, table in tables.items():
            if not self._clock.believes(table["stamp"]):
                table = table.where(self._stats.timely(stream, table["stamp"], self._clock))
            self._arrivals[name].append(table)
            if len(self._arrivals[name]) > _MAX_ARRIVALS or self._rows(name) > MAX_BUFFERED_ROWS:
                self._gather()
        return tables

    def _gather(self) -> None:
        for name, arrivals in self._arrivals.items():
            self._tables[name] = self._tables[name].plus(*arrivals).newest(MAX_BUFFERED_ROWS)
            arrivals.clear()

    def _rows(self, name: str) -> int:
        return self._tables[name].size + sum([part.size for part in self._arrivals[name]])

    def buffered(self, stream: str) -> int:
        """Rows that the stream's kind has waiting."""
        return max(map(self._rows, host.TABLES.get(streams.kind_of(stream), ["tasks"])))

    def save(self) -> HostTasksState:
        self._gather()
        return msgspec.structs.replace(self.state, tables=HostTables(**self._tables))

    def take(self, through_ns: int) -> tuple[LaunchedWork | None, int]:
        """The launches up to that time whose records have all come, and the time up to which that is all."""
        self._gather()
        complete = self._watermarks.host_tasks_through()
        wanted = min(complete, self._clock.tick_at(through_ns))
        # A launch that has begun by then is read whole.
        spans, tasks = self._tables["launches"], self._tables["tasks"]
        cut = int(spans["stamp"][spans["begin"] <= wanted].max(initial=wanted))
        due = tasks["stamp"] <= cut
        complete = min(complete, int(tasks["stamp"][~due].min(initial=MAX_TIME)) - 1)
        launched = None
        if due.any():
            tables = {name: _through(table, cut) for name, table in self._tables.items()}
            launches = LaunchBatch(tables | {"launches": spans}, self._names)
            begins, grace_ticks = launches.begins(), self._clock.ticks_in(LAUNCH_GRACE_NS)
            lacking = launches.incomplete(
                self._watermarks, detailed=self._control.detailed, grace_ticks=grace_ticks
            )
            ready = begins <= min(wanted, int(begins[lacking].min(initial=MAX_TIME)) - 1)
            complete = min(complete, int(begins[~ready].min(initial=MAX_TIME)) - 1)
            if ready.any():
                launched = self._assemble(launches, ready)
                self._tables["tasks"] = launches.tasks.only(*tasks).where(~ready).plus(tasks.where(~due))
        self._drop_through(min(complete, wanted))
        low, high = self._clock.bounds
        if not low <= complete <= high:
            return launched, MIN_TIME if complete < low else MAX_TIME
        return launched, self._clock.ns_at(complete)

    def _drop_through(self, stamp: int) -> None:
        """A launch that reaches past `stamp` may have tasks left, so all that it holds stays."""
        launches = self._tables["launches"]
        stamp = min(stamp, int(launches["begin"][launches["stamp"] > stamp].min(initial=MAX_TIME)))
        graphs_through = self._watermarks.through(streams.both(streams.HOST_TASKS)[1])
        for name, table in self._tables.items():
            if name != "tasks" and table.size:
                kept = table["stamp"] > stamp
                if graphs_through < stamp and table["lasting"].any():
                    spare = np.flatnonzero(~kept & table["lasting"] & (table["stamp"] > graphs_through))
                    kept[spare[-MAX_SPARE_GRAPH_ROWS:]] = True
                self._tables[name] = table.where(kept)

    def _assemble(self, launches: LaunchBatch, ready: Mask) -> LaunchedWork:
        source = launches.tasks
        rows = np.flatnonzero(ready)
        rows = Columns(row=rows, stamp=source["stamp"].take(rows)).sorted_by("stamp")["row"]
        serials = np.full(source.size + 1, -1)
        serials[rows] = np.arange(self.state.next_serial, self.state.next_serial + len(rows))
        self.state.next_serial += len(rows)

        classes = launches.is_kernel * np.uint8(TaskClass.COMPUTE)
        classes[launches.span_of_task >= 0] = classes[launches.members] = TaskClass.COMMUNICATION
        tasks = Columns(
            id=source["id"],
            stream=source["stream"],
            ns=self._clock.to_ns(source["stamp"]),
            serial=serials[:-1],
            name=self._names.numbers(launches.name_hashes()),
            task_class=classes,
            role=source["lasting"] * roles.LASTING | (source["type"] == host.FFTS_PLUS) * roles.PARENT,
            op=np.full(source.size, -1),
        )
        collectives = self._collectives(launches, ready, tasks)
        details, places = _details(launches, serials, np.append(tasks["op"], -1))
        contexts, owners = launches.context_owners()
        context_names = Columns(
            key=member_key(serials[owners], contexts["context"].astype(np.int64)),
            name=self._names.numbers(contexts["name"]),
        ).where(serials[owners] >= 0)
        task_streams, types = source["stream"].take(rows), source["type"].take(rows)
        batches = self._batches(task_streams, types == host.FLIP)
        # Neither is a task, and its id may be that of one.
        are_tasks = (types != host.FLIP) & (types != host.MAINTENANCE)
        tasks = Columns(tasks.take(rows), batch=batches).where(are_tasks)
        return LaunchedWork(tasks, context_names.sorted_by("key"), collectives, details, places)

    def _collectives(self, launches: LaunchBatch, ready: Mask, tasks: Columns) -> Columns:
        """Also gives the member tasks their `op` and `role`."""
        taken = ready[launches.members]
        rows, owners = launches.members[taken], launches.collective_of_member[taken]
        starts = run_starts(owners)
        counts, spans = run_lengths(starts, len(rows)), owners[starts]
        numbers = np.empty(len(spans), np.int64)
        numbers[np.argsort(launches.collectives["begin"][spans], kind="stable")] = np.arange(len(spans))
        numbers += self.state.next_op
        self.state.next_op += len(spans)

        dispatches = launches.tasks["type"][rows] == host.KERNEL_AICPU
        master = launches.tables["hccl_spans"].pick("master", launches.span_of_task[rows], True)
        by_aicpu = np.logical_or.reduceat(dispatches, starts)
        positions = np.arange(len(rows))
        first = np.minimum(
            np.minimum.reduceat(np.where(master, positions, MAX_TIME), starts), starts + counts - 1
        )
        last = np.maximum(np.maximum.reduceat(np.where(master, positions, -1), starts), first)
        tasks["op"][rows] = np.repeat(numbers, counts)
        tasks["role"][rows] |= master * roles.MASTER | np.repeat(by_aicpu, counts) * roles.BY_AICPU
        tasks["role"][rows[first]] |= roles.OPENS
        tasks["role"][rows[last]] |= roles.CLOSES

        ops, described = launches.tables["ops"], launches.op_of_collective[spans]
        detail_of_task = np.full(launches.tasks.size + 1, -1)
        detail_of_task[launches.task_of_detail] = np.arange(len(launches.task_of_detail))
        detail_groups = launches.tables["members"].pick("group", detail_of_task[rows[first]], 0)
        return Columns(
            op=numbers,
            op_type=self._names.numbers(launches.collectives["item"][spans]),
            group=np.where(described >= 0, ops.pick("group", described, 0), detail_groups),
            count=ops.pick("count", described, UNKNOWN),
            data_type=ops.pick("data_type", described, 255),
            algorithm=self._names.algorithm_numbers(ops.pick("algorithm", described, 0)),
            stream=tasks["stream"][rows[last]],
            tasks=counts,
            by_aicpu=by_aicpu,
        ).sorted_by("op")

    def _batches(self, task_streams: Ints, is_flip: Mask) -> Rows:
        """The flips on each task's stream up to it."""
        flipped = np.zeros(int(task_streams.max()) + 1, np.int32)
        for stream, flips in self.state.flips.items():
            flipped[stream : stream + 1] = flips
        batches: Rows = flipped.take(task_streams)
        if is_flip.any():
            for stream in set(task_streams[is_flip].tolist()):
                rows = (task_streams == stream).nonzero()[0]
                batches[rows] += is_flip.take(rows).cumsum(dtype=np.int32)
            self.state.flips.update(
                zip(task_streams[is_flip].tolist(), batches[is_flip].tolist(), strict=True)
            )
        return batches


def _through(table: Columns, stamp: int) -> Columns:
    """The rows up to the stamp. Mostly they are the first ones, which need no copy."""
    due = table["stamp"] <= stamp
    count = int(np.count_nonzero(due))
    return table.take(slice(count)) if due[:count].all() else table.where(due)


def _details(launches: LaunchBatch, serials: Ints, ops: Ints) -> tuple[Columns, Columns]:
    """The details of the tasks that were taken, and the places that they show this rank to have."""
    owned = ops[launches.task_of_detail] >= 0
    records, tasks = launches.tables["members"].where(owned), launches.task_of_detail[owned]
    contexts = records["context"].view(np.int32).astype(np.int64)
    details = Columns(describe(records), key=member_key(serials[tasks], contexts), op=ops[tasks])
    places = Columns({name: records[name] for name in ("group", "place", "size")})
    return details.sorted_by("key"), places
