"""Turns an activity's rows into those that the rest of the analysis works on."""

from collections.abc import Mapping

import numpy as np

from stream_svc.analysis.node.names import Names
from stream_svc.analysis.node.own_time import KERNELS
from stream_svc.model.activity import TRANSFERS, UNTIMED, Activity, TaskClass
from stream_svc.model.columns import UNKNOWN, Rows
from stream_svc.model.job import Group
from stream_svc.model.ops import ELEMENT_BYTES, full_buffer_bytes
from stream_svc.model.summary import CALLS


def sized_calls(activity: Activity, groups: Mapping[int, Group]) -> Rows:
    """The collectives, with `bytes` filled in where another file has told the group's size."""
    calls = activity.collectives
    unsized = ((calls["bytes"] < 0) & (calls["count"] >= 0) & (calls["data_type"] >= 0)).nonzero()[0]
    if not len(unsized):
        return calls
    calls = calls.copy()
    types, type_of = np.unique(calls["data_type"][unsized], return_inverse=True)
    widths = np.array([ELEMENT_BYTES.get(activity.strings[name], 0) for name in types])[type_of]
    keys, group_of = np.unique(calls["group"][unsized], return_inverse=True)
    sizes = np.array([groups[key].size or 0 if key in groups else 0 for key in keys.tolist()])
    counted = np.where(widths > 0, calls["count"][unsized] * widths, UNKNOWN)
    calls["bytes"][unsized] = full_buffer_bytes(calls["op"][unsized], counted, sizes[group_of])
    return calls


def kernel_rows(activity: Activity, names: Names) -> Rows:
    tasks = activity.tasks
    compute = (tasks["task_class"] == TaskClass.COMPUTE.value).nonzero()[0]
    kernels = np.empty(len(compute), KERNELS.dtype)
    if len(compute):
        kernels["start_ns"], kernels["end_ns"] = (times.take(compute) for times in activity.task_times)
        kernels["elements"] = tasks["elements"].take(compute)
        kernels["name"] = names.of_kernels(tasks["name"].take(compute), activity.names)
    return kernels


def call_rows(rank: int, finished: Rows, algorithms: Rows) -> Rows:
    untimed = finished["end_ns"] == UNTIMED
    copied = ("group", "seq", "wait_ns", "wait_peer", "peer", "op")
    return CALLS.rows(
        len(finished),
        rank=rank,
        end_ns=np.where(untimed, finished["start_ns"], finished["end_ns"]),
        duration_ns=np.where(
            untimed | finished["is_partial"], UNKNOWN, finished["end_ns"] - finished["start_ns"]
        ),
        algorithm=algorithms,
        # The size gives the bandwidth, which a wait for the rest of a transfer would overstate.
        bytes=np.where(finished["overlapped"], UNKNOWN, finished["bytes"]),
        **{name: finished[name] for name in copied},
    )


def by_link(transfers: Rows) -> Rows:
    if not len(transfers):
        return transfers
    links, link_of = np.unique(transfers[["source", "target", "link"]], return_inverse=True)
    return TRANSFERS.rows(
        len(links),
        bytes=np.bincount(link_of, transfers["bytes"]),
        duration_ns=np.bincount(link_of, transfers["duration_ns"]),
        **{name: links[name] for name in ("source", "target", "link")},
    )
