"""A line that the strict decoder refused, read in the ways in which people really write JSON."""

import functools
import math
import re
from decimal import Decimal, InvalidOperation
from typing import Any, TypeVar

import msgspec

from stream_svc.formats.text import TOO_DEEP, load_irregular_json, to_utf8
from stream_svc.formats.values import nanoseconds
from stream_svc.model.errors import InputError
from stream_svc.model.text import clipped

S = TypeVar("S", bound=msgspec.Struct)
Fields = dict[str, Any]

# Decimals keep the digits as written, which shows whether a time has lost any.
_DECODER = msgspec.json.Decoder(float_hook=Decimal)
_KEY_CHARS = 40  # more than any known key has
_NOT_ALPHANUMERIC = re.compile("[^a-z0-9]")
_PADDING = re.compile(r"^\+?0*(?=\d)")
_YES_OR_NO = {"yes": True, "no": False}


def is_object(line: bytes) -> bool:
    try:
        return line.rstrip().endswith(b"}") and load_object(line) is not None
    except InputError:
        return False


def load_object(line: bytes) -> Fields | None:
    """A line's object, with keys in their `plain` spelling; None for a line that says nothing."""
    # A BOM is in mid-file after `cat`, and zeros are what truncation leaves under a writer.
    line = line.lstrip(b"\xef\xbb\xbf\0 \t").rstrip(b", \t\r")
    if line in (b"", b"[", b"]") or line.startswith((b"#", b"//")):
        return None
    if line.startswith(b"[") != line.endswith(b"]"):  # an end of an array that has an object on each line
        line = line.removeprefix(b"[").removesuffix(b"]")
    line = to_utf8(line)
    try:
        try:
            value = _DECODER.decode(line)
        except msgspec.DecodeError:
            value = load_irregular_json(line, parse_float=Decimal)
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except (ValueError, InvalidOperation):
        raise InputError("not valid JSON; each line must hold one whole object") from None
    return plain_keys(value)


def plain_keys(value: Any) -> Fields:
    if not isinstance(value, dict):
        raise InputError("not an object")
    return {plain(key): item for key, item in value.items() if isinstance(key, str) and not _is_missing(item)}


def _is_missing(value: Any) -> bool:
    """pandas writes NaN for it."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def plain(word: str) -> str:
    """`start_ns`, `startNs` and `START_NS` as one spelling."""
    return _plain(word[:_KEY_CHARS])


@functools.lru_cache(maxsize=512)
def _plain(word: str) -> str:
    return _NOT_ALPHANUMERIC.sub("", word.lower())


def build(kind: type[S], fields: Fields) -> S:
    """The struct, from values of whichever type says the same."""
    values: Fields = {}
    for key, name, is_text in _keys_of(kind):
        value = fields.get(key)
        if value is not None and is_text:
            values[name] = as_text(name, value)
        elif value not in (None, ""):
            values[name] = nanoseconds(name, value) if name.endswith(("_ns", "Ns")) else bare(value)
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(clipped(str(error).replace("`$.", "`"))) from None


def as_text(name: str, value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if not isinstance(value, str | int | float | Decimal):
        raise InputError(f"`{name}` must be text")
    return clipped(str(value))


def bare(value: Any) -> Any:
    """A number or a word in JSON's own spelling, which is the only one that msgspec converts."""
    if not isinstance(value, str | Decimal):
        return value
    word = _PADDING.sub("", str(value).strip().lower())
    return _YES_OR_NO.get(word, word)


@functools.cache
def _keys_of(kind: type[msgspec.Struct]) -> list[tuple[str, str, bool]]:
    """For each field: its plain key, its name in a line, and whether it holds text."""
    described = msgspec.structs.fields(kind)
    return [(plain(field.name), field.encode_name, field.type in (str, str | None)) for field in described]
