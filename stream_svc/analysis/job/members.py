"""A job's ranks: who they are, which sender reports each, and how far each has got.

When one rank shows that the job has restarted, the others are superseded: left out of the analysis until
they too are heard from in the new attempt.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from stream_svc.model.bounded import BoundedDict
from stream_svc.model.columns import Rows
from stream_svc.model.findings import Culprit
from stream_svc.model.job import RankInfo
from stream_svc.model.summary import OPERATORS, PENDING, POSITIONS, LastState, RankProgress, Summary

# The slack in comparing two ranks' times: more than clocks disagree by, or one's data trails another's.
RESTART_SKEW_NS = 60 * 10**9
# Of two senders that report one rank at the same time, the first counts until it has been silent so long.
TAKEOVER_S = 150.0
# Descriptions of ranks from a second sender, kept in case it takes them over. The oldest go first.
MAX_CLAIMS = 32_768


class Member(msgspec.Struct, kw_only=True):
    info: RankInfo
    sender: str
    progress: RankProgress
    as_of: tuple[int, int] = (0, 0)  # the epoch and sequence of `progress`
    heard_s: float = 0.0  # when it last gave a sign of life
    advanced_s: float = 0.0  # when it last did some work, or was first heard of
    superseded: bool = False  # others have restarted, and it has not been heard from since
    # The tables of the summary that last reported it. Few are ever read, so they are not split by rank.
    pending_table: Rows = msgspec.field(default_factory=PENDING.rows)
    position_table: Rows = msgspec.field(default_factory=POSITIONS.rows)
    operator_table: Rows = msgspec.field(default_factory=OPERATORS.rows)
    operator_names: Sequence[str] = ()

    @property
    def rank(self) -> int:
        return self.progress.rank

    def as_culprit(self) -> Culprit:
        return Culprit(self.rank, self.info.node, self.info.device)

    def operators(self) -> dict[str, int]:
        rows = self.operator_table.tolist()
        return {self.operator_names[name]: time for rank, name, time in rows if rank == self.rank}


def last_states(members: Iterable[Member]) -> list[LastState]:
    split: dict[int, dict[int, list[Any]]] = {}  # each table is gone through once, for all of its ranks

    def rows_of(rank: int, table: Rows) -> list[Any]:
        if id(table) not in split:
            split[id(table)] = defaultdict(list)
            for row in table.tolist():
                split[id(table)][row[0]].append(row[1:])
        return split[id(table)][rank]

    return [
        LastState(
            info=each.info,
            progress=each.progress,
            pending=rows_of(each.rank, each.pending_table),
            positions=rows_of(each.rank, each.position_table),
        )
        for each in members
    ]


class RivalClaim(msgspec.Struct):
    """A rank as a sender reports it, while another sender's reports of it count."""

    info: RankInfo
    progress: RankProgress
    heard_s: float


class MemberChanges(msgspec.Struct):
    restarted: bool = False  # the first rank of a new attempt
    advanced: bool = False
    recut: list[int] = []  # ranks whose earlier steps no longer compare with the new ones
    withdrawn: list[int] = []
    ended: list[Member] = []  # as they were last known in an attempt that is over
    ignored: list[int] = []  # ranks that another sender reports
    # For ranks that have had a former attempt: its calls ended before this time; None for all of them.
    former_until_ns: dict[int, int | None] = {}


class _Restart(msgspec.Struct, frozen=True):
    """The job's latest, as its first rank showed it. Ranks need not agree on the name of an attempt."""

    at_ns: int
    attempt: str | None

    def precedes(self, info: RankInfo, progress: RankProgress) -> bool:
        # A rank that works on, well after the restart, was not among those replaced.
        works_on = (progress.progress_ns or 0) > self.at_ns + RESTART_SKEW_NS
        same_name = self.attempt is not None and info.attempt == self.attempt
        return same_name or works_on or _began_after(progress, self.at_ns)


def _began_after(progress: RankProgress, time_ns: int) -> bool:
    """Clocks disagree, so it is enough that most of its work is later, and none of it much earlier."""
    started_ns, latest_ns = progress.started_ns, progress.progress_ns or 0
    return bool(
        started_ns and started_ns > time_ns - RESTART_SKEW_NS and started_ns + latest_ns > 2 * time_ns
    )


