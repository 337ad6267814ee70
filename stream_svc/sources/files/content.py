"""Reads the head of a file, or all of it, plain or gzipped. No file stays open, and no pipe blocks."""

import functools
import gzip
import io
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from stream_svc.model.errors import InputError
from stream_svc.sources.files.listing import stamp_of
from stream_svc.sources.files.names import display_path

GZIP_MAGIC = b"\x1f\x8b"
GZIP_WBITS = zlib.MAX_WBITS | 16  # how zlib is told to expect gzip
# Logs pack 10 to 40 times; a bomb packs 1,000 times. Small files may pack as well as they like.
MAX_PACKING_RATIO = 250
_RATIO_FREE_BYTES = 32 << 20
BOMB_MESSAGE = f"unpacks to over {MAX_PACKING_RATIO} times its size"
# Answers of `recognise_head` that are kept, since a folder is searched again whenever it changes.
MAX_REMEMBERED = 32_768
# A head this long is too costly to read again each time that its file grows.
_LONG_HEAD_BYTES = 1 << 20
CHUNK_BYTES = 1 << 20
# All that reading and unpacking can raise.
READ_ERRORS = (InputError, OSError, EOFError, zlib.error)

_Answer = TypeVar("_Answer")


def cause_of(error: Exception) -> str:
    """One of `READ_ERRORS` in the user's words, to follow the file's name."""
    if isinstance(error, EOFError):
        return "the gzip data ends early"
    if isinstance(error, zlib.error | gzip.BadGzipFile):
        return f"the gzip data is damaged ({error})"
    if isinstance(error, OSError):
        return f"cannot be read: {error.strerror or error}"
    return display_path(str(error))


def is_bomb(packed_bytes: int, unpacked_bytes: int) -> bool:
    return unpacked_bytes > _RATIO_FREE_BYTES + MAX_PACKING_RATIO * packed_bytes


def read_head(path: str | Path, max_bytes: int) -> bytes:
    """The first bytes, as they are on disk. Raises OSError."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        return file.read(min(max_bytes, os.fstat(file.fileno()).st_size))


def unpack_head(head: bytes, max_bytes: int) -> bytes:
    """What the head of a gzipped file unpacks to. Any other head is given back as it is."""
    try:
        return zlib.decompressobj(GZIP_WBITS).decompress(head, max_bytes)
    except zlib.error:
        return head


def recognise_head(path: Path, max_bytes: int, recognise: Callable[[bytes], _Answer]) -> _Answer:
    """What `recognise` says of the unpacked head, remembered until the file changes. Raises OSError."""
    stamp = stamp_of(path)
    key = stamp.inode if stamp and stamp.size >= max_bytes >= _LONG_HEAD_BYTES else stamp
    return cast(_Answer, _recognise_head(path, max_bytes, recognise, key))


@functools.lru_cache(MAX_REMEMBERED)
def _recognise_head(path: Path, max_bytes: int, recognise: Callable[[bytes], object], _key: object) -> object:
    return recognise(unpack_head(read_head(path, max_bytes), max_bytes))


def read_whole(path: Path, max_bytes: int, *, remedy: str = "") -> bytes:
    """The unpacked content. Raises InputError, without the file's name; `remedy` is for one too large."""
    too_large = f"is larger than the limit of {max_bytes >> 20} MiB" + (remedy and f"; {remedy}")
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(too_large)
        if read_head(path, len(GZIP_MAGIC)) != GZIP_MAGIC:
            return read_head(path, max_bytes)
        file = PausableFile(path)
        stream, data = file.unpacked(), io.BytesIO()
        while data.write(stream.read(CHUNK_BYTES)):
            if data.tell() > max_bytes:
                raise InputError(too_large)
            if is_bomb(file.offset, data.tell()):
                raise InputError(BOMB_MESSAGE)
        return data.getvalue()
    except READ_ERRORS as error:
        raise InputError(cause_of(error)) from None


class PausableFile(io.RawIOBase):
    """A file that is open only during a read, so that its reader can pause for any length of time."""

    def __init__(self, path: Path) -> None:
        self._path, self.offset = path, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._path.open("rb") as file:
            file.seek(self.offset)
            size = file.readinto(buffer)
        self.offset += size
        return size

    def unpacked(self) -> io.BufferedIOBase:
        """The content as a stream. This and its reads raise `READ_ERRORS`."""
        stream = io.BufferedReader(self, CHUNK_BYTES >> 4)
        return gzip.GzipFile(fileobj=stream) if stream.peek().startswith(GZIP_MAGIC) else stream
