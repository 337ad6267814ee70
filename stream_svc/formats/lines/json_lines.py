"""Lines of JSON objects: the strict, fast decoding first, then the ways in which people really write them."""

import contextlib
import functools
import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any, TypeVar

import msgspec

from stream_svc.formats.text import check_json_depth, load_irregular_json, to_utf8
from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import ReadStats
from stream_svc.model.text import clipped

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)
Fields = dict[str, Any]

# Decimals keep the digits as written, which shows whether a time has lost any.
_DECODER = msgspec.json.Decoder(float_hook=Decimal)
_MAX_DIGITS = 20  # of a 64-bit number
_QUOTED_CHARS = 40  # of a value in a message
_EXACT_IN_A_FLOAT = 1 << 53
_NOT_ALPHANUMERIC = re.compile("[^a-z0-9]")


class BadLine(InputError):
    def __init__(self, message: str, reason: str = "bad_line") -> None:
        super().__init__(message)
        self.reason = reason


def decode_lines(
    text: bytes,
    strict: Callable[[bytes], T],
    lenient: Callable[[Fields], T | None],
    *,
    path: str,
    first_line: int,
    stats: ReadStats,
) -> list[T]:
    """What the lines hold. One that `strict` refuses goes to `lenient`, which may skip it with None."""
    decoded: list[T] = []
    for number, line in enumerate(text.split(b"\n"), first_line):
        try:
            decoded.append(strict(line))
        except (ValueError, RecursionError):
            try:
                fields = load_object(line)
                if fields is not None and (item := lenient(fields)) is not None:
                    decoded.append(item)
            except BadLine as error:
                stats.reject(path, error.reason, f"line {number}: {error}")
    return decoded


def is_object(line: bytes) -> bool:
    try:
        return line.rstrip().endswith(b"}") and load_object(line) is not None
    except BadLine:
        return False


def load_object(line: bytes) -> Fields | None:
    """A line's object, with keys in their `plain` spelling; None for a line that says nothing."""
    # A BOM is in mid-file after `cat`, and zeros are what truncation leaves under a writer.
    line = line.lstrip(b"\xef\xbb\xbf\0 \t").rstrip(b", \t\r")
    if line in (b"", b"[", b"]") or line.startswith((b"#", b"//")):
        return None
    if line.startswith(b"[") != line.endswith(b"]"):  # an end of an array that has an object on each line
        line = line.removeprefix(b"[").removesuffix(b"]")
    try:
        line = to_utf8(line)
        check_json_depth(line)
        try:
            value = _DECODER.decode(line)
        except msgspec.DecodeError:
            value = load_irregular_json(line, parse_float=Decimal)
    except InputError as error:
        raise BadLine(str(error)) from None
    except (ValueError, InvalidOperation, RecursionError):
        raise BadLine("not valid JSON; each line must hold one whole object") from None
    return plain_keys(value)


def plain_keys(value: Any) -> Fields:
    if not isinstance(value, dict):
        raise BadLine("not an object")
    return {plain(key): item for key, item in value.items() if isinstance(key, str) and item is not None}


def plain(word: str) -> str:
    """`start_ns`, `startNs` and `START_NS` as one spelling."""
    return _plain(word[:_QUOTED_CHARS])


@functools.lru_cache(maxsize=512)
def _plain(word: str) -> str:
    return _NOT_ALPHANUMERIC.sub("", word.lower())


def build(kind: type[S], fields: Fields) -> S:
    """The struct, from values of whichever type says the same."""
    values = {}
    for key, name, coerce in _coercions(kind):
        value = fields.get(key)
        if value is not None and (value != "" or coerce is as_text):
            values[name] = coerce(name, value)
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise BadLine(clipped(str(error).replace("`$.", "`"))) from None


def as_text(name: str, value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if not isinstance(value, str | int | float | Decimal):
        raise BadLine(f"`{name}` must be text")
    return clipped(str(value))


def as_integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    number = _decimal(name, value)
    if number != number.to_integral_value():
        raise BadLine(f"`{name}` is {_quoted(value)}, not a whole number")
    return int(number)


def as_time(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    number = _decimal(name, value)
    if int(number.as_tuple().exponent) > 0 or (isinstance(value, float) and value > _EXACT_IN_A_FLOAT):
        message = f"`{name}` is {_quoted(value)}, which has lost precision; write integer nanoseconds"
        raise BadLine(message, "lost_precision")
    if number != number.to_integral_value():
        message = f"`{name}` is {_quoted(value)}, a fraction of some larger unit; write integer nanoseconds"
        raise BadLine(message, "wrong_unit")
    return int(number)


def _as_flag(name: str, value: Any) -> bool:
    word = as_text(name, value).strip().lower()
    if word not in ("true", "1", "yes", "false", "0", "no"):
        raise BadLine(f"`{name}` is {_quoted(value)}, neither true nor false")
    return word in ("true", "1", "yes")


def _decimal(name: str, value: Any) -> Decimal:
    if isinstance(value, str | float | Decimal):
        with contextlib.suppress(InvalidOperation):
            number = Decimal(str(value))
            if number.is_finite() and number.adjusted() < _MAX_DIGITS:
                return number
    raise BadLine(f"`{name}` is {_quoted(value)}, not a number of 64 bits")


def _quoted(value: Any) -> str:
    return (
        f"a {type(value).__name__}"
        if isinstance(value, list | tuple | dict)
        else clipped(str(value), _QUOTED_CHARS)
    )


@functools.cache
def _coercions(kind: type[msgspec.Struct]) -> list[tuple[str, str, Callable[[str, Any], Any]]]:
    """For each field: its plain key, its name in a line, and what makes a value of its type."""
    described = msgspec.inspect.type_info(kind)
    assert isinstance(described, msgspec.inspect.StructType)
    by_type: dict[type, Callable[[str, Any], Any]] = {
        msgspec.inspect.IntType: as_integer,
        msgspec.inspect.StrType: as_text,
        msgspec.inspect.BoolType: _as_flag,
    }
    coercions = []
    for field in described.fields:
        base = field.type.types[0] if isinstance(field.type, msgspec.inspect.UnionType) else field.type
        coerce = as_time if field.name.endswith("_ns") else by_type.get(type(base), lambda _, value: value)
        coercions.append((plain(field.name), field.encode_name, coerce))
    return coercions
