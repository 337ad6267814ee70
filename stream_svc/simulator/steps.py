"""A step as it was played. Times are true nanoseconds since the job's start, or infinity for never."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from stream_svc.simulator.cluster import Cluster, Floats, Ints
from stream_svc.simulator.program import Channel, Instruction, Program


@dataclass(frozen=True)
class OpTimes:
    """One step of a stage, by [operation, column], or of one rank, by [operation]."""

    program: Program
    seq: Ints  # by [operation]
    gap: Floats  # the host's delay before it
    ready: Floats  # when the rank reached it; only a background collective starts later
    start: Floats
    met: Floats  # when its last member arrived
    end: Floats
    sent: Floats | None = None  # relative to the operation's `bytes`; None where sizes never vary
    received: Floats | None = None

    def column(self, column: int) -> "OpTimes":
        gap, ready, start, met, end = (
            each[:, column] for each in (self.gap, self.ready, self.start, self.met, self.end)
        )
        sent, received = (None if each is None else each[:, column] for each in (self.sent, self.received))
        return OpTimes(self.program, self.seq, gap, ready, start, met, end, sent, received)


def rank_timeline(cluster: Cluster, stages: list[OpTimes], rank: int) -> OpTimes:
    return stages[int(cluster.stage[rank])].column(cluster.column[rank])


class PlayedAttempt(NamedTuple):
    number: int
    began: float  # when its processes started
    first_step: int


FIRST_ATTEMPT = PlayedAttempt(0, 0.0, 0)


class ProcessExit(NamedTuple):
    time: float
    code: int | None = None  # with no code and no signal, nothing records the exit
    signal: int | None = None
    error: str | None = None
    by_launcher: bool = False  # which was stopping its workers


class StrayCall(NamedTuple):
    """One that a rank makes in place of what its program says, and that never ends."""

    op: Instruction
    seq: int
    start: float


@dataclass
class AttemptEnd:
    """How an attempt ends, other than with the job's last step. The tables are by rank."""

    over: float = 0.0  # when the last thing happens
    in_startup: bool = False
    absent: set[int] = field(default_factory=set)  # never joined the start-up
    exits: dict[int, ProcessExit] = field(default_factory=dict)
    strays: dict[int, StrayCall] = field(default_factory=dict)
    works_alone_from: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Step:
    number: int  # counted on through restarts
    stated_number: int  # as the training loop counts: a restart goes back to the last checkpoint
    attempt: PlayedAttempt
    cluster: Cluster
    stages: list[OpTimes]
    stalled: bool  # it never ends, and is its attempt's last
    ending: AttemptEnd | None
    factors: dict[int, float]  # of the faults that struck, by their index
    # The rest are by rank. Own time is the kernels and host gaps, without the phases after the step.
    start: Floats
    own_ns: Floats
    loader_ns: Floats
    pause_ns: Floats
    tokens: Floats
    # Plays it again with the same noise, less some faults (by index) and kinds of unevenness.
    replay: Callable[[Collection[object]], list[OpTimes]]

    def timeline(self, rank: int) -> OpTimes:
        return rank_timeline(self.cluster, self.stages, rank)

    def arrivals(self, rank: int, channel: Channel) -> Floats:
        """When the rank began each of its operations on a channel."""
        stage = self.stages[self.cluster.stage[rank]]
        starts: Floats = stage.start[stage.program.rows[channel], self.cluster.column[rank]]
        return starts
