"""Keeps a run that a rank recorded in two forms from counting twice."""

import numpy as np

from stream_svc.model.bounded import BoundedDict
from stream_svc.model.columns import Ints, Mask

# Recordings remembered for each rank and kind of row. An export follows its capture within minutes.
MAX_ORIGINS = 64
# Two forms of one run differ by some microseconds in their times.
SLACK_NS = 50_000


class Coverage:
    """The span of time that each origin has given, for one rank and one kind of row."""

    def __init__(self, spans: dict[str, tuple[int, int]] | None = None) -> None:
        self.spans = BoundedDict(MAX_ORIGINS, spans or {})

    def claim(self, origin: str, starts: Ints, ends: Ints) -> Mask | None:
        """Which rows no other origin has given; None for all of them."""
        fresh = None
        if len(starts) and len(self.spans) > (origin in self.spans):
            middles = starts + (ends - starts) // 2
            fresh = np.ones(len(starts), bool)
            for other, (first, last) in self.spans.items():
                if other != origin:
                    fresh &= (middles < first - SLACK_NS) | (middles > last + SLACK_NS)
            starts, ends = starts[fresh], ends[fresh]
        if len(starts):
            first, last = int(starts.min()), int(ends.max())
            known = self.spans.get(origin, (first, last))
            self.spans.renew(origin, (min(first, known[0]), max(last, known[1])))
        return None if fresh is None or fresh.all() else fresh
