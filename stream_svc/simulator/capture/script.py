"""A rank's program as tables of records, from which each step is made by copying and patching."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_svc.simulator.capture.launches import Launch, Launcher
from stream_svc.simulator.capture.records import NONE
from stream_svc.simulator.cluster import Ints
from stream_svc.simulator.program import Channel, Program

Words = NDArray[np.uint64]  # records, one to a row, as little-endian 64-bit words


def as_words(records: Sequence[bytes]) -> Words:
    return np.frombuffer(b"".join(records), "<u8").reshape(len(records), -1).copy()


class RepeatedRows:
    """The rows of each distinct operation, kept once and repeated in program order."""

    def __init__(self, rows: NDArray[Any], counts: Sequence[int], order: Ints) -> None:
        self._rows = rows
        sizes = np.array(counts)
        repeats = sizes[order]
        self.op: Ints = np.repeat(np.arange(len(order)), repeats)
        shift = (np.cumsum(sizes) - sizes)[order] - (np.cumsum(repeats) - repeats)
        self._index = np.arange(len(self.op)) + shift[self.op]

    def rows(self) -> NDArray[Any]:
        rows: NDArray[Any] = self._rows.take(self._index, axis=0)
        return rows


def record_table(records: Sequence[Sequence[bytes]], order: Ints) -> RepeatedRows:
    return RepeatedRows(
        as_words([record for some in records for record in some]), list(map(len, records)), order
    )


class Script:
    def __init__(self, program: Program, launcher: Launcher) -> None:
        distinct = {op: number for number, op in enumerate(dict.fromkeys(program.ops))}
        self.order = np.array([distinct[op] for op in program.ops])
        self.launches: list[Launch] = [launcher.launch(op) for op in distinct]
        self.launch_ticks: Ints = np.array([launch.ticks for launch in self.launches])[self.order]
        self.files = {
            name: record_table([launch.files.get(name, []) for launch in self.launches], self.order)
            for name in sorted({name for launch in self.launches for name in launch.files})
        }
        # Operations of one channel can differ in algorithm; those with a mesh all have the same peers.
        self.mesh_peers: dict[Channel, list[int]] = {
            op.channel: launch.plan.mesh_peers
            for op, launch in zip(distinct, self.launches, strict=True)
            if op.channel and launch.plan and launch.plan.mesh_peers
        }
        self.tasks = Tasks(self.launches, self.order)


class Tasks:
    """Columns of the program's device tasks, in launch order."""

    def __init__(self, launches: list[Launch], order: Ints) -> None:
        rows = [
            (task.stream, task.sqe, task.context, task.subtask, task.from_aicpu, *task.start, *task.end)
            for launch in launches
            for task in launch.tasks
        ]
        table = RepeatedRows(np.array(rows), [len(launch.tasks) for launch in launches], order)
        self.op = table.op
        columns: list[Ints] = list(np.ascontiguousarray(table.rows().T))
        self.stream, self.sqe, self.context, self.subtask, from_aicpu = columns[:5]
        self.start_anchor, self.start_offset, self.end_anchor, self.end_offset = columns[5:]
        self.takes_id = self.context == NONE
        self.tracked = np.flatnonzero(self.takes_id & (from_aicpu == 0))

    def places(self, counter: Ints) -> tuple[Ints, Ints]:
        """Each task's place among the step's tasks that draw on its id counter, and how many those are."""
        place, total = np.empty_like(counter), np.empty_like(counter)
        for value in np.unique(counter):
            same = counter == value
            place[same] = np.cumsum(self.takes_id[same]) - 1
            total[same] = self.takes_id[same].sum()
        return place, total
