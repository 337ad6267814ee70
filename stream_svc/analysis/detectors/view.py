"""What a detector sees of a job."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stream_svc.analysis.calls.transfer_history import RecentTransfers
from stream_svc.analysis.detectors.tracker import Episode, FindingTracker
from stream_svc.analysis.job.members import Member
from stream_svc.analysis.robust import mean, sampled
from stream_svc.analysis.steps.budget import JobPast, job_steps
from stream_svc.analysis.steps.comparison import Comparison
from stream_svc.analysis.steps.imbalance import Imbalance
from stream_svc.analysis.steps.replay import Replay
from stream_svc.analysis.thresholds import MIN_STEPS
from stream_svc.model.arrays import find
from stream_svc.model.columns import UNKNOWN, Floats, Ints, Rows
from stream_svc.model.findings import Culprit, Detail, Finding
from stream_svc.model.job import Group
from stream_svc.model.logs import LoggedRank

# The parts of host time that a producer can state, as the grid names them.
HOST_DETAILS: dict[str, Detail] = {"loader": "data_loader", "gc": "garbage_collection"}


@dataclass
class Stretch:
    """Steps that are judged in one window or several, with what is worked out from them only once."""

    comparison: Comparison
    _imbalance: Imbalance | None = None

    def imbalance(self, slow_rows: list[int]) -> Imbalance:
        if self._imbalance is None or self._imbalance.slow_rows != slow_rows:
            self._imbalance = Imbalance(self.replay, slow_rows)
        return self._imbalance

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.comparison)

    @cached_property
    def job_steps(self) -> Rows:
        return job_steps(self.comparison)


@dataclass(frozen=True, kw_only=True)
class JobView:
    members: Mapping[int, Member]
    groups: Mapping[int, Group]  # `ranks` includes every rank seen in the group
    world_size: int | None
    stretch: Stretch
    end: int  # the columns before it have happened
    past: JobPast
    steps_seen: int
    step_ns: float | None
    waited_ns: Floats | None  # how long others waited for each rank in a recent step
    last_arrivals: Floats  # by rank: the calls of a recent step to which it came last
    lanes: Rows  # see `job.lanes`
    transfers: RecentTransfers
    link_totals: Mapping[tuple[int, int, int], list[int]]  # bytes and ns by source, target and `LinkType`
    logs: Sequence[LoggedRank]
    now_s: float
    is_over: bool  # no more data will come, so short data is all that there is
    idle_s: float | None  # since any rank advanced; None for finished files
    silent_s: float  # since any data came
    watched_s: float  # since the job was first heard of
    silent_senders: Set[str]
    late_senders: Set[str]  # not heard in the last window; the silent ones too
    has_advanced: bool  # while we watched; what was there at the start may be old
    usual_pause_s: float  # between two signs of progress, while all is well
    tracker: FindingTracker  # to be read only

    @property
    def comparison(self) -> Comparison:
        return self.stretch.comparison

    @property
    def episodes(self) -> Mapping[str, Episode]:
        """The open ones, by id."""
        return self.tracker.episodes

    @property
    def previous(self) -> Mapping[str, Finding]:
        return self.tracker.open

    def known_columns(self, key: str, values: Floats) -> Ints:
        """Those that can raise the finding with this id: the steps since its last episode."""
        steps = self.comparison.grid.steps[: self.end]
        return np.flatnonzero(
            np.isfinite(values[: self.end]) & (steps > self.tracker.last_steps.get(key, UNKNOWN))
        )

    @cached_property
    def formerly_slow(self) -> dict[int, int]:
        """By row: the last step of the rank's last episode, if that is still in hand."""
        grid, ended = self.comparison.grid, self.tracker.last_steps
        ranks = {key.removeprefix("slow_rank/"): step for key, step in ended.items() if step >= grid.steps[0]}
        steps = {int(rank): step for rank, step in ranks.items() if rank.isdecimal()}
        rows = find(grid.ranks, np.array(list(steps), np.int64)).tolist()
        return {row: step for row, step in zip(rows, steps.values(), strict=True) if row >= 0}

    @property
    def chance(self) -> float:
        """How unlikely noise must be to pass for a fault. Every rank has a chance in every step."""
        steps = self.steps_seen
        looks = max(100 * steps, 1000) if self.is_over else max(15 * steps * min(steps, 1000), 30_000)
        return 1 / (max(len(self.comparison.grid.ranks), 1) * looks)

    @property
    def usual_rows(self) -> Ints:
        """Some ranks that stand for the job."""
        return sampled(len(self.comparison.grid.ranks), 16)

    def share_of_last_arrivals(self) -> Floats:
        """By row: the share of its calls to which it came last. 0 where too few were lined up to tell."""
        grid, last = self.comparison.grid, np.append(self.last_arrivals, 0)
        calls = np.nan_to_num(mean(grid.calls), nan=last.sum())
        is_enough = calls * np.isfinite(grid.span).sum(axis=1) >= 2 * MIN_STEPS
        return np.where(is_enough, last.take(grid.ranks, mode="clip") / np.maximum(calls, 1), 0)

    def culprit(self, rank: int) -> Culprit:
        member = self.members.get(rank)
        return member.as_culprit() if member else Culprit(rank)

    @property
    def is_live(self) -> bool:
        return self.idle_s is not None

    def waited_for_ns(self, rank: int) -> float:
        waited = self.waited_ns
        return float(waited[rank]) if waited is not None and rank < len(waited) else 0.0

    @cached_property
    def uses_host_clock(self) -> bool:
        return any(each.info.clock == "host" and not each.progress.is_dump for each in self.members.values())

    @cached_property
    def node_names(self) -> list[str]:
        return sorted({node for member in self.members.values() if (node := member.info.node)})

    @cached_property
    def node_numbers(self) -> Ints:
        """By rank: its place in `node_names`, or UNKNOWN. The last stands for every higher rank."""
        places: dict[str | None, int] = {node: place for place, node in enumerate(self.node_names)}
        numbers = np.full(max(self.members, default=0) + 2, UNKNOWN)
        numbers[list(self.members)] = [places.get(each.info.node, UNKNOWN) for each in self.members.values()]
        return numbers


# The second argument is what the detectors before it have found.
Detector = Callable[[JobView, list[Finding]], Sequence[Finding | Episode]]


def cost_clause(lost_ratio: float | None) -> str:
    return "" if lost_ratio is None else f", which costs the job {lost_ratio:.0%} of its step time"
