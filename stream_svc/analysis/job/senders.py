"""The nodes that send a job's summaries: which have arrived, and what they add up to."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from stream_svc.model.summary import CollectiveTotal, Summary, Totals

# Numbers that may still arrive late. Older gaps stay counted as lost.
MAX_MISSING = 4096

_COUNTERS = tuple(name for name in Totals.__struct_fields__ if name != "collectives")


class Sender(msgspec.Struct, kw_only=True):
    epoch: int
    latest: int = 0  # the sequence that `totals` is of
    heard: int | None = None  # the highest sequence whose calls have come
    missing: set[int] = set()
    lost: int = 0  # gaps that are no longer in `missing`
    totals: Totals = msgspec.field(default_factory=Totals)
    earlier: Totals = msgspec.field(default_factory=Totals)  # of its former epochs
    last_data_s: float | None = None

    def accept(self, summary: Summary) -> bool:
        """False for a duplicate, or a straggler of a former epoch."""
        if summary.epoch < self.epoch:
            return False
        if summary.epoch > self.epoch:
            self.earlier, self.lost = self.all_totals(), self.lost + len(self.missing)
            self.epoch, self.latest, self.heard, self.missing = summary.epoch, 0, 0, set()
        if not summary.is_snapshot and not self._hear(summary.sequence):
            return False
        if summary.sequence >= self.latest:
            self.latest, self.totals, self.last_data_s = summary.sequence, summary.totals, summary.last_data_s
        return True

    def _hear(self, sequence: int) -> bool:
        if self.heard is None:
            # What came before this aggregator was not lost, yet may still arrive.
            self.heard = sequence
            self.missing = {-earlier for earlier in range(max(sequence - 64, 1), sequence)}
            return True
        if sequence <= self.heard:
            expected = not self.missing.isdisjoint((sequence, -sequence))
            self.missing -= {sequence, -sequence}
            return expected
        first = max(self.heard + 1, sequence - MAX_MISSING)
        self.lost += first - self.heard - 1
        self.missing.update(range(first, sequence))
        self.heard = sequence
        if len(self.missing) > MAX_MISSING:
            oldest = sorted(self.missing)[: -MAX_MISSING // 2]
            self.lost += sum(number > 0 for number in oldest)
            self.missing.difference_update(oldest)
        return True

    def settle_gaps(self, counted: int) -> int:
        """Messages lost so far. It never falls below what was `counted`, though a late one may still come."""
        return max(counted, self.lost + sum(number > 0 for number in self.missing))

    def all_totals(self) -> Totals:
        return self.totals if self.earlier == _NOTHING else sum_totals((self.earlier, self.totals))


_NOTHING = Totals()


def sum_totals(parts: Iterable[Totals]) -> Totals:
    parts = list(parts)
    counters = {name: Counter[str]() for name in _COUNTERS}
    for part in parts:
        for name, counter in counters.items():
            if values := getattr(part, name):
                counter.update(values)
    alike: dict[tuple[str, str, str], list[CollectiveTotal]] = {}
    for part in parts:
        for total in part.collectives:
            alike.setdefault((total.op, total.algorithm, total.role), []).append(total)
    collectives = [
        CollectiveTotal(
            *key,
            calls=sum(total.calls for total in totals),
            bytes=sum(total.bytes for total in totals),
            duration_ns=sum(total.duration_ns for total in totals),
            buckets=[sum(counts) for counts in zip(*(total.buckets for total in totals), strict=True)],
        )
        for key, totals in sorted(alike.items())
    ]
    return Totals(collectives=collectives, **{name: dict(counter) for name, counter in counters.items()})
