"""Reads columns of integers straight from the pages of an SQLite file.

The `sqlite3` module makes a Python object of every value, which would be most of the cost of a profile.
This handles only the plain case, by the published file format. For anything else, damage included, it
raises `UnusualTableError`, and the caller asks SQLite.
"""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from stream_svc.model.columns import UNKNOWN, Ints, run_lengths, run_starts

# Bytes of pages decoded at a time: few enough to stay in the processor's cache.
BATCH_BYTES = 1 << 20

_INTERIOR, _LEAF = 0x05, 0x0D
_MAX_DEPTH = 20  # SQLite's own limit
_PAGE_OVERHEAD = 35  # a record that leaves less than this of its page spills into others

# By serial type. Those from 128 up take a second byte.
_TYPES = np.arange(256)
_SIZE = np.concatenate([[0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0], (_TYPES[12:] - 12) // 2])
_IS_INTEGER = np.isin(_TYPES, (0, 1, 2, 3, 4, 5, 6, 8, 9))
_CONSTANT = np.select([_TYPES == 0, _TYPES == 9], [UNKNOWN, 1])  # NULL, 0 and 1 take no bytes
_SHIFT = np.clip(64 - 8 * _SIZE, 0, 56)


class UnusualTableError(Exception):
    pass


class _Pages:
    def __init__(self, file: BinaryIO, numbers: Ints, page_bytes: int, expected_kind: int) -> None:
        pieces = []
        # Pages mostly follow each other in the file.
        firsts = run_starts(numbers - np.arange(len(numbers)))
        for number, count in zip(
            numbers[firsts].tolist(), run_lengths(firsts, len(numbers)).tolist(), strict=True
        ):
            file.seek((number - 1) * page_bytes)
            pieces.append(file.read(count * page_bytes))
        data = b"".join([*pieces, bytes(8)])
        _require(len(data) == len(numbers) * page_bytes + 8)
        self.bytes = np.frombuffer(data, np.uint8)
        self._words: NDArray[np.int64] = np.ndarray(len(data) - 7, ">i8", data, strides=(1,))
        self.starts = np.arange(len(numbers)) * page_bytes
        _require((self.bytes[self.starts] == expected_kind).all())
        self.counts = self.unsigned(self.starts + 3, 2)
        _require((self.counts * 4 < page_bytes).all())
        page_of_cell = np.repeat(self.starts, self.counts)
        place_in_page = np.arange(len(page_of_cell)) - np.repeat(
            self.counts.cumsum() - self.counts, self.counts
        )
        header_bytes = 8 if expected_kind == _LEAF else 12
        offsets = self.unsigned(page_of_cell + header_bytes + 2 * place_in_page, 2)
        _require(((offsets >= header_bytes) & (offsets < page_bytes)).all())
        self.cells = page_of_cell + offsets

    def words(self, offsets: Ints) -> Ints:
        return self._words[offsets].astype(np.int64)

    def unsigned(self, offsets: Ints, size: int) -> Ints:
        return self.words(offsets) >> 64 - 8 * size & (1 << 8 * size) - 1

    def varints(self, offsets: Ints) -> tuple[Ints, Ints]:
        """The values, and the offsets that follow them."""
        byte = self.bytes.take(offsets)
        values, goes_on, offsets = (byte & 0x7F).astype(np.int64), byte > 0x7F, offsets + 1
        for _ in range(8):
            if not goes_on.any():
                return values, offsets
            byte = self.bytes.take(offsets)
            values = np.where(goes_on, values << 7 | byte & 0x7F, values)
            offsets = offsets + goes_on
            goes_on &= byte > 0x7F
        raise UnusualTableError


def integer_batches(
    file: BinaryIO, root_page: int, columns: Sequence[int], rowid_column: int | None
) -> Iterator[list[Ints]]:
    """The columns with these numbers, in the order of the rowid. NULL reads as `UNKNOWN`."""
    file.seek(16)
    header = file.read(5)
    page_bytes = int.from_bytes(header[:2], "big")
    _require(len(header) == 5 and page_bytes >= 512 and header[4] == 0)
    try:
        leaves = _leaves(file, root_page, page_bytes)
        step = BATCH_BYTES // page_bytes
        for first in range(0, len(leaves), step):
            pages = _Pages(file, leaves[first : first + step], page_bytes, _LEAF)
            yield _decode(pages, page_bytes, columns, rowid_column)
    except IndexError:
        raise UnusualTableError from None


def _leaves(file: BinaryIO, root_page: int, page_bytes: int) -> Ints:
    page_count = file.seek(0, 2) // page_bytes
    level = np.array([root_page])
    for _ in range(_MAX_DEPTH):
        _require(level.min() > 1 and level.max() <= page_count and len(set(level.tolist())) == len(level))
        file.seek((int(level[0]) - 1) * page_bytes)
        if file.read(1) == bytes([_LEAF]):
            return level
        _require(len(level) * 8 <= page_count + 8)  # an interior page has dozens of children
        pages = _Pages(file, level, page_bytes, _INTERIOR)
        rightmost = pages.unsigned(pages.starts + 8, 4)
        level = np.insert(pages.unsigned(pages.cells, 4), pages.counts.cumsum(), rightmost)
    raise UnusualTableError


def _decode(pages: _Pages, page_bytes: int, columns: Sequence[int], rowid_column: int | None) -> list[Ints]:
    record_bytes, after = pages.varints(pages.cells)
    rowids, records = pages.varints(after)
    header_bytes = pages.bytes.take(records)
    is_plain = (header_bytes > max(columns) + 1) & (header_bytes < 0x80)
    _require((is_plain & (record_bytes <= page_bytes - _PAGE_OVERHEAD)).all())
    offsets, found = records + header_bytes, {}
    for column in range(max(columns) + 1):
        types = pages.bytes[column + 1 :].take(records)
        lowest, highest = types.min(initial=0xFF), types.max(initial=0)
        _require(highest < 0x80)
        # Often every row stores a column alike, and one look-up serves them all.
        types = types[:1] if lowest == highest else types.astype(np.intp)
        sizes = _SIZE.take(types)
        if column in columns:
            _require(_IS_INTEGER.take(types).all())
            values = pages.words(offsets) >> _SHIFT.take(types)
            values = values if sizes.all() else np.where(sizes == 0, _CONSTANT.take(types), values)
            found[column] = np.where(types == 0, rowids, values) if column == rowid_column else values
        offsets += sizes
    _require((offsets <= records + record_bytes).all())
    return [found[column] for column in columns]


def _require(condition: object) -> None:
    if not condition:
        raise UnusualTableError
