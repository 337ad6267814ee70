"""Who blocks whom, from each rank's oldest unfinished call.

The host runs ahead of the device, so only the oldest call tells where a rank really stands.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from stream_svc.analysis.job.members import Member
from stream_svc.model.job import Group
from stream_svc.model.ops import POINT_TO_POINT, Op


class PendingCall(NamedTuple):
    group: int
    seq: int
    start_ns: int
    peer: int
    op: int

    @property
    def is_send(self) -> bool:
        return self.op in POINT_TO_POINT


@dataclass(frozen=True)
class Blockage:
    heads: dict[int, PendingCall]  # the call that each blocked rank is in
    absent: set[int]  # others wait for them, and they wait for nobody
    behind: set[int]  # in a call that the other members have left
    deadlocked: set[int]  # they wait for each other, in different calls
    first_waiters: dict[int, int]  # for a rank that is waited for, one that waits for it


def find_blockage(members: Mapping[int, Member], groups: Mapping[int, Group]) -> Blockage:
    """`members` is the ranks whose state is known. Any other member of a group has not arrived."""
    pending = {
        rank: [PendingCall(*row[1:]) for row in member.pending().tolist()] for rank, member in members.items()
    }
    heads = {rank: calls[0] for rank, calls in pending.items() if calls}
    inside: dict[tuple[int, int], set[int]] = defaultdict(set)
    waits: dict[int, frozenset[int]] = {}
    behind = set()
    for rank, head in heads.items():
        if not head.is_send:
            inside[head.group, head.seq].add(rank)
        elif head.peer >= 0 and not _meets(rank, head, pending.get(head.peer, [])):
            waits[rank] = frozenset([head.peer])
        elif head.peer < 0 and head.group in groups:
            others = set(groups[head.group].ranks) - {rank}
            waits[rank] = frozenset(o for o in others if o not in heads or heads[o].group != head.group)
    positions = {rank: member.positions() for rank, member in members.items()} if inside else {}
    for (group, seq), ranks in inside.items():
        others = set(groups[group].ranks if group in groups else ()) - ranks
        passed = {
            other
            for other in others
            if _has_passed(group, seq, pending.get(other, []), positions.get(other, {}))
        }
        if passed:
            behind |= ranks
        else:
            waits.update(dict.fromkeys(ranks, frozenset(others)))
    first_waiters = {}
    for awaited, waiter in {awaited: rank for rank, awaited in sorted(waits.items(), reverse=True)}.items():
        first_waiters.update(dict.fromkeys(awaited, waiter))
    absent = {rank for rank in first_waiters if rank not in heads}
    deadlocked = set() if absent or behind else _smallest_side(waits, heads)
    return Blockage(heads, absent, behind, deadlocked, first_waiters)


def _has_passed(group: int, seq: int, pending: list[PendingCall], positions: dict[int, int]) -> bool:
    if positions.get(group, -1) >= seq:
        return True
    # A later call is open and this one is not. A rooted call can be left before the others have come.
    open_seqs = [call.seq for call in pending if call.group == group and not call.is_send]
    return bool(open_seqs) and min(open_seqs) > seq


def _meets(rank: int, head: PendingCall, peer_calls: list[PendingCall]) -> bool:
    """The peer stands at the other half of this transfer, perhaps within a batch of them."""
    for call in peer_calls:
        if not call.is_send:
            break
        if call.group == head.group and call.peer == rank and {call.op, head.op} == {Op.SEND, Op.RECEIVE}:
            return True
    return False


def _smallest_side(waits: dict[int, frozenset[int]], heads: dict[int, PendingCall]) -> set[int]:
    """In a cycle, the few that stand at another call than the many."""
    waiting = {rank for rank, awaited in waits.items() if awaited}
    while True:
        distinct = {waits[rank] for rank in waiting}
        awaited = waiting & set().union(*distinct)
        stuck = {each for each in distinct if each & awaited}
        in_cycle = {rank for rank in awaited if waits[rank] in stuck}
        if in_cycle == waiting:
            break
        waiting = in_cycle
    sides: dict[tuple[int, int], set[int]] = defaultdict(set)
    for rank in waiting:
        sides[heads[rank].group, heads[rank].seq].add(rank)
    smallest = min(sides.values(), key=len, default=set[int]())
    return (
        smallest
        if 3 * len(smallest) <= len(waiting) and sum(len(s) == len(smallest) for s in sides.values()) == 1
        else set()
    )
