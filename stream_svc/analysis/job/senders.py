"""The nodes that send a job's summaries: which have arrived, and what they add up to."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

import msgspec

from stream_svc.analysis.node.totals import saturated
from stream_svc.model.read_stats import Notice
from stream_svc.model.state import Shape
from stream_svc.model.summary import COUNTERS, CollectiveTotal, Summary, Totals

# Gaps that a late message may still fill. Older ones stay counted as lost.
MAX_GAPS = 256
# Epochs of one sender whose late messages still count.
MAX_EPOCHS = 4
# Combinations of op, algorithm and role in one job. Each is a histogram, so further ones count as `other`.
MAX_COLLECTIVE_KINDS = 256

_MISHAPS = {
    "state_restored": "its state was put back from an older copy; what it read again was not counted again",
    "began_anew": "it began this job anew, without its saved state; any file that it read again counts twice",
}


class Epoch(Shape, kw_only=True):
    totals: Totals = msgspec.field(default_factory=Totals)
    latest: int = 0  # the sequence that `totals` is of
    # The first and last of each run of sequences whose calls have come, in order. What precedes
    # the first run was sent before this aggregator listened, and is not lost.
    heard: list[tuple[int, int]] = []
    written_off: int = 0  # messages in gaps that are no longer kept
    # After the sender was restored from an older copy of its state:
    renumbered_by: int = 0  # added to the sequences that it uses a second time
    is_repeating: bool = False  # it is reading again what `totals` holds

    def hear(self, sequence: int) -> bool:
        """False for a duplicate."""
        heard = self.heard
        if heard and heard[-1][1] == sequence - 1:
            heard[-1] = heard[-1][0], sequence
            return True
        at = bisect_left(heard, sequence - 1, key=lambda run: run[1])
        touching = [run for run in heard[at : at + 2] if run[0] <= sequence + 1]
        if any(first <= sequence <= last for first, last in touching):
            return False
        joined = [sequence, *(bound for run in touching for bound in run)]
        heard[at : at + len(touching)] = [(min(joined), max(joined))]
        if len(heard) > MAX_GAPS + 1:
            self.written_off += heard[1][0] - heard[0][1] - 1
            heard[:2] = [(heard[0][0], heard[1][1])]
        return True

    def missing(self) -> int:
        return self.written_off + sum(after[0] - before[1] - 1 for before, after in pairwise(self.heard))


class Sender(Shape, kw_only=True):
    epochs: dict[int, Epoch] = {}
    closed_until: int = -1  # epochs up to it are added up in `closed`
    closed: Epoch | None = None
    lost: int = 0
    last_data_s: float | None = None
    unreadable: list[Notice] = []
    mishaps: dict[str, int] = {}  # those that only a receiver can see

    def accept(self, summary: Summary) -> Summary | None:
        """What is to be used of it. None for a duplicate, or a message of an epoch that is long past."""
        if summary.epoch <= self.closed_until:
            return None
        epoch = self.epochs.get(summary.epoch) or self._begin(summary.epoch)
        is_current = summary.epoch == max(self.epochs)
        if is_current and self._was_restored(summary, epoch):
            epoch.renumbered_by = epoch.latest + (not summary.is_snapshot) - summary.sequence
            epoch.is_repeating = True
            self._count("state_restored")
        if epoch.renumbered_by:
            summary = msgspec.structs.replace(summary, sequence=summary.sequence + epoch.renumbered_by)
        if not summary.is_snapshot and not epoch.hear(summary.sequence):
            return None
        if epoch.is_repeating:
            summary = summary.without_increments()
        if summary.sequence >= epoch.latest:
            epoch.latest = summary.sequence
            epoch.is_repeating = epoch.is_repeating and _falls_short(summary.totals, epoch.totals)
            epoch.totals = epoch.totals if epoch.is_repeating else summary.totals
            if is_current:
                self.last_data_s, self.unreadable = summary.last_data_s, summary.unreadable
        if len(self.epochs) > MAX_EPOCHS:
            self._close(min(self.epochs))
        return summary

    def _was_restored(self, summary: Summary, epoch: Epoch) -> bool:
        """A number that is used up, on data that was read later than any before: that is no duplicate."""
        is_used = summary.sequence + epoch.renumbered_by + summary.is_snapshot <= epoch.latest
        return is_used and self.last_data_s is not None and (summary.last_data_s or 0) > self.last_data_s

    def _count(self, mishap: str) -> None:
        self.mishaps[mishap] = self.mishaps.get(mishap, 0) + 1

    def notices(self, node: str) -> list[Notice]:
        past = [Notice(f"node {node}", reason, _MISHAPS[reason], "advice") for reason in self.mishaps]
        return [*self.unreadable, *past]

    def _begin(self, number: int) -> Epoch:
        if self.epochs:
            self._count("began_anew")
        watched_from_its_start = any(each.heard for known, each in self.epochs.items() if known < number)
        self.epochs[number] = Epoch(heard=[(0, 0)] if watched_from_its_start else [])
        return self.epochs[number]

    def _close(self, number: int) -> None:
        both = (self.epochs.pop(number), self.closed or Epoch())
        self.closed_until = number
        self.closed = Epoch(
            totals=sum_totals(each.totals for each in both), written_off=sum(each.missing() for each in both)
        )

    def _all_epochs(self) -> list[Epoch]:
        return [*self.epochs.values(), *([self.closed] if self.closed else [])]

    def count_lost(self) -> int:
        """Messages lost so far. It is a counter, and does not fall when a late one comes after all."""
        missing = sum(epoch.missing() for epoch in self._all_epochs())
        self.lost = max(self.lost, saturated(missing))
        return self.lost

    def all_totals(self) -> Totals:
        parts = [epoch.totals for epoch in self._all_epochs()]
        parts += [Totals(mishaps=self.mishaps)] if self.mishaps else []
        return parts[0] if len(parts) == 1 else sum_totals(parts)


def _falls_short(totals: Totals, known: Totals) -> bool:
    def sums(of: Totals) -> tuple[int, ...]:
        return sum(of.records.values()), sum(of.tasks.values()), sum(each.calls for each in of.collectives)

    return any(now < before for now, before in zip(sums(totals), sums(known), strict=True))


def sum_totals(parts: Iterable[Totals]) -> Totals:
    counters = {name: Counter[str]() for name in COUNTERS}
    alike: dict[tuple[str, str, str], list[CollectiveTotal]] = {}
    for part in parts:
        for name, counter in counters.items():
            for label, value in getattr(part, name).items():
                counter[label] += value
        for total in part.collectives:
            key = (total.op, total.algorithm, total.role)
            has_room = len(alike) < MAX_COLLECTIVE_KINDS
            alike.setdefault(key if has_room or key in alike else ("other",) * 3, []).append(total)
    collectives = [
        CollectiveTotal(
            *key,
            calls=saturated(sum(total.calls for total in totals)),
            bytes=saturated(sum(total.bytes for total in totals)),
            duration_ns=saturated(sum(total.duration_ns for total in totals)),
            buckets=[saturated(sum(counts)) for counts in zip(*(t.buckets for t in totals), strict=True)],
        )
        for key, totals in sorted(alike.items())
    ]
    sums = {name: {k: saturated(v) for k, v in counter.items()} for name, counter in counters.items()}
    return Totals(collectives=collectives, **sums)
