"""What a detector sees of a job."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stream_svc.analysis.calls.transfers import RecentTransfers
from stream_svc.analysis.detectors.tracker import Episode
from stream_svc.analysis.job.members import Member
from stream_svc.analysis.steps.comparison import Comparison
from stream_svc.model.columns import UNKNOWN, Floats, Ints, Rows
from stream_svc.model.findings import Culprit, Finding
from stream_svc.model.job import Group
from stream_svc.model.logs import LoggedRank


@dataclass(frozen=True, kw_only=True)
class JobView:
    members: Mapping[int, Member]
    groups: Mapping[int, Group]  # `ranks` includes every rank seen in the group
    world_size: int | None
    comparison: Comparison
    steps_seen: int
    step_ns: float | None
    waited_ns: Floats | None  # how long others waited for each rank in a recent step
    lanes: Rows  # see `job.lanes`
    transfers: RecentTransfers
    link_totals: Mapping[tuple[int, int, int], list[int]]  # bytes and ns by source, target and `LinkType`
    logs: Sequence[LoggedRank]
    now_s: float
    is_over: bool  # no more data will come, so short data is all that there is
    idle_s: float | None  # since any rank advanced; None for finished files
    silent_s: float  # since any data came
    silent_senders: Set[str]
    late_senders: Set[str]  # not heard in the last window; the silent ones too
    has_advanced: bool  # while we watched; what was there at the start may be old
    usual_pause_s: float  # between two signs of progress, while all is well
    previous: Mapping[str, Finding]  # by id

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
