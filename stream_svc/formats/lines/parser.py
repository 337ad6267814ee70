"""What the parsers of lines have in common: they take text from named sources, and release activities."""

import abc
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import ClassVar

from stream_svc.formats.lines.json_lines import Fields
from stream_svc.formats.lines.rank_rows import NEVER
from stream_svc.formats.lines.reorder_buffer import ReorderBuffer
from stream_svc.model.job import Group
from stream_svc.model.read_stats import ReadStats
from stream_svc.model.reading import Reading
from stream_svc.model.state import State
from stream_svc.model.text import clipped

# Unknown kinds that are counted by name; the rest share one count.
MAX_SKIPPED_KINDS = 16
_KIND_CHARS = 40
_ANY_START = re.compile(rb'start_?ns"\s*:\s*"?(\d{1,19})', re.IGNORECASE)


class LineParser(abc.ABC):
    name: ClassVar[str]
    start_pattern: ClassVar[re.Pattern[bytes]]  # finds the start times in text as it is usually written

    def __init__(self, ledger: ReorderBuffer) -> None:
        self.ledger = ledger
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
    def _tracks_of(self, source: str) -> Iterable[int]: ...

    @classmethod
    def earliest_start(cls, text: bytes) -> int:
        """Far cheaper than parsing, for looking ahead."""
        return min(map(int, cls.start_pattern.findall(text) or _ANY_START.findall(text)), default=NEVER)

    def release(
        self, *, frontier_ns: int = NEVER, busy: Collection[str] = (), now_ns: int | None = None
    ) -> Reading:
        """What is due, given that the `busy` sources have unread lines, none starting before the frontier."""
        tracks = {number for source in busy for number in self._tracks_of(source)}
        groups, self._loose_groups = self._loose_groups, []
        return Reading(activities=self.ledger.release(frontier_ns, tracks, now_ns), groups=groups)

    def end(self) -> None:
        for track in self.ledger.tracks.values():
            track.ended = track.news = True

    def _skip(self, kind: str, stats: ReadStats) -> None:
        kind = clipped(kind, _KIND_CHARS)
        fits = kind in self.skipped_kinds or len(self.skipped_kinds) < MAX_SKIPPED_KINDS
        self.skipped_kinds[kind if fits else "others"] += 1
        stats.records["skipped"] += 1

    def save(self) -> State:
        return {"ledger": self.ledger.save(), "skipped_kinds": dict(self.skipped_kinds)}

    def load(self, state: State) -> None:
        self.ledger.load(state["ledger"])
        self.skipped_kinds = Counter(state["skipped_kinds"])
