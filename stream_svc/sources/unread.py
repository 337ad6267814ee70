"""Why a file, or all that the user named, gave nothing."""

import re
from collections.abc import Sequence
from pathlib import Path

from stream_svc.formats.text import why_not_text
from stream_svc.model.read_stats import ReadStats
from stream_svc.sources.files.content import cause_of, read_head, unpack_head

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
        packed = read_head(path, _HEAD_BYTES)
    except OSError as error:
        return cause_of(error)
    if not packed:
        return "the file is empty"
    head = unpack_head(packed, _HEAD_BYTES)
    if path.lower().endswith((".xlsx", ".xls")):
        return "a workbook is not read; save the sheet as CSV"
    if head.startswith(_ARCHIVE_MARKS) or head[_TAR_MARK] == b"ustar":
        return "an archive is not read; unpack it first"
    if cause := why_not_text(head):
        return cause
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
