"""Event lines or msMonitor records that were saved again as a JSON array, or indented as `jq` does."""

import re
from collections.abc import Iterator

import msgspec

from stream_svc.formats.lines.formats import format_of_line, line_parsers
from stream_svc.formats.lines.json_lines import is_object
from stream_svc.formats.lines.parser import LineParser
from stream_svc.formats.text import to_utf8
from stream_svc.formats.traces.document import Document
from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import ReadStats
from stream_svc.model.reading import Reading

# The file is held whole, with its rows: about two million objects.
MAX_BYTES = 256 << 20
_OBJECTS_A_BATCH = 8192
_SNIFFED_BYTES = 16 << 10

_INNERMOST_OBJECT = re.compile(rb"\{[^{}]*\}")
_VALUES = msgspec.json.Decoder(msgspec.Raw).decode_lines
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw]).decode
_LINE_ENDS_TO_SPACES = bytes.maketrans(b"\r\n", b"  ")


def recognises(head: bytes) -> bool:
    return _format(head) is not None


def parse(document: Document) -> Reading:
    format, stats = _format(document.data), ReadStats()
    parsers = line_parsers(document.origin, document.rank_map, None)
    parser = next((each for each in parsers if type(each) is format), None)
    if parser is None:
        raise InputError("no longer holds event lines or msMonitor records")
    objects = list(_objects(to_utf8(document.data)))
    for first in range(0, len(objects), _OBJECTS_A_BATCH):
        batch = objects[first : first + _OBJECTS_A_BATCH]
        text = b"\n".join(bytes(each).translate(_LINE_ENDS_TO_SPACES) for each in batch)
        parser.feed(document.path, text, stats, first_line=first + 1)
    parser.end()
    reading = parser.release()
    reading.stats.add(stats)
    return reading


def _format(data: bytes) -> type[LineParser] | None:
    if not re.search(rb"[\[{]", data[:256]):
        return None
    head = to_utf8(data[:_SNIFFED_BYTES]).lstrip()
    if not head.startswith((b"[", b"{")) or is_object(head.partition(b"\n")[0]):
        return None  # real lines are read with the rest of their folder
    return next(filter(None, map(format_of_line, _INNERMOST_OBJECT.findall(head))), None)


def _objects(text: bytes) -> Iterator[msgspec.Raw]:
    """Each as it is written, so that no time loses a digit on the way."""
    try:
        for value in _VALUES(text):
            yield from _ITEMS(value) if memoryview(value)[0] == ord("[") else (value,)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InputError(f"{error}; write one whole object a line") from None
