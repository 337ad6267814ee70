"""Where each rank of an attempt stands, from its own recording and from what the logs say of it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from stream_svc.analysis import thresholds
from stream_svc.analysis.endings.fates import Fate, fate_of, signal_name
from stream_svc.model.activity import Exit
from stream_svc.model.columns import UNKNOWN
from stream_svc.model.findings import Culprit
from stream_svc.model.job import NO_GROUP, Group, RankInfo, group_key
from stream_svc.model.logs import DEFAULT_GROUP, LoggedCall, LoggedRank
from stream_svc.model.ops import POINT_TO_POINT
from stream_svc.model.summary import LastState, RankProgress


class OpenCall(NamedTuple):
    """It begins as a row of `PENDING`. Here `peer` can also be the one member that a collective waits for."""

    group: int
    seq: int
    start_ns: int
    peer: int
    op: int
    bytes: int = UNKNOWN
    elements: int = UNKNOWN  # a log gives these in place of bytes

    @property
    def is_send(self) -> bool:
        return self.op in POINT_TO_POINT


@dataclass(kw_only=True)
class Standing:
    rank: int
    info: RankInfo
    progress: RankProgress
    calls: list[OpenCall] = field(default_factory=list)  # the one that holds it up comes first
    positions: dict[int, int] = field(default_factory=dict)  # the highest `seq` finished, by group
    exit: Exit | None = None
    fate: Fate = Fate.NO_EXIT
    is_recorded: bool = True  # else only logs speak of it
    is_guessed: bool = False  # see `LoggedRank`

    @property
    def culprit(self) -> Culprit:
        return Culprit(self.rank, self.info.node, self.info.device)

    @property
    def frames(self) -> tuple[str, ...]:
        return self.progress.stack.frames if self.progress.stack else ()

    @property
    def stopped_ns(self) -> int:
        """When it last did anything, on its own clock; 0 if that is unknown."""
        return max(self.progress.progress_ns or 0, self.calls[0].start_ns if self.calls else 0)

    @property
    def alive_ns(self) -> int:
        """Its last sign of life, likewise."""
        return (self.exit and self.exit.time_ns) or max(self.progress.alive_ns, self.stopped_ns)

    @property
    def still_s(self) -> float:
        """How long its own clock proves that it stood still."""
        return max(self.alive_ns - (self.stopped_ns or self.alive_ns), 0) / 1e9

    @property
    def worked_s(self) -> float:
        """From the end of its last call to that of its last work."""
        progress = self.progress
        return ((progress.progress_ns or 0) - (progress.last_call_ns or progress.progress_ns or 0)) / 1e9

    @property
    def is_victim(self) -> bool:
        return self.fate in (Fate.TIMED_OUT, Fate.DISCONNECTED)


@dataclass(kw_only=True)
class StoppedJob:
    ranks: dict[int, Standing]
    groups: Mapping[int, Group]
    world_size: int | None
    long_s: float  # a wait that no healthy step of this job holds
    unreachable: Mapping[int, str] = field(default_factory=dict)  # ranks whose sidecar is silent, and which
    has_abridged_logs: bool = False  # see `LoggedRank`
    is_usual: Callable[[OpenCall], bool] = lambda call: False  # its group has lately finished one like it

    @property
    def size(self) -> int:
        """At least."""
        return max(self.world_size or 0, max(self.ranks, default=-1) + 1)

    @property
    def has_only_logs(self) -> bool:
        return not any(each.is_recorded for each in self.ranks.values())

    def having(self, *fates: Fate) -> list[Standing]:
        return [each for each in self.ranks.values() if each.fate in fates]

    def culprit(self, rank: int) -> Culprit:
        return self.ranks[rank].culprit if rank in self.ranks else Culprit(rank)


def stopped_job(
    states: Iterable[LastState],
    logs: Iterable[LoggedRank],
    groups: Mapping[int, Group],
    world_size: int | None,
    long_s: float,
) -> StoppedJob:
    ranks = {state.progress.rank: _recorded(state) for state in states}
    job = StoppedJob(ranks=ranks, groups=groups, world_size=world_size, long_s=long_s)
    _add_logs(job, current_logs(logs, {rank: each.progress for rank, each in ranks.items()}))
    for each in ranks.values():
        each.fate = _fate(each, long_s)
        if each.fate == Fate.LEFT:
            each.calls = []
    return job


def _recorded(state: LastState) -> Standing:
    progress, calls = state.progress, [OpenCall(*row) for row in state.pending]
    if not progress.is_dump:
        # The host runs ahead of the device, so the oldest call tells where a rank stands. But one that a
        # later call has overtaken runs in the background, or has only lost the line that ended it.
        calls.sort(key=lambda call: call.start_ns < (progress.last_call_ns or 0))
    return Standing(
        rank=progress.rank,
        info=state.info,
        progress=progress,
        calls=calls,
        positions=dict(state.positions),
        exit=progress.exit,
    )


def _fate(rank: Standing, long_s: float) -> Fate:
    fate = fate_of(rank.exit) if rank.fate == Fate.NO_EXIT else rank.fate
    if fate == Fate.NO_EXIT and rank.progress.phase == "shutdown" and not rank.calls:
        return Fate.LEFT
    # A watchdog takes its process down with an abort, after a timeout as after a peer's failure.
    if (
        fate == Fate.FAILED
        and rank.calls
        and rank.exit
        and not rank.exit.error
        and signal_name(rank.exit) == "SIGABRT"
    ):
        fate = Fate.UNEXPLAINED
    if fate == Fate.UNEXPLAINED and rank.calls and rank.still_s >= long_s:
        return Fate.TIMED_OUT
    return fate


def current_logs(logs: Iterable[LoggedRank], recorded: Mapping[int, RankProgress]) -> list[LoggedRank]:
    """The newest first, without those of an earlier run or attempt."""
    logs = sorted((each for each in logs if not each.is_withdrawn), key=lambda each: -each.written_ns)
    failed_ns = next((each.written_ns for each in logs if each.call or each.exit), 0)
    logs = [each for each in logs if each.written_ns >= failed_ns - thresholds.ONE_ENDING_S * 10**9]
    for each in logs:
        if (each.call or each.exit) and (progress := recorded.get(each.rank)) and _went_on(progress, each):
            return []
    return logs


def _went_on(progress: RankProgress, log: LoggedRank) -> bool:
    if progress.exit:
        return fate_of(progress.exit) == Fate.LEFT
    has_worked_since = (progress.progress_ns or 0) > log.written_ns + thresholds.CLOCK_SKEW_S * 10**9
    return has_worked_since or bool(progress.former_end_ns)


def _add_logs(job: StoppedJob, logs: list[LoggedRank]) -> None:
    # A profile covers some steps of a job, and says nothing of how it ended.
    is_recorded = any(
        each.calls or each.exit or each.progress.heartbeat_ns or each.progress.is_dump
        for each in job.ranks.values()
    )
    if not is_recorded and any(log.call or log.exit for log in logs):
        for each in job.ranks.values():
            each.is_recorded, each.positions, each.progress = False, {}, RankProgress(rank=each.rank)
    job.has_abridged_logs = any(log.is_abridged for log in logs)
    rank_at = {place: log.rank for log in logs for place in log.places.items()}
    for log in logs:
        if log.rank not in job.ranks:
            job.ranks[log.rank] = Standing(
                rank=log.rank, info=RankInfo(), progress=RankProgress(rank=log.rank), is_recorded=False
            )
        rank = job.ranks[log.rank]
        rank.info = RankInfo(node=log.node, device=log.device).updated(rank.info)
        job.world_size = job.world_size or log.world_size
        # A log's times are in an unknown zone, and cannot be set beside a recording's.
        end = replace(log.exit, time_ns=None) if log.exit and is_recorded else log.exit
        if not (log.is_guessed and rank.is_recorded):
            rank.exit = rank.exit.completed_by(end) if rank.exit else end
            rank.is_guessed |= log.is_guessed
            rank.fate = Fate.TIMED_OUT if log.call else rank.fate
            if log.call and not (rank.calls and (rank.is_recorded or rank.calls[0].group != NO_GROUP)):
                rank.calls = [_logged_call(log.call, rank_at, job.groups if is_recorded else None)]
    default = group_key(DEFAULT_GROUP)
    for log in logs:
        rank = job.ranks[log.rank]
        if log.launched is not None and log.completed is not None and not rank.is_recorded:
            rank.positions.setdefault(default, log.completed)
            if log.launched > log.completed and not rank.calls:
                call = LoggedCall(group=DEFAULT_GROUP, seq=log.completed + 1)
                rank.calls = [_logged_call(call, rank_at, job.groups if is_recorded else None)]
    if logs and not is_recorded:
        names = {log.call.group for log in logs if log.call and log.call.group}
        groups = {group_key(name): Group(key=group_key(name), name=name) for name in names}
        groups[default] = Group(key=default, name=DEFAULT_GROUP, ranks=tuple(range(job.size)), size=job.size)
        job.groups = {**groups, **job.groups}


def _logged_call(
    call: LoggedCall, rank_at: Mapping[tuple[str, int], int], recorded_groups: Mapping[int, Group] | None
) -> OpenCall:
    key, peer = group_key(call.group) if call.group else NO_GROUP, call.peer
    if peer is not None and call.group not in (None, DEFAULT_GROUP):
        peer = rank_at.get((call.group or "", peer))
    # A recording that names its groups in another way cannot be lined up with the log.
    if (recorded_groups is not None and key not in recorded_groups) or (
        peer is None and call.peer is not None
    ):
        key = NO_GROUP
    seq, peer, elements = (UNKNOWN if each is None else each for each in (call.seq, peer, call.elements))
    start_ns = call.start_ns if recorded_groups is None else None
    return OpenCall(key, seq, start_ns or 0, peer, call.op, elements=elements)
