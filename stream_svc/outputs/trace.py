"""Tasks and collectives in the Trace Event format, for Perfetto. A rank is a process."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, TextIO

from stream_svc.model.activity import NO_CONTEXT
from stream_svc.model.bounded import BoundedDict
from stream_svc.outputs.rows import Cells

_PLACING = ("device", "rank", "node", "op_name", "start_ns", "end_ns")
# Tracks that are remembered. One that was forgotten is announced anew, under a new number.
MAX_TRACKS = 1 << 20


class TraceWriter:
    def __init__(self, out: TextIO, columns: Sequence[str]) -> None:
        self._out = out
        self._arguments = [name for name in columns if name not in _PLACING]
        self._processes: BoundedDict[str, int] = BoundedDict(MAX_TRACKS)
        self._tracks: BoundedDict[tuple[int, str], int] = BoundedDict(MAX_TRACKS)
        self._numbers = itertools.count(1)
        self._separator = "\n"

    def begin(self) -> None:
        self._out.write('{"displayTimeUnit": "ns", "traceEvents": [')

    def write(self, table: Cells) -> None:
        for values in zip(*table.values(), strict=True):
            row = dict(zip(table, values, strict=True))
            if row["start_ns"] is not None:
                self._write_row(row)

    def _write_row(self, row: dict[str, Any]) -> None:
        process = self._process(row)
        event = {
            "name": row["op_name"] or row.get("task_type") or "task",
            "cat": row.get("task_class", "collective"),
            "ph": "X" if row["end_ns"] is not None else "i",
            "pid": process,
            "tid": self._track(process, _track_name(row)),
            "args": {name: row[name] for name in self._arguments if row[name] is not None},
        }
        # Written by hand, since a float would lose the nanoseconds of a Unix time.
        times = f', "ts": {_microseconds(row["start_ns"])}'
        if row["end_ns"] is not None:
            times += f', "dur": {_microseconds(max(0, row["end_ns"] - row["start_ns"]))}'
        self._emit(event, times)

    def _process(self, row: dict[str, Any]) -> int:
        name = ", ".join(f"{key} {row[key]}" for key in ("rank", "node", "device") if row[key] is not None)
        if name not in self._processes:
            self._processes[name] = process = next(self._numbers)
            self._announce("process_name", {"name": name or "unknown rank"}, pid=process)
            self._announce("process_sort_index", {"sort_index": row["rank"] or 0}, pid=process)
        return self._processes[name]

    def _track(self, process: int, name: str) -> int:
        if (process, name) not in self._tracks:
            self._tracks[process, name] = track = next(self._numbers)
            self._announce("thread_name", {"name": name}, pid=process, tid=track)
        return self._tracks[process, name]

    def _announce(self, name: str, arguments: dict[str, Any], **ids: int) -> None:
        self._emit({"name": name, "ph": "M", **ids, "args": arguments})

    def _emit(self, event: dict[str, Any], more: str = "") -> None:
        self._out.write(f"{self._separator}{json.dumps(event)[:-1]}{more}}}")
        self._separator = ",\n"

    def end(self) -> None:
        self._out.write("\n]}\n")


def _track_name(row: dict[str, Any]) -> str:
    """Slices of one track must nest, and the contexts of a launch overlap, so each has its own."""
    if "group_name" in row:
        return f"group {row['group_name']}"
    stream = "tasks" if row["stream_id"] is None else f"stream {row['stream_id']}"
    return stream if row["context_id"] == NO_CONTEXT else f"{stream} context {row['context_id']}"


def _microseconds(ns: int) -> str:
    return f"{'-' * (ns < 0)}{abs(ns) // 1000}.{abs(ns) % 1000:03}"
