"""The account of one capture: what was read, refused and lost since it was last taken."""

from typing import SupportsInt

import numpy as np

from stream_svc.formats.capture.control import Clock
from stream_svc.formats.capture.streams import STREAMS
from stream_svc.matching.saved import Saved
from stream_svc.model.columns import Ints, Mask
from stream_svc.model.read_stats import Notice, ReadStats

# Spans of lost time that wait to be reported. More are merged into one.
MAX_LOSSES = 256
# Faults of one capture that are told apart. Each unreadable slice is one.
MAX_EXPLANATIONS = 256


class CaptureStats(Saved):
    SAVED = ("files", "_explained", "_losses")

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self.files: dict[str, str] = {}  # by stream: the file that its latest bytes came from
        self._explained: set[str] = set()
        self._losses: list[list[int]] = []
        self._stats = ReadStats()

    def count(self, kind: str, records: SupportsInt) -> None:
        if records:
            self._stats.records[kind] += int(records)

    def give_up(self, starts: int, ends: int) -> None:
        self._stats.unmatched.update({side: n for side, n in (("start", starts), ("end", ends)) if n})

    def reject(self, stream: str, reason: str, message: str, count: int = 1) -> None:
        self._stats.rejected[reason] += count
        self.explain(stream, reason, message)

    def reject_once(self, path: str, reason: str, message: str) -> None:
        """For a fault that shows again at every look."""
        if f"{path} {reason}" not in self._explained and len(self._explained) < MAX_EXPLANATIONS:
            self.reject(path, reason, message)

    def explain(self, subject: str, reason: str, message: str) -> None:
        """Once for each reason and subject, which is a stream or a path."""
        if f"{subject} {reason}" not in self._explained:
            self._explained.add(f"{subject} {reason}")
            path = self.files.get(subject, self._origin if subject in STREAMS else subject)
            self._stats.notices.append(Notice(path, reason, message))

    def timely(self, stream: str, ticks: Ints, clock: Clock, among: Mask | None = None) -> Mask:
        """Which records have a believable time. The others are refused."""
        among = np.ones(len(ticks), bool) if among is None else among
        low, high = clock.bounds
        if not len(ticks) or (low <= ticks.min() and ticks.max() <= high):
            return among
        timely = (ticks >= low) & (ticks <= high)
        if refused := int((among & ~timely).sum()):
            self.reject(stream, "bad_timestamp", "records lie years from the start of the capture", refused)
        return among & timely

    def lose(self, from_ns: list[int], to_ns: list[int]) -> None:
        self._losses += map(sorted, zip(from_ns, to_ns, strict=True))
        if len(self._losses) > MAX_LOSSES:
            self._losses = [[min(loss[0] for loss in self._losses), max(loss[1] for loss in self._losses)]]

    def take_losses(self) -> list[tuple[int, int]]:
        losses, self._losses = self._losses, []
        return [(begin, end) for begin, end in losses]

    def take_tally(self) -> ReadStats:
        stats, self._stats = self._stats, ReadStats()
        return stats
