"""Counts what one capture's stages read, refuse and lose, and explains each fault once."""

from typing import SupportsInt

import numpy as np

from stream_svc.formats.capture.control import Clock
from stream_svc.formats.capture.streams import STREAMS
from stream_svc.model.columns import Columns, Ints, Mask
from stream_svc.model.read_stats import Notice, ReadStats
from stream_svc.model.state import Shape

# Spans of lost time that wait to be reported. More are merged into one.
MAX_LOSSES = 256
# Notices for one capture. Each unreadable slice has its own.
MAX_EXPLANATIONS = 256


class CaptureStatsState(Shape):
    files: dict[str, str] = {}  # by stream: the file that its latest bytes came from
    explained: set[str] = set()  # `<stream or path> <reason>` of the notices that were given
    losses: list[tuple[int, int]] = []


class CaptureStats:
    def __init__(self, origin: str, state: CaptureStatsState | None = None) -> None:
        self._origin, self.state = origin, state or CaptureStatsState()
        self.files = self.state.files
        self._counts = ReadStats()

    def count(self, kind: str, records: SupportsInt) -> None:
        if records:
            self._counts.records[kind] += int(records)

    def count_unmatched(self, starts: int, ends: int) -> None:
        self._counts.unmatched.update({side: n for side, n in (("start", starts), ("end", ends)) if n})

    def reject(self, stream: str, reason: str, message: str, count: int = 1) -> None:
        self._counts.rejected[reason] += count
        self.explain(stream, reason, message)

    def reject_once(self, path: str, reason: str, message: str) -> None:
        """For a fault that is found again at every poll."""
        if f"{path} {reason}" not in self.state.explained and len(self.state.explained) < MAX_EXPLANATIONS:
            self.reject(path, reason, message)

    def explain(self, subject: str, reason: str, message: str) -> None:
        """Gives a notice, once for each reason and subject. The subject is a stream or a path."""
        if f"{subject} {reason}" not in self.state.explained:
            self.state.explained.add(f"{subject} {reason}")
            path = self.files.get(subject, self._origin if subject in STREAMS else subject)
            self._counts.notices.append(Notice(path, reason, message))

    def timely(self, stream: str, ticks: Ints, clock: Clock, among: Mask | None = None) -> Mask:
        """Which records have a believable time. The others are refused."""
        among = np.ones(len(ticks), bool) if among is None else among
        low, high = clock.bounds
        if clock.believes(ticks):
            return among
        timely = (ticks >= low) & (ticks <= high)
        if refused := int((among & ~timely).sum()):
            self.reject(stream, "bad_timestamp", "records lie years from the start of the capture", refused)
        return among & timely

    def timed(self, stream: str, table: Columns, clock: Clock) -> Columns:
        """The rows whose `tick` is believable, with their Unix time as `ns`."""
        table = table.where(self.timely(stream, table["tick"], clock))
        return Columns(table, ns=clock.to_ns(table["tick"]))

    def lose(self, from_ns: list[int], to_ns: list[int]) -> None:
        """Records between each pair of times were lost."""
        losses = self.state.losses
        losses += [(min(span), max(span)) for span in zip(from_ns, to_ns, strict=True)]
        if len(losses) > MAX_LOSSES:
            losses[:] = [(min(begin for begin, _ in losses), max(end for _, end in losses))]

    def take_losses(self) -> list[tuple[int, int]]:
        losses, self.state.losses = self.state.losses, []
        return losses

    def take_counts(self) -> ReadStats:
        stats, self._counts = self._counts, ReadStats()
        return stats
