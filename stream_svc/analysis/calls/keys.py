"""Integer keys, so that what is known of each lane or kind of call can live in arrays."""

from typing import Any

import numpy as np

from stream_svc.model.arrays import find
from stream_svc.model.columns import UNKNOWN, Ints, Rows, run_lengths, run_starts


class PackedKey:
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


class KeyTable:
    """Numbers keys from 0 as they first appear, and keeps a row of values for each."""

    def __init__(self, limit: int, blank: Rows) -> None:
        self.keys: Ints = np.empty(0, np.int64)
        self.values: Rows = blank[:0].copy()
        self._limit, self._blank = limit, blank
        self._order: Ints = np.empty(0, np.int64)
        self._sorted: Ints = np.empty(0, np.int64)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, column: str) -> Any:
        return self.values[column]

    def numbers(self, keys: Ints) -> Ints:
        """UNKNOWN for new keys past the limit."""
        found = self.find(keys)
        unknown = found == UNKNOWN
        if unknown.any() and len(self) < self._limit:
            new = np.unique(keys[unknown])[: self._limit - len(self)]
            at = np.searchsorted(self._sorted, new)
            self._order = np.insert(self._order, at, len(self) + np.arange(len(new)))
            self._sorted = np.insert(self._sorted, at, new)
            self.keys = np.concatenate((self.keys, new))
            # NumPy copies bytes several times faster than structured records.
            parts = self.values.view(np.uint8), np.repeat(self._blank, len(new)).view(np.uint8)
            self.values = np.concatenate(parts).view(self._blank.dtype)
            found = self.find(keys)
        return found

    def find(self, keys: Ints) -> Ints:
        if not len(self):
            return np.full(len(keys), UNKNOWN)
        firsts = run_starts(keys)  # equal keys come in runs, and each run is looked up once
        places = find(self._sorted, keys[firsts])
        return np.repeat(np.where(places >= 0, self._order[places], UNKNOWN), run_lengths(firsts, len(keys)))
