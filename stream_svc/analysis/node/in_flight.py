"""Where a rank stands in each of its groups: what it has finished, and what it is still in."""

from typing import Annotated, Any

import numpy as np

from stream_svc.model.activity import IN_FLIGHT
from stream_svc.model.columns import UNKNOWN, Mask, Rows
from stream_svc.model.ops import IS_POINT_TO_POINT
from stream_svc.model.state import Shape
from stream_svc.model.summary import PENDING, POSITIONS

# A host runs about a thousand launches ahead of a stuck device. Only the oldest decide a stall.
MAX_UNFINISHED = 4096
MAX_REPORTED = 32
MAX_GROUPS_OF_A_RANK = 256

# The group, then the op and peer of a send or receive, whose `seq` counts apart.
_Lane = tuple[int, int, int]


class InFlightState(Shape):
    pending: Annotated[Rows, PENDING]
    positions: Annotated[Rows, POSITIONS]


class InFlight:
    def __init__(self) -> None:
        self._open: dict[tuple[_Lane, int], tuple[int, int, int]] = {}  # start, op, bytes; by launch
        self._finished: dict[int, int] = {}  # the highest `seq` by group
        self.has_skipped = False  # one number alone is missing; a producer that samples leaves longer gaps

    def update(self, calls: Rows, *, replace: bool) -> Mask:
        """Take a rank's rows, and return those that are the first mention of their call."""
        first_mention = np.ones(len(calls), bool)
        unfinished = calls["end_ns"] == IN_FLIGHT
        earlier = self._open
        if replace:
            self._open, self._finished = {}, {}
        if earlier or unfinished.any():
            columns = [calls[name].tolist() for name in ("group", "op", "peer", "seq", "start_ns", "bytes")]
            for row, (group, op, peer, seq, start, size) in enumerate(zip(*columns, strict=True)):
                key = (_lane(group, op, peer), seq if seq != UNKNOWN else -start)
                first_mention[row] = key not in earlier and key not in self._open
                if not unfinished[row]:
                    self._open.pop(key, None)
                elif len(self._open) < MAX_UNFINISHED:
                    self._open.setdefault(key, (start, op, size))
        self._note_finished(
            calls.compress(~unfinished & (calls["seq"] >= 0) & ~IS_POINT_TO_POINT.take(calls["op"]))
        )
        return first_mention

    def _note_finished(self, calls: Rows) -> None:
        for group in sorted(set(calls["group"].tolist())):
            if group in self._finished or len(self._finished) < MAX_GROUPS_OF_A_RANK:
                seqs = calls["seq"][calls["group"] == group]
                before, highest = self._finished.get(group, int(seqs[0]) - 1), int(seqs.max())
                if highest - before > len(seqs):
                    self.has_skipped |= 2 in np.diff(np.sort(np.append(seqs, before)))
                self._finished[group] = max(highest, before)

    def forget_before(self, time_ns: int) -> None:
        """A call that is still open a whole step later has only lost its completing line."""
        if self._open:
            self._open = {key: value for key, value in self._open.items() if value[0] >= time_ns}

    def pending(self, rank: int, limit: int = MAX_REPORTED) -> list[tuple[Any, ...]]:
        """Rows of `PENDING`."""
        rows = [
            (rank, group, max(seq, UNKNOWN), start, peer, op, size)
            for ((group, lane_op, peer), seq), (start, op, size) in self._open.items()
            # A group's collectives end in order, so one behind a finished one is over too.
            if lane_op or seq < 0 or seq > self._finished.get(group, UNKNOWN)
        ]
        return list(rows[:limit])

    def position(self, group: int) -> int:
        return self._finished.get(group, UNKNOWN)

    def positions(self, rank: int) -> list[tuple[Any, ...]]:
        """Rows of `POSITIONS`."""
        return [(rank, group, seq) for group, seq in self._finished.items()]

    def save(self) -> InFlightState:
        pending = np.array(self.pending(0, MAX_UNFINISHED), PENDING.dtype)
        return InFlightState(pending, np.array(self.positions(0), POSITIONS.dtype))

    def load(self, state: InFlightState) -> None:
        self._finished = {group: seq for _, group, seq in state.positions.tolist()}
        self._open = {
            (_lane(group, op, peer), seq if seq != UNKNOWN else -start): (start, op, size)
            for _, group, seq, start, peer, op, size in state.pending.tolist()
        }


def _lane(group: int, op: int, peer: int) -> _Lane:
    return (group, op, peer) if IS_POINT_TO_POINT[op] else (group, 0, UNKNOWN)
