"""Single values of loosely typed documents, where a number may be a string and a key may be in any case."""

import contextlib
import math
import re
from decimal import Decimal, InvalidOperation
from typing import Any

from stream_svc.model.columns import UNKNOWN
from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_RANKS
from stream_svc.model.text import clipped

# Device numbers on one host lie below this. Larger ones stand for "none".
MAX_DEVICES = 1024

_MAX_DIGITS = 20  # of a 64-bit number
_EXACT_IN_A_FLOAT = 1 << 53
_QUOTED_CHARS = 40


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


def number_or_unknown(value: Any, below: int) -> int:
    """A whole number, for a column."""
    result = whole_number(value, below)
    return UNKNOWN if result is None else result


def rank_number(value: Any) -> int | None:
    return whole_number(value, MAX_RANKS)


def device_number(value: Any) -> int | None:
    return whole_number(value, MAX_DEVICES)


def listed(value: Any) -> Any:
    """The items in text such as `(0, 2)`. Any other value is returned as it is."""
    return re.findall(r"[^\s,;()\[\]{}]+", value) if isinstance(value, str) else value


def rank_list(value: Any) -> tuple[int, ...]:
    """Distinct ranks, from a list or from text; nothing if any item is not one."""
    if not isinstance(items := listed(value), list):
        return ()
    if set(map(type, items)) == {int} and min(items) >= 0 and max(items) < MAX_RANKS:
        ranks = tuple(items)  # each rank's files list the whole job, so the usual case must be quick
    else:
        ranks = tuple(rank for item in items if (rank := rank_number(item)) is not None)
    return ranks if len(set(ranks)) == len(items) else ()


def quoted(value: Any) -> str:
    """For a message. A container is only named, since it may be of any size."""
    is_container = isinstance(value, list | tuple | dict)
    return f"a {type(value).__name__}" if is_container else clipped(str(value), _QUOTED_CHARS)


def exact_decimal(value: Any) -> Decimal | None:
    """With the digits as written: a float cannot hold Unix time to the nanosecond."""
    if isinstance(value, str | int | float | Decimal):
        with contextlib.suppress(InvalidOperation, ValueError):
            result = Decimal(str(value))
            if result.is_finite() and result.adjusted() < _MAX_DIGITS:
                return result
    return None


def nanoseconds(name: str, value: Any) -> int:
    """A time that must be whole, and must not have been rounded on its way."""
    if type(value) is int:
        return value
    exact, said = exact_decimal(value), f"`{name}` is {quoted(value)}"
    if exact is None:
        raise InputError(f"{said}, not a number of 64 bits")
    if int(exact.as_tuple().exponent) > 0 or (isinstance(value, float) and value > _EXACT_IN_A_FLOAT):
        raise InputError(f"{said}, which has lost precision; write integer nanoseconds", "lost_precision")
    if exact != exact.to_integral_value():
        raise InputError(f"{said}, a fraction of some larger unit; write integer nanoseconds", "wrong_unit")
    return int(exact)


def label(value: Any) -> str | None:
    return clipped(value.strip()) or None if isinstance(value, str) else None
