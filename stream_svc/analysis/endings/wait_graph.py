"""Who waits for whom.

A `Wait` is one unfinished call with the ranks that stand in it. It is held up by each rank that it still
needs, and so by whatever holds those up. Sets of waits are kept as the bits of an integer.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from stream_svc.analysis.endings.fates import awaited_ranks
from stream_svc.analysis.endings.standings import OpenCall, Standing, StoppedJob
from stream_svc.model.job import NO_GROUP
from stream_svc.model.ops import Op

# A rank can leave these before the others have come.
_ROOTED = (Op.BROADCAST, Op.REDUCE, Op.SCATTER, Op.GATHER, Op.OTHER)


@dataclass(eq=False)
class Wait:
    bit: int
    call: OpenCall | None  # None: an error shows that the rank waited, and nothing shows where
    ranks: list[int] = field(default_factory=list)
    missing: set[int] = field(default_factory=set)
    passed: set[int] = field(default_factory=set)  # members that have left the call behind
    is_open_ended: bool = False  # it may wait for any rank
    holds_up: int = 0  # the waits that cannot end before this one; itself too, if it lies on a cycle

    @property
    def reach(self) -> int:
        return self.bit | self.holds_up


class WaitGraph:
    def __init__(self, job: StoppedJob, waiters: Mapping[int, Standing]) -> None:
        self._job, self._waiters = job, waiters
        by_call: dict[Hashable, Wait] = {}
        self.wait_of: dict[int, Wait] = {}
        for rank, standing in waiters.items():
            call = standing.calls[0] if standing.calls else None
            is_shared = call and call.group != NO_GROUP and not call.is_send and call.peer < 0
            key = call[:2] if call and is_shared else rank if call else None
            wait = self.wait_of[rank] = by_call.get(key) or Wait(1 << len(by_call), call)
            by_call[key] = wait
            wait.ranks.append(rank)
        self.waits = list(by_call.values())
        self.awaiting: dict[int, list[Wait]] = defaultdict(list)  # by the rank that they miss
        self._seen_in: dict[int, set[int]] = defaultdict(set)
        for rank, standing in job.ranks.items():
            for group in (*standing.positions, *(call.group for call in standing.calls)):
                self._seen_in[group].add(rank)
        for wait in self.waits:
            self._find_missing(wait)
            for rank in wait.missing:
                self.awaiting[rank].append(wait)
        self._spread()
        self.open_ended = reach_of(wait for wait in self.waits if wait.is_open_ended)

    def members(self, group: int) -> set[int]:
        """A group may have been stated anew since, by an attempt of another size."""
        stated = self._job.groups[group].ranks if group in self._job.groups else ()
        return self._seen_in[group].union(
            rank for rank in stated if rank < (self._job.world_size or rank + 1)
        )

    def _find_missing(self, wait: Wait) -> None:
        call, rank = wait.call, wait.ranks[0]
        if call is None:
            if self._job.has_only_logs:
                named = {peer for each in wait.ranks for peer in awaited_ranks(self._waiters[each].exit)}
                wait.missing = named.difference(self._waiters)
            wait.is_open_ended = not wait.missing
        elif call.peer >= 0:
            if call.peer != rank and not _meets(rank, call, self._calls_of(call.peer)):
                wait.missing = {call.peer}
        elif call.group == NO_GROUP:
            wait.is_open_ended = True
        else:
            others = self.members(call.group).difference(wait.ranks)
            stated = self._job.groups.get(call.group)
            is_logged = not self._job.ranks[rank].is_recorded
            wait.is_open_ended = is_logged and (call.is_send or not (stated and stated.whole))
            if not call.is_send:
                wait.passed = {other for other in others if self._has_passed(other, call)}
                if not wait.passed or call.op in _ROOTED:
                    wait.missing = others - wait.passed
            elif not is_logged:
                wait.missing = {
                    o for o in others if all(c.group != call.group for c in self._calls_of(o)[:1])
                }

    def _calls_of(self, rank: int) -> list[OpenCall]:
        return self._waiters[rank].calls if rank in self._waiters else []

    def _has_passed(self, rank: int, call: OpenCall) -> bool:
        standing = self._job.ranks.get(rank)
        if standing is None or call.seq < 0:
            return False
        # Some producers record a call that raised as finished.
        raised_in_it = rank in self._waiters and not standing.calls
        if standing.positions.get(call.group, -1) >= call.seq + raised_in_it:
            return True
        open_seqs = [each.seq for each in standing.calls if each.group == call.group and not each.is_send]
        return bool(open_seqs) and min(open_seqs) > call.seq

    def _spread(self) -> None:
        holders = {
            wait: {self.wait_of[rank] for rank in wait.missing if rank in self.wait_of} for wait in self.waits
        }
        changed = set(self.waits)
        while changed:
            latest, changed = changed, set()
            for wait in latest:
                for holder in holders[wait]:
                    if holder.holds_up | wait.reach != holder.holds_up:
                        holder.holds_up |= wait.reach
                        changed.add(holder)

    def held_up_by(self, ranks: Iterable[int]) -> int:
        return reach_of({wait for rank in ranks for wait in self.awaiting.get(rank, ())})

    def cycles(self) -> list[list[Wait]]:
        """The sets of waits that all hold each other up, and that no other such set holds up."""
        by_reach: dict[int, list[Wait]] = defaultdict(list)
        for wait in self.waits:
            if wait.holds_up & wait.bit:
                by_reach[wait.reach].append(wait)
        return [
            waits
            for reach, waits in by_reach.items()
            if not any(other != reach and other & reach == reach for other in by_reach)
        ]

    def has_cycle(self, waits: Iterable[Wait]) -> bool:
        left = set(waits)
        while free := {w for w in left if not any(self.wait_of.get(rank) in left for rank in w.missing)}:
            left -= free
        return bool(left)


def reach_of(waits: Iterable[Wait]) -> int:
    return reduce(or_, (wait.reach for wait in waits), 0)


def _meets(rank: int, call: OpenCall, peer_calls: list[OpenCall]) -> bool:
    """The peer stands at the other half of this transfer, perhaps within a batch of them."""
    for other in peer_calls:
        if not other.is_send:
            break
        if other.group == call.group and other.peer == rank and {other.op, call.op} == {Op.SEND, Op.RECEIVE}:
            return True
    return False
