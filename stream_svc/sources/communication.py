"""Turns the kernels that wait for other ranks into collectives, whichever input they came from."""

import numpy as np

from stream_svc.analysis.node.intervals import Intervals
from stream_svc.matching.naming.string_table import ActivityStrings
from stream_svc.model.activity import COLLECTIVES, Activity, TaskClass
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.columns import Mask
from stream_svc.model.communication_kernels import ExtraKernels, role_of
from stream_svc.model.job import NO_GROUP


def mark_communication(activity: Activity, extra: ExtraKernels) -> None:
    """No input names the group of such a call, so it counts as a wait but is not lined up."""
    tasks, strings = activity.tasks, activity.strings
    # A capture has a further name for each run of a collective, whose tasks are communication already.
    count = strings.first_run if isinstance(strings, ActivityStrings) else len(strings)
    # Whichever is fewer: a table of strings can serve many small activities.
    names = range(count) if count < len(tasks) else set(tasks["name"].tolist())
    roles = {name: role for name in names if 0 <= name < count and (role := role_of(strings[name], extra))}
    if not roles:
        return
    computes = tasks["task_class"] == TaskClass.COMPUTE
    is_kernel = computes | (tasks["task_class"] == TaskClass.COMMUNICATION)
    is_call = is_kernel & np.isin(tasks["name"], [name for name in roles if roles[name].is_own_call])
    tasks["task_class"][computes & np.isin(tasks["name"], list(roles))] = TaskClass.COMMUNICATION
    if not is_call.any():
        return
    kernels = tasks[is_call]
    added = COLLECTIVES.rows(
        len(kernels),
        start_ns=kernels["start_ns"],
        end_ns=kernels["end_ns"],
        group=NO_GROUP,
        op_type=kernels["name"],
        op=[roles[name].op for name in kernels["name"].tolist()],
    )
    calls = COLLECTIVES.join([activity.collectives, added])
    activity.collectives = calls.take(np.argsort(calls["start_ns"], kind="stable"))
    if len(activity.step_totals):
        _correct_totals(activity, computes & is_call)


def _correct_totals(activity: Activity, fused: Mask) -> None:
    """The Ascend profiler adds these kernels to a step's computing."""
    tasks, totals = activity.tasks, activity.step_totals
    steps = np.flatnonzero(totals["start_ns"] > 0)
    steps = steps[np.argsort(totals["start_ns"][steps])]
    bounds = np.append(totals["start_ns"][steps], MAX_TIME)
    computes = tasks["task_class"] == TaskClass.COMPUTE
    before, after = (
        Intervals(tasks["start_ns"][which], tasks["end_ns"][which]).within(bounds[:-1], bounds[1:])
        for which in (computes | fused, computes)
    )
    moved = np.minimum(before - after, totals["compute_ns"][steps])
    totals["compute_ns"][steps] -= moved
    totals["exposed_ns"][steps] += moved
    totals["overlapped_ns"] = np.minimum(totals["overlapped_ns"], totals["compute_ns"])
