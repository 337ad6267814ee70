"""Cuts a stream of bytes into records, wherever the pieces happen to end."""

from collections.abc import Callable

import numpy as np

from stream_svc.formats.capture.records import Records, field, no_records
from stream_svc.formats.capture.streams import Framing
from stream_svc.model.columns import Mask
from stream_svc.model.state import Shape

# Records in a row that must show the magic before a boundary found by search is believed.
PROOF_RECORDS = 4
_PEEKED_RECORDS = 8

# Gives so many bytes of a stream, from a distance past those that were taken.
Peek = Callable[[int, int], bytes]


class FramerState(Shape):
    carry: bytes = b""  # the beginning of a record
    aligned: bool = False  # a record's boundary has been found: aging may have cut the front of the stream


class Framer:
    def __init__(self, framing: Framing, state: FramerState | None = None) -> None:
        self._framing, self.state = framing, state or FramerState()

    def cut(self, data: bytes, *, last: bool = False) -> tuple[Records, Mask, int]:
        """The whole records, which of them have the magic, and how many bytes fitted no record.

        With `last`, what follows does not continue these bytes.
        """
        size, offset, magic = self._framing
        data = self.state.carry + data
        start = 0 if self.state.aligned else self._first_boundary(data, last)
        if start is None:
            self.state.carry = data
            return no_records(size), np.empty(0, bool), 0
        count = (len(data) - start) // size
        records = np.frombuffer(data, np.uint8, count * size, start).reshape(count, size)
        rest = data[start + count * size :]
        self.state.carry, self.state.aligned = (b"", False) if last else (rest, True)
        return records, field(records, offset, "u2").copy() == magic, start + (len(rest) if last else 0)

    def whole_bytes(self, count: int) -> int:
        """The next `count` bytes, less a last record that is cut, if that leaves any. It spares a copy."""
        cut = (len(self.state.carry) + count) % self._framing.size
        return count - cut if cut < count else count

    def last_records(self, count: int, peek: Peek) -> Records:
        """The last few whole ones in the next `count` bytes, which are not taken."""
        size, end = self._framing.size, self.whole_bytes(count)
        start = end - _PEEKED_RECORDS * size
        data = peek(start, end - start) if start >= 0 else b""
        return np.frombuffer(data, np.uint8, len(data) // size * size).reshape(-1, size)

    def _first_boundary(self, data: bytes, last: bool) -> int | None:
        """None while more bytes are needed to tell."""
        size, offset, magic = self._framing
        mark = magic.to_bytes(2, "little")
        if data.startswith(mark, offset):
            return 0
        if len(data) < (PROOF_RECORDS + 1) * size and not last:
            return None
        for start in range(1, size):
            starts = range(start, len(data) - size + 1, size)[:PROOF_RECORDS]
            if starts and all(data.startswith(mark, at + offset) for at in starts):
                return start
        return 0
