"""Formats whose files are read whole. Adding one takes a module and a line of `FORMATS`."""

from collections.abc import Callable
from dataclasses import dataclass

from stream_svc.formats.lines import resaved as resaved_lines
from stream_svc.formats.traces import flight_recorder, kineto
from stream_svc.formats.traces.document import Document
from stream_svc.model.reading import Reading

# Unpacked bytes from which a format is told. A trace lists the devices before anything else.
HEAD_BYTES = 64 << 10


@dataclass(frozen=True)
class DocumentFormat:
    name: str
    recognises: Callable[[bytes], bool]  # from the head
    parse: Callable[[Document], Reading]  # raises InputError, without the file's name
    max_bytes: int  # unpacked


FORMATS = (
    DocumentFormat("Kineto trace", kineto.recognises, kineto.parse, kineto.MAX_BYTES),
    DocumentFormat(
        "Flight Recorder", flight_recorder.recognises, flight_recorder.parse, flight_recorder.MAX_BYTES
    ),
    DocumentFormat("JSON array", resaved_lines.recognises, resaved_lines.parse, resaved_lines.MAX_BYTES),
)


def format_of(head: bytes) -> DocumentFormat | None:
    return next((format for format in FORMATS if format.recognises(head)), None)
