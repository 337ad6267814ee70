"""Follows a sanitizer's record log or report as it grows."""

import re
from pathlib import Path

import msgspec

from stream_svc.formats.kernels.sanitizer.record_log import RecordLog
from stream_svc.formats.kernels.sanitizer.report import ReportParser
from stream_svc.model.findings import Finding
from stream_svc.model.read_stats import InputNote
from stream_svc.model.state import State
from stream_svc.sources.files.names import display_path
from stream_svc.sources.files.tail import LineTail, TailChunk
from stream_svc.sources.kernels.results import findings_in, move_counts
from stream_svc.sources.reader import ReadResult

# The tool renames a full log to `.old.1`, and moves the older ones up.
ROTATED = re.compile(r"\.old\.(\d{1,9})$")
# What is read of each end of a line. The fields that are checked lie there, and patterns stay fast.
LINE_END_CHARS = 4096


class _Saved(msgspec.Struct):
    tail: State
    inode: int | None
    record_log: RecordLog
    report: ReportParser


class LogReader:
    """Every line is offered to both parsers, so a file may hold either form, or both."""

    def __init__(self, path: Path, *, with_rotated: bool = False) -> None:
        self._path, self._with_rotated = path, with_rotated
        self._tail = LineTail(self._files()[0])
        self._inode: int | None = None  # of the file being read, by which it is found after a rename
        self._record_log, self._report = RecordLog(), ReportParser()
        self._sent: dict[str, Finding] = {}
        self._noted = False

    def poll(self, *, final: bool) -> ReadResult:
        poll = ReadResult()
        if not self._noted:
            self._noted = True
            poll.stats.inputs.append(InputNote(display_path(self._path), "kernels", detail="sanitizer log"))
        piece = self._read(poll, final)
        if piece.restarted:  # another run has taken the name
            self._end()
            self._record_log = RecordLog(defects=self._record_log.defects)
        if poll.stats.rejected:
            self._record_log.miss_line()
            self._report.miss_line()
        for number, line in enumerate(piece.text.decode(errors="replace").split("\n"), piece.first_line):
            self._feed(line, number, poll)
        poll.behind_bytes = piece.behind_bytes or self._advance_past_rotated()
        poll.finished = final and not poll.behind_bytes
        if poll.finished:
            self._end()
        if piece.text or piece.restarted or poll.finished:
            self._publish(poll)
        return poll

    def save(self) -> State:
        saved: State = msgspec.to_builtins(
            _Saved(self._tail.save(), self._inode, self._record_log, self._report), builtin_types=[bytes]
        )
        return saved

    def load(self, state: State) -> None:
        saved = msgspec.convert(state, _Saved)
        self._tail = LineTail(self._path)
        self._tail.load(saved.tail)
        self._inode, self._record_log, self._report = saved.inode, saved.record_log, saved.report
        self._sent = self._findings()

    def _read(self, poll: ReadResult, final: bool) -> TailChunk:
        if self._with_rotated:
            if self._inode is not None and _inode(self._tail.path) != self._inode:
                renamed = (path for path in self._files() if _inode(path) == self._inode)
                self._tail.path = next(renamed, self._path)
            self._inode = _inode(self._tail.path)
        return self._tail.read(poll.stats, final=final or self._tail.path != self._path)

    def _advance_past_rotated(self) -> int:
        """At the end of a rotated file, turn to the next. Gives a positive number if it did."""
        files = [] if self._tail.path == self._path else self._files()
        if self._tail.path not in files:
            return 0
        self._tail = LineTail(files[files.index(self._tail.path) + 1])
        self._inode = _inode(self._tail.path)
        return 1

    def _files(self) -> list[Path]:
        """Oldest first."""
        neighbours = self._path.parent.glob(self._path.name + ".old.*") if self._with_rotated else ()
        ages = {path: int(match[1]) for path in neighbours if (match := ROTATED.search(path.name))}
        return [*sorted(ages, key=lambda path: -ages[path]), self._path]

    def _feed(self, line: str, number: int, poll: ReadResult) -> None:
        if len(line) > 2 * LINE_END_CHARS:
            line = line[:LINE_END_CHARS] + line[-LINE_END_CHARS:]
        self._report.feed(line)
        try:
            self._record_log.feed(line)
        except ValueError as error:
            poll.stats.reject(
                display_path(self._tail.path),
                "bad_record",
                display_path(f"line {number} is skipped: {error}"),
            )

    def _end(self) -> None:
        self._record_log.end()
        self._report.end()

    def _findings(self) -> dict[str, Finding]:
        ledgers = self._record_log.defects, self._report.defects
        return {finding.id: finding for ledger in ledgers for finding in findings_in(ledger, self._path)}

    def _publish(self, poll: ReadResult) -> None:
        move_counts(self._record_log.defects, self._path, poll)
        move_counts(self._report.defects, self._path, poll)
        sent, self._sent = self._sent, self._findings()
        poll.findings = [finding for key, finding in self._sent.items() if sent.get(key) != finding]


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None
