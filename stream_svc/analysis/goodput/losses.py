"""What a job's findings cost together. Time that two of them share counts once.

An episode loses its seconds evenly from its start to its end. A job waits for its slowest rank, stage or
link, so at each moment only the largest of each kind counts. The kinds add up: slow ranks are priced with
the load in place, and the load without them.
A whole job's slowdown takes its share of what they leave, and may be the slow link's own.
A job that stands loses all of its time to that. Checkpoints that nobody declared are kept here too, since a
long one may also be reported as a stall.
"""

from collections.abc import Collection

import numpy as np

from stream_svc.model.state import Shape

STOP_KINDS = ("stall", "crash")
KINDS = ("slow_rank", "slow_stage", "uneven_load", "slow_link", "job_slowdown", *STOP_KINDS)
# Beyond so many closed episodes, the earlier half is added up.
MAX_CLOSED = 64

_CAUSES = (*KINDS, "checkpoint")


class LossSpan(Shape, array_like=True):
    kind: str
    since_s: float
    until_s: float
    lost_s: float
    settled_s: float = 0.0  # the part of `lost_s` that has been added up; `since_s` has moved on with it

    @property
    def share(self) -> float:
        return max(self.lost_s - self.settled_s, 0) / max(self.until_s - self.since_s, 1e-9)


class LossLog(Shape):
    spans: dict[str, LossSpan] = {}
    settled_s: dict[str, float] = {}

    def note(self, key: str, kind: str, since_s: float, until_s: float, lost_s: float) -> None:
        span = self.spans.setdefault(key, LossSpan(kind, since_s, until_s, lost_s))
        span.lost_s, span.until_s = lost_s, max(until_s, span.since_s + lost_s - span.settled_s)

    def seconds(self) -> dict[str, float]:
        return self._seconds_until(np.inf) if self.spans else dict(self.settled_s)

    def settle(self, open_keys: Collection[str]) -> None:
        ends = sorted(span.until_s for key, span in self.spans.items() if key not in open_keys)
        if len(ends) <= MAX_CLOSED:
            return
        cut_s = ends[-MAX_CLOSED // 2]
        self.settled_s = self._seconds_until(cut_s)
        self.spans = {
            key: span for key, span in self.spans.items() if key in open_keys or span.until_s > cut_s
        }
        for span in self.spans.values():
            since_s = min(max(span.since_s, cut_s), span.until_s)
            span.settled_s, span.since_s = span.settled_s + span.share * (since_s - span.since_s), since_s

    def _seconds_until(self, cut_s: float) -> dict[str, float]:
        spans = self.spans.values()
        bounds = np.minimum([(span.since_s, span.until_s) for span in spans], cut_s)
        edges = np.unique(bounds)
        shares = np.zeros((len(_CAUSES), len(edges) - 1))
        for span, (first, last) in zip(spans, np.searchsorted(edges, bounds).tolist(), strict=True):
            row = shares[_CAUSES.index(span.kind), first:last]
            # Uneven work and pauses are priced apart.
            (np.add if span.kind == "uneven_load" else np.maximum)(row, span.share, out=row)
        shares, checkpoint = shares[:-1], shares[-1]
        rank, stage, load, link, slowdown, stall, crash = shares
        own = rank + stage + load
        together = np.max([own + link, own + (1 - own) * slowdown, stall, crash], axis=0)
        shares[: -len(STOP_KINDS), stall + crash > 0] = 0
        lost = shares / np.maximum(shares.sum(axis=0), 1e-12) @ (np.minimum(together, 1) * np.diff(edges))
        lost = np.append(lost, (checkpoint - stall - crash).clip(0) @ np.diff(edges))
        by_cause = zip(_CAUSES, lost.tolist(), strict=True)
        return {cause: self.settled_s.get(cause, 0) + each for cause, each in by_cause}
