"""Tasks and collectives as CSV."""

import csv
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import numpy as np

from stream_svc.matching.naming.string_table import collective_name
from stream_svc.model.activity import IN_FLIGHT, NO_CONTEXT, Activity
from stream_svc.model.bounded import BoundedDict
from stream_svc.model.columns import Rows
from stream_svc.model.job import Group
from stream_svc.model.ops import Op
from stream_svc.model.reading import Reading
from stream_svc.model.text import printable

TASK_COLUMNS = (
    *("device", "stream_id", "task_id", "batch_id", "context_id", "task_type", "start_ns", "end_ns"),
    *("op_name", "rank", "node", "task_class"),
)
COLLECTIVE_COLUMNS = (
    *("device", "rank", "op_name", "op_type", "group_name", "count", "data_type", "alg_type"),
    *("start_ns", "end_ns", "node", "op", "group_hash", "rank_size", "bytes", "seq", "peer"),
    *("longest_wait_ns", "longest_wait_peer"),
)
TASK_CLASSES = ("other", "compute", "communication", "copy", "sync")

# Groups whose names are remembered: several for each rank of the largest job.
MAX_GROUPS = 1 << 20

# The values of some rows, by column.
Cells = dict[str, list[Any]]


class RowTables:
    """Turns activities into columns of plain values. What is unknown is None."""

    def __init__(self) -> None:
        self._groups: BoundedDict[int, Group] = BoundedDict(MAX_GROUPS)

    def learn(self, reading: Reading) -> None:
        for group in (
            *reading.groups,
            *(group for activity in reading.activities for group in activity.groups),
        ):
            known = self._groups.get(group.key, group)
            self._groups[group.key] = Group(
                key=group.key, name=group.name or known.name, size=group.size or known.size
            )

    def tasks(self, activity: Activity) -> Cells:
        rows = activity.tasks
        return _who(activity, len(rows)) | {
            "stream_id": _numbers(rows["stream"]),
            "task_id": _numbers(rows["task_id"]),
            "batch_id": _numbers(rows["batch"]),
            "context_id": np.where(rows["context"] < 0, NO_CONTEXT, rows["context"]).tolist(),
            "task_type": _texts(rows["task_type"], activity.strings),
            "start_ns": rows["start_ns"].tolist(),
            "end_ns": rows["end_ns"].tolist(),
            "op_name": _texts(rows["name"], activity.strings),
            "task_class": _texts(rows["task_class"], TASK_CLASSES),
        }

    def collectives(self, activity: Activity) -> Cells:
        """A call in flight is left out, since a later row completes it, unless a dump has the last word."""
        rows = activity.collectives
        rows = rows if activity.is_dump else rows[rows["end_ns"] != IN_FLIGHT]
        groups = [self._groups.get(key) or Group(key=key) for key in rows["group"].tolist()]
        ops = _texts(rows["op"], [op.label for op in Op])
        op_types = [
            spelled or op for spelled, op in zip(_texts(rows["op_type"], activity.strings), ops, strict=True)
        ]
        numbered = zip(op_types, groups, rows["index"].tolist(), rows["run"].tolist(), strict=True)
        return _who(activity, len(rows)) | {
            "op_name": [
                collective_name(op_type, group.key, index, run) if run >= 0 else op_type
                for op_type, group, index, run in numbered
            ],
            "op_type": op_types,
            "op": ops,
            "group_name": [group.label for group in groups],
            "group_hash": [group.key for group in groups],
            "rank_size": [group.size for group in groups],
            "data_type": _texts(rows["data_type"], activity.strings),
            "alg_type": _texts(rows["algorithm"], activity.strings),
            "longest_wait_ns": _numbers(rows["wait_ns"]),
            "longest_wait_peer": _numbers(rows["wait_peer"]),
            **{
                name: _numbers(rows[name]) for name in ("count", "bytes", "seq", "peer", "start_ns", "end_ns")
            },
        }


def _who(activity: Activity, length: int) -> Cells:
    info = activity.info
    return {"device": [info.device] * length, "rank": [info.rank] * length, "node": [info.node] * length}


def _numbers(column: Rows) -> list[Any]:
    values: list[Any] = column.tolist()
    return values if column.min(initial=0) >= 0 else [value if value >= 0 else None for value in values]


def _texts(numbers: Rows, strings: Sequence[str]) -> list[Any]:
    texts = {number: strings[number] if number >= 0 else None for number in np.unique(numbers).tolist()}
    return [texts[number] for number in numbers.tolist()]


def plain_cell(text: str) -> str:
    """Text that a spreadsheet will not run as a formula, nor a terminal as a command."""
    text = printable(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


class CsvWriter:
    _TEXT_COLUMNS = ("task_type", "op_name", "op_type", "group_name", "data_type", "alg_type", "node")

    def __init__(self, out: TextIO, columns: Sequence[str]) -> None:
        self._columns = columns
        self._writer = csv.writer(out, lineterminator="\n")

    def begin(self) -> None:
        self._writer.writerow(self._columns)

    def write(self, table: Cells) -> None:
        self._writer.writerows(zip(*self._cells(table), strict=True))

    def _cells(self, table: Cells) -> Iterator[list[Any]]:
        for name in self._columns:
            if name in self._TEXT_COLUMNS:
                cells = {text: text and plain_cell(text) for text in set(table[name])}
                yield [cells[text] for text in table[name]]
            else:
                yield table[name]

    def end(self) -> None:
        """A CSV file needs no ending."""
