"""Follows a file of lines, plain or gzipped, and hands over whole lines.

No file stays open between reads. A file is the same one for as long as its first bytes and the bytes
just before the offset are, so a longer copy put in its place is read on, and any other from its start.
"""

import codecs
import copy
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from stream_svc.formats.text import without_byte_order_mark
from stream_svc.model.read_stats import Notice, ReadStats
from stream_svc.model.state import Shape
from stream_svc.sources.files.content import BOMB_MESSAGE, GZIP_MAGIC, GZIP_WBITS, cause_of, is_bomb
from stream_svc.sources.files.listing import Stamp, as_stamp
from stream_svc.sources.files.names import display_path

# Twice a line that lists every rank of the largest job.
MAX_LINE_BYTES = 4 << 20
# A few thousand lines: enough to spread the cost of a read, and parsed in milliseconds.
PIECE_BYTES = 512 << 10

# A line takes as long as so many bytes, however short it is, and counts so towards the limit of unpacking.
LINE_COST_BYTES = 64

_MARK_BYTES = 128  # reaches a line's timestamps, which tell two files apart
_LF = ord("\n")  # NumPy counts these several times faster than `bytes.count`
_BOM_BYTES = 4  # of the longest byte order mark


@dataclass(frozen=True)
class TailChunk:
    text: bytes = b""  # whole lines, separated by LF. UTF-8 after a BOM; otherwise as in the file
    first_line: int = 1  # the number of the first of them in the file
    behind_bytes: int = 0  # above 0, read again at once
    restarted: bool = False  # the file was cut short or replaced, and this is the start of the new one


class TailPlace(Shape):
    """How far a file has been read."""

    offset: int = 0  # in the file
    head: bytes = b""  # the first bytes of the file
    mark: bytes = b""  # the bytes before `offset`
    position: int = 0  # unpacked bytes taken
    member_offset: int = 0  # where the current gzip member begins, in the file
    member_position: int = 0  # and in the unpacked bytes
    encoding: str | None = None
    undecoded: bytes = b""  # the beginning of a character
    partial: bytes = b""  # a line whose end has not come
    overlong: bool = False  # the rest of the current line is being dropped
    line: int = 1
    damaged: bool = False


class TailState(Shape):
    place: TailPlace
    inode: int | None
    drained: Stamp | None


