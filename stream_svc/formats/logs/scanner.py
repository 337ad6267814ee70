"""Finds the few lines of a log that matter, and hands them to the parsers.

Nearly all of a log is progress, so it is searched for fixed marks and not split into lines. Only a traceback
or a table of failures is followed line by line.
"""

import contextlib
import re
from collections.abc import Iterator

import msgspec

from stream_svc.formats.logs import plog, pytorch
from stream_svc.formats.logs.plog import PlogParser
from stream_svc.formats.logs.pytorch import PytorchLogParser
from stream_svc.formats.text import to_utf8
from stream_svc.model.state import Shape

# What is read of a line, from a little before its mark. Progress bars can make one of megabytes.
MAX_LINE_BYTES = 4096
_BEFORE_MARK_BYTES = 1024
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def has_marks(text: bytes) -> bool:
    text = _with_plain_spaces(text)
    return any(mark in text for mark in (*pytorch.FAILURE_MARKS, *(plog.MARKS if plog.TAG in text else ())))


class LogScanner(Shape):
    pytorch: PytorchLogParser
    plog: PlogParser

    def feed(self, text: bytes, first_line: int, written_ns: int) -> None:
        """Whole lines. `written_ns` dates those that give no year."""
        text = _with_plain_spaces(text)
        marks = (*pytorch.MARKS, *(plog.MARKS if plog.TAG in text else ()))
        hits = sorted((at for mark in marks for at in _places(text, mark)), reverse=True)
        start, number = 0, first_line
        while start < len(text):
            if number > self.pytorch.follows_until:
                if not hits:
                    return
                begin = text.rfind(b"\n", start, hits[-1]) + 1 or start
                start, number = begin, number + text.count(b"\n", start, begin)
            end = text.find(b"\n", start) + 1 or len(text)
            if hits and hits[-1] < end:
                start = max(start, hits[-1] - _BEFORE_MARK_BYTES)
            while hits and hits[-1] < end:
                hits.pop()
            self._feed_line(text[start : min(end, start + MAX_LINE_BYTES)], number, written_ns)
            start, number = end, number + 1

    def _feed_line(self, raw: bytes, number: int, written_ns: int) -> None:
        line = _COLOUR.sub("", _unwrapped(to_utf8(raw).decode())).rstrip()
        if not (plog.TAG in raw and self.plog.feed(line)):
            self.pytorch.feed(line, number, written_ns)


def _with_plain_spaces(text: bytes) -> bytes:
    """A log that was copied from a web page has no-break spaces. One byte is sought much faster than two."""
    return text.replace(_NO_BREAK_SPACE, b" ") if _NO_BREAK_SPACE[:1] in text else text


def _unwrapped(line: str) -> str:
    """Docker's json-file driver stores each line as `{"log": ..., "stream": ...}`."""
    if line.startswith('{"log":'):
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(line, type=dict[str, str])["log"]
    return line


def _places(text: bytes, mark: bytes) -> Iterator[int]:
    at = text.find(mark)
    while at >= 0:
        yield at
        at = text.find(mark, at + len(mark))
