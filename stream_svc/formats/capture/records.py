"""Fixed-size binary records, and the fields at their offsets."""

import numpy as np
from numpy.typing import NDArray

from stream_svc.model.columns import Columns, Mask, Rows

Records = NDArray[np.uint8]  # one row of bytes for each record


def field(records: Records, offset: int, kind: str) -> Rows:
    """One little-endian field of every record, as a view."""
    dtype = np.dtype("<" + kind)
    return records[:, offset : offset + dtype.itemsize].view(dtype)[:, 0]


def fields(records: Records, **layout: tuple[int, str]) -> Columns:
    """Copies of the fields that `layout` gives as (offset, type)."""
    return Columns({name: field(records, *place).copy() for name, place in layout.items()})


def only(records: Records, wanted: Mask) -> Records:
    return records if wanted.all() else records.take(np.flatnonzero(wanted), axis=0)


def no_records(size: int) -> Records:
    return np.empty((0, size), np.uint8)
