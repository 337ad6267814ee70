"""An event line from an object that is not written exactly as the schema has it."""

import re
import zlib
from collections.abc import Callable
from typing import Any

from stream_svc.formats.lines.json_lines import BadLine, Fields, as_integer, as_text, build, plain_keys
from stream_svc.formats.lines.schema import (
    GroupLine,
    LayoutKeys,
    Line,
    RankLine,
    StackLine,
    TaskLine,
)

# The innermost frames say where a process hangs; a recursion adds nothing.
MAX_FRAMES = 128

_DEVICE_NAME = re.compile(r"[a-zA-Z]+:(\d+)")


def event_line(kind: type[Line], fields: Fields) -> Line:
    if tidy := _TIDIERS.get(kind):
        tidy(fields)
    return build(kind, fields)


def rank_list(value: Any) -> list[int]:
    """Ranks from a list, or from text such as `[0, 4]`."""
    if isinstance(value, str):
        value = value.strip().strip("[]()").replace(",", " ").split()
    if not isinstance(value, list | tuple):
        raise BadLine("`ranks` must be a list of numbers")
    if set(map(type, value)) <= {int}:  # each rank's file may list the whole job
        return list(value)
    return [as_integer("ranks", item) for item in value]


def frame_texts(frames: Any) -> tuple[str, ...]:
    """Frames that are text already, or objects as PyTorch writes them."""
    if isinstance(frames, str):
        frames = frames.splitlines()
    if not isinstance(frames, list | tuple):
        raise BadLine("`frames` must be a list")
    return tuple(as_text("frames", _frame_text(frame)) for frame in frames[:MAX_FRAMES])


def _frame_text(frame: Any) -> Any:
    if not isinstance(frame, dict):
        return frame
    fields = plain_keys(frame)
    name, file, line = (as_text(key, fields.get(key, "?")) for key in ("name", "filename", "line"))
    return f"{name} ({file}:{line})"


def _tidy_rank(fields: Fields) -> None:
    if isinstance(clock := fields.get("clock"), str):
        fields["clock"] = clock.strip().lower()
    if isinstance(device := fields.get("device"), str) and not device.strip().isdecimal():
        named = _DEVICE_NAME.fullmatch(device.strip())  # `npu:3` is a card, `cpu` is none
        fields["device"] = named and named[1]
    if isinstance(layout := fields.get("layout"), dict):
        fields["layout"] = build(LayoutKeys, plain_keys(layout)) if layout else None


def _tidy_group(fields: Fields) -> None:
    if "ranks" in fields:
        fields["ranks"] = rank_list(fields["ranks"])


def _tidy_task(fields: Fields) -> None:
    stream = fields.get("stream")
    if isinstance(stream, str) and stream.strip().isdecimal():
        stream = as_integer("stream", stream)
    if isinstance(stream, str) or (isinstance(stream, int) and stream >= 1 << 31):  # a name, or a handle
        fields["stream"] = zlib.crc32(as_text("stream", stream).encode()) >> 1


def _tidy_stack(fields: Fields) -> None:
    if "frames" in fields:
        fields["frames"] = frame_texts(fields["frames"])


_TIDIERS: dict[type[Line], Callable[[Fields], None]] = {
    RankLine: _tidy_rank,
    GroupLine: _tidy_group,
    TaskLine: _tidy_task,
    StackLine: _tidy_stack,
}
