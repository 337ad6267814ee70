"""Whole files as text and as JSON, however an editor or a spreadsheet saved them."""

import codecs
import json
import re
from typing import Any

import msgspec
import numpy as np

from stream_svc.model.errors import InputError

# Levels of JSON nesting. Profiles use fewer than 10; far deeper would exhaust the stack.
MAX_JSON_DEPTH = 64

# UTF-32 comes first: its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# An escaped backslash and a pair are matched too, so that neither is taken for half a pair.
_SURROGATE_ESCAPE = re.compile(
    rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE
)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1


def wide_encoding(head: bytes) -> str | None:
    """The codec of a file that begins so, if it is UTF-16 or UTF-32; None where ASCII stands for itself."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if len(head) >= 4 and head[:4].count(0) == 2:
        if head[1] == head[3] == 0:
            return "utf-16-le"
        if head[0] == head[2] == 0:
            return "utf-16-be"
    return None


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16, UTF-32 or GBK, without its BOM. A byte that fits none becomes U+FFFD."""
    if encoding := wide_encoding(data):
        return data.decode(encoding, "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        cut_short = error.reason == "unexpected end of data"
    if not cut_short and not data.startswith(codecs.BOM_UTF8):
        try:
            return data.decode("gb18030")  # a superset of GBK
        except UnicodeDecodeError:
            pass
    return data.decode("utf-8-sig", "replace")


def to_utf8(data: bytes) -> bytes:
    """The same text as plain UTF-8, with no copy when it is ASCII."""
    if data.isascii() and not wide_encoding(data):
        return data
    return decode_text(data).encode()


def check_json_depth(utf8: bytes) -> None:
    if utf8.count(b"[") + utf8.count(b"{") <= MAX_JSON_DEPTH:
        return
    unescaped = utf8.replace(b"\\\\", b"").replace(b'\\"', b"")
    skeleton = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = np.frombuffer(re.sub(b'"[^"]*"', b"", skeleton), np.uint8)
    if _DEPTH_CHANGE[brackets].cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        raise InputError(f"JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels")


def load_irregular_json(utf8: bytes, **options: Any) -> Any:
    """As Python writes it: with NaN, and with half a surrogate pair for a name that is not UTF-8.

    Such a half could be neither stored nor sent, so it becomes U+FFFD. Raises ValueError.
    """
    whole = _SURROGATE_ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], utf8)
    return json.loads(whole.decode(), strict=False, **options)


def load_json(data: bytes) -> Any:
    """The document in a file. The caller bounds its size, and adds its name to an error."""
    utf8 = to_utf8(data)
    check_json_depth(utf8)
    try:
        return msgspec.json.decode(utf8)
    except msgspec.MsgspecError:
        pass
    try:
        return load_irregular_json(utf8)  # its errors also give the line
    except json.JSONDecodeError as error:
        raise InputError(
            f"not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        ) from None
    except ValueError:
        raise InputError("not valid JSON: a number has thousands of digits") from None
