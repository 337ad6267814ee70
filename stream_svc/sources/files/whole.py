"""Reads a file that is of use only when whole, and again each time that it is rewritten.

A file is read once two polls in a row have found it unchanged. If it is then faulty, its writer may only
have paused, so the result is held back until the file has been unchanged for `PATIENCE_S`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from stream_svc.model.state import Shape
from stream_svc.sources.files.listing import Version, stamp_of
from stream_svc.sources.files.unreadable import check_readable
from stream_svc.sources.reader import ReadResult

PATIENCE_S = 30.0


class WholeFileState(Shape):
    """Nothing is reported before a file's end, so one that was under way is simply read again."""

    reported: Version | None


class WholeFileReader(ABC):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen: Version | None = None
        self._seen_s = 0.0
        self._reported: Version | None = None
        self._steps: Iterator[ReadResult] | None = None  # of the read that is due
        self._is_under_way = False
        self._held: ReadResult | None = None

    @abstractmethod
    def _read(self, version: Version) -> Iterator[ReadResult]:
        """Yields the result. A long read first yields empty ones with `behind_bytes`, one for each poll."""

    def _is_faulty(self, result: ReadResult) -> bool:
        """Whether more writing might mend it."""
        return bool(result.stats.rejected)

    def poll(self, *, final: bool) -> ReadResult:
        stamp = stamp_of(self._path)
        if stamp is None:
            if not (self._is_under_way or (self._held and self._held.findings)):
                self._seen = self._steps = self._held = None  # most likely renamed by its writer
        elif stamp.version != self._seen:
            self._seen, self._seen_s = stamp.version, time.monotonic()
            self._steps = None if stamp.version == self._reported else self._read(stamp.version)
            self._held, self._is_under_way = None, False
            if not final:
                return ReadResult()
        if self._steps is not None:
            if not final:
                check_readable(self._path)
            result = next(self._steps)
            self._is_under_way = bool(result.behind_bytes)
            if self._is_under_way:
                return result
            self._steps, self._held = None, result
        is_overdue = final or time.monotonic() - self._seen_s >= PATIENCE_S
        if self._held is None or (self._is_faulty(self._held) and not is_overdue):
            return ReadResult(finished=final)
        result, self._held, self._reported = self._held, None, self._seen
        result.finished = final
        return result

    def save(self) -> WholeFileState:
        return WholeFileState(self._reported)

    def load(self, state: WholeFileState) -> None:
        self._reported = state.reported
