"""Reads all event lines and msMonitor files of a folder as one input.

Each file is scanned for start times before it is parsed, so the earliest unread time, the watermark, is
known. The file that holds it is read next, and rows are released up to it. So ranks advance together and
each rank stays in order, however the lines are spread over files and in whatever order they stand.
"""

import heapq
import time
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec

from stream_svc.formats.lines.events import EventParserState
from stream_svc.formats.lines.formats import line_parsers
from stream_svc.formats.lines.msmonitor import MsMonitorParserState
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.read_stats import InputNote, Notice, ReadStats
from stream_svc.model.state import Shape
from stream_svc.sources.files.names import LINES_NAME, TEXT_NAME, display_path
from stream_svc.sources.files.tail import PIECE_BYTES
from stream_svc.sources.lines.file import LineFile, recognise
from stream_svc.sources.lines.folder import LineFileState, LineFolder
from stream_svc.sources.reader import Claim, Folder, InputKind, ReadOptions, ReadResult

# Work in one poll, about 50 ms each: bytes parsed, and bytes scanned.
POLL_BYTES = 2 << 20
SCAN_BYTES = 8 << 20
# Opening a file costs as much as this many bytes. It is also the smallest chunk.
FILE_COST_BYTES = 8 << 10
# One chunk of every busy file is held at a time, so chunks shrink to keep their sum near this.
ALL_CHUNKS_BYTES = 48 << 20
# Rows that wait for the watermark, at up to 81 bytes each. Beyond this, each rank is taken to be in order.
MAX_HELD_ROWS = 1 << 20
# An activity has a fixed cost, so during a backlog each rank collects this many rows for one.
ROWS_AN_ACTIVITY = 2000
# During a backlog, the folder is looked at only this often.
LOOK_S = 1.0


class LineParsersState(Shape):
    events: EventParserState = msgspec.field(name="event lines")
    msmonitor: MsMonitorParserState = msgspec.field(name="msMonitor")


class LinesReaderState(Shape):
    files: list[LineFileState]
    parsers: LineParsersState


