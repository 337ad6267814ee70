"""Reads files that are of use only when whole, such as traces and dumps, and again when rewritten."""

import functools
import gzip
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from stream_svc.formats.traces.document import Document
from stream_svc.formats.traces.formats import HEAD_BYTES, DocumentFormat, format_of
from stream_svc.model.activity import IN_FLIGHT
from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import InputNote
from stream_svc.model.reading import Reading
from stream_svc.model.state import State
from stream_svc.sources.files.content import GZIP_MAGIC, MAX_PACKING_RATIO, is_bomb
from stream_svc.sources.files.names import display_path
from stream_svc.sources.reader import Claim, Folder, InputKind, ReadOptions, ReadResult

# A file that does not parse is taken to be unfinished until it has been unchanged for this long.
PATIENCE_S = 30.0
# Files whose format is remembered, since a folder is offered again whenever it changes.
MAX_REMEMBERED = 16_384

_CHUNK_BYTES = 4 << 20
_Stamp = tuple[int, int]  # size, and time of the last write


class DocumentReader:
    def __init__(self, path: Path, format: DocumentFormat, options: ReadOptions) -> None:
        self._path, self._format, self._options = path, format, options
        self._seen: _Stamp | None = None
        self._seen_s = 0.0
        self._failure: str | None = None  # of the file as it was last seen
        self._done: _Stamp | None = None

    def poll(self, *, final: bool) -> ReadResult:
        try:
            stamp = _stamp(self._path)
        except OSError:
            return ReadResult(finished=final)
        settled = stamp == self._seen
        if not settled:
            self._seen, self._seen_s, self._failure = stamp, time.monotonic(), None
        if stamp == self._done or not (settled or final):
            return ReadResult(finished=final)
        path, poll = display_path(self._path), ReadResult(finished=final)
        if self._failure is None:
            try:
                reading = self._parse(stamp)
            except InputError as error:
                self._failure = str(error)
            else:
                self._done, poll.activities, poll.stats = stamp, reading.activities, reading.stats
                poll.groups, poll.findings = reading.groups, reading.findings
                poll.stats.inputs.append(InputNote(path, self._format.name, "read", _contents(reading)))
        if self._failure is not None and (final or time.monotonic() - self._seen_s >= PATIENCE_S):
            self._done = stamp
            poll.stats.reject(path, "bad_file", self._failure)
            poll.stats.inputs.append(InputNote(path, self._format.name, "skipped", self._failure))
        return poll

    def _parse(self, stamp: _Stamp) -> Reading:
        data = _unpacked(self._path, stamp[0], self._format.max_bytes)
        # Each version is a recording of its own, so that what it repeats of an earlier one counts once.
        path = display_path(self._path)
        origin = f"{path}@{stamp[1]}"
        return self._format.parse(
            Document(path=path, data=data, origin=origin, rank_map=self._options.rank_map)
        )

    def save(self) -> State:
        return {"done": self._done}

    def load(self, state: State) -> None:
        self._done = (state["done"][0], state["done"][1]) if state["done"] else None


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _unpacking(file: BinaryIO) -> BinaryIO:
    packed = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    file.seek(0)
    return cast(BinaryIO, gzip.GzipFile(fileobj=file)) if packed else file


def _unpacked(path: Path, size: int, limit: int) -> bytes:
    too_large = InputError(f"is larger than the limit of {limit >> 20} MiB; record fewer steps")
    if size > limit:
        raise too_large
    chunks, total = [], 0
    try:
        with path.open("rb") as file:
            stream = _unpacking(file)
            if stream is file:
                return file.read(size)
            while chunk := stream.read(_CHUNK_BYTES):
                chunks.append(chunk)
                total += len(chunk)
                if total > limit:
                    raise too_large
                if is_bomb(file.tell(), total):
                    raise InputError(f"unpacks to over {MAX_PACKING_RATIO} times its size")
    except EOFError:
        raise InputError("the gzip data ends early") from None
    except (zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"the gzip data is damaged ({error})") from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    return b"".join(chunks)


def _contents(reading: Reading) -> str:
    counts = {
        "tasks": sum(len(activity.tasks) for activity in reading.activities),
        "collectives": sum(len(activity.collectives) for activity in reading.activities),
        "unfinished": sum(int((a.collectives["end_ns"] == IN_FLIGHT).sum()) for a in reading.activities),
        "steps": sum(len(activity.step_marks) for activity in reading.activities),
    }
    return ", ".join(f"{name}: {count}" for name, count in counts.items() if count) or "no calls"


@functools.lru_cache(maxsize=MAX_REMEMBERED)
def _format(path: Path, _version: _Stamp) -> DocumentFormat | None:
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if head.startswith(GZIP_MAGIC):
        try:
            head = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head, HEAD_BYTES)
        except zlib.error:
            return None
    return format_of(head)


def _claim(folder: Folder) -> Iterator[Claim]:
    for name in folder.files:
        path = folder.path / name
        # Writers and rsync fill a file under such a name and then rename it; it would be read twice.
        if folder.whole and (name.startswith(".") or name.endswith((".tmp", ".part", "_py_traceback"))):
            continue
        try:
            format = _format(path, _stamp(path))
        except OSError:
            continue  # the search reports files that nothing claims
        if format:
            yield Claim(path=path, open=functools.partial(DocumentReader, path, format), covers=(name,))


KIND = InputKind(name="documents", priority=20, claim=_claim)
