"""Follows the streams of a capture's `data` folder, slice after slice.

The profiler writes a stream as numbered files, its slices. Beside each full one it puts a `.done` file that
states its size. When the disk quota is reached it deletes the oldest slices, which it calls aging.
"""

import bisect
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from stream_svc.formats.capture.streams import parse_slice_name
from stream_svc.matching.naming.hold_timeout import QUIET_S
from stream_svc.model.state import Shape
from stream_svc.sources.files.listing import FolderLister

# A slice that is missing, or not marked as done, is waited for this long once a later one exists.
SLICE_WAIT_S = QUIET_S

_DONE_SIZE = re.compile(rb"filesize\s*:\s*(\d{1,18})\s")


@dataclass
class _Slice:
    path: str
    seen_s: float
    size: int = 0
    has_done: bool = False

    def stated_size(self) -> int | None:
        try:
            match = self.has_done and _DONE_SIZE.search(_read_at(f"{self.path}.done", 0, 256) + b"\n")
        except OSError:
            return None
        return int(match[1]) if match else None


class SliceTailState(Shape):
    number: int = 0  # of the current slice
    offset: int = 0
    closed: bool = False  # it has been read to the size that its `.done` states

    def move_to(self, number: int) -> None:
        self.number, self.offset, self.closed = number, 0, False


class SliceTail:
    """One stream. After `look`, `ready` bytes can be read, unless it is `waiting` for an earlier slice."""

    def __init__(self, state: SliceTailState) -> None:
        self.state = state
        self._slices: dict[int, _Slice] = {}
        self._numbers: list[int] = []
        self._later_bytes = 0
        self._failed = False
        self.grew_s = -SLICE_WAIT_S
        self.ready = 0
        self.waiting = False

    @property
    def path(self) -> str | None:
        current = self._slices.get(self.state.number)
        return current.path if current else None

    @property
    def behind_bytes(self) -> int:
        return self.ready + self._later_bytes

    @property
    def all_done(self) -> bool:
        return all(each.has_done for each in self._slices.values())

    def relist(self, paths: dict[int, str], done: set[str], seen_s: float) -> None:
        known, self._slices = self._slices, {}
        for number, path in paths.items():
            if number >= self.state.number:
                each = self._slices[number] = known.get(number) or _Slice(path, seen_s, _size(path) or 0)
                each.has_done = path in done
        self._numbers = sorted(self._slices)
        self._later_bytes = sum(
            each.size for number, each in self._slices.items() if number > self.state.number
        )
        self._failed = False

    def look(self, now_s: float, *, ended: bool) -> int:
        """Move on to the next bytes. Returns how many slices on the way were lost, whole or in part."""
        state, lost = self.state, 0
        while True:
            current = None if self._failed else self.measure(now_s)
            self.ready, self.waiting = max(0, current.size - state.offset) if current else 0, False
            if self.ready:
                return lost
            stated = current.stated_size() if current and not state.closed else None
            state.closed |= stated is not None and state.offset >= stated
            is_short = not state.closed and (current is None or stated is not None)
            following = bisect.bisect_right(self._numbers, state.number)
            if following == len(self._numbers):
                return lost
            number = self._numbers[following]
            if current is None and _size(self._slices[number].path) is None:
                self.waiting = True  # the listing is out of date, or their mount has gone
                return lost
            missing = number - state.number - 1
            is_sure = (state.closed and not missing) or (current is None and state.offset > 0) or ended
            if not is_sure and now_s - max(self._slices[number].seen_s, self.grew_s) < SLICE_WAIT_S:
                self.waiting = True
                return lost
            lost += missing + is_short
            self._later_bytes -= self._slices[number].size
            self._failed = False
            state.move_to(number)

    def keep_waiting(self) -> None:
        """For the slice that could not be read, rather than move on to the next."""
        self._failed, self.waiting = False, True

    def skip_to_last(self, slices: int) -> None:
        """Leave all but that many slices unread."""
        if (number := min(self._numbers[-slices:], default=0)) > self.state.number:
            self.state.move_to(number)

    def measure(self, now_s: float) -> _Slice | None:
        current = self._slices.get(self.state.number)
        size = _size(current.path) if current else None
        if current is None or size is None:
            return None
        if size != current.size:
            current.size, self.grew_s = size, now_s
        return current

    def missing_bytes(self) -> int:
        """How much shorter the last slice is than its `.done` states."""
        current = None if self._failed else self._slices.get(self.state.number)
        return max(0, (current.stated_size() or 0) - current.size) if current else 0

    def read(self, max_bytes: int) -> bytes:
        """`ready` is left at 0 when it is time for another `look`."""
        count = min(self.ready, max_bytes)
        try:
            data = _read_at(self._slices[self.state.number].path, self.state.offset, count)
        except OSError as error:
            self._failed, self.ready = not isinstance(error, FileNotFoundError), 0
            raise
        self.state.offset += len(data)
        self._failed, self.ready = not data, self.ready - count if len(data) == count else 0
        return data

    def peek(self, distance: int, count: int) -> bytes:
        """Of the bytes that are ready. Any error is left for `read` to meet."""
        try:
            return _read_at(self._slices[self.state.number].path, self.state.offset + distance, count)
        except OSError:
            return b""


class SliceFolder:
    def __init__(self, path: Path, streams: Collection[str], state: dict[str, SliceTailState]) -> None:
        self.path, self._streams, self._state = path, streams, state
        self.tails = {stream: SliceTail(saved) for stream, saved in state.items()}
        self.changed_s = -SLICE_WAIT_S  # when a file last came or went
        self._lister = FolderLister(path)
        self._names: set[str] | None = None

    def refresh(self, now_s: float, *, final: bool) -> None:
        """List the folder again if it has changed. It need not exist yet."""
        try:
            entries = self._lister.list_if_changed(final=final)
        except FileNotFoundError:
            return
        if entries and (names := set(entries.files)) != self._names:
            found = self._lister.stamp if self._names is None else None
            self.changed_s, self._names = now_s - max(0, found.age_s if found else 0), names
            self._relist(names)

    @property
    def grew_s(self) -> float:
        """When anything in it last changed."""
        return max([self.changed_s, *(tail.grew_s for tail in self.tails.values())])

    def _relist(self, names: set[str]) -> None:
        folder = f"{self.path}{os.sep}"
        paths: dict[str, dict[int, str]] = {stream: {} for stream in self.tails}
        marks = {name for name in names if name.endswith(".done")}
        for name in names - marks:
            parsed = parse_slice_name(name)
            if parsed and parsed[0] in self._streams:
                paths.setdefault(parsed[0], {})[parsed[1]] = folder + name
        done = {folder + name.removesuffix(".done") for name in marks}
        for stream, slices in paths.items():
            if stream not in self.tails:
                self.tails[stream] = SliceTail(self._state.setdefault(stream, SliceTailState()))
            self.tails[stream].relist(slices, done, self.changed_s)


def _size(path: str) -> int | None:
    try:
        return os.stat(path).st_size
    except OSError:
        return None


def _read_at(path: str, offset: int, count: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.pread(descriptor, count, offset)
    finally:
        os.close(descriptor)
