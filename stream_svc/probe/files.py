"""One rank's rotating files of event lines, within a bound on disk."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Callable
from typing import Any

from stream_svc.probe.guard import warn_once

# The bound is shared by this many files, so that a reader has seven eighths of it to fall behind in.
FILES_KEPT = 8
# Seconds without writing after a failure; the events of that time are dropped.
RETRY_S = 10.0


def line(fields: dict[str, Any]) -> str:
    known = {key: value for key, value in fields.items() if value is not None}
    return json.dumps(known, separators=(",", ":"), default=str) + "\n"


class EventFiles:
    def __init__(self, folder: str, rank: int, max_bytes: int, header: Callable[[], list[str]]) -> None:
        self._folder = folder
        self._rank = rank
        self._max_bytes = max_bytes
        self._file_bytes = max_bytes // FILES_KEPT
        self._header = header
        self.path: str | None = None  # of the newest file
        self._descriptor: int | None = None
        self._room = 0
        self._stamp = 0
        self._retry_at = 0.0

    def write(self, lines: list[str]) -> None:
        """Lines are ASCII, so their length is their size."""
        if not lines or time.monotonic() < self._retry_at:
            return
        try:
            self._write(lines)
        except OSError as error:
            warn_once("events are dropped until the folder can be written", f"{self._folder}: {error}")
            self.close()
            self._retry_at = time.monotonic() + RETRY_S

    def close(self) -> None:
        descriptor, self._descriptor, self._room = self._descriptor, None, 0
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _write(self, lines: list[str]) -> None:
        if self._descriptor is not None and os.fstat(self._descriptor).st_nlink == 0:
            raise FileNotFoundError("the file was removed")
        batch: list[str] = []
        for text in lines:
            if len(text) > self._room:
                self._append(batch)
                batch = self._header()
                self._open()
                # Whatever the header's size, a file has room for some events.
                self._room = max(self._file_bytes - sum(map(len, batch)), self._file_bytes // 2)
            batch.append(text)
            self._room -= len(text)
        self._append(batch)

    def _append(self, lines: list[str]) -> None:
        # No buffer, so that a forked child has nothing to write a second time.
        data = "".join(lines).encode()
        while data and self._descriptor is not None:
            data = data[os.write(self._descriptor, data) :]

    def _open(self) -> None:
        self.close()
        os.makedirs(self._folder, exist_ok=True)
        self._make_room()
        self._stamp = max(self._stamp + 1, time.time_ns() // 1_000_000)
        path = os.path.join(self._folder, f"events-{self._stamp}-rank{self._rank}.jsonl")
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self.path = path

    def _make_room(self) -> None:
        """Removes this rank's oldest files, those of earlier attempts included."""
        pattern = re.compile(rf"events-(\d+)-rank{self._rank}\.jsonl")
        matches = filter(None, map(pattern.fullmatch, os.listdir(self._folder)))
        used = self._file_bytes
        for stamp, name in sorted(((int(match[1]), match[0]) for match in matches), reverse=True):
            self._stamp = max(self._stamp, stamp)
            path = os.path.join(self._folder, name)
            with contextlib.suppress(FileNotFoundError):
                used += os.path.getsize(path)
                if used > self._max_bytes:
                    os.remove(path)
