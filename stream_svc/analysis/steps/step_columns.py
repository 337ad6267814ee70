"""Steps as a contiguous array for each column. A column that no step has a value in is left out.

A large job holds millions of steps, and most inputs fill less than half of a row.
"""

from collections.abc import Sequence

import numpy as np

from stream_svc.model.columns import Columns, Ints, Rows
from stream_svc.model.summary import STEPS

_ALWAYS = ("rank", "serial", "step", "end_ns", "span_ns", "flags")
_BLANK = STEPS.rows(1)


def as_columns(steps: Rows) -> Columns:
    columns = ((name, steps[name].copy()) for name in STEPS.names)
    return Columns({name: each for name, each in columns if name in _ALWAYS or (each != _blank(name)).any()})


def as_rows(steps: Columns) -> Rows:
    return STEPS.rows(steps.size, **steps)


def blank(name: str, shape: tuple[int, ...]) -> Rows:
    """Stands for a column that was left out. It takes no memory, and cannot be written to."""
    return np.broadcast_to(_blank(name), (*shape, *STEPS.dtype[name].shape))


def joined(parts: Sequence[Columns], name: str) -> Rows:
    return np.concatenate([part[name] if name in part else blank(name, (part.size,)) for part in parts])


def merged(parts: Sequence[Columns], places: Ints) -> Columns:
    """Some rows of the parts laid end to end."""
    names = (name for name in STEPS.names if any(name in part for part in parts))
    return Columns({name: joined(parts, name).take(places, axis=0) for name in names})


def taken(steps: Columns, places: Ints) -> Columns:
    return Columns({name: each.take(places, axis=0) for name, each in steps.items()})


def with_blank_row(steps: Columns, name: str) -> Rows:
    return np.concatenate((steps[name], _BLANK[name]))


def _blank(name: str) -> np.generic:
    value: np.generic = _BLANK[name].flat[0]
    return value
