"""Event lines as columns."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from stream_svc.formats.lines.reorder_buffer import ReorderBuffer
from stream_svc.formats.lines.schema import CollectiveLine, StepLine, TaskLine
from stream_svc.model.activity import COLLECTIVES, IN_FLIGHT, STEP_MARKS, TASKS, UNTIMED, TaskClass
from stream_svc.model.columns import UNKNOWN, Ints, Rows
from stream_svc.model.ops import parse_op
from stream_svc.model.text import MAX_NAME_CHARS


def integers(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


def task_rows(lines: list[TaskLine], buffer: ReorderBuffer) -> Rows:
    return TASKS.rows(
        len(lines),
        start_ns=integers([line.start_ns for line in lines]),
        end_ns=integers([line.end_ns for line in lines]),
        name=_numbered([line.name for line in lines], buffer.string_number),
        stream=_or_unknown([line.stream for line in lines]),
        task_class=int(TaskClass.COMPUTE),
    )


def collective_rows(lines: list[CollectiveLine], buffer: ReorderBuffer) -> Rows:
    spellings = [line.op for line in lines]
    ends = [
        (UNTIMED if line.finished else IN_FLIGHT) if line.end_ns is None else line.end_ns for line in lines
    ]
    return COLLECTIVES.rows(
        len(lines),
        start_ns=integers([line.start_ns for line in lines]),
        end_ns=integers(ends),
        group=_numbered([line.group for line in lines], buffer.group_key, np.uint64),
        seq=_or_unknown([line.seq for line in lines]),
        bytes=_or_unknown([line.bytes for line in lines]),
        received_bytes=_or_unknown([line.received_bytes for line in lines]),
        peer=_or_unknown([line.peer for line in lines]),
        algorithm=_numbered([line.algorithm for line in lines], buffer.string_number),
        op_type=_numbered(spellings, buffer.string_number),
        op=op_numbers(spellings),
        overlapped=np.frombuffer(bytes([line.overlapped for line in lines]), np.uint8),
    )


def step_rows(lines: list[StepLine]) -> Rows:
    return STEP_MARKS.rows(
        len(lines),
        step=[line.step for line in lines],
        start_ns=[line.start_ns for line in lines],
        end_ns=[line.end_ns for line in lines],
        work=_or_unknown([line.work for line in lines]),
        loader_ns=_or_unknown([line.loader_ns for line in lines]),
        gc_ns=_or_unknown([line.gc_ns for line in lines]),
    )


def op_numbers(spellings: list[str]) -> Rows | int:
    numbers = {spelling: int(parse_op(spelling[:MAX_NAME_CHARS])) for spelling in set(spellings)}
    return _numbered(spellings, numbers.__getitem__)


def _numbered(values: list[Any], number: Callable[[Any], int], dtype: type = np.int64) -> Rows | int:
    return number(values[0]) if _is_constant(values) else np.fromiter(map(number, values), dtype)


def _or_unknown(values: list[Any]) -> Ints | int:
    if _is_constant(values):
        return UNKNOWN if values[0] is None else int(values[0])
    return integers([UNKNOWN if value is None else value for value in values])


def _is_constant(values: list[Any]) -> bool:
    """As many columns are, and one value fills a column several times faster."""
    return bool(values) and values[0] == values[-1] and values.count(values[0]) == len(values)
