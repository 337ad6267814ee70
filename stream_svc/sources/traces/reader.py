"""Reads traces, dumps, and whatever else `formats.traces.formats` lists as read whole."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from stream_svc.formats.traces.document import Document
from stream_svc.formats.traces.formats import HEAD_BYTES, DocumentFormat, format_of
from stream_svc.model.activity import IN_FLIGHT
from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import InputNote
from stream_svc.model.reading import Reading
from stream_svc.sources.files.content import read_whole, recognise_head
from stream_svc.sources.files.listing import Version, stamp_of
from stream_svc.sources.files.names import display_path
from stream_svc.sources.files.whole import WholeFileReader
from stream_svc.sources.read_ahead import Parse
from stream_svc.sources.reader import Claim, Folder, InputKind, ReadOptions, ReadResult

# By which a trace usually grows when it is unpacked.
GZIP_RATIO = 16


class DocumentReader(WholeFileReader):
    def __init__(self, path: Path, format: DocumentFormat, options: ReadOptions) -> None:
        super().__init__(path)
        self._format, self._options = format, options

    def _read(self, version: Version) -> Iterator[ReadResult]:
        yield self._options.read_ahead.result(_parse(self._path, self._format, version, self._options))

    def _is_faulty(self, result: ReadResult) -> bool:
        """A file that parses is whole, whatever rows of it were refused."""
        return "bad_file" in result.stats.rejected


def _parse(path: Path, format: DocumentFormat, version: Version, options: ReadOptions) -> Parse[ReadResult]:
    size, written_ns = version[:2]
    unpacked = size * (GZIP_RATIO if path.suffix.lower() == ".gz" else 1)
    read = functools.partial(_read_document, path, format, written_ns, options)
    return Parse((path, version), unpacked, read, functools.partial(_refused, path, format))


def _parses(path: Path, format: DocumentFormat, options: ReadOptions) -> list[Parse[ReadResult]]:
    return [_parse(path, format, stamp.version, options)] if (stamp := stamp_of(path)) else []


def _read_document(file: Path, format: DocumentFormat, written_ns: int, options: ReadOptions) -> ReadResult:
    path = display_path(file)
    # Each version is a recording of its own, so that what it repeats of an earlier one counts once.
    origin = f"{path}@{written_ns}"
    try:
        data = read_whole(file, format.max_bytes, remedy="record fewer steps")
        reading = format.parse(Document(path=path, data=data, origin=origin, rank_map=options.rank_map))
        result = ReadResult(**vars(reading))
        result.stats.inputs.append(InputNote(path, format.name, "read", _contents(result)))
    except InputError as error:
        return _refused(file, format, str(error))
    return result


def _refused(file: Path, format: DocumentFormat, cause: str) -> ReadResult:
    result, path = ReadResult(), display_path(file)
    result.stats.reject(path, "bad_file", cause)
    result.stats.inputs.append(InputNote(path, format.name, "skipped", cause))
    return result


def _contents(reading: Reading) -> str:
    counts = {
        "tasks": sum(len(activity.tasks) for activity in reading.activities),
        "collectives": sum(len(activity.collectives) for activity in reading.activities),
        "unfinished": sum(int((a.collectives["end_ns"] == IN_FLIGHT).sum()) for a in reading.activities),
        "steps": sum(len(activity.step_marks) for activity in reading.activities),
    }
    return ", ".join(f"{name}: {count}" for name, count in counts.items() if count) or "no calls"


def _claims(folder: Folder) -> Iterator[Claim]:
    for name in folder.lasting_files:
        if folder.whole and name.endswith("_py_traceback"):  # the stacks beside a Flight Recorder dump
            continue
        path = folder.path / name
        with contextlib.suppress(OSError):  # the walker reports files that nothing claims
            if format := recognise_head(path, HEAD_BYTES, format_of):
                yield Claim(
                    path=path,
                    open=functools.partial(DocumentReader, path, format),
                    parses=functools.partial(_parses, path, format),
                    covers=(name,),
                )


KIND = InputKind(name="documents", priority=20, claim=_claims)