class LinesReader:
    def __init__(self, path: Path, options: ReadOptions, only: Collection[str] | None = None) -> None:
        self._path = display_path(path)
        self._parsers = line_parsers(self._path, options.rank_map, options.node)
        self._folder = LineFolder(path, only, self._parsers)
        self._busy: list[LineFile] = []
        self._looked_s = 0.0
        self._released_ns = 0  # the watermark at the last release
        self._kept_rows = 0  # and the rows that it left held
        self._note: InputNote | None = None

    def poll(self, *, final: bool) -> ReadResult:
        result = ReadResult()
        looked = not self._busy or time.monotonic() - self._looked_s >= LOOK_S
        if looked:
            self._look(result.stats, thorough=final)
        was_busy = bool(self._busy)
        chunk_bytes = self._chunk_bytes()
        if self._scan(chunk_bytes, final):
            self._read(chunk_bytes, result.stats, final)
        self._busy = [file for file in self._busy if file.busy]
        if final and not self._busy and not looked:
            self._look(result.stats, thorough=True)
        if self._busy:
            result.behind_bytes = sum(file.behind_bytes + file.unscanned_bytes for file in self._busy)
            self._release_backlog(result, chunk_bytes)
        elif final:
            self._finish(result)
        elif was_busy or self._held_rows:
            self._release(result, MAX_TIME, (), time.time_ns())
        if (was_busy and not self._busy) or result.finished or (result.activities and not self._note):
            self._describe(result.stats)
        return result

    @property
    def _held_rows(self) -> int:
        return sum(parser.buffer.held_rows for parser in self._parsers)

    def _chunk_bytes(self) -> int:
        if len(self._busy) < 2:
            return POLL_BYTES  # a lone file may hold a thousand ranks, and each costs a little in every chunk
        return min(PIECE_BYTES, max(FILE_COST_BYTES, ALL_CHUNKS_BYTES // len(self._busy)))

    def _look(self, stats: ReadStats, *, thorough: bool) -> None:
        self._folder.look(stats, thorough=thorough)
        self._busy = [file for file in self._folder.files.values() if file.busy]
        self._looked_s = time.monotonic()

    def _scan(self, chunk_bytes: int, final: bool, files: Iterable[LineFile] | None = None) -> bool:
        """Returns whether all have been scanned."""
        budget = SCAN_BYTES
        for file in files or self._busy:
            while file.needs_scan:
                if budget <= 0:
                    return False
                budget -= max(FILE_COST_BYTES, file.scan(chunk_bytes, final=final))
        return True

    def _read(self, chunk_bytes: int, stats: ReadStats, final: bool) -> None:
        queue = [(_urgency(file), index) for index, file in enumerate(self._busy)]
        heapq.heapify(queue)
        budget = POLL_BYTES
        while queue and budget > 0:
            index = heapq.heappop(queue)[1]
            file = self._busy[index]
            budget -= max(FILE_COST_BYTES, self._feed(file, chunk_bytes, stats, final))
            if file.busy:
                if not self._scan(chunk_bytes, final, [file]):
                    return
                heapq.heappush(queue, (_urgency(file), index))

    def _feed(self, file: LineFile, chunk_bytes: int, stats: ReadStats, final: bool) -> int:
        assert file.parser
        chunk = file.read(stats, chunk_bytes, final=final)
        if chunk.restarted:
            file.parser.forget(file.source)
        if chunk.text:
            file.parser.feed(
                file.source, chunk.text, stats, first_line=chunk.first_line, written_ns=file.written_ns
            )
        return len(chunk.text) or chunk_bytes * bool(chunk.behind_bytes)

    def _release_backlog(self, result: ReadResult, chunk_bytes: int) -> None:
        held = self._held_rows
        if held > MAX_HELD_ROWS:
            if chunk_bytes > FILE_COST_BYTES:
                message = (
                    "over a million lines stand before earlier ones, so steps may lack some; sort by time"
                )
                result.stats.notices.append(Notice(self._path, "out_of_order", message))
            self._release(result, MAX_TIME - 1, (), None)
        elif not any(file.needs_scan for file in self._busy):
            watermark = min(MAX_TIME - 1, *(file.earliest_ns for file in self._busy))
            result.position_ns = watermark if watermark < MAX_TIME - 1 else None
            attempts = sum(len(parser.buffer.attempts) for parser in self._parsers)
            enough = min(ROWS_AN_ACTIVITY * attempts, MAX_HELD_ROWS // 4)
            if watermark != self._released_ns and held - self._kept_rows >= enough:
                self._release(result, watermark, [file.source for file in self._busy], time.time_ns())

    def _release(
        self, result: ReadResult, watermark_ns: int, busy: Collection[str], now_ns: int | None
    ) -> None:
        for parser in self._parsers:
            reading = parser.release(watermark_ns=watermark_ns, busy=busy, now_ns=now_ns)
            result.activities += reading.activities
            result.groups += reading.groups
            result.stats.add(reading.stats)
        self._released_ns, self._kept_rows = watermark_ns, self._held_rows

    def _finish(self, result: ReadResult) -> None:
        for file in self._folder.files.values():
            if file.parser and file.tail.is_unfinished:
                self._feed(file, PIECE_BYTES, result.stats, final=True)
        self._folder.explain_unread(result.stats)
        for parser in self._parsers:
            parser.end()
        self._release(result, MAX_TIME, (), None)
        result.finished = True

    def _describe(self, stats: ReadStats) -> None:
        files = [file for file in self._folder.files.values() if file.parser]
        parsers = [parser for parser in self._parsers if any(file.parser is parser for file in files)]
        if not parsers:
            return
        ranks = {each.info.rank for parser in parsers for each in parser.buffer.attempts.values()} - {None}
        detail = f"{_counted(len(ranks), 'rank')} in {_counted(len(files), 'file')}"
        skipped = [
            f"{count} of kind {kind}" for parser in parsers for kind, count in parser.skipped_kinds.items()
        ]
        if skipped:
            detail += "; lines skipped: " + ", ".join(skipped)
        note = InputNote(self._path, " and ".join(parser.name for parser in parsers), "read", detail)
        if note != self._note:
            self._note = note
            stats.inputs.append(note)

    def save(self) -> LinesReaderState:
        events, msmonitor = self._parsers
        return LinesReaderState(self._folder.save(), LineParsersState(events.save(), msmonitor.save()))

    def load(self, state: LinesReaderState) -> None:
        events, msmonitor = self._parsers
        self._folder.load(state.files)
        events.load(state.parsers.events)
        msmonitor.load(state.parsers.msmonitor)


def _urgency(file: LineFile) -> int:
    """Lines without a time go first: they describe ranks and groups."""
    return -1 if file.earliest_ns == MAX_TIME else file.earliest_ns


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _claim(folder: Folder) -> Iterable[Claim]:
    def holds_lines(name: str) -> bool:
        return recognise(folder.path / name, ReadStats())[0] is not None

    candidates = [name for name in folder.files if not folder.whole or TEXT_NAME.search(name)]
    named = [name for name in candidates if LINES_NAME.search(name)]
    others = [name for name in candidates if not LINES_NAME.search(name) and holds_lines(name)]
    if others or any(map(holds_lines, named)):
        yield Claim(
            path=folder.path,
            open=lambda options: LinesReader(folder.path, options, folder.named),
            covers=(*named, *others),
        )


KIND = InputKind(name="lines", priority=30, claim=_claim)
