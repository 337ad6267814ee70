"""Fixed-size binary records, and the fields at their offsets."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_svc.model.columns import Columns, Mask, Rows

Records = NDArray[np.uint8]  # one row of bytes for each record, end to end


def field(records: Records, offset: int, kind: str) -> Rows:
    """One little-endian field of every record, as a view."""
    count, size = records.shape
    return np.ndarray(count, _little_endian(kind), records, offset if count else 0, (size,))


@functools.cache
def _little_endian(kind: str) -> np.dtype[Any]:
    return np.dtype("<" + kind)


def fields(records: Records, **layout: tuple[int, str]) -> Columns:
    """Copies of the fields that `layout` gives as (offset, type)."""
    return Columns({name: field(records, *place).copy() for name, place in layout.items()})


def only(records: Records, wanted: Mask) -> Records:
    return records if np.count_nonzero(wanted) == len(wanted) else records.compress(wanted, axis=0)


def no_records(size: int) -> Records:
    return np.empty((0, size), np.uint8)
