"""Tasks and steps from the tables of a profiler database."""

import re

import numpy as np

from stream_svc.formats.exports.parts import look_up, mapped, marks_around
from stream_svc.formats.exports.profiler_tables import ProfilerTables, within
from stream_svc.model.activity import NO_CONTEXT, STEP_MARKS, TASKS, TaskClass
from stream_svc.model.columns import UNKNOWN, Columns, Ints, Mask, Rows

_CLASS_OF_TYPE = (
    (re.compile(r"^kernel|^ai_?(core|vec|cpu)|^mix_ai|^dsa", re.I), TaskClass.COMPUTE),
    (re.compile(r"memcpy|sdma|pcie_dma|memset", re.I), TaskClass.COPY),
    (re.compile(r"event|notify|wait|write.value", re.I), TaskClass.SYNC),
)


def task_rows(tables: ProfilerTables, tasks: Columns, *, with_details: bool) -> Rows:
    is_kernel, is_member = tasks["kernelName"] != UNKNOWN, tasks["memberName"] != UNKNOWN
    classes = mapped(tasks["taskType"], lambda number: _class_of_type(tables.names.get(number, "")))
    in_a_call = np.isin(tasks["connectionId"], tables.calls["connectionId"]) & (tasks["connectionId"] >= 0)
    classes[in_a_call & (classes == TaskClass.COMPUTE)] = TaskClass.COMMUNICATION
    classes[_is_parent(tasks)] = TaskClass.OTHER
    classes[is_kernel] = TaskClass.COMPUTE
    classes[is_member] = TaskClass.COMMUNICATION
    member_names = tasks["memberName"]
    if not with_details:  # each of HCCL's calls has a name of its own, which says no more than the class
        name_of = tables.names.get
        member_names = mapped(member_names, lambda n: UNKNOWN if name_of(n, "").startswith("hcom_") else n)
    rows = TASKS.rows(
        tasks.size,
        start_ns=tasks["startNs"],
        end_ns=tasks["endNs"],
        name=tables.strings(np.where(is_kernel, tasks["kernelName"], member_names)),
        task_type=tables.strings(tasks["taskType"]),
        stream=within(tasks["streamId"], 1 << 31),
        task_id=tasks["taskId"],
        context=tasks["contextId"],
        task_class=classes,
    )
    is_marker = _is_marker(tables, tasks)
    return rows[~is_marker] if is_marker.any() else rows


def step_marks(tables: ProfilerTables, tasks: Columns, calls: Columns) -> Rows:
    """The host runs ahead of the device, so a step is the device work that was launched during it."""
    steps = tables.steps
    if not len(steps["id"]):
        return STEP_MARKS.rows()
    is_marker = _is_marker(tables, tasks)
    twins = look_up(steps["connectionId"], tasks["connectionId"][is_marker], np.flatnonzero(is_marker))
    if (timed := twins != UNKNOWN).any():
        return marks_around(steps["id"][timed], tasks["startNs"][twins[timed]], tasks["endNs"][twins[timed]])
    work = tasks.only("connectionId", "startNs", "endNs").where(~is_marker).plus(calls)
    launched_ns = look_up(work["connectionId"], tables.launches["connectionId"], tables.launches["startNs"])
    if (launched_ns == UNKNOWN).all():
        launched_ns = work["startNs"]
    return marks_around(_step_at(steps, launched_ns), work["startNs"], work["endNs"])


def _step_at(steps: Columns, times_ns: Ints) -> Ints:
    order = np.argsort(steps["startNs"])
    latest = order[np.searchsorted(steps["startNs"][order], times_ns, side="right") - 1]
    inside = (steps["startNs"][latest] <= times_ns) & (times_ns <= steps["endNs"][latest])
    return np.where(inside, steps["id"][latest], UNKNOWN)


def _is_marker(tables: ProfilerTables, tasks: Columns) -> Mask:
    return tables.is_named(tasks["taskType"], "MsTx", "MSTX")


def _is_parent(tasks: Columns) -> Mask:
    """An FFTS+ parent has no context, and shares its launch, stream and task id with tasks that have one."""
    has_context = (tasks["contextId"] >= 0) & (tasks["contextId"] != NO_CONTEXT)
    launch = tasks["connectionId"] << 32 ^ tasks["streamId"] << 16 ^ tasks["taskId"]
    is_parent: Mask = ~has_context & np.isin(launch, launch[has_context])
    return is_parent


def _class_of_type(task_type: str) -> TaskClass:
    return next((found for pattern, found in _CLASS_OF_TYPE if pattern.search(task_type)), TaskClass.OTHER)
