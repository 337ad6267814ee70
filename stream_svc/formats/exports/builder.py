"""Collects rows that are read one at a time. Text files and their database twins have the same units."""

from array import array
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stream_svc.formats.exports.numbers import counter, is_absent, plain_number, scaled
from stream_svc.formats.exports.parts import (
    LINKS,
    Part,
    group_keys,
    link_type,
    marks_around,
    split_call_name,
    without_dispatchers,
)
from stream_svc.formats.values import device_number
from stream_svc.model.activity import COLLECTIVES, STEP_TOTALS, TASKS, TaskClass
from stream_svc.model.columns import UNKNOWN, Rows, Strings, Table
from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_RANKS, RankInfo
from stream_svc.model.ops import parse_op
from stream_svc.model.text import clipped

_TASK = ("start_ns", "end_ns", "name", "task_type", "stream", "task_id", "context", "task_class")
_CALL = ("start_ns", "end_ns", "op_type", "op", "index", "run")
_LINK = ("op", "index", "source", "target", "bytes", "duration_ns", "link")
_TOTAL = ("step", "compute_ns", "exposed_ns", "free_ns", "overlapped_ns", "bubble_ns", "preparing_ns")

TOTAL_COLUMNS = ("computing", "communicationnotoverlapped", "free")
OPTIONAL_TOTAL_COLUMNS = ("overlapped", "bubble", "preparing")


def step_number(value: Any) -> int:
    """From `13` or `step13`. A bare `step` or an empty cell means that no steps were marked."""
    text = value.strip().lower().removeprefix("step") if isinstance(value, str) else value
    return UNKNOWN if is_absent(text) or text in (-1, "-1") else counter(text, 1 << 40)


def hash_key(value: Any) -> int:
    text = str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) <= 20 and int(text) < 1 << 64):
        raise InputError(f"{clipped(text, 40)!r} is not the hash of a communicator")
    return int(text)


def is_total(name: str) -> bool:
    return name.strip().lower().startswith("total")


class _RowCollector:
    def __init__(self, table: Table, names: tuple[str, ...]) -> None:
        self._table, self._names = table, names
        self.values = array("q")
        self.groups = array("Q")

    def rows(self) -> Rows:
        matrix = np.array(self.values, np.int64).reshape(-1, len(self._names))
        rows = self._table.rows(len(matrix), **dict(zip(self._names, matrix.T, strict=True)))
        if self.groups:
            rows["group"] = self.groups
            group_keys(rows["group"])  # refuses a file with too many
        return rows


class PartBuilder:
    def __init__(self, strings: Strings) -> None:
        self._strings = strings
        self._tasks = _RowCollector(TASKS, _TASK)
        self._calls = _RowCollector(COLLECTIVES, _CALL)
        self._links = _RowCollector(LINKS, _LINK)
        self._rough_links = _RowCollector(LINKS, _LINK)
        self._totals = _RowCollector(STEP_TOTALS, _TOTAL)
        self._steps_totalled: dict[int, tuple[int, ...]] = {}
        self._elements = array("f")  # of each task
        self._work = array("q")  # step, start, end

    def add_task(
        self,
        step: int,
        span: tuple[int, int],
        names: tuple[str, str],
        ids: list[int],
        task_class: TaskClass,
        elements: float,
    ) -> None:
        """`names` are its own and its type's; `ids` are those of its stream, itself and its context."""
        numbers = [self._strings.number(clipped(name)) for name in names]
        self._tasks.values.extend((*span, *numbers, *ids, task_class))
        self._elements.append(elements)
        self._work.extend((step, *span))

    def add_call(self, step: int, span: tuple[int, int], name: str, group: int | None) -> None:
        op_type, op, digits, index, run = split_call_name(clipped(name.strip()))
        self._calls.values.extend((*span, self._strings.number(op_type), op, index, run))
        self._calls.groups.append(max(digits, 0) if group is None else group)
        self._work.extend((step, *span))

    def add_link(
        self, name: str, group: int, ends: tuple[int, int] | None, transport: Any, megabytes: Any, ms: Any
    ) -> None:
        """Traffic of one operation, or of all of one type. Samples and grand totals would count twice."""
        name = clipped(name.strip())
        kind, is_sample, sample = name.rpartition("-")
        if is_sample and not sample[:1].isdigit():
            if sample.lower() != "total":
                return
            op, index = parse_op(kind), UNKNOWN
        else:
            _, op, _, index, _ = split_call_name(name)
        if is_total(name) or (ends is None and not link_type(transport)):
            return
        amounts = scaled(megabytes, 10**6), scaled(ms, 10**6)
        if ends or amounts[0]:
            links = self._links if ends else self._rough_links
            links.values.extend((op, index, *(ends or (UNKNOWN, UNKNOWN)), *amounts, link_type(transport)))
            links.groups.append(group)

    def add_totals(self, row: Mapping[str, Any]) -> None:
        step = step_number(row.get("step"))
        known = [_duration_ns(row.get(name)) for name in TOTAL_COLUMNS]
        optional = [
            UNKNOWN if is_absent(row.get(name)) else _duration_ns(row[name])
            for name in OPTIONAL_TOTAL_COLUMNS
        ]
        values = (step, *known, *optional)
        if step not in self._steps_totalled:
            self._steps_totalled[step] = values
            self._totals.values.extend(values)
        elif self._steps_totalled[step] != values:
            raise InputError("an earlier row has other times for the same step")

    def build(self, info: RankInfo, *, peers_are_ranks: bool = False) -> Part:
        tasks = self._tasks.rows()
        tasks["elements"] = self._elements
        return Part(
            info=info,
            tasks=tasks,
            collectives=without_dispatchers(self._calls.rows(), self._strings),
            step_marks=marks_around(*np.array(self._work, np.int64).reshape(-1, 3).T),
            step_totals=np.sort(self._totals.rows(), order="step"),
            links=self._links.rows(),
            rough_links=self._rough_links.rows(),
            peers_are_ranks=peers_are_ranks,
        )


class Builders(dict[int | None, PartBuilder]):
    """A builder for each device of a rank's file, or for each rank of a cluster's."""

    def __init__(self, strings: Strings, *, of_cluster: bool = False) -> None:
        self._strings, self._of_cluster = strings, of_cluster

    def __missing__(self, key: int | None) -> PartBuilder:
        return self.setdefault(key, PartBuilder(self._strings))

    def add_link(self, name: str, group: int, ends: Iterable[Any], *traffic: Any) -> None:
        """A cell of a matrix. In a cluster's it belongs to its sender; a rank's names no device."""
        source, target = (counter(end, 1 << 32) for end in ends)
        if max(source, target) < MAX_RANKS:  # 4294967295 stands for no peer
            builder = self[source] if self._of_cluster else self.main()
            builder.add_link(name, group, (source, target), *traffic)

    def add_device_totals(self, row: Mapping[str, Any]) -> None:
        self[device_number(row.get("deviceid"))].add_totals(row)

    def main(self) -> PartBuilder:
        """For rows of a rank's file that name no device."""
        return self[next(iter(self)) if len(self) == 1 else None]

    def parts(self) -> list[Part]:
        if not self._of_cluster:
            return [builder.build(RankInfo(device=device)) for device, builder in self.items()]
        ranks = sorted(rank for rank in self if rank is not None)
        return [self[rank].build(RankInfo(rank=rank), peers_are_ranks=True) for rank in ranks]


def _duration_ns(microseconds: Any) -> int:
    # The profiler finds some of these by subtraction, which can leave them a little below zero.
    text = plain_number(microseconds)
    return 0 if -1000 < float(text) < 0 else scaled(text, 1000)
