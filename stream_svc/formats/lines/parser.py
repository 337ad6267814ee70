"""What the parsers of lines have in common: they take text from named sources, and release activities."""

import abc
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar

import msgspec
import numpy as np

from stream_svc.formats.lines.json_lines import Fields, as_text, load_object, plain
from stream_svc.formats.lines.reorder_buffer import ReorderBuffer, ReorderBufferState
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.errors import InputError
from stream_svc.model.job import Group
from stream_svc.model.read_stats import ReadStats
from stream_svc.model.reading import Reading
from stream_svc.model.state import Shape
from stream_svc.model.text import clipped

# Unknown kinds that are counted by name; the rest share one count.
MAX_SKIPPED_KINDS = 16
_KIND_CHARS = 40
_ANY_START = re.compile(rb'start_?ns"\s*:\s*"?(\d{1,19})', re.IGNORECASE)

Load = Callable[[bytes], Fields | None]


class LineParserState(Shape):
    buffer: ReorderBufferState = msgspec.field(name="ledger")
    skipped_kinds: dict[str, int]


class LineParser(abc.ABC):
    name: ClassVar[str]
    kinds: ClassVar[Collection[str]]  # of line that it reads, in their plain spelling
    start_pattern: ClassVar[re.Pattern[bytes]]  # finds the start times in text as it is usually written

    def __init__(self, buffer: ReorderBuffer) -> None:
        self.buffer = buffer
        self.skipped_kinds: Counter[str] = Counter()
        self._loose_groups: list[Group] = []

    @staticmethod
    @abc.abstractmethod
    def recognises(fields: Fields) -> bool: ...

    @abc.abstractmethod
    def feed(
        self, source: str, text: bytes, stats: ReadStats, *, first_line: int = 1, written_ns: int = 0
    ) -> None:
        """Take whole lines. `source` is the file's path, or whatever else names one writer."""

    @abc.abstractmethod
    def rename(self, source: str, name: str) -> None: ...

    @abc.abstractmethod
    def forget(self, source: str) -> None:
        """The source is gone, or begins anew."""

    @abc.abstractmethod
    def _attempts_of(self, source: str) -> Iterable[int]: ...

    @abc.abstractmethod
    def _from_fields(self, kind: str, fields: Fields, source: str, stats: ReadStats) -> Any:
        """The typed line, or None if nothing is left to do with it."""

    @abc.abstractmethod
    def save(self) -> LineParserState: ...

    @classmethod
    def earliest_start(cls, text: bytes) -> int:
        """Far cheaper than parsing, for looking ahead."""
        found = cls.start_pattern.findall(text) or _ANY_START.findall(text)
        return int(np.fromstring(b" ".join(found), np.uint64, sep=" ").min()) if found else MAX_TIME

    def release(
        self, *, watermark_ns: int = MAX_TIME, busy: Collection[str] = (), now_ns: int | None = None
    ) -> Reading:
        """What is due. The `busy` sources have unread lines, of which none starts before the watermark."""
        attempts = {number for source in busy for number in self._attempts_of(source)}
        reading = self.buffer.release(watermark_ns, attempts, now_ns)
        reading.groups, self._loose_groups = self._loose_groups, []
        return reading

    def end(self) -> None:
        for attempt in self.buffer.attempts.values():
            attempt.ended = attempt.changed = True

    def _decode(
        self,
        items: Iterable[tuple[int, Any]],
        strict: Callable[[bytes], Any],
        source: str,
        stats: ReadStats,
        load: Load = load_object,
    ) -> list[Any]:
        """What the numbered items hold. `strict` is fast; one that it refuses is read loosely by `load`."""
        lines = []
        for number, item in items:
            try:
                lines.append(strict(item))
            except (ValueError, RecursionError):
                try:
                    if line := self._loose(item, load, source, stats):
                        lines.append(line)
                except InputError as error:
                    noun = "line" if load is load_object else "object"
                    stats.reject(source, error.reason or "bad_line", f"{noun} {number}: {error}")
                    self.buffer.note_rejected(1)
        return lines

    def _loose(self, item: bytes, load: Load, source: str, stats: ReadStats) -> Any:
        if (fields := load(item)) is None:
            return None
        if "kind" not in fields:
            raise InputError("it has no `kind`")
        kind = as_text("kind", fields["kind"])
        if plain(kind) in self.kinds:
            return self._from_fields(plain(kind), fields, source, stats)
        self._skip(kind, stats)
        return None

    def _skip(self, kind: str, stats: ReadStats) -> None:
        kind = clipped(kind, _KIND_CHARS)
        fits = kind in self.skipped_kinds or len(self.skipped_kinds) < MAX_SKIPPED_KINDS
        self.skipped_kinds[kind if fits else "others"] += 1
        stats.records["skipped"] += 1

    def _load_shared(self, state: LineParserState) -> None:
        self.buffer.load(state.buffer)
        self.skipped_kinds = Counter(state.skipped_kinds)
