"""Counts the collectives whose `seq` a rank has skipped: their lines were lost, or never written."""

import itertools

import numpy as np

from stream_svc.model.columns import Rows
from stream_svc.model.ops import IS_POINT_TO_POINT
from stream_svc.model.state import Shape

# Calls can end out of order, so a number is missing only once this many later ones have come.
REORDER_CALLS = 32
# A larger jump is a wrong number, not a loss.
MAX_GAP = 1 << 20
MAX_GROUPS_OF_A_RANK = 256


class SeqGaps(Shape):
    """Of one attempt of one rank. Sends and receives are left out, as producers number them in many ways."""

    # By group, in order: the last number up to which all are accounted for, then those seen past a gap.
    seen: dict[int, list[int]] = {}

    def count(self, calls: Rows, *, final: bool) -> int:
        """Take further calls, and return how many are now known to be missing."""
        numbered = (calls["seq"] >= 0) & ~IS_POINT_TO_POINT.take(calls["op"])
        groups, seqs = calls["group"][numbered], calls["seq"][numbered]
        touched = set(groups.tolist())
        for group in touched:
            if group in self.seen or len(self.seen) < MAX_GROUPS_OF_A_RANK:
                new = (seqs if len(touched) == 1 else seqs[groups == np.uint64(group)]).tolist()
                known = self.seen.get(group) or [min(new)]
                seen = sorted({*known, *new})
                self.seen[group] = seen[seen.index(known[0]) :]
        return sum(self._settle(group, final) for group in self.seen if final or group in touched)

    def _settle(self, group: int, final: bool) -> int:
        seen = self.seen[group]
        if seen[-1] - seen[0] == len(seen) - 1:
            self.seen[group] = seen[-1:]
            return 0
        settled = len(seen) if final else max(1, len(seen) - REORDER_CALLS)
        self.seen[group] = seen[settled - 1 :]
        gaps = (later - earlier - 1 for earlier, later in itertools.pairwise(seen[:settled]))
        return sum(gap for gap in gaps if gap < MAX_GAP)
