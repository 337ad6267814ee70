"""CSV files, whichever program saved them last."""

import contextlib
import csv
import itertools
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from stream_svc.formats.exports.numbers import DecimalMark, decimal_mark, plain_number
from stream_svc.formats.exports.parts import ParseContext
from stream_svc.formats.text import decode_text, why_not_text
from stream_svc.model.errors import InputError

# Characters in a line. The shapes of an operator with a thousand inputs take about 50,000.
MAX_LINE_CHARS = 1 << 20
# Lines of titles and notes that may stand above the header.
MAX_TITLE_LINES = 50
# Rows that are looked at to find the decimal mark.
_SAMPLE_ROWS = 200

# Lines that one quoted cell may span. A stray quote must not swallow the rows after it.
MAX_LINES_OF_A_ROW = 100

# The columns of msprof's `op_summary` that `kernel_details.csv` has under another name.
_SYNONYMS = {
    "opname": "name",
    "taskstarttimeus": "starttimeus",
    "taskdurationus": "durationus",
    "tasktype": "acceleratorcore",
}
_TEXT_COLUMNS = frozenset({"name", "index", "type", "acceleratorcore", "inputshapes"})
_DELIMITERS = ",;\t|"
# Each conversion of line ends can add a CR. Without a bound, a run of them would cost its square.
_LINE = re.compile(r"([^\r\n]*)(?:\r{0,8}\n|\r|\Z)")
# A row in which every quote opens a cell, closes one, or is doubled within one.
_WELL_QUOTED = re.compile(r'[^"]*(?:(?<![^,;\t| ])"[^"]*(?:""[^"]*)*"(?![^,;\t| ])[^"]*)*')
_NOT_IN_NAME = re.compile(r"[^a-z0-9]")

Row = dict[str, str]


def column_name(title: str) -> str:
    """`Start Time(us)`, `start time (µs)` and `START_TIME_US` are all `starttimeus`."""
    return _NOT_IN_NAME.sub("", title.lower().replace("µ", "u").replace("μ", "u"))


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]


def find_header(text: str, required: Collection[str]) -> Header | None:
    for number, line in itertools.islice(_lines(text), MAX_TITLE_LINES + 1):
        if len(line) > MAX_LINE_CHARS or not all(name in column_name(line) for name in required):
            continue
        for delimiter in _DELIMITERS:
            try:
                names = [column_name(cell) for cell in _cells(line, delimiter)]
            except InputError:
                continue
            synonyms = {name: usual for name, usual in _SYNONYMS.items() if usual not in names}
            names = [synonyms.get(name, name) for name in names]
            if all(name in names for name in required):
                return Header(number, delimiter, names)
    return None


class Sheet:
    """The wanted columns of a table. `required` maps each name that must be there to its usual title."""

    def __init__(self, data: bytes, required: dict[str, str], optional: Collection[str]) -> None:
        text = decode_text(data)
        header = find_header(text, required)
        if header is None:
            titles = ", ".join(required.values())
            cause = f"no header in the first {MAX_TITLE_LINES} lines has the columns {titles}"
            raise InputError(why_not_text(data) or cause)
        self._text = text
        self._header = header
        self._places = {
            name: header.names.index(name) for name in (*required, *optional) if name in header.names
        }
        if repeated := [name for name in required if header.names.count(name) > 1]:
            raise InputError(f"there are two columns named {required[repeated[0]]}")
        self._last_place = max(self._places.values())
        self._marks = self._decimal_marks()

    def each_row(self, context: ParseContext, use: Callable[[Row], None]) -> None:
        """A row that cannot be split, or that `use` refuses, is reported and costs only itself."""
        for number, line in self._body():
            try:
                if row := self._row(line):
                    use(self._with_points(row))
            except InputError as error:
                context.reject_row(f"line {number}", error)

    def _body(self) -> Iterator[tuple[int, str]]:
        return itertools.dropwhile(lambda numbered: numbered[0] <= self._header.line, _lines(self._text))

    def _decimal_marks(self) -> dict[str, DecimalMark | None]:
        """For each column. A spreadsheet rewrites numbers, but not those that end in a tab."""
        rows = []
        for _, line in itertools.islice(self._body(), _SAMPLE_ROWS):
            with contextlib.suppress(InputError):
                rows.append(self._row(line))
        columns = {name: [row[name] for row in rows if row] for name in self._places.keys() - _TEXT_COLUMNS}
        usual = decimal_mark(itertools.chain.from_iterable(columns.values()))
        has_semicolons = self._header.delimiter == ";"
        return {
            name: decimal_mark(cells) or ("," if has_semicolons and "," in "".join(cells) else usual)
            for name, cells in columns.items()
        }

    def _with_points(self, row: Row) -> Row:
        for name, mark in self._marks.items():
            if mark == "," or "," in row[name]:
                with contextlib.suppress(InputError):  # whoever needs it as a number will say so
                    row[name] = plain_number(row[name], mark)
        return row

    def _row(self, line: str) -> Row:
        if len(line) > MAX_LINE_CHARS:
            raise InputError(f"it is longer than the limit of {MAX_LINE_CHARS} characters")
        cells = _cells(line, self._header.delimiter)
        if not any(map(str.strip, cells)):
            return {}
        width = len(self._header.names)
        may_be_cut = len(cells) < width and len(cells) <= self._last_place + 1
        if may_be_cut or any(map(str.strip, cells[width:])):
            raise InputError(f"it has {len(cells)} cells, and the header has {width}")
        row = {name: cells[place].strip() for name, place in self._places.items()}
        titles = (column_name(cell) for cell in row.values())
        return (
            {}
            if all(name in (title, _SYNONYMS.get(title)) for name, title in zip(row, titles, strict=True))
            else row
        )


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """The rows that are not blank, each with the number of its first line."""
    lines = enumerate((match[1] for match in _LINE.finditer(text)), 1)
    ahead: deque[tuple[int, str]] = deque()
    while numbered := (ahead.popleft() if ahead else next(lines, None)):
        number, line = numbered
        if line.count('"') % 2:
            ahead.extend(itertools.islice(lines, MAX_LINES_OF_A_ROW - 1 - len(ahead)))
            line = _with_continuation(line, ahead)
        if line.strip(" \t\x1a\0"):
            yield number, line


def _with_continuation(line: str, ahead: deque[tuple[int, str]]) -> str:
    """Takes the lines up to the one that closes the open quote, if they make a proper row."""
    count = next((count for count, (_, later) in enumerate(ahead, 1) if later.count('"') % 2), 0)
    row = "\n".join([line, *(later for _, later in itertools.islice(ahead, count))])
    if len(row) > MAX_LINE_CHARS or not _WELL_QUOTED.fullmatch(row):
        return line
    for _ in range(count):
        ahead.popleft()
    return row


def _cells(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(str(error)) from None
