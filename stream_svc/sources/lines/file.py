"""One file of lines in a folder: what it holds, and how early the unread part of it reaches."""

import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from stream_svc.formats.lines.formats import format_of_line
from stream_svc.formats.lines.parser import LineParser
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.read_stats import ReadStats
from stream_svc.sources.files.names import display_path
from stream_svc.sources.files.tail import MAX_LINE_BYTES, LineTail, TailChunk

# Unpacked bytes of a file within which lines may come in any order.
LOOKAHEAD_BYTES = 128 << 20
# A known line must lie within this many bytes of the start, unless the name says that it holds such lines.
HEAD_BYTES = 32 << 10

_ROTATED = r"([.-][\d.-]+)?(\.gz)?$"
LINES_NAME = re.compile(r"\.(jsonl|ndjson)" + _ROTATED, re.IGNORECASE)
TEXT_NAME = re.compile(r"(\.(jsonl|ndjson|json|log|txt|out)|^[^.]*event[^.]*)" + _ROTATED, re.IGNORECASE)


def recognise(path: Path, stats: ReadStats) -> tuple[type[LineParser] | None, bool]:
    """The format by the first known line, and whether more data could change the answer."""
    limit = MAX_LINE_BYTES if LINES_NAME.search(path.name) else HEAD_BYTES
    tail = LineTail(path)
    for _ in range(limit // HEAD_BYTES):
        piece = tail.read(stats, final=True, max_bytes=HEAD_BYTES)
        for line in piece.text.split(b"\n"):
            if found := format_of_line(line):
                return found, False
        if not piece.behind_bytes:
            return None, True
    return None, False


@dataclass(eq=False)
class LineFile:
    """A second tail runs ahead of the first, and notes the earliest time in each piece."""

    tail: LineTail
    inode: int
    parser: LineParser | None = None
    foreign: bool = False  # for good: it holds something else
    written_ns: int = 0
    size: int = 0
    sniffed_size: int = -1
    behind_bytes: int = 0
    unsurveyed_bytes: int = 0
    floor_ns: int = MAX_TIME  # no unread line starts earlier
    _ahead: LineTail | None = None
    _surveyed: bool = True
    _pieces: deque[tuple[int, int]] = field(default_factory=deque)  # unread: where each ends, its earliest

    @property
    def source(self) -> str:
        return display_path(self.tail.path)

    @property
    def busy(self) -> bool:
        return self._ahead is not None

    @property
    def needs_survey(self) -> bool:
        ahead = self._ahead
        return bool(ahead and not self._surveyed and ahead.position - self.tail.position < LOOKAHEAD_BYTES)

    def look_for_news(self) -> None:
        if (self._ahead or self.tail).has_news():
            self._ahead, self._surveyed = self._ahead or self.tail.fork(), False
            self.behind_bytes = self.behind_bytes or max(1, self.size - self.tail.position)

    def survey(self, max_bytes: int, *, final: bool) -> int:
        """Look one piece further ahead. Returns the bytes looked at."""
        assert self._ahead and self.parser
        piece = self._ahead.read(ReadStats(), final=final, max_bytes=max_bytes)
        earliest = self.parser.earliest_start(piece.text)
        self._pieces.append((self._ahead.position, earliest))
        self.floor_ns = min(self.floor_ns, earliest)
        self._surveyed, self.unsurveyed_bytes = not piece.behind_bytes, piece.behind_bytes
        return len(piece.text) or max_bytes * bool(piece.behind_bytes)

    def read(self, stats: ReadStats, max_bytes: int, *, final: bool) -> TailChunk:
        piece = self.tail.read(stats, final=final, max_bytes=max_bytes)
        self.behind_bytes = piece.behind_bytes
        while self._pieces and self._pieces[0][0] <= self.tail.position:
            self._pieces.popleft()
        self.floor_ns = min((earliest for _, earliest in self._pieces), default=MAX_TIME)
        if piece.restarted or not piece.behind_bytes or not self._pieces:
            self.drop_survey()
            if piece.behind_bytes:
                self.look_for_news()
        return piece

    def drop_survey(self) -> None:
        self._ahead, self._surveyed, self.floor_ns = None, True, MAX_TIME
        self.unsurveyed_bytes = 0
        self._pieces.clear()
