"""Tools for the aggregator's hot path, which handles millions of calls in a window."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stream_svc.model.columns import Ints, Mask, Rows


class Batch:
    """A table with an array for each column: arithmetic on these is several times faster than on `Rows`."""

    def __init__(self, **columns: Rows) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __getitem__(self, name: str) -> Rows:
        return self.columns[name]

    def __setitem__(self, name: str, column: Rows) -> None:
        self.columns[name] = column

    def take(self, rows: Ints | slice) -> "Batch":
        return Batch(**{name: column[rows] for name, column in self.columns.items()})

    def where(self, keep: Mask) -> "Batch":
        return self if keep.all() else self.take(np.flatnonzero(keep))


def joined(parts: Sequence[Batch]) -> Batch:
    """The parts end to end, with the columns of the first that has rows."""
    filled = [part for part in parts if len(part)]
    if len(filled) < 2:
        return filled[0] if filled else parts[-1]
    return Batch(**{name: np.concatenate([part[name] for part in filled]) for name in filled[0].columns})


class Packing:
    """Several small numbers, none negative, as one key. Keys sort by the first field, then the second."""

    def __init__(self, **bits: int) -> None:
        self._bits = bits

    def pack(self, **fields: Rows) -> Ints:
        first, *others = self._bits
        keys = fields[first].astype(np.int64)
        for name in others:
            keys <<= self._bits[name]
            keys |= fields[name]
        return keys

    def field(self, keys: Any, name: str) -> Any:
        later = list(self._bits.values())[list(self._bits).index(name) + 1 :]
        return keys >> sum(later) & (1 << self._bits[name]) - 1


_NUMBER_AND_ROW = Packing(number=31, row=32)


def stable_order(numbers: Rows) -> Ints:
    """As a stable `argsort` of numbers below 2^31, but faster."""
    keys = _NUMBER_AND_ROW.pack(number=numbers, row=np.arange(len(numbers)))
    keys.sort()
    order: Ints = _NUMBER_AND_ROW.field(keys, "row")
    return order
