"""Tables with one contiguous array for each column, which NumPy works through faster than records."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_svc.model.columns import Ints, Mask, Rows

Records = NDArray[np.uint8]  # one row of bytes for each record


class Columns(dict[str, Rows]):
    """Arrays of one length, by name."""

    @classmethod
    def empty(cls, **kinds: str) -> "Columns":
        return cls({name: np.empty(0, kind) for name, kind in kinds.items()})

    @property
    def size(self) -> int:
        return len(next(iter(self.values())))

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
        if wanted[len(wanted) - count :].all():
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
        if (column[1:] >= column[:-1]).all():
            return self
        return self.take(np.argsort(column, kind="stable"))

    def count_through(self, name: str, value: int) -> int:
        """How many rows have at most `value` in the column that the table is sorted by."""
        return int(np.searchsorted(self[name], value, "right"))

    def pick(self, name: str, rows: Ints, missing: Any) -> Rows:
        """A column's values at `rows`, with `missing` where a row is -1."""
        column = self[name]
        picked: Rows = np.concatenate([column, np.array([missing], column.dtype)]).take(rows)
        return picked


def field(records: Records, offset: int, kind: str) -> Rows:
    """One little-endian field of every record, as a view."""
    dtype = np.dtype("<" + kind)
    return records[:, offset : offset + dtype.itemsize].view(dtype)[:, 0]


def fields(records: Records, **layout: tuple[int, str]) -> Columns:
    """Copies of the fields that `layout` gives as (offset, type)."""
    return Columns({name: field(records, *place).copy() for name, place in layout.items()})


def no_records(size: int) -> Records:
    return np.empty((0, size), np.uint8)
