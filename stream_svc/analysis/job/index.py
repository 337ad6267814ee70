"""Dense numbers for sparse keys, so that what is known of each key can live in arrays."""

from typing import Any

import numpy as np

from stream_svc.model.columns import UNKNOWN, Ints, Rows, run_lengths, run_starts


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
        # Keys come in runs, and looking up each run once halves the cost.
        firsts = run_starts(keys)
        heads = keys[firsts]
        found = self.find(heads)
        new = np.unique(heads[found == UNKNOWN])[: self._limit - len(self)]
        if len(new):
            self.keys = np.concatenate((self.keys, new))
            self.values = np.concatenate((self.values, np.repeat(self._blank, len(new))))
            self._order = np.argsort(self.keys, kind="stable")
            self._sorted = self.keys[self._order]
            found = self.find(heads)
        return np.repeat(found, run_lengths(firsts, len(keys)))

    def find(self, keys: Ints) -> Ints:
        if not len(self):
            return np.full(len(keys), UNKNOWN)
        at = np.minimum(np.searchsorted(self._sorted, keys), len(self) - 1)
        return np.where(self._sorted[at] == keys, self._order[at], UNKNOWN)