class LineTail:
    def __init__(
        self, path: Path, inode: int | None = None, *, is_whole: Callable[[bytes], bool] | None = None
    ) -> None:
        """`inode` is for `follow_rotation`. `is_whole` tells that a last line needs no newline."""
        self.path, self.inode = path, inode
        self._is_whole = is_whole
        self._start(TailPlace())

    def _start(self, place: TailPlace) -> None:
        self._place = place
        self._inflater: zlib._Decompress | None = None
        self._unpacked = place.position  # lower while unpacking anew what was taken before
        self._unpacked_lines = 0  # but for empty ones
        self._drained: Stamp | None = None  # of the file, when it had no more to give

    @property
    def position(self) -> int:
        """Unpacked bytes taken so far."""
        return self._place.position

    @property
    def is_unfinished(self) -> bool:
        """It stands within a line or a gzip member, which only a `final` read gives up on."""
        return bool(self._place.partial or self._place.undecoded or self._inflater)

    def may_have_more(self, stamp: Stamp) -> bool:
        """Whether a read may give something, now that the file has this stamp."""
        return stamp != self._drained

    def read(self, stats: ReadStats, *, final: bool = False, max_bytes: int = PIECE_BYTES) -> TailChunk:
        """The next lines. With `final`, a last line needs no newline. Trouble goes into the stats."""
        data, behind, restarted = b"", 0, False
        try:
            stamp = as_stamp(self.path.stat())
            if stamp != self._drained:
                self._drained = stamp
                with open(self.path, "rb", buffering=_MARK_BYTES) as file:
                    restarted = self._restart_if_replaced(file, stats)
                    data, behind = self._take(file, stamp.size, max_bytes, stats)
                self._drained = None if behind else stamp
        except FileNotFoundError:
            self._drained = None
        except OSError as error:
            self._drained = self._drained if final else None  # else it is tried again
            stats.reject(display_path(self.path), "unreadable", cause_of(error))
        last = final and not behind
        if last and self._inflater is not None and not self._place.damaged:
            self._give_up(stats, "cut_file", "the gzip data ends early; the lines before the cut were read")
        text = self._whole_lines(self._to_utf8(data, last), last, not behind, stats)
        first_line = self._place.line
        self._place.line += int(np.count_nonzero(np.frombuffer(text, np.uint8) == _LF))
        return TailChunk(text, first_line, behind, restarted)

    def fork(self) -> "LineTail":
        """A tail at the same place, with which to look ahead."""
        other = copy.copy(self)
        other._place = copy.copy(self._place)
        other._inflater = self._inflater.copy() if self._inflater else None
        return other

    def is_in(self, path: Path) -> bool:
        """Whether the file there holds what was read, as it does after a rename."""
        if not self._place.head:  # nothing to compare yet, but rotation changes only the end of a name
            return path.name.partition(".")[0] == self.path.name.partition(".")[0]
        try:
            with path.open("rb") as file:
                return self._matches(file)
        except OSError:
            return False

    def continue_in(self, packed: Path) -> None:
        """Go on in a gzipped copy of the file, past what was read."""
        self.path = packed
        self._start(
            msgspec.structs.replace(
                self._place, offset=0, head=b"", mark=b"", member_offset=0, member_position=0
            )
        )
        self._unpacked = 0

    def save(self) -> TailState:
        return TailState(copy.copy(self._place), self.inode, None if self._inflater else self._drained)

    def load(self, state: TailState) -> None:
        place = state.place
        self._start(place)
        self.inode, self._drained = state.inode, state.drained
        if place.head.startswith(GZIP_MAGIC) or not place.head:
            # zlib cannot save its window, so the current member is unpacked again.
            if place.offset != place.member_offset:
                place.offset, place.mark = place.member_offset, b""
            self._unpacked = place.member_position

    def _restart_if_replaced(self, file: BinaryIO, stats: ReadStats) -> bool:
        replaced = not self._matches(file)
        if replaced:
            message = "was cut short or replaced, and is read again from its start"
            stats.notices.append(Notice(display_path(self.path), "file_replaced", message))
            self._start(TailPlace())
        file.seek(0)
        self._place.head = file.read(_MARK_BYTES)
        return replaced

    def _matches(self, file: BinaryIO) -> bool:
        place = self._place
        head = file.read(len(place.head))
        file.seek(place.offset - len(place.mark))
        return head == place.head and file.read(len(place.mark)) == place.mark

    def _take(self, file: BinaryIO, size: int, max_bytes: int, stats: ReadStats) -> tuple[bytes, int]:
        """The next unpacked bytes, and how many of the file's are left."""
        place = self._place
        if place.damaged or place.head == GZIP_MAGIC[:1]:
            return b"", 0
        file.seek(place.offset)
        raw = file.read(max_bytes)
        if place.head.startswith(GZIP_MAGIC):
            data = self._inflate(raw, max_bytes, stats)
        else:
            data = raw
            self._advance(raw)
            place.position += len(raw)
        if place.damaged:
            return data, 0
        # zlib may hold output back although it has taken all input.
        held_back = self._inflater is not None and (len(data) == max_bytes or self._unpacked < place.position)
        return data, max(size - place.offset, int(held_back and bool(raw or data)))

    def _advance(self, raw: bytes) -> None:
        self._place.offset += len(raw)
        self._place.mark = (self._place.mark + raw[-_MARK_BYTES:])[-_MARK_BYTES:]

    def _inflate(self, raw: bytes, room: int, stats: ReadStats) -> bytes:
        place, parts, begin = self._place, [], self._unpacked
        while room and (raw or self._inflater):
            if self._inflater is None:
                member = raw.lstrip(b"\0")  # archivers pad with zeros
                self._advance(raw[: len(raw) - len(member)])
                if not (raw := member):
                    break
                self._inflater = zlib.decompressobj(GZIP_WBITS)
            inflater, before = self._inflater, self._inflater.copy()
            try:
                parts.append(inflater.decompress(raw, room))
            except zlib.error as error:
                parts.append(_salvage(before, raw, room))
                self._unpacked += len(parts[-1])
                self._give_up(stats, "damaged_file", f"{cause_of(error)}; the rest is lost")
                break
            rest = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            self._advance(raw[: len(raw) - len(rest)])
            raw, room = rest, room - len(parts[-1])
            self._unpacked += len(parts[-1])
            if not inflater.eof:
                break
            self._inflater = None
            place.member_offset, place.member_position = place.offset, self._unpacked
        data = b"".join(parts)[place.position - begin :]
        place.position = max(place.position, self._unpacked)
        self._unpacked_lines += data.count(b"\n") - 2 * data.count(b"\n\n")
        if is_bomb(place.offset, max(self._unpacked, self._unpacked_lines * LINE_COST_BYTES)):
            self._give_up(stats, "too_large", BOMB_MESSAGE)
        return data

    def _give_up(self, stats: ReadStats, reason: str, message: str) -> None:
        stats.reject(display_path(self.path), reason, message)
        self._place.damaged = True
        self._inflater = None

    def _to_utf8(self, data: bytes, last: bool) -> bytes:
        place = self._place
        data, place.undecoded = place.undecoded + data, b""
        if place.encoding is None:
            if len(data) < _BOM_BYTES and not (last and data):
                place.undecoded = data
                return b""
            data, place.encoding = without_byte_order_mark(data)
        if place.encoding == "utf-8":
            return data
        decoder = codecs.getincrementaldecoder(place.encoding)("replace")
        text = decoder.decode(data, last)
        place.undecoded = decoder.getstate()[0]
        return text.encode()

    def _whole_lines(self, data: bytes, last: bool, at_end: bool, stats: ReadStats) -> bytes:
        place = self._place
        data = place.partial + data
        if b"\r" in data:  # a last CR may be half of a CRLF
            data = data.replace(b"\r\n", b"\n")
            data = data[:-1].replace(b"\r", b"\n") + data[-1:]
        first_end = data.find(b"\n")
        first_length = len(data) if first_end < 0 else first_end
        if place.overlong or first_length > MAX_LINE_BYTES:
            if not place.overlong:
                message = f"line {place.line} is longer than {MAX_LINE_BYTES >> 20} MiB"
                stats.reject(display_path(self.path), "line_too_long", message)
            place.overlong = first_end < 0
            data = data[first_length:]
        end = data.rfind(b"\n") + 1
        if last or (at_end and end < len(data) and self._is_whole and self._is_whole(data[end:])):
            end = len(data.removesuffix(b"\r"))
        place.partial = b"" if last else data[end:]
        return data[:end]


def _salvage(inflater: "zlib._Decompress", raw: bytes, room: int) -> bytes:
    """What unpacks before the damage. zlib drops all the output of a call that fails."""
    data, stride = bytearray(), 64
    for start in range(0, len(raw), stride):
        try:
            data += inflater.decompress(raw[start : start + stride], room)
        except zlib.error:
            break
    return bytes(data)
