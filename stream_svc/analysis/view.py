"""What a detector sees of a job."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from datetime import UTC, datetime

from stream_svc.analysis.job.comparison import Comparison
from stream_svc.analysis.job.members import Member
from stream_svc.analysis.job.transfers import RecentTransfers
from stream_svc.model.columns import Floats, Rows
from stream_svc.model.findings import Culprit, Finding
from stream_svc.model.job import Group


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
    is_over: bool  # no more data will come, so short data is all that there is
    idle_s: float | None  # since any rank advanced; None for finished files
    silent_s: float  # since any data came
    silent_senders: Set[str]
    previous: Mapping[str, Finding]  # by id

    def culprit(self, rank: int) -> Culprit:
        member = self.members.get(rank)
        return member.as_culprit() if member else Culprit(rank)

    def node_of(self, rank: int) -> str | None:
        member = self.members.get(rank)
        return member.info.node if member else None


# The second argument is what the detectors before it have found.
Detector = Callable[[JobView, list[Finding]], list[Finding]]


def timestamp(unix_ns: float) -> str | None:
    if not 0 < unix_ns < 2**63:
        return None
    return datetime.fromtimestamp(unix_ns // 10**9, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def where(culprit: Culprit) -> str:
    """`rank 5 (node0, device 5)`"""
    parts = [culprit.node, None if culprit.device is None else f"device {culprit.device}"]
    known = ", ".join(part for part in parts if part)
    return f"rank {culprit.rank} ({known})" if known else f"rank {culprit.rank}"


def listed(items: list[str], limit: int = 4) -> str:
    if len(items) > limit:
        return f"{', '.join(items[:limit])} and {len(items) - limit} more"
    return " and ".join([", ".join(items[:-1]), items[-1]] if len(items) > 1 else items)


def cost_clause(lost_ratio: float | None) -> str:
    return "" if lost_ratio is None else f", which costs the job {lost_ratio:.0%} of its step time"
