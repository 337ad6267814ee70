"""Reads the kernel checks' inputs that make sense only when whole: graph dumps and recorder buffers.

They are written in place, so one that cannot be read is tried again each time that it changes.
"""

import gzip
import io
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from stream_svc.formats.kernels.pypto import is_other_pass, read_graph
from stream_svc.formats.kernels.sanitizer.buffer import Passed, read_parts
from stream_svc.formats.kernels.sanitizer.buffer_check import BufferCheck
from stream_svc.kernels.assemble import check_function
from stream_svc.kernels.defects import DefectLog
from stream_svc.kernels.findings import assemble_finding, function_summary
from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import InputNote, Notice
from stream_svc.model.state import State
from stream_svc.sources.files.names import display_path
from stream_svc.sources.kernels.results import findings_in, move_counts
from stream_svc.sources.reader import ReadResult

GZIP_MAGIC = b"\x1f\x8b"
# A dump is held in memory while it is checked. Those of large models have tens of MiB.
MAX_DUMP_BYTES = 256 << 20
# Faulty tensors listed for one dump; all are counted.
MAX_GRAPH_FINDINGS = 50
# A file that is unreadable and has not changed for this long is damaged, not half-written.
PATIENCE_S = 30.0
# The work of one poll of a buffer, in records: about a tenth of a second. An unused MiB costs about 250.
RECORDS_PER_POLL = 20_000
_RECORDS_PER_MIB = 250
_READ_BYTES = 1 << 20
_READ_ERRORS = (InputError, OSError, EOFError, zlib.error)


@dataclass(kw_only=True)
class GraphPoll(ReadResult):
    functions: list[dict[str, Any]] = field(default_factory=list)  # what was and was not judged in each


class _WholeFileReader(ABC):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._version: list[int] | None = None  # of the file, when reading last began
        self._reported: list[int] | None = None
        self._work: Iterator[ReadResult] | None = None
        self._held: ReadResult | None = None  # a failure that more writing may yet mend
        self._held_since_s = 0.0

    def poll(self, *, final: bool) -> ReadResult:
        try:
            status = self._path.stat()
            version: list[int] | None = [status.st_size, status.st_mtime_ns]
        except FileNotFoundError:
            version = self._version
        if version != self._version:
            self._version, self._work, self._held = version, self._read(), None
        if self._work is not None:
            poll = next(self._work)
            if poll.behind_bytes:
                return poll
            self._work, self._held, self._held_since_s = None, poll, time.monotonic()
        poll = ReadResult()
        if self._held and (final or not self._held.stats.rejected or self._is_overdue()):
            poll, self._held, self._reported = self._held, None, self._version
        poll.finished = final
        return poll

    def save(self) -> State:
        """Nothing is reported before a file's end, so one that was under way is simply read again."""
        return {"reported": self._reported}

    def load(self, state: State) -> None:
        self._version = self._reported = state["reported"]

    def _is_overdue(self) -> bool:
        return time.monotonic() - self._held_since_s >= PATIENCE_S

    @abstractmethod
    def _read(self) -> Iterator[ReadResult]:
        """Empty polls that are behind, and then the result."""


class GraphReader(_WholeFileReader):
    def _read(self) -> Iterator[ReadResult]:
        poll, path = GraphPoll(), display_path(self._path)
        try:
            self._check(poll, path)
        except _READ_ERRORS as error:
            poll.stats.reject(path, "unreadable", _cause(error))
            if not poll.functions:
                poll.stats.inputs.append(InputNote(path, "kernels", "skipped", _cause(error)))
        yield poll

    def _check(self, poll: GraphPoll, path: str) -> None:
        stream = _open(_Reopened(self._path))
        pieces = iter(lambda: stream.read(_READ_BYTES), b"")
        data = b"".join(islice(pieces, MAX_DUMP_BYTES // _READ_BYTES + 1))
        if len(data) > MAX_DUMP_BYTES:
            raise InputError(f"the graph dump is larger than {MAX_DUMP_BYTES >> 20} MiB")
        stats = poll.stats
        for name, tensors in read_graph(data):
            check = check_function(name, tensors)
            poll.functions.append(function_summary(check, path))
            stats.kernel_checks["faulty" if check.faults else "clean"] += 1
            stats.kernel_errors.update(f"assemble_{fault.verdict.reason}" for fault in check.faults)
            room = MAX_GRAPH_FINDINGS - len(poll.findings)
            poll.findings += [assemble_finding(check, fault, path) for fault in check.faults[:room]]
        stats.inputs.append(InputNote(path, "kernels", detail="PyPTO graph dump"))
        if stats.kernel_errors.total() > len(poll.findings):
            message = f"only the first {MAX_GRAPH_FINDINGS} faulty tensors are listed; all are counted"
            stats.notices.append(Notice(path, "findings_left_out", message, "advice"))
        if is_other_pass(self._path.name):
            message = "the compiler checks the graph before SplitReshape; this is a dump of another stage"
            stats.notices.append(Notice(path, "other_pass", message, "advice"))


class BufferReader(_WholeFileReader):
    def _read(self) -> Iterator[ReadResult]:
        ledger, file = DefectLog(), _Reopened(self._path)
        check, work, problem = BufferCheck(ledger), 0, None
        try:
            stream = _open(file)
            for part in read_parts(stream):
                check.feed(part)
                work += _RECORDS_PER_MIB if isinstance(part, Passed) else 1
                if work >= RECORDS_PER_POLL:
                    work = 0
                    yield ReadResult(behind_bytes=max(self._path.stat().st_size - file.offset, 1))
            if stream.read(_READ_BYTES).strip(b"\0"):  # this also makes gzip verify its checksum
                ledger.add_gap("the data after the last slot was not read")
        except _READ_ERRORS as error:
            problem = _cause(error)
        check.end(problem)
        poll = ReadResult(findings=findings_in(ledger, self._path))
        note = InputNote(display_path(self._path), "kernels", detail="sanitizer buffer")
        if problem and not ledger.launches:
            note = InputNote(note.path, note.kind, "skipped", problem)
        poll.stats.inputs.append(note)
        move_counts(ledger, self._path, poll)
        yield poll


class _Reopened(io.RawIOBase):
    """A file that is open only during a read, so that its reader can pause for any length of time."""

    def __init__(self, path: Path) -> None:
        self._path, self.offset = path, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._path.open("rb") as file:
            file.seek(self.offset)
            size = file.readinto(buffer)
        self.offset += size
        return size


def _open(file: _Reopened) -> io.BufferedIOBase:
    stream = io.BufferedReader(file, _READ_BYTES)
    return gzip.GzipFile(fileobj=stream) if stream.peek().startswith(GZIP_MAGIC) else stream


def _cause(error: Exception) -> str:
    if isinstance(error, EOFError):
        return "the gzip data is cut short"
    if isinstance(error, InputError):
        return display_path(str(error))
    return display_path(f"cannot be read: {getattr(error, 'strerror', None) or error}")
