"""Data in arrays, so that no record becomes a Python object.

A `Table` declares columns. The parts exchange its rows as NumPy's own structured arrays. Hot paths work on
`Columns`, which has a contiguous array for each column and is several times faster to compute with.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

Rows = NDArray[Any]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

UNKNOWN = -1


class Columns(dict[str, Rows]):
    """Arrays of one length, by name."""

    @property
    def size(self) -> int:
        for column in self.values():
            return len(column)
        return 0

    def only(self, *names: str) -> "Columns":
        return Columns({name: self[name] for name in names})

    def take(self, which: Ints | slice) -> "Columns":
        if isinstance(which, slice):
            return Columns({name: column[which] for name, column in self.items()})
        if len(which) and which[-1] - which[0] == len(which) - 1 and (which[1:] > which[:-1]).all():
            stretch = slice(which[0], which[-1] + 1)
            return Columns({name: column[stretch].copy() for name, column in self.items()})
        return Columns({name: column.take(which) for name, column in self.items()})

    def where(self, wanted: Mask) -> "Columns":
        count = int(np.count_nonzero(wanted))
        if count == len(wanted):
            return Columns(self)
        if not count or (wanted[-1] and np.count_nonzero(wanted[-count:]) == count):
            return self.rest(len(wanted) - count)
        return self.take(wanted.nonzero()[0])

    def rest(self, start: int) -> "Columns":
        """The rows from `start` on, copied so that the memory of the others is freed."""
        if start <= 0:
            return self
        return Columns({name: column[start:].copy() for name, column in self.items()})

    def newest(self, limit: int) -> "Columns":
        return self.rest(self.size - limit)

    def plus(self, *later: "Columns") -> "Columns":
        """The tables end to end, with the columns of this one."""
        parts = [part for part in (self, *later) if part.size]
        if len(parts) < 2:
            return parts[0].only(*self) if parts else self
        return Columns({name: np.concatenate([part[name] for part in parts]) for name in self})

    def sorted_by(self, name: str) -> "Columns":
        """Stable, and nearly free where the rows are in order already."""
        column = self[name]
        if not np.count_nonzero(column[1:] < column[:-1]):
            return self
        return self.take(column.argsort(kind="stable"))

    def count_through(self, name: str, value: int) -> int:
        """How many rows have at most `value` in the column that the table is sorted by."""
        return int(self[name].searchsorted(value, "right"))

    def pick(self, name: str, rows: Ints, missing: Any) -> Rows:
        """A column's values at `rows`, with `missing` where a row is -1."""
        column = self[name]
        picked: Rows = np.concatenate([column, np.array([missing], column.dtype)]).take(rows)
        return picked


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
        self._none = np.empty(0, self.dtype)
        self._blank_bytes = bytearray(self._blank.tobytes())

    @classmethod
    def like(cls, sample: Columns) -> "Table":
        return cls(**{name: column.dtype.str[1:] for name, column in sample.items()})

    def rows(self, length: int = 0, /, **values: Any) -> Rows:
        """New rows. Each value is a scalar, or a sequence of `length` items."""
        if not length:
            return self._none
        rows: Rows = np.frombuffer(self._blank_bytes * length, self.dtype)
        for name, value in values.items():
            rows[name] = value
        return rows

    def columns(self, length: int = 0) -> Columns:
        return Columns({name: self._blank[name].repeat(length) for name in self.names})

    def field(self) -> Any:
        """The default of a field of a saved shape: no rows."""
        return msgspec.field(default_factory=self.columns)

    def by_name(self, given: Rows | Columns) -> Rows | Columns:
        """What was saved with other columns, in these. One that is new is blank; none may be lost."""
        names = tuple(given) if isinstance(given, Columns) else given.dtype.names
        if names is None:
            raise ValueError("an array has no columns")
        if unknown := set(names) - set(self.names):
            raise ValueError(f"unknown columns {sorted(unknown)}")
        lengths = {len(given[name]) for name in names}
        if len(lengths) > 1:
            raise ValueError("columns differ in length")
        if names == self.names and all(given[name].dtype == self.dtype[name].base for name in names):
            return given
        fitted = (self.columns if isinstance(given, Columns) else self.rows)(max(lengths, default=0))
        for name in names:
            fitted[name][:] = given[name]
            if not np.array_equal(fitted[name], given[name], equal_nan=True):
                raise ValueError(f"column {name} does not fit its type")
        return fitted

    def copy(self, rows: Rows) -> Rows:
        return rows.view(self._opaque).copy().view(self.dtype)

    def take(self, rows: Rows, places: Ints) -> Rows:
        taken: Rows = rows.view(self._opaque).take(places).view(self.dtype)
        return taken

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
        self._numbers = dict(zip(self.values, range(len(self.values)), strict=True))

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
    first, *others = sorted_columns
    changed = np.empty(len(first), bool)
    changed[:1] = True
    changed[1:] = first[1:] != first[:-1]
    for column in others:
        changed[1:] |= column[1:] != column[:-1]
    return changed.nonzero()[0]


def run_lengths(starts: Ints, total: int) -> Ints:
    lengths = np.empty(len(starts), np.int64)
    lengths[:-1] = starts[1:]
    lengths[-1:] = total
    lengths -= starts
    return lengths


def ranges(firsts: Ints, lengths: Ints) -> Ints:
    """`firsts[0]`, `firsts[0] + 1`, ... for `lengths[0]` items, then the same for each further pair."""
    rows: Ints = (firsts - lengths.cumsum() + lengths).repeat(lengths)
    rows += np.arange(len(rows))
    return rows
