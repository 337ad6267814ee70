"""Whole files as text and as JSON, however an editor or a spreadsheet saved them."""

import itertools
import json
import logging
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from stream_svc.model.errors import InputError

TOO_DEEP = "JSON is nested deeper than the parser can follow"

# An escaped backslash and a pair are matched too, so that neither is taken for half a pair.
_SURROGATE_ESCAPE = re.compile(
    rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE
)

# It would warn, without a file's name, of every binary file that is looked at.
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)


def decode_text(data: bytes) -> str:
    """UTF-8, GBK, or what a BOM says. Windows-1252 is ruled out, so that a damaged byte costs only itself."""
    if data.isascii():
        return data.decode()
    from bs4.dammit import UnicodeDammit  # slow to load, and nearly all input is ASCII

    decoded = UnicodeDammit(data, user_encodings=["utf-8", "gb18030"], exclude_encodings=["windows-1252"])
    return decoded.unicode_markup or ""


def without_byte_order_mark(head: bytes) -> tuple[bytes, str]:
    """And the encoding that the mark names, or UTF-8."""
    if head[:4].isascii():
        return head, "utf-8"
    from bs4.dammit import EncodingDetector

    rest, encoding = EncodingDetector.strip_byte_order_mark(head)
    return rest, encoding or "utf-8"


def to_utf8(data: bytes) -> bytes:
    """The same text as plain UTF-8. ASCII is that already, which saves two copies of a large trace."""
    return data if data.isascii() else decode_text(data).encode()


def why_not_text(head: bytes) -> str | None:
    """The cause to give for a file that was refused, if it lies in how the file was saved."""
    if re.match(rb"(?:[\t-~]\0){4}|(?:\0[\t-~]){4}", head):
        return "UTF-16 without a byte order mark is not read; save the file as UTF-8"
    return None


def load_irregular_json(utf8: bytes, **options: Any) -> Any:
    """As Python writes it: with NaN, and with half a surrogate pair for a name that is not UTF-8.

    Such a half could be neither stored nor sent, so it becomes U+FFFD. Raises ValueError.
    """
    whole = _SURROGATE_ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], utf8)
    return json.loads(whole.decode(), strict=False, **options)


def load_json(data: bytes) -> Any:
    """The document in a file. The caller bounds its size, and adds its name to an error."""
    utf8 = to_utf8(data)
    try:
        try:
            return msgspec.json.decode(utf8)
        except msgspec.MsgspecError:
            return load_irregular_json(utf8)  # its errors also give the line
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        cause = why_not_text(data) or f"{error.msg} at line {error.lineno}, column {error.colno}"
        raise InputError(f"not valid JSON: {cause}") from None
    except ValueError:
        raise InputError("not valid JSON: a number has thousands of digits") from None


def load_json_object(data: bytes) -> dict[str, Any]:
    if not isinstance(document := load_json(data), dict):
        raise InputError("expected a JSON object")
    return document


def numbered_lines(text: bytes, first: int) -> Iterator[tuple[int, bytes]]:
    """Empty lines are passed over without a step of Python, so that millions of them cost little."""
    lines = [] if text.isspace() else text.split(b"\n")
    return itertools.compress(enumerate(lines, first), lines)
