"""An event line from an object that is not written exactly as the schema has it."""

import re
import signal
import zlib
from typing import Any

from stream_svc.formats.lines.json_lines import Fields, as_text, bare, build, plain_keys
from stream_svc.formats.lines.schema import (
    ExitLine,
    GroupLine,
    LayoutKeys,
    Line,
    RankLine,
    StackLine,
    TaskLine,
)
from stream_svc.formats.values import listed
from stream_svc.model.errors import InputError

# The innermost frames say where a process hangs; a recursion adds nothing.
MAX_FRAMES = 128

_DEVICE_NAME = re.compile(r"[a-zA-Z]+:(\d+)")
_SIGNALS = {each.name.removeprefix("SIG"): each.value for each in signal.Signals}


def event_line(kind: type[Line], fields: Fields) -> Line:
    if kind is RankLine:
        _tidy_rank(fields)
    elif kind is GroupLine and isinstance(ranks := listed(fields.get("ranks")), list):
        # Each rank's file may list the whole job, so a list of plain numbers is not gone through again.
        fields["ranks"] = ranks if set(map(type, ranks)) <= {int} else list(map(bare, ranks))
    elif kind is TaskLine:
        fields["stream"] = _stream_number(fields.get("stream"))
    elif kind is StackLine and "frames" in fields:
        fields["frames"] = frame_texts(fields["frames"])
    elif kind is ExitLine and isinstance(name := fields.get("signal"), str):
        fields["signal"] = _SIGNALS.get(name.strip().upper().removeprefix("SIG"), name)
    return build(kind, fields)


def frame_texts(frames: Any) -> tuple[str, ...]:
    """Frames that are text already, or objects as PyTorch writes them."""
    if isinstance(frames, str):
        frames = frames.splitlines()
    if not isinstance(frames, list | tuple):
        raise InputError("`frames` must be a list")
    return tuple(as_text("frames", _frame_text(frame)) for frame in frames[:MAX_FRAMES])


def _frame_text(frame: Any) -> Any:
    if not isinstance(frame, dict):
        return frame
    fields = plain_keys(frame)
    name, file, line = (as_text(key, fields.get(key, "?")) for key in ("name", "filename", "line"))
    return f"{name} ({file}:{line})"


def _tidy_rank(fields: Fields) -> None:
    if isinstance(device := fields.get("device"), str) and not device.strip().isdecimal():
        named = _DEVICE_NAME.fullmatch(device.strip())  # `npu:3` is a card, `cpu` is none
        fields["device"] = named and named[1]
    if isinstance(layout := fields.get("layout"), dict):
        fields["layout"] = build(LayoutKeys, plain_keys(layout)) if layout else None


def _stream_number(stream: Any) -> Any:
    """A stream's name or handle is hashed to a number."""
    if isinstance(stream, str) and re.fullmatch(r"\s*\d{1,20}\s*", stream):
        stream = int(stream)
    if isinstance(stream, str) or (isinstance(stream, int) and stream >= 1 << 31):
        return zlib.crc32(as_text("stream", stream).encode()) >> 1
    return stream
