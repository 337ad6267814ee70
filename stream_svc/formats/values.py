"""Single values of loosely typed documents, where a number may be a string and a key may be in any case."""

import math
from typing import Any

from stream_svc.model.job import MAX_RANKS
from stream_svc.model.text import clipped

# Device numbers on one host lie below this. Larger ones stand for "none".
MAX_DEVICES = 1024


def fields(value: Any) -> dict[str, Any]:
    """An object's members under lower-case keys; nothing for what is no object."""
    if not isinstance(value, dict):
        return {}
    return {str(key).strip().lower(): item for key, item in value.items()}


def number(value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        result = float(value)
    except (ValueError, OverflowError):
        return None
    return result if math.isfinite(result) else None


def whole_number(value: Any, below: int) -> int | None:
    """A number from 0 up to `below`, which is at most 2**53."""
    result = number(value)
    return int(result) if result is not None and result.is_integer() and 0 <= result < below else None


def rank_number(value: Any) -> int | None:
    return whole_number(value, MAX_RANKS)


def device_number(value: Any) -> int | None:
    return whole_number(value, MAX_DEVICES)


def rank_list(value: Any) -> tuple[int, ...]:
    """Distinct ranks, from a list or from text such as `(0, 2)`; nothing if any item is not one."""
    if isinstance(value, str):
        value = value.strip("()[]{} \t").replace(";", " ").replace(",", " ").split()
    if not isinstance(value, list):
        return ()
    ranks = tuple(rank for item in value if (rank := rank_number(item)) is not None)
    return ranks if len(set(ranks)) == len(value) else ()


def label(value: Any) -> str | None:
    return clipped(value.strip()) or None if isinstance(value, str) else None
