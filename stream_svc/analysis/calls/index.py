"""Dense numbers for sparse keys, so that what is known of each key can live in arrays."""

from typing import Any

import numpy as np

from stream_svc.model.columns import UNKNOWN, Ints, Rows


class Index:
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
            self.values = _extended(self.values, np.repeat(self._blank, len(new)))
            found = self.find(keys)
        return found

    def find(self, keys: Ints) -> Ints:
        if not len(self):
            return np.full(len(keys), UNKNOWN)
        at = np.minimum(np.searchsorted(self._sorted, keys), len(self) - 1)
        return np.where(self._sorted[at] == keys, self._order[at], UNKNOWN)


def _extended(rows: Rows, more: Rows) -> Rows:
    # NumPy copies bytes several times faster than structured records.
    return np.concatenate((rows.view(np.uint8), more.view(np.uint8))).view(rows.dtype)
