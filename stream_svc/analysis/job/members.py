"""A job's ranks: who they are, who speaks for them, and where each stands."""

from collections.abc import Sequence

import msgspec

from stream_svc.model.columns import Rows
from stream_svc.model.findings import Culprit
from stream_svc.model.job import RankInfo
from stream_svc.model.summary import OPERATORS, PENDING, POSITIONS, RankProgress, Summary

# More than clocks disagree by, and than one rank's data trails another's.
RESTART_SKEW_NS = 60 * 10**9


class Member(msgspec.Struct, kw_only=True):
    info: RankInfo
    sender: str
    progress: RankProgress
    as_of: tuple[int, int] = (0, 0)  # the epoch and sequence of `progress`
    heard_s: float = 0.0  # when it last gave a sign of life
    superseded: bool = False  # others have restarted, and it has not been heard from since
    # The tables of the summary that last spoke of it. Few are ever read, so they are not split by rank.
    pending_table: Rows = msgspec.field(default_factory=PENDING.rows)
    position_table: Rows = msgspec.field(default_factory=POSITIONS.rows)
    operator_table: Rows = msgspec.field(default_factory=OPERATORS.rows)
    operator_names: Sequence[str] = ()

    @property
    def rank(self) -> int:
        return self.progress.rank

    def as_culprit(self) -> Culprit:
        return Culprit(self.rank, self.info.node, self.info.device)

    def pending(self) -> Rows:
        table = self.pending_table
        return table.compress(table["rank"] == self.rank) if len(table) else table

    def positions(self) -> dict[int, int]:
        return {group: seq for rank, group, seq in self.position_table.tolist() if rank == self.rank}

    def operators(self) -> dict[str, int]:
        rows = self.operator_table.tolist()
        return {self.operator_names[name]: time for rank, name, time in rows if rank == self.rank}


class Changes(msgspec.Struct):
    restarted: bool = False  # the first rank of a new attempt
    advanced: bool = False
    recut: list[int] = []  # ranks whose earlier steps no longer compare with the new ones
    ignored: list[int] = []  # ranks that have moved to another node since this summary


class Members:
    def __init__(self) -> None:
        self.by_rank: dict[int, Member] = {}
        self.version = 0  # changes with any `RankInfo`
        self._restarted_ns = 0
        self._claims: dict[tuple[str, int], RankInfo] = {}

    def update(self, summary: Summary, now_s: float) -> Changes:
        changes = Changes()
        as_of = (summary.epoch, summary.sequence)
        infos = {info.rank: info for info in summary.ranks}
        # Copies, so that these small tables do not keep a whole message alive.
        pending, positions = PENDING.copy(summary.pending), POSITIONS.copy(summary.positions)
        operators = OPERATORS.copy(summary.operators)
        profiled = set(operators["rank"].tolist())
        for progress in summary.progress:
            member = self._member(summary.node, progress, infos.get(progress.rank), as_of, changes)
            if member is None:
                continue
            if progress != member.progress or member.as_of == (0, 0):
                member.heard_s = now_s
            if (progress.progress_ns or 0) > (member.progress.progress_ns or 0):
                changes.advanced = True
                if member.superseded and (progress.progress_ns or 0) > self._restarted_ns + RESTART_SKEW_NS:
                    # It works on, well after the restart, so only some ranks were replaced.
                    member.superseded, self.version = False, self.version + 1
            member.progress, member.as_of = progress, as_of
            member.pending_table, member.position_table = pending, positions
            if progress.rank in profiled:
                member.operator_table, member.operator_names = operators, summary.strings
        return changes

    def _member(
        self,
        sender: str,
        progress: RankProgress,
        info: RankInfo | None,
        as_of: tuple[int, int],
        changes: Changes,
    ) -> Member | None:
        """None when something newer is known of the rank."""
        rank = progress.rank
        member = self.by_rank.get(rank)
        if member is None:
            self.version += 1
            blank = RankProgress(rank=rank, generation=progress.generation)
            member = Member(info=info or RankInfo(rank=rank), sender=sender, progress=blank)
            self.by_rank[rank] = member
            return member
        moved = member.sender != sender
        if moved and (progress.progress_ns or 0) <= (member.progress.progress_ns or 0):
            if info is not None and len(self._claims) < len(self.by_rank):
                self._claims[sender, rank] = info
            changes.ignored.append(rank)
            return None
        if not moved and as_of < member.as_of:
            if info is not None and info.updated(member.info) != member.info:
                member.info, self.version = info.updated(member.info), self.version + 1
            return None
        info = self._claims.pop((sender, rank), None) if info is None and moved else info
        new_attempt = info is not None and member.info.attempt not in (None, info.attempt)
        if moved or new_attempt:
            self._restart(member, changes)
        if (
            moved
            or new_attempt
            or as_of[0] != member.as_of[0]
            or progress.generation != member.progress.generation
        ):
            changes.recut.append(rank)
        if info is not None and info != member.info:
            member.info, self.version = info, self.version + 1
        member.sender = sender
        return member

    def _restart(self, member: Member, changes: Changes) -> None:
        if not member.superseded:
            changes.restarted = True
            self._restarted_ns = max(other.progress.progress_ns or 0 for other in self.by_rank.values())
            for other in self.by_rank.values():
                other.superseded = True
        member.superseded = False
        self.version += 1

    def current(self) -> dict[int, Member]:
        """The ranks of the present attempt."""
        return {rank: member for rank, member in sorted(self.by_rank.items()) if not member.superseded}
