"""The tables of a profiler database that tell of work on the device, as columns."""

import itertools
import re
from dataclasses import dataclass

import numpy as np

from stream_svc.formats.exports.database import Database
from stream_svc.formats.exports.parts import ParseContext, distinct, look_up, mapped
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.columns import UNKNOWN, Columns, Ints, Mask, Strings
from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_RANKS
from stream_svc.model.ops import DATA_TYPES
from stream_svc.model.text import clipped

_TASK = ("startNs", "endNs", "deviceId", "connectionId", "globalTaskId")
_TASK_DETAILS = ("taskType", "contextId", "streamId", "taskId")
_CALL = (
    "startNs", "endNs", "deviceId", "connectionId", "opId", "opName", "groupName", "dataType", "algType",
    "count", "rankSize",
)  # fmt: skip
_TRAFFIC = ("globalTaskId", "opId", "taskType", "srcRank", "dstRank", "size", "linkType")

# Numbers in one query: older SQLite takes a statement of at most a million bytes.
_MAX_LISTED = 40_000

_NO_NAME = frozenset({"", "N/A", "NA", "INVALID_TYPE", "RESERVED"})
_DEFAULT_LINK_TYPES = ("ON_CHIP", "HCCS", "PCIE", "ROCE", "SIO", "HCCS_SW", "STANDARD_ROCE")
_STEP_MARKER = re.compile(r"step[ _#]?(\d{1,12})", re.IGNORECASE | re.ASCII)


@dataclass(kw_only=True)
class ProfilerTables:
    tasks: Columns  # with `kernelName` if it computes, and `memberName` if it belongs to a collective
    traffic: Columns  # the members that name a place in their group. Level 0 names none
    calls: Columns
    steps: Columns  # `id`, `startNs`, `endNs` on the host, and the `connectionId` of a twin on the device
    launches: Columns
    names: dict[int, str]
    data_types: dict[int, str]
    link_types: dict[int, str]
    source_strings: Strings

    def strings(self, ids: Ints) -> Ints:
        """The source's numbers for these ids of STRING_IDS."""
        return mapped(ids, lambda number: self.source_strings.number(self.names.get(number)))

    def is_named(self, ids: Ints, *names: str) -> Mask:
        found: Mask = mapped(ids, lambda number: self.names.get(number) in names) != 0
        return found


def load_tables(database: Database, context: ParseContext) -> ProfilerTables:
    tasks = _timed(_tasks(database, context), context, "TASK")
    calls = _timed(database.integers("COMMUNICATION_OP", *_CALL), context, "COMMUNICATION_OP")
    traffic = database.integers("COMMUNICATION_TASK_INFO", *_TRAFFIC, where=("srcRank", range(MAX_RANKS)))
    traffic["dstRank"] = within(traffic["dstRank"], MAX_RANKS)
    steps = database.integers("STEP_TIME", "id", "startNs", "endNs", "connectionId")
    markers = database.integers("MSTX_EVENTS", "message", "startNs", "endNs", "connectionId")
    named = [
        tasks["taskType"],
        tasks["kernelName"],
        tasks["memberName"],
        markers["message"],
        traffic["taskType"],
    ]
    named += [traffic["linkType"], *(calls[name] for name in ("opName", "groupName", "algType", "dataType"))]
    names = _names(database, distinct(np.concatenate(named)))
    if not len(steps["id"]):
        steps = _marked_steps(markers, names)
    return ProfilerTables(
        tasks=tasks,
        traffic=traffic,
        calls=calls,
        steps=steps.where((steps["id"] >= 0) & _has_span(steps)),
        launches=database.integers("CANN_API" if len(steps["id"]) else "", "connectionId", "startNs"),
        names=names,
        source_strings=context.strings,
        data_types=_enum(
            database, "ENUM_HCCL_DATA_TYPE", {n: name for n, (name, _) in DATA_TYPES.items()}, names
        ),
        link_types=_enum(database, "ENUM_HCCL_LINK_TYPE", dict(enumerate(_DEFAULT_LINK_TYPES)), names),
    )


def within(column: Ints, limit: int) -> Ints:
    """Writers put all ones where they have no value."""
    return np.where((column >= 0) & (column < limit), column, UNKNOWN)


def _has_span(columns: Columns) -> Mask:
    starts, ends = columns["startNs"], columns["endNs"]
    return (starts > 0) & (starts <= ends) & (ends < MAX_TIME)


def _tasks(database: Database, context: ParseContext) -> Columns:
    tasks = database.integers("TASK", *_TASK, *(_TASK_DETAILS if context.task_details else ()))
    for column, table in (("kernelName", "COMPUTE_TASK_INFO"), ("memberName", "COMMUNICATION_TASK_INFO")):
        known = database.integers(table, "globalTaskId", "name")
        tasks[column] = look_up(tasks["globalTaskId"], known["globalTaskId"], known["name"])
    if not context.task_details:
        _add_needed_details(database, tasks)
    return tasks


def _add_needed_details(database: Database, tasks: Columns) -> None:
    """They take nearly half the time, and only tell the class of what is neither a kernel nor a member."""
    tasks.update({name: np.full(tasks.size, UNKNOWN) for name in _TASK_DETAILS})
    is_other = (tasks["kernelName"] == UNKNOWN) & (tasks["memberName"] == UNKNOWN)
    # Whole launches, since an FFTS+ parent is told by its sub-tasks.
    if launches := distinct(tasks["connectionId"][is_other]).tolist():
        where = ("connectionId", launches) if len(launches) <= _MAX_LISTED else None
        rows = np.isin(tasks["connectionId"], launches) if where else slice(None)
        details = database.integers("TASK", *_TASK_DETAILS, where=where)
        for name in _TASK_DETAILS if details.size else ():
            tasks[name][rows] = details[name]


def _timed(columns: Columns, context: ParseContext, table: str) -> Columns:
    valid = _has_span(columns)
    if valid.all():
        return columns
    error = InputError("its start or end is missing, or it ends before it starts")
    context.reject_row(f"row {valid.argmin() + 1} of {table}", error, int((~valid).sum()))
    return columns.where(valid)


def _names(database: Database, wanted: Ints) -> dict[int, str]:
    """Only those that are wanted: most of the table can be Python call stacks."""
    ids = database.integers("STRING_IDS", "id")["id"]
    is_wanted = np.isin(ids, wanted)
    values = itertools.compress(database.texts("STRING_IDS", "value"), is_wanted.tolist())
    pairs = zip(ids[is_wanted].tolist(), values, strict=False)
    return {number: value for number, value in pairs if value not in _NO_NAME}


def _enum(database: Database, table: str, usual: dict[int, str], names: dict[int, str]) -> dict[int, str]:
    stored = {number: name for number, name in database.rows(table, "id", "name") if isinstance(name, str)}
    if stored:
        return {number: clipped(name) for number, name in stored.items() if name not in _NO_NAME}
    if database.has("SESSION_TIME_INFO", "baseTimeNs"):  # the oldest schema keeps them among the strings
        return {number: name for number, name in names.items() if name in usual.values()}
    return usual


def _marked_steps(markers: Columns, names: dict[int, str]) -> Columns:
    """msMonitor has no table of steps, but records the ranges that the framework names `step 12`."""
    matches = [_STEP_MARKER.fullmatch(names.get(number, "")) for number in markers["message"].tolist()]
    ids = np.array([int(match[1]) if match else UNKNOWN for match in matches], np.int64)
    return Columns(markers, id=ids)
