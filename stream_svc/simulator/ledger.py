"""Where a job's time went. A fault's cost is how much sooner its steps end when played again without it."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np

from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.load import unevenness
from stream_svc.simulator.spec import Fault
from stream_svc.simulator.steps import OpTimes, Step

MAX_EPISODES = 1000  # kept of each fault, the latest; a job may play without end
FINDING_KINDS = {
    **dict.fromkeys(("device", "throttle", "host", "loader"), "slow_rank"),
    **dict.fromkeys(("exception", "kill"), "crash"),
    **dict.fromkeys(("preempt", "requeue", "algorithm")),
    "link": "slow_link",
    "stage": "slow_stage",
}

Burden = int | str  # a fault's index, or a kind of uneven load


def finding_kind(fault: Fault) -> str | None:
    return "job_slowdown" if fault.whole_job else FINDING_KINDS.get(fault.kind, "stall")


@dataclass(frozen=True)
class Cost:
    lost_seconds: float
    lost_ratio: float  # of the steps from its onset to its end, those between bursts too


@dataclass
class FaultEpisode:
    """An unbroken run of steps in which a fault struck. Seconds count from the job's start."""

    onset: int
    end: int
    start_seconds: float
    end_seconds: float
    factor: float = 1.0  # the mean
    lost_seconds: float = 0.0
    step_seconds: float = 0.0  # without the checkpoints and evaluations between its steps


@dataclass(frozen=True)
class TrueGoodput:
    seconds: float  # the whole job's, from its start to its last record
    ratio: float
    lost_seconds: dict[str, float]  # by kind of finding, `startup`, `checkpoint` and `restart`
    repeated_seconds: float  # of steps that a restart threw away; they count as training


class TimeLedger:
    def __init__(self, cluster: Cluster) -> None:
        self._job = cluster.job
        self._uneven: list[Burden] = [*unevenness(self._job)]
        self._lost: defaultdict[Burden, float] = defaultdict(float)  # these tables hold seconds
        self._spanned: defaultdict[Burden, float] = defaultdict(float)
        self._lost_by_kind: defaultdict[str, float] = defaultdict(float)
        self._episodes: defaultdict[int, deque[FaultEpisode]] = defaultdict(
            lambda: deque(maxlen=MAX_EPISODES)
        )
        self._now = self._unsaved = self._repeated = self._in_steps = 0.0
        self._whole_steps = 0

    @property
    def step_seconds(self) -> float | None:
        return self._in_steps / self._whole_steps if self._whole_steps else None

    def cost(self, burden: Burden) -> Cost:
        return Cost(self._lost[burden], self._lost[burden] / (self._spanned[burden] or math.inf))

    def episodes(self, index: int) -> list[FaultEpisode]:
        return list(self._episodes[index])

    def goodput(self) -> TrueGoodput:
        # An early stage has time to spare, so sharing its work out can lengthen the steps. That is no loss.
        lost = {kind: seconds for kind, seconds in self._lost_by_kind.items() if seconds > 0}
        return TrueGoodput(self._now, 1 - sum(lost.values()) / (self._now or math.inf), lost, self._repeated)

    def book(self, step: Step) -> None:
        start = float(step.start[0]) / 1e9
        if step.number == step.attempt.first_step:
            self._lose("restart", until=step.attempt.began / 1e9)
            self._lose("startup", until=start)
            self._repeated, self._unsaved = self._repeated + self._unsaved, 0.0
        end = _step_end(step.stages)
        if end < math.inf:
            self._whole_steps += 1
            self._in_steps += end - start
            self._unsaved += end - start
            self._now = end
        if not step.stalled:
            self._book_burdens(step, start, end)
            self._now = _end(step.stages)
            for row in step.stages[0].program.phases.get("checkpoint", ()):
                before, after = step.stages[0].end[row - 1 : row + 1, 0].tolist()
                self._lost_by_kind["checkpoint"] += (after - before) / 1e9
                self._unsaved = 0.0
        if step.ending:
            over = step.ending.over / 1e9
            stops = [index for index in step.factors if self._job.faults[index].ends_attempt]
            for index in stops:
                self._extend(index, step, start, over, over - self._now)
            self._lose(finding_kind(self._job.faults[stops[0]]) or "restart", until=over)

    def _lose(self, kind: str, *, until: float) -> None:
        self._lost_by_kind[kind] += max(until - self._now, 0.0)
        self._now = max(until, self._now)

    def _book_burdens(self, step: Step, start: float, end: float) -> None:
        faults = self._job.faults
        burdens: list[Burden] = [index for index in step.factors if not faults[index].ends_attempt]
        burdens += self._uneven
        spanning: list[Burden] = [index for index, fault in enumerate(faults) if fault.spans(step.number)]
        for burden in spanning + self._uneven:
            self._spanned[burden] += end - start
        if not burdens:
            return
        lost = {burden: end - _step_end(step.replay([burden])) for burden in burdens}
        # Burdens hide each other, so what they cost together is shared out, and counts once.
        together = end - _step_end(step.replay(burdens)) if len(burdens) > 1 else lost[burdens[0]]
        weights = np.maximum(list(lost.values()), 1e-12)
        for burden, share in zip(burdens, (weights / weights.sum()).tolist(), strict=True):
            self._lost[burden] += lost[burden]
            kind = "uneven_load" if isinstance(burden, str) else finding_kind(faults[burden])
            self._lost_by_kind[str(kind)] += together * share
            if isinstance(burden, int):
                self._extend(burden, step, start, end, lost[burden])

    def _extend(self, index: int, step: Step, start: float, end: float, lost: float) -> None:
        episodes = self._episodes[index]
        if not episodes or episodes[-1].end != step.number:
            episodes.append(FaultEpisode(step.number, step.number, start, end))
        episode = episodes[-1]
        episode.end, episode.end_seconds = step.number + 1, end
        episode.lost_seconds += lost
        episode.step_seconds += end - start
        if self._job.faults[index].slows:
            episode.factor += (step.factors[index] - episode.factor) / (episode.end - episode.onset)


def _step_end(stages: list[OpTimes]) -> float:
    """In seconds, on rank 0. The step ends with a call of all ranks, so they agree."""
    return float(stages[0].end[stages[0].program.step_length - 1, 0]) / 1e9


def _end(stages: list[OpTimes]) -> float:
    """Likewise, with the phases after the step."""
    return float(stages[0].end[-1, 0]) / 1e9
