"""Every kind of event line, fed straight to the parser."""

from collections.abc import Iterator

from fuzz.case import Case
from fuzz.pipeline import parser_case
from fuzz.seeds import CLOCK_SET_BACK, EVENTS, RERUNS, as_lines
from stream_svc.formats.lines.events import EventParser
from stream_svc.model.read_stats import ReadStats
from stream_svc.model.reading import Reading


def cases() -> Iterator[Case]:
    for name, events in (("every_kind", EVENTS), ("reruns", RERUNS), ("clock_set_back", CLOCK_SET_BACK)):
        yield parser_case(name, as_lines(events), _parse)


def _parse(data: bytes) -> Iterator[Reading]:
    """In two pieces, so that what the parser remembers of the first is put to use."""
    parser, middle = EventParser("events"), data.find(b"\n", len(data) // 2) + 1
    for piece in (data[:middle], data[middle:]):
        stats = ReadStats()
        parser.feed("a.jsonl", piece, stats)
        yield Reading(stats=stats)
    parser.end()
    yield parser.release()
