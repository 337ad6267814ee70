"""Why a file, or all that the user named, gave nothing."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from stream_svc.model.read_stats import ReadStats

# Such a file may be an input that was saved anew, so it is reported even where it lies beside others.
REPACKED_SUFFIXES = (".gz", ".zip", ".xls", ".xlsx")

_HEAD_BYTES = 4096
_TAR_MARK = slice(257, 262)
_ARCHIVE_MARKS = (b"PK\x03\x04", b"7z\xbc\xaf", b"Rar!", b"\xfd7zXZ", b"BZh", b"\x28\xb5\x2f\xfd")
_EVENT_KEYS = re.compile(
    rb"""["']kind["']\s*:\s*["'](rank|group|task|coll|step|phase|stack|exit)|\bstart_ns\b"""
)


def why_unclaimed(path: str) -> str:
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    if not head:
        return "the file is empty"
    packed, head = head, _gunzipped(head)
    if path.lower().endswith((".xlsx", ".xls")):
        return "a workbook is not read; save the sheet as CSV"
    if head.startswith(_ARCHIVE_MARKS) or head[_TAR_MARK] == b"ustar":
        return "an archive is not read; unpack it first"
    if _EVENT_KEYS.search(head):
        return "not event lines: each must be one JSON object alone, with a known `kind` and a `rank`"
    if head != packed:
        return "not a format that stream-svc reads gzipped; unpack it if it is a profiler's export"
    return "not a format that stream-svc reads"


def nothing_readable(paths: Sequence[Path], problems: ReadStats) -> str:
    """The cause, in one line."""
    causes = [f"{notice.path}: {notice.message}" for notice in problems.notices if notice.level == "warning"]
    causes = causes or [f"{note.path}: {note.detail}" for note in problems.inputs if note.state == "skipped"]
    if not causes:
        return (
            f"nothing readable in {', '.join(map(str, paths))}: no records of a format that stream-svc reads"
        )
    return f"nothing readable: {causes[0]}" + (f" (and {len(causes) - 1} more)" if len(causes) > 1 else "")


def _gunzipped(head: bytes) -> bytes:
    try:
        return zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head, _HEAD_BYTES)
    except zlib.error:
        return head
