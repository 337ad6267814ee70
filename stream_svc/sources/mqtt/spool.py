"""Rebuilds captures on disk from their chunks, so that the reader of files reads these too."""

import hashlib
import os
import re
import shutil
import time
from pathlib import Path

import msgspec

from stream_svc.model.errors import InputError
from stream_svc.transport.messages import Chunk

# Past these, what was written longest ago is deleted, as the profiler does with its own slices.
MAX_SPOOL_BYTES = 512 << 20
MAX_SPOOL_FILES = 20_000
# The profiler closes a slice at about 2 MiB.
MAX_FILE_BYTES = 64 << 20
# Under pressure, a capture that has been quiet this long goes whole.
QUIET_S = 60.0

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_FILE = re.compile(rf"{_NAME}/(host|device_[0-9]{{1,4}})/(data/{_NAME}|(?!data$){_NAME})")
_AGES = re.compile(r"(?!unaging).*\.slice_[0-9]+(\.done)?")
_SENDER_FILE = ".sender"


class Spool:
    """Holds `<sender>/<capture>/...`. A sender's folder is named by a hash, since names can be long."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sizes: dict[Path, int] = {}  # the file written longest ago comes first
        self._written_s: dict[Path, float] = {}  # of captures, in the same order
        self._bytes = 0
        files = (path for path in folder.glob("*/*/*/**/*") if path.is_file())
        for path in sorted(files, key=lambda path: path.stat().st_mtime):
            self._note(path, path.stat().st_size)

    def write(self, node: str, job: str, name: str, chunk: Chunk) -> int:
        """Gives the number of bytes that are missing before the chunk. A repeated chunk changes nothing."""
        if not _FILE.fullmatch(name):
            raise InputError("a chunk's topic must end in <capture>/<host|device_N>/[data/]<file>")
        if chunk.offset + len(chunk.data) > MAX_FILE_BYTES:
            raise InputError(f"a file may have {MAX_FILE_BYTES >> 20} MiB; go on in the next slice")
        sender = msgspec.json.encode([node, job])
        top = self.folder / hashlib.sha256(sender).hexdigest()[:20]
        path = top / name
        if path not in self._sizes:
            path.parent.mkdir(parents=True, exist_ok=True)
            (top / _SENDER_FILE).write_bytes(sender)
        size = self._sizes.get(path, 0)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(chunk.offset)
            file.write(chunk.data)
        self._note(path, max(size, chunk.offset + len(chunk.data)))
        while self._bytes > MAX_SPOOL_BYTES or len(self._sizes) > MAX_SPOOL_FILES:
            self._make_room()
        return max(0, chunk.offset - size)

    def sender_of(self, path: Path) -> tuple[str, str] | None:
        """The node and the job."""
        try:
            top = self.folder / path.relative_to(self.folder).parts[0]
            return msgspec.json.decode((top / _SENDER_FILE).read_bytes(), type=tuple[str, str])
        except (OSError, ValueError, IndexError, msgspec.DecodeError):
            return None

    def _note(self, path: Path, size: int) -> None:
        self._bytes += size - self._sizes.pop(path, 0)
        self._sizes[path] = size
        capture = self.folder.joinpath(*path.relative_to(self.folder).parts[:2])
        self._written_s.pop(capture, None)
        self._written_s[capture] = time.monotonic()

    def _make_room(self) -> None:
        capture, written_s = next(iter(self._written_s.items()))
        oldest_slice = next((path for path in self._sizes if _AGES.fullmatch(path.name)), None)
        if oldest_slice is not None and time.monotonic() - written_s < QUIET_S:
            self._bytes -= self._sizes.pop(oldest_slice)
            oldest_slice.unlink(missing_ok=True)
            return
        del self._written_s[capture]
        for path in [path for path in self._sizes if path.is_relative_to(capture)]:
            self._bytes -= self._sizes.pop(path)
        has_others = any(other.parent == capture.parent for other in self._written_s)
        shutil.rmtree(capture if has_others else capture.parent, ignore_errors=True)
