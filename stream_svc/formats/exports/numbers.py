"""Numbers as the profiler writes them, and as spreadsheets write them back."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, Literal

from stream_svc.formats.values import quoted, whole_number
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.errors import InputError

# Significant digits that an epoch time needs to be right to 10 us. Spreadsheets keep just this many.
_TIMESTAMP_DIGITS = 15

DecimalMark = Literal[".", ","]

_ABSENT = frozenset({"", "n/a", "na", "nan", "none", "null", "-", "#n/a"})
_PLAIN = re.compile(r"[-+]?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:[eE][-+]?\d{1,3})?", re.ASCII)
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?\d{1,3}([., '’\u00a0\u202f])(?:\d{2,3}\1)*\d{3}((?!\1)[.,]\d*)?")
_FORCED_TEXT = re.compile(r"""^'|^="|"$""")


def is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _ABSENT)


def decimal_mark(cells: Iterable[str]) -> DecimalMark | None:
    """The mark that these cells use, judged by those that can be read in only one way."""
    votes: dict[DecimalMark, int] = {".": 0, ",": 0}
    for cell in map(str.strip, cells):
        mark: DecimalMark = "," if cell.rfind(",") > cell.rfind(".") else "."
        if cell.count(mark) == 1 and cell[:1].isdigit() and not _EITHER_WAY.fullmatch(cell):
            votes[mark] += 1
    return max(votes, key=lambda mark: votes[mark]) if any(votes.values()) else None


def plain_number(value: Any, mark: DecimalMark | None = None) -> str:
    """The value in Python's notation. `mark` settles what `1,234` and `1.234` mean."""
    text = str(value).strip()
    if (mark != "," or "." not in text) and _PLAIN.fullmatch(text):
        return text
    text = _FORCED_TEXT.sub("", text[:80]).strip()
    if _EITHER_WAY.fullmatch(text):
        if mark is None and "," in text:
            raise InputError(f"{text!r} may hold a decimal comma or a thousands separator; write a point")
        is_decimal = (mark or ".") in text
        return text.replace(",", ".") if is_decimal else text.replace(",", "").replace(".", "")
    if not _PLAIN.fullmatch(text.replace(",", ".")) and (grouped := _GROUPED.fullmatch(text)):
        if grouped[1] == (mark or ".") and not grouped[2]:
            raise InputError(f"{text!r} has several decimal marks, as when a spreadsheet has misread one")
        text = text.replace(grouped[1], "")
    text = text.replace(",", ".")
    if not _PLAIN.fullmatch(text):
        raise InputError(f"{quoted(value)!r} is not a number")
    return text


def scaled(value: Any, scale: int) -> int:
    """A duration or a size in base units."""
    result = float(plain_number(value)) * scale
    if not 0 <= result < MAX_TIME:
        raise InputError(f"{quoted(value)!r} is out of range")
    return round(result)


def timestamp_ns(microseconds: Any) -> int:
    """An epoch time. It has 19 digits, more than a float holds."""
    text = plain_number(microseconds)
    mantissa, in_exponent_form, _ = text.lower().partition("e")
    if in_exponent_form and sum(map(str.isdigit, mantissa)) < _TIMESTAMP_DIGITS:
        raise InputError(
            f"the timestamp {str(microseconds).strip()} has lost its precision, as when a spreadsheet "
            "saves it; use the profiler's own file",
            "lost_precision",
        )
    result = int(Decimal(text).scaleb(3))
    if not 0 < result < MAX_TIME:
        raise InputError(f"the timestamp {text} is out of range for microseconds")
    return result


def counter(value: Any, below: int = 1 << 31) -> int:
    """A step, rank or other id, which may be written `13.0`."""
    if (result := whole_number(plain_number(value), below)) is None:
        raise InputError(f"{quoted(value)!r} is not a whole number from 0 to {below - 1}")
    return result
