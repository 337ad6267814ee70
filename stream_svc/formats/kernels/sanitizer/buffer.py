"""Reads a whole buffer, or its packets, from front to back without holding it: one can be 24 GiB."""

import struct
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from stream_svc.formats.kernels.sanitizer import layout
from stream_svc.formats.kernels.sanitizer.layout import (
    BLOCK_HEAD_BYTES,
    GLOBAL_HEAD_BYTES,
    THREAD_HEAD_BYTES,
    GlobalHead,
)
from stream_svc.formats.kernels.sanitizer.records import Record, read_record
from stream_svc.kernels.online import Region
from stream_svc.model.errors import InputError

# The reason of an error when the data ends early: it was cut, or is still being written.
CUT_SHORT = "cut_file"
RECORD_PACKET = 1001
_PACKET_HEAD = struct.Struct("<IQ")
# One read while passing over unused bytes. Reading, unlike seeking, notices where a file ends.
_SKIP_BYTES = 2**20


class ByteStream(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Counters(NamedTuple):
    seen: int
    written: int
    seen_bytes: int
    written_bytes: int


class Slot(NamedTuple):
    """The records and threads that follow belong to it."""

    head: GlobalHead
    number: int
    start: int
    counters: Counters
    fields: dict[str, int]  # the rest of the block head
    regions: list[Region]  # empty in a packet


class Thread(NamedTuple):
    """A SIMT thread that has records, which follow."""

    number: int
    counters: Counters


class Damage(NamedTuple):
    """The rest of the current slot or thread cannot be read. Those after it can."""

    message: str


class Passed(NamedTuple):
    """A stretch of unused bytes has gone by, so that a caller can pause in a large, empty buffer."""


Part = Slot | Thread | Record | Damage | Passed


def is_buffer(head: bytes) -> bool:
    """Whether these first bytes are those of a buffer or of its packets."""
    if _is_packet(head):
        head = head[_PACKET_HEAD.size :]
    # The last byte of the cache size is 0, which tells a buffer from a text that starts with ZZZZZZZZ.
    return head.startswith(layout.SECURITY_VALUE) and head[11:12] == b"\0"


def read_parts(stream: ByteStream) -> Iterator[Part]:
    """Raises InputError where nothing more can be read, having yielded all before it."""
    cursor = _Cursor(stream)
    first = cursor.take(_PACKET_HEAD.size)
    yield from _packets(cursor, first) if _is_packet(first) else _slots(cursor, first)


def read_regions(table: bytes | bytearray, count: int) -> list[Region]:
    count = min(count, len(table) // layout.REGION_BYTES)
    return [Region(**layout.REGION.read(table, index * layout.REGION_BYTES)) for index in range(count)]


class _Cursor:
    def __init__(self, stream: ByteStream) -> None:
        self._stream, self.position = stream, 0

    def take(self, size: int, *, may_end: bool = False) -> bytes:
        data = self._stream.read(size)
        self.position += len(data)
        if len(data) < size and (data or not may_end):
            raise InputError(f"the buffer is cut short at byte {self.position}", CUT_SHORT)
        return data

    def skip_to(self, position: int) -> Iterator[Passed]:
        while self.position < position:
            if len(self.take(min(position - self.position, _SKIP_BYTES))) == _SKIP_BYTES:
                yield Passed()


def _is_packet(head: bytes) -> bool:
    return int.from_bytes(head[:4], "little") == RECORD_PACKET


def _slots(cursor: _Cursor, first: bytes) -> Iterator[Part]:
    global_head = first + cursor.take(GLOBAL_HEAD_BYTES - len(first))
    block_head = cursor.take(BLOCK_HEAD_BYTES)
    head = layout.read_global_head(global_head, block_head)
    for number in range(head.slots):
        start = head.slot_start(number)
        if number:
            block_head = cursor.take(BLOCK_HEAD_BYTES)
        slot = _slot(head, number, start, block_head, cursor.take(head.head_bytes - BLOCK_HEAD_BYTES))
        has_threads = head.simt and head.is_target(number)
        yield slot
        room = head.simt_offset - head.head_bytes if has_threads else head.area_bytes(number)
        yield from _records(cursor, slot.counters, room)
        if has_threads:
            yield from _threads(cursor, head, start + head.simt_offset)
        yield from cursor.skip_to(head.slot_start(number + 1))


def _packets(cursor: _Cursor, packet_head: bytes) -> Iterator[Part]:
    """Each packet is one slot, with the global head again. Several launches may follow each other."""
    number = 0
    while packet_head:
        kind, length = _PACKET_HEAD.unpack(packet_head)
        if kind != RECORD_PACKET or length < GLOBAL_HEAD_BYTES + BLOCK_HEAD_BYTES:
            raise InputError(
                f"the packet of type {kind} and {length} bytes before byte {cursor.position} is no slot"
            )
        start, end = cursor.position, cursor.position + length
        global_head, block_head = cursor.take(GLOBAL_HEAD_BYTES), cursor.take(BLOCK_HEAD_BYTES)
        head = layout.read_global_head(global_head, block_head)
        slot = _slot(head, number, start, block_head, b"")
        yield slot
        threads_at = cursor.position + slot.counters.written_bytes
        yield from _records(cursor, slot.counters, min(end - cursor.position, head.area_bytes(number)))
        if head.simt and head.is_target(number):
            if threads_at + head.thread_offset(layout.THREADS) - head.simt_offset <= end:
                yield from _threads(cursor, head, threads_at)
            else:
                yield Damage("its packet is too short for the thread areas")
        yield from cursor.skip_to(end)
        number = (number + 1) % head.slots
        packet_head = cursor.take(_PACKET_HEAD.size, may_end=number == 0)


def _slot(head: GlobalHead, number: int, start: int, block_head: bytes, table: bytes) -> Slot:
    fields = layout.BLOCK_HEAD.read(block_head)
    counters = Counters(**layout.COUNTERS.read(block_head))
    return Slot(head, number, start, counters, fields, read_regions(table, fields["regions"]))


def _threads(cursor: _Cursor, head: GlobalHead, start: int) -> Iterator[Part]:
    for number in range(layout.THREADS):
        yield from cursor.skip_to(start + head.thread_offset(number) - head.simt_offset)
        counters = Counters(**layout.COUNTERS.read(cursor.take(THREAD_HEAD_BYTES)))
        if any(counters):
            yield Thread(number, counters)
            yield from _records(cursor, counters, head.simt_size)


def _records(cursor: _Cursor, counters: Counters, room: int) -> Iterator[Part]:
    end = cursor.position + min(counters.written_bytes, room)

    def take(size: int) -> bytes:
        if cursor.position + size > end:
            raise InputError("a record runs past the written bytes")
        return cursor.take(size)

    count, problem = 0, ""
    try:
        while count < counters.written and cursor.position < end:
            yield read_record(take)
            count += 1
    except InputError as error:
        if error.reason == CUT_SHORT:
            raise
        problem = str(error)
    if counters.written_bytes > room:
        problem = f"it claims {counters.written_bytes} written bytes and has room for {room}"
    elif not problem and (count, cursor.position) != (counters.written, end):
        problem = (
            f"its records are not the {counters.written} in {counters.written_bytes} bytes that it claims"
        )
    elif counters.seen < counters.written:
        problem = "it claims more records written than seen"
    if problem:
        yield Damage(f"{problem}; {count} records before that were read")
