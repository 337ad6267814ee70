"""Formats of one JSON object a line."""

from collections.abc import Mapping

from stream_svc.formats.lines.events import EventParser
from stream_svc.formats.lines.json_lines import load_object
from stream_svc.formats.lines.msmonitor import MsMonitorParser
from stream_svc.formats.lines.parser import LineParser
from stream_svc.model.errors import InputError


def line_parsers(
    path: str, rank_map: Mapping[str, int], node: str | None
) -> tuple[EventParser, MsMonitorParser]:
    return EventParser(f"{path}#events"), MsMonitorParser(f"{path}#msmonitor", rank_map, node)


def format_of_line(line: bytes) -> type[LineParser] | None:
    if b'"kind"' not in line.lower():
        return None
    try:
        fields = load_object(line) or {}
    except InputError:
        return None
    formats: tuple[type[LineParser], ...] = (EventParser, MsMonitorParser)
    return next((format for format in formats if format.recognises(fields)), None)
