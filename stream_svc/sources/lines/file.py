"""One file of lines in a folder: what it holds, and how early the unread part of it reaches."""

from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from stream_svc.formats.lines.formats import format_of_line
from stream_svc.formats.lines.parser import LineParser
from stream_svc.formats.text import numbered_lines, why_not_text
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.read_stats import ReadStats
from stream_svc.sources.files.listing import Stamp, stamp_of
from stream_svc.sources.files.names import LINES_NAME, display_path
from stream_svc.sources.files.tail import MAX_LINE_BYTES, LineTail, TailChunk

# Unpacked bytes of a file within which lines may come in any order.
LOOKAHEAD_BYTES = 128 << 20
# A known line must lie within this many bytes of the start, unless the name says that it holds such lines.
HEAD_BYTES = 32 << 10
# It is nearly always the first.
GLANCE_BYTES = 2 << 10


def recognise(path: Path, stats: ReadStats) -> tuple[type[LineParser] | None, bool]:
    """The format by the first known line, and whether more data could change the answer."""
    limit = MAX_LINE_BYTES if LINES_NAME.search(path.name) else HEAD_BYTES
    tail = LineTail(path)
    for size in (GLANCE_BYTES, HEAD_BYTES - GLANCE_BYTES, *[HEAD_BYTES] * (limit // HEAD_BYTES - 1)):
        chunk = tail.read(stats, final=True, max_bytes=size)
        if chunk.first_line == 1 and (cause := why_not_text(chunk.text)):
            stats.reject(display_path(path), "bad_file", cause)
            break
        for _, line in numbered_lines(chunk.text, 1):
            if found := format_of_line(line):
                return found, False
        if not chunk.behind_bytes:
            return None, True
    return None, False


@dataclass(eq=False)
class LineFile:
    """A second tail runs ahead of the one that is parsed, and notes the earliest time in each chunk."""

    tail: LineTail
    parser: LineParser | None = None
    is_foreign: bool = False  # it holds something else, and is not looked at again
    written_ns: int = 0
    size: int = 0
    recognised_size: int = -1  # its size when its format was last looked for
    behind_bytes: int = 0
    unscanned_bytes: int = 0  # that the second tail has yet to reach
    earliest_ns: int = MAX_TIME  # no unread line starts earlier
    _ahead: LineTail | None = None
    _scanned: bool = True
    _chunks: deque[tuple[int, int]] = field(default_factory=deque)  # unread: where each ends, its earliest

    @property
    def source(self) -> str:
        return display_path(self.tail.path)

    @property
    def busy(self) -> bool:
        return self._ahead is not None

    @property
    def needs_scan(self) -> bool:
        ahead = self._ahead
        return bool(ahead and not self._scanned and ahead.position - self.tail.position < LOOKAHEAD_BYTES)

    def notice_growth(self, stamp: Stamp | None) -> None:
        """Become busy if the file may have unread lines."""
        if stamp and (self._ahead or self.tail).may_have_more(stamp):
            self._ahead, self._scanned = self._ahead or self.tail.fork(), False
            self.behind_bytes = self.behind_bytes or max(1, self.size - self.tail.position)

    def scan(self, max_bytes: int, *, final: bool) -> int:
        """Look one chunk further ahead. Returns the bytes looked at."""
        assert self._ahead and self.parser
        chunk = self._ahead.read(ReadStats(), final=final, max_bytes=max_bytes)
        earliest = self.parser.earliest_start(chunk.text)
        self._chunks.append((self._ahead.position, earliest))
        self.earliest_ns = min(self.earliest_ns, earliest)
        self._scanned, self.unscanned_bytes = not chunk.behind_bytes, chunk.behind_bytes
        return len(chunk.text) or max_bytes * bool(chunk.behind_bytes)

    def read(self, stats: ReadStats, max_bytes: int, *, final: bool) -> TailChunk:
        chunk = self.tail.read(stats, final=final, max_bytes=max_bytes)
        self.behind_bytes = chunk.behind_bytes
        while self._chunks and self._chunks[0][0] <= self.tail.position:
            self._chunks.popleft()
        self.earliest_ns = min((earliest for _, earliest in self._chunks), default=MAX_TIME)
        if chunk.restarted or not chunk.behind_bytes or not self._chunks:
            self.drop_scan()
            if chunk.behind_bytes:
                self.notice_growth(stamp_of(self.tail.path))
        return chunk

    def drop_scan(self) -> None:
        self._ahead, self._scanned, self.earliest_ns = None, True, MAX_TIME
        self.unscanned_bytes = 0
        self._chunks.clear()
