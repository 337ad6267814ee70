"""`kernel_details.csv` and msprof's `op_summary_*.csv`: a row for each kernel and each collective."""

import functools

import numpy as np

from stream_svc.formats.exports.builder import Builders, step_number
from stream_svc.formats.exports.numbers import counter, is_absent, scaled, timestamp_ns
from stream_svc.formats.exports.parts import (
    Contents,
    ParseContext,
    Part,
    split_call_name,
)
from stream_svc.formats.exports.sheets import Row, Sheet
from stream_svc.formats.traces.pytorch import elements
from stream_svc.formats.values import MAX_DEVICES
from stream_svc.model.activity import TaskClass
from stream_svc.model.columns import UNKNOWN
from stream_svc.model.communication_kernels import is_library_kernel
from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import Notice

COLUMNS = {"name": "Name", "starttimeus": "Start Time(us)", "durationus": "Duration(us)"}
_IDS = {"streamid": 1 << 31, "taskid": 1 << 32, "contextid": 1 << 32}
_OPTIONAL = ("stepid", "deviceid", "acceleratorcore", "inputshapes", *_IDS)

# With this many rows, start times that are all multiples of 10 us are no coincidence.
_ROWS_THAT_SHOW_ROUNDING = 12


def parse_kernel_details(data: bytes, context: ParseContext) -> Contents:
    sheet = Sheet(data, COLUMNS, _OPTIONAL)
    builders = Builders(context.strings)

    def add(row: Row) -> None:
        name, core = row["name"], row.get("acceleratorcore", "").upper()
        if not name:
            raise InputError("it has no name")
        start_ns = timestamp_ns(row["starttimeus"])
        span = start_ns, start_ns + scaled(row["durationus"], 1000)
        step = step_number(row.get("stepid"))
        device = _identifier(row.get("deviceid"), MAX_DEVICES)
        ids = [_identifier(row.get(column), below) for column, below in _IDS.items()]
        builder = builders[None if device == UNKNOWN else device]
        communicates = core in ("HCCL", "COMMUNICATION") or is_library_kernel(name)
        if communicates and _is_call(name, has_task_id=ids[1] != UNKNOWN):
            builder.add_call(step, span, name, None)
        else:
            task_class = TaskClass.COMMUNICATION if communicates else TaskClass.COMPUTE
            names = name, "" if is_absent(core) else core
            builder.add_task(step, span, names, ids, task_class, _elements(row.get("inputshapes", "")))

    sheet.each_row(context, add)
    parts = builders.parts()
    if any(map(_was_rounded, parts)):
        message = "start times are rounded to 10 us, as when a spreadsheet saves them; short gaps are lost"
        context.stats.notices.append(Notice(context.path, "rounded_times", message))
    return Contents(parts)


@functools.lru_cache(maxsize=1024)
def _identifier(cell: str | None, below: int) -> int:
    try:
        return UNKNOWN if is_absent(cell) else counter(cell, below)
    except InputError:  # older profilers put other figures here, and the task is of use without
        return UNKNOWN


@functools.lru_cache(maxsize=1024)
def _elements(shapes: str) -> int:
    """In `"2,8193;;2"`, which lists three inputs. 0 where they are not given."""
    tensors = [shape.split(",") for shape in shapes.strip('"').split(";") if shape]
    return max(0, elements(tensors))


def _is_call(name: str, *, has_task_id: bool) -> bool:
    """The row of a whole collective, as against that of a kernel which runs within one."""
    is_numbered = split_call_name(name)[2] != UNKNOWN
    return is_numbered or (name.lower().startswith("hcom_") and not has_task_id and name[-1].isdigit())


def _was_rounded(part: Part) -> bool:
    starts = np.concatenate([part.tasks["start_ns"], part.collectives["start_ns"]])
    return len(starts) >= _ROWS_THAT_SHOW_ROUNDING and not (starts % 10_000).any()
