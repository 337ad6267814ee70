"""Follows Python tracebacks, which many ranks may be writing into one file at once."""

import re

from stream_svc.model.state import Shape
from stream_svc.model.text import clipped_error

HEADER = "Traceback (most recent call last):"
MAX_OPEN = 4096

_FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,9})')
_ERROR = re.compile(r"(?:\w{1,80}\.){0,12}([A-Z_]\w{0,80})(?:: ?(.*))?$")
_USUAL_NAME = re.compile(r"(?:Error|Exception|Interrupt|Exit|Timeout|Iteration)$")


class OpenTraceback(Shape):
    column: int  # of its last line, which names the exception
    is_marked: bool  # each of its lines names the rank, so no other output can be taken for one
    place: str = ""  # of the innermost frame so far


class Tracebacks(Shape):
    open: dict[str, OpenTraceback] = {}  # by writer

    def begin(self, writer: str, column: int, *, is_marked: bool) -> None:
        if len(self.open) >= MAX_OPEN:
            self.open.clear()
        self.open[writer] = OpenTraceback(column, is_marked)

    def feed(self, writer: str, text: str) -> str | None:
        """Gives `Type: message (file:line)` at a traceback's last line."""
        traceback = self.open.get(writer)
        if traceback is None:
            return None
        if frame := _FRAME.search(text):
            traceback.place = f" ({frame[1]}:{frame[2]})"
            return None
        error = _ERROR.match(text, traceback.column)
        is_start = not text[traceback.column - 1 : traceback.column].isalnum()
        if not (error and is_start and (traceback.is_marked or _USUAL_NAME.search(error[1]))):
            return None
        del self.open[writer]
        return clipped_error(error[1] + (f": {error[2]}" if error[2] else "") + traceback.place)
