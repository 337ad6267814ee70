"""Follows a sanitizer's record log or report as it grows."""

import re
from pathlib import Path

from stream_svc.formats.kernels.sanitizer.record_log import RecordLog
from stream_svc.formats.kernels.sanitizer.report import ReportParser
from stream_svc.formats.text import numbered_lines, to_utf8
from stream_svc.model.findings import Finding
from stream_svc.model.read_stats import InputNote, ReadStats
from stream_svc.model.state import Shape
from stream_svc.sources.files.listing import stamp_of
from stream_svc.sources.files.names import display_path
from stream_svc.sources.files.rotation import follow_rotation
from stream_svc.sources.files.tail import LineTail, TailState
from stream_svc.sources.kernels.results import findings_in, move_counts
from stream_svc.sources.reader import ReadResult

# The tool renames a full log to `.old.1`, and moves the older ones up.
ROTATED = re.compile(r"\.old\.(\d{1,9})$")
# What is read of each end of a line. The fields that are checked lie there, and patterns stay fast.
LINE_END_CHARS = 4096


class SanitizerLogState(Shape):
    tail: TailState
    record_log: RecordLog
    report: ReportParser


class SanitizerLogReader:
    """Every line is offered to both parsers, so a file may hold either form, or both."""

    def __init__(self, path: Path, *, with_rotated: bool = False) -> None:
        self._path, self._with_rotated = path, with_rotated
        self._tail = _tail_of(self._files()[0])
        self._record_log, self._report = RecordLog(), ReportParser()
        self._sent: dict[str, Finding] = {}
        self._noted = False

    def poll(self, *, final: bool) -> ReadResult:
        result = ReadResult()
        if not self._noted:
            self._noted = True
            result.stats.inputs.append(InputNote(display_path(self._path), "kernels", detail="sanitizer log"))
        if self._with_rotated:
            self._follow_rotation()
        chunk = self._tail.read(result.stats, final=final or self._tail.path != self._path)
        if chunk.restarted:  # another run has taken the name
            self._end()
            self._record_log = RecordLog(defects=self._record_log.defects)
        if result.stats.rejected:
            self._record_log.miss_line()
            self._report.miss_line()
        for number, line in numbered_lines(chunk.text, chunk.first_line):
            self._feed(to_utf8(line).decode(), number, result.stats)
        result.behind_bytes = chunk.behind_bytes or self._advance_past_rotated()
        result.finished = final and not result.behind_bytes
        if result.finished:
            self._end()
        if chunk.text or chunk.restarted or result.finished:
            self._publish(result)
        return result

    def save(self) -> SanitizerLogState:
        return SanitizerLogState(self._tail.save(), self._record_log, self._report)

    def load(self, state: SanitizerLogState) -> None:
        self._tail = LineTail(self._path)
        self._tail.load(state.tail)
        self._record_log, self._report = state.record_log, state.report
        self._sent = self._findings()

    def _follow_rotation(self) -> None:
        if _inode(self._tail.path) != self._tail.inode:
            inodes = {path.name: inode for path in self._files() if (inode := _inode(path)) is not None}
            if None in follow_rotation({self._tail.path.name: self._tail}, inodes).values():
                self._tail.path, self._tail.inode = self._path, _inode(self._path)

    def _advance_past_rotated(self) -> int:
        """At the end of a rotated file, turn to the next. Gives a positive number if it did."""
        files = [] if self._tail.path == self._path else self._files()
        if self._tail.path not in files:
            return 0
        self._tail = _tail_of(files[files.index(self._tail.path) + 1])
        return 1

    def _files(self) -> list[Path]:
        """Oldest first."""
        neighbours = self._path.parent.glob(self._path.name + ".old.*") if self._with_rotated else ()
        ages = {path: int(match[1]) for path in neighbours if (match := ROTATED.search(path.name))}
        return [*sorted(ages, key=lambda path: -ages[path]), self._path]

    def _feed(self, line: str, number: int, stats: ReadStats) -> None:
        if len(line) > 2 * LINE_END_CHARS:
            line = line[:LINE_END_CHARS] + line[-LINE_END_CHARS:]
        self._report.feed(line)
        try:
            self._record_log.feed(line)
        except ValueError as error:
            message = display_path(f"line {number} is skipped: {error}")
            stats.reject(display_path(self._tail.path), "bad_record", message)

    def _end(self) -> None:
        self._record_log.end()
        self._report.end()

    def _findings(self) -> dict[str, Finding]:
        logs = self._record_log.defects, self._report.defects
        return {finding.id: finding for defects in logs for finding in findings_in(defects, self._path)}

    def _publish(self, result: ReadResult) -> None:
        move_counts(self._record_log.defects, self._path, result.stats)
        move_counts(self._report.defects, self._path, result.stats)
        sent, self._sent = self._sent, self._findings()
        result.findings = [finding for key, finding in self._sent.items() if sent.get(key) != finding]


def _tail_of(path: Path) -> LineTail:
    return LineTail(path, _inode(path))


def _inode(path: Path) -> int | None:
    return stamp.inode if (stamp := stamp_of(path)) else None
