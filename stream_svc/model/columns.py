"""Tables as NumPy structured arrays, so that no record becomes a Python object."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[Any]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

UNKNOWN = -1


class Table:
    """The columns of one kind of row. A signed column that is not given holds `UNKNOWN`; others hold 0."""

    def __init__(self, **columns: str) -> None:
        self.dtype = np.dtype([(name, "<" + kind) for name, kind in columns.items()])
        self.names = tuple(columns)
        self._opaque = np.dtype((np.void, self.dtype.itemsize))
        self._blank = np.zeros(1, self.dtype)
        for name, kind in columns.items():
            if kind.startswith("i"):
                self._blank[name] = UNKNOWN

    def rows(self, length: int = 0, /, **values: Any) -> Rows:
        """New rows. Each value is a scalar, or a sequence of `length` items."""
        rows: Rows = np.repeat(self._blank.view(self._opaque), length).view(self.dtype)
        for name, value in values.items():
            rows[name] = value
        return rows

    def copy(self, rows: Rows) -> Rows:
        return rows.view(self._opaque).copy().view(self.dtype)

    def join(self, parts: Sequence[Rows]) -> Rows:
        """The parts end to end. NumPy copies opaque records several times faster than structured ones."""
        filled = [part for part in parts if len(part)]
        if len(filled) < 2:
            return filled[0] if filled else np.empty(0, self.dtype)
        return np.concatenate([part.view(self._opaque) for part in filled]).view(self.dtype)


class Strings:
    """Gives each string the number that stands for it in a column."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = list(values)
        self._numbers = {value: number for number, value in enumerate(self.values)}

    def number(self, value: str | None) -> int:
        if not value:
            return UNKNOWN
        number = self._numbers.get(value)
        if number is None:
            number = self._numbers[value] = len(self.values)
            self.values.append(value)
        return number

    def __contains__(self, value: str) -> bool:
        return value in self._numbers


def run_starts(*sorted_columns: Rows) -> Ints:
    """Where each run of equal rows begins."""
    changed = np.zeros(len(sorted_columns[0]), bool)
    changed[:1] = True
    for column in sorted_columns:
        changed[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(changed)


def run_lengths(starts: Ints, total: int) -> Ints:
    return np.diff(starts, append=total)


def ranges(firsts: Ints, lengths: Ints) -> Ints:
    """`firsts[0]`, `firsts[0] + 1`, ... for `lengths[0]` items, then the same for each further pair."""
    rows: Ints = np.repeat(firsts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())
    return rows
