"""Event lines as columns."""

from collections.abc import Iterable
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
        name=integers(map(buffer.string_number, [line.name for line in lines])),
        stream=_or_unknown([line.stream for line in lines]),
        task_class=TaskClass.COMPUTE,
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
        group=np.fromiter(map(buffer.group_key, [line.group for line in lines]), np.uint64),
        seq=_or_unknown([line.seq for line in lines]),
        bytes=_or_unknown([line.bytes for line in lines]),
        received_bytes=_or_unknown([line.received_bytes for line in lines]),
        peer=_or_unknown([line.peer for line in lines]),
        algorithm=integers(map(buffer.string_number, [line.algorithm for line in lines])),
        op_type=integers(map(buffer.string_number, spellings)),
        op=op_numbers(spellings),
        overlapped=[line.overlapped for line in lines],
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


def op_numbers(spellings: list[str]) -> Ints:
    numbers = {spelling: int(parse_op(spelling[:MAX_NAME_CHARS])) for spelling in set(spellings)}
    return integers(map(numbers.__getitem__, spellings))


def _or_unknown(values: list[Any]) -> Ints:
    return integers([UNKNOWN if value is None else value for value in values])