class Members:
    def __init__(self) -> None:
        self.by_rank: dict[int, Member] = {}
        self.version = 0  # changes with the ranks of the present attempt, and with any `RankInfo`
        self._restart: _Restart | None = None
        self._last_heard: Member | None = None
        self.claims = BoundedDict[tuple[str, int], RivalClaim](MAX_CLAIMS)

    def update(self, summary: Summary, now_s: float) -> MemberChanges:
        changes = MemberChanges()
        as_of = (summary.epoch, summary.sequence)
        infos = {info.rank: info for info in summary.ranks}
        pending, positions, operators = summary.pending, summary.positions, summary.operators
        profiled = set(operators["rank"].tolist())
        for progress in summary.progress:
            member = self._member_to_update(summary, progress, infos.get(progress.rank), now_s, changes)
            if member is None:
                continue
            if progress != member.progress or member.as_of == (0, 0):
                member.heard_s = now_s
            advanced = (progress.progress_ns or 0) > (member.progress.progress_ns or 0)
            changes.advanced |= advanced
            if advanced or not member.advanced_s or progress.generation != member.progress.generation:
                member.advanced_s = now_s
            if member.superseded and self._restart and self._restart.precedes(member.info, progress):
                member.superseded, self.version = False, self.version + 1
            member.progress, member.as_of, self._last_heard = progress, as_of, member
            member.pending_table, member.position_table = pending, positions
            if progress.rank in profiled:
                member.operator_table, member.operator_names = operators, summary.strings
        if self._restart is not None:
            for member in filter(None, (self.by_rank.get(each.rank) for each in summary.progress)):
                if member.superseded:
                    changes.ended.append(member)
                if member.superseded or member.progress.former_end_ns:
                    until_ns = None if member.superseded else member.progress.started_ns
                    changes.former_until_ns[member.rank] = until_ns
        return changes

    def _member_to_update(
        self,
        summary: Summary,
        progress: RankProgress,
        info: RankInfo | None,
        now_s: float,
        changes: MemberChanges,
    ) -> Member | None:
        """The member, unless something newer is known of the rank."""
        rank, member = progress.rank, self.by_rank.get(progress.rank)
        is_own = member is not None and member.sender == summary.node
        if member is not None and is_own and (summary.epoch, summary.sequence) < member.as_of:
            if info is not None and info.updated(member.info) != member.info:
                member.info, self.version = info.updated(member.info), self.version + 1
            return None
        if progress.withdrawn:
            changes.ignored.append(rank)
            if is_own:
                del self.by_rank[rank]
                changes.withdrawn.append(rank)
                self.version += 1
            return None
        claim = None if is_own else self.claims.pop((summary.node, rank), None)
        info = info or (claim.info if claim else None)
        if member is None:
            return self._admit(summary.node, progress, info or RankInfo(rank=rank), changes)
        restarts = _has_restarted(member, progress, info) if is_own else _has_moved(member, progress)
        if not is_own and not restarts and not _may_take_over(member, progress, now_s):
            if info:
                heard_s = claim.heard_s if claim and claim.progress == progress else now_s
                self.claims[summary.node, rank] = RivalClaim(info, progress, heard_s)
            changes.ignored.append(rank)
            return None
        if not is_own:  # if the former sender goes on with it, that is another job's rank
            self.claims[member.sender, rank] = RivalClaim(member.info, member.progress, member.heard_s)
        same_steps = summary.epoch == member.as_of[0] and progress.generation == member.progress.generation
        if restarts or not (is_own and same_steps):
            changes.recut.append(rank)
        if restarts:
            self._note_restart(member, progress, info, changes)
        if info is not None and info != member.info:
            member.info, self.version = info, self.version + 1
        member.sender = summary.node
        return member

    def _admit(self, sender: str, progress: RankProgress, info: RankInfo, changes: MemberChanges) -> Member:
        """A rank can be first heard of after it has restarted, or from before the others did."""
        former_end_ns, known = progress.former_end_ns, self._restart
        if former_end_ns and (known is None or former_end_ns > known.at_ns + RESTART_SKEW_NS):
            changes.restarted |= self._supersede(_Restart(former_end_ns, info.attempt), changes)
        elif (last := self._last_heard) and not last.superseded and _has_resized(last, progress, info):
            changes.restarted |= self._supersede(_Restart(last.progress.progress_ns or 0, None), changes)
        blank = RankProgress(rank=progress.rank, generation=progress.generation)
        member = self.by_rank[progress.rank] = Member(info=info, sender=sender, progress=blank)
        member.superseded = bool(known and progress.started_ns and not former_end_ns)
        self.version += 1
        return member

    def _note_restart(
        self, member: Member, progress: RankProgress, info: RankInfo | None, changes: MemberChanges
    ) -> None:
        if not member.superseded:
            former_end_ns = progress.former_end_ns or member.progress.progress_ns or 0
            at_ns = max(former_end_ns, (progress.started_ns or 0) - RESTART_SKEW_NS)
            new_name = info.attempt if info and info.attempt != member.info.attempt else None
            self._supersede(_Restart(at_ns, new_name), changes)
            changes.restarted = True
        member.superseded = False
        self.version += 1

    def _supersede(self, restart: _Restart, changes: MemberChanges) -> bool:
        """Set aside the ranks that are not of the new attempt, and say whether there were any."""
        self._restart = restart
        current = (member for member in self.by_rank.values() if not member.superseded)
        former = [member for member in current if not restart.precedes(member.info, member.progress)]
        for member in former:
            member.superseded = True
            changes.recut.append(member.rank)
            changes.ended.append(copy.copy(member))
        return bool(former)

    def current(self) -> dict[int, Member]:
        """The ranks of the present attempt."""
        return {rank: member for rank, member in sorted(self.by_rank.items()) if not member.superseded}


def _has_restarted(member: Member, progress: RankProgress, info: RankInfo | None) -> bool:
    attempts = (member.info.attempt, info.attempt if info else None)
    renamed = None not in attempts and attempts[0] != attempts[1]
    # The summary that named the new attempt may have been lost.
    return renamed or progress.former_end_ns not in (None, member.progress.former_end_ns)


def _has_moved(member: Member, progress: RankProgress) -> bool:
    """Whether another sender's rank is this one started again, and not a second view of it."""
    known_ns = member.progress.progress_ns or 0
    if progress.started_ns is None:
        return (progress.progress_ns or 0) > known_ns
    return _began_after(progress, known_ns)


def _has_resized(other: Member, progress: RankProgress, info: RankInfo) -> bool:
    """A job that has grown can show it first on a node that it has gained."""
    sizes, known_ns = (other.info.world_size, info.world_size), other.progress.progress_ns
    return None not in sizes and sizes[0] != sizes[1] and bool(known_ns and _began_after(progress, known_ns))


def _may_take_over(member: Member, progress: RankProgress, now_s: float) -> bool:
    is_ahead = (progress.progress_ns or 0) > (member.progress.progress_ns or 0)
    return is_ahead and now_s - member.heard_s > TAKEOVER_S
