"""Recognises what the kernel checks read: sanitizer logs, reports and buffers, and PyPTO's graph dumps."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from stream_svc.formats.kernels.pypto import is_graph_dump, is_other_pass, is_pass_dump
from stream_svc.formats.kernels.sanitizer.buffer import is_buffer
from stream_svc.formats.kernels.sanitizer.record_log import is_record_log
from stream_svc.formats.kernels.sanitizer.report import is_report
from stream_svc.formats.text import decode_text
from stream_svc.sources.files.content import recognise_head
from stream_svc.sources.kernels.files import BufferReader, GraphReader
from stream_svc.sources.kernels.logs import ROTATED, SanitizerLogReader
from stream_svc.sources.reader import Claim, Folder, InputKind, Reader

# What is read of any file to recognise it.
HEAD_BYTES = 16 << 10
# The same for a log, where a build's or a launcher's output may come before the tool's first line.
LOG_HEAD_BYTES = 4 << 20

_LOG_SUFFIXES = (".log", ".txt", ".out", ".log.gz")
# Manuals and scripts quote the tool's output.
_QUOTING_SUFFIXES = (".md", ".rst", ".html", ".py", ".sh", ".h", ".cpp")
_RECORD_LOG_NAME = re.compile(r"mssanitizer_\d+_\d+\.log")

_Opener = Callable[[Path], Reader]


def _claims(folder: Folder) -> Iterator[Claim]:
    rotated: dict[str, list[str]] = {}
    for name in folder.lasting_files:
        base = ROTATED.sub("", name)
        if folder.whole and _RECORD_LOG_NAME.fullmatch(base):
            rotated.setdefault(base, []).append(name)
        elif opener := _recognise(folder.path / name, named=not folder.whole):
            yield _claim(folder.path / name, opener, [name])
    for base, names in rotated.items():
        yield _claim(folder.path / base, lambda path: SanitizerLogReader(path, with_rotated=True), names)


def _claim(path: Path, opener: _Opener, covers: list[str]) -> Claim:
    return Claim(path=path, open=lambda _options: opener(path), covers=tuple(covers))


def _recognise(path: Path, *, named: bool) -> _Opener | None:
    if not named and (is_other_pass(path.name) or path.name.endswith(_QUOTING_SUFFIXES)):
        return None
    if is_pass_dump(path.name):  # by its name, since the compiler may have written none of it yet
        return GraphReader
    limit = LOG_HEAD_BYTES if named or path.name.endswith(_LOG_SUFFIXES) else HEAD_BYTES
    try:
        return recognise_head(path, limit, _by_content)
    except PermissionError:
        # It may be a report. Its reader will say that it cannot be read, so that nobody takes it for clean.
        return SanitizerLogReader if path.suffix == ".log" else None
    except OSError:
        return None


def _by_content(head: bytes) -> _Opener | None:
    if is_buffer(head):
        return BufferReader
    text = decode_text(head)
    if is_graph_dump(text[:HEAD_BYTES]):
        return GraphReader
    return SanitizerLogReader if is_record_log(text[:HEAD_BYTES]) or is_report(text) else None


# These files hold no timings, so they compete with no other kind.
KIND = InputKind(name="kernels", priority=0, claim=_claims)
