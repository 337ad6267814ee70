"""`aicpu.data`: what an AICPU kernel reports of the collective that it dispatches, in device ticks."""

import numpy as np

from stream_svc.formats.capture.records import Records, field, fields, only
from stream_svc.formats.capture.task_log import v4_ids
from stream_svc.model.columns import Columns, Ints, Rows

_OP = 10
_BOUND = 12
_TASKS = 13
_AICPU_SQE = 1
_ENTRY_BYTES = 116
_FIRST_ENTRY = 24


def _ids(stream: Rows, task: Rows, *, v6: bool, expanded: bool) -> Ints:
    """As in the device's log."""
    if v6:
        return task.astype(np.int64)
    return v4_ids(stream, task.astype(np.uint16), _AICPU_SQE, expanded=expanded)


def _of_type(records: Records, record_type: int) -> Records:
    return only(records, field(records, 4, "u4") == record_type)


def ops(records: Records, **mode: bool) -> Columns:
    records = _of_type(records, _OP)
    found = fields(
        records,
        tick=(16, "i8"),
        data_type=(25, "u1"),
        algorithm=(26, "u8"),
        count=(34, "i8"),
        group=(42, "u8"),
        size=(50, "i4"),
    )
    return Columns(found, kernel=_ids(field(records, 54, "u2"), field(records, 56, "u4"), **mode))


def bounds(records: Records, **mode: bool) -> Columns:
    """The first and the last task on the master stream, for each run of a kernel."""
    records = _of_type(records, _BOUND)
    kernel_stream, kernel_task, stream, task, which = (field(records, at, "u2") for at in range(24, 34, 2))
    ids = _ids(stream, task, **mode)
    return Columns(
        tick=field(records, 16, "i8").copy(),
        kernel=_ids(kernel_stream, kernel_task, **mode),
        id=ids,
        stream=stream.copy() if mode["v6"] else (ids >> 16).astype(np.uint16),
        is_last=which == 1,
    )


def communication_tasks(records: Records, **mode: bool) -> Columns:
    """With the columns of `host.communication_tasks`."""
    both = _of_type(records, _TASKS)[:, _FIRST_ENTRY : _FIRST_ENTRY + 2 * _ENTRY_BYTES]
    entries = np.ascontiguousarray(both).reshape(-1, _ENTRY_BYTES)
    found = fields(
        entries,
        name=(0, "u8"),
        group=(16, "u8"),
        place=(24, "i4"),
        peer=(28, "i4"),
        size=(32, "i4"),
        tick=(48, "i8"),
        bytes=(80, "i8"),
        stream=(96, "u2"),
        plane=(98, "u2"),
        link=(102, "u1"),
        transport=(103, "u1"),
        rdma_type=(104, "u1"),
        role=(105, "u1"),
    )
    found["id"] = _ids(found["stream"], field(entries, 88, "u4"), **mode)
    if not mode["v6"]:
        found["stream"] = (found["id"] >> 16).astype(np.uint16)
    return found.where(found["group"] != 0)
