"""Turns the kernels that wait for other ranks into collectives, whichever input they came from."""

import numpy as np

from stream_svc.analysis.node.intervals import Intervals
from stream_svc.model.activity import COLLECTIVES, Activity, TaskClass
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.columns import UNKNOWN, Mask
from stream_svc.model.communication_kernels import ExtraKernels, role_of
from stream_svc.model.job import NO_GROUP

_WAITS, _IS_OWN_CALL = 0, 1


def mark_communication(activity: Activity, extra: ExtraKernels) -> None:
    """No input names the group of such a call, so it counts as a wait but is not lined up."""
    tasks, names = activity.tasks, activity.names
    if not len(tasks):
        return

    def kind_of(name: str) -> int:
        role = role_of(name, extra)
        return UNKNOWN if role is None else _IS_OWN_CALL if role.is_own_call else _WAITS

    kinds = names.look_up(tasks["name"], extra, kind_of)
    if kinds.max() == UNKNOWN:
        return
    computes = tasks["task_class"] == TaskClass.COMPUTE
    is_call = (computes | (tasks["task_class"] == TaskClass.COMMUNICATION)) & (kinds == _IS_OWN_CALL)
    tasks["task_class"][computes & (kinds != UNKNOWN)] = TaskClass.COMMUNICATION
    if not is_call.any():
        return
    kernels = tasks[is_call]
    added = COLLECTIVES.rows(
        len(kernels),
        start_ns=kernels["start_ns"],
        end_ns=kernels["end_ns"],
        group=NO_GROUP,
        op_type=kernels["name"],
        op=[role.op for name in kernels["name"].tolist() if (role := role_of(names.names[name], extra))],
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
