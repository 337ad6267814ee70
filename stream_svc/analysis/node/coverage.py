"""Keeps a run that a rank recorded in two forms from counting twice."""

import numpy as np

from stream_svc.model.columns import Ints, Mask
from stream_svc.model.state import State

# Recordings remembered for each rank and kind of row. An export follows its capture within minutes.
MAX_ORIGINS = 64
# Two forms of one run differ by some microseconds in their times.
SLACK_NS = 50_000


class Coverage:
    """The span of time that each origin has given, for one rank and one kind of row."""

    def __init__(self) -> None:
        self._spans: dict[str, tuple[int, int]] = {}

    def claim(self, origin: str, starts: Ints, ends: Ints) -> Mask | None:
        """Which rows no other origin has given; None for all of them."""
        fresh = None
        if len(starts) and (len(self._spans) > 1 or origin not in self._spans):
            middles = starts + (ends - starts) // 2
            fresh = np.ones(len(starts), bool)
            for other, (first, last) in self._spans.items():
                if other != origin:
                    fresh &= (middles < first - SLACK_NS) | (middles > last + SLACK_NS)
            starts, ends = starts[fresh], ends[fresh]
        if len(starts):
            first, last = int(starts.min()), int(ends.max())
            known = self._spans.pop(origin, (first, last))
            self._spans[origin] = (min(first, known[0]), max(last, known[1]))
            if len(self._spans) > MAX_ORIGINS:
                del self._spans[next(iter(self._spans))]
        return None if fresh is None or fresh.all() else fresh

    def forget(self, origin: str) -> None:
        self._spans.pop(origin, None)

    def save(self) -> State:
        return dict(self._spans)

    def load(self, state: State) -> None:
        self._spans = {origin: (first, last) for origin, (first, last) in state.items()}
