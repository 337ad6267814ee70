"""What is worked out from a job's ranks and groups alone, and so changes seldom."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np

from stream_svc.analysis.job.attempts import Attempts
from stream_svc.analysis.job.members import Member
from stream_svc.model.columns import Ints
from stream_svc.model.job import Group, LayoutHint
from stream_svc.topology.parallel.layout import Layout
from stream_svc.topology.parallel.resolve import Resolution, resolve_layout


@dataclass(frozen=True)
class JobTopology:
    members: dict[int, Member]
    groups: dict[int, Group]
    world_size: int | None
    resolution: Resolution
    sending: set[int]  # groups that carry sends
    edges: Ints  # the sender and receiver of each lane of sends
    all_ranks_seen: bool  # in calls, not just in steps: only then are a group's members all known

    @property
    def trusted_layout(self) -> Layout | None:
        return self.resolution.layout if self.resolution.fits_groups else None


def make_topology(members: dict[int, Member], attempts: Attempts, option: LayoutHint | None) -> JobTopology:
    calls = attempts.calls
    stated_size = _stated_world_size(members)
    groups = attempts.current_groups(stated_size)
    world_size = stated_size or _least_world_size(members, groups)
    reporters = calls.lanes.reporters()
    callers = {rank for ranks in reporters.values() for rank in ranks}
    for key, ranks in reporters.items():
        group = groups.get(key, Group(key=key))
        if not group.whole:
            group = group.updated(Group(key=key, ranks=tuple(ranks)))
        if group.size is None and len(callers) == world_size and len(group.ranks) > 1:
            group = msgspec.structs.replace(group, size=len(group.ranks))
        groups[key] = group
    hints = Counter(member.info.layout for member in members.values() if member.info.layout)
    metadata = hints.most_common(1)[0][0] if hints else None
    sending = set(calls.reporters.sending_groups)
    knows_sends = sending if len(calls.lanes.lanes) else None
    evidence = list(groups.values())
    if (option or metadata) and len(members) != world_size:
        # A recording of some ranks may list only those as a group's members.
        evidence = [
            msgspec.structs.replace(g, size=None) if members.keys() >= set(g.ranks) else g for g in evidence
        ]
    resolution = resolve_layout(option, metadata, evidence, world_size, knows_sends)
    if resolution.layout is not None:
        world_size = world_size or resolution.layout.world_size
    lanes = calls.lanes.lanes.values
    lanes = lanes[lanes["source"] >= 0]
    edges = np.stack((lanes["source"], lanes["target"]), 1)
    return JobTopology(members, groups, world_size, resolution, sending, edges, len(callers) == world_size)


def _stated_world_size(members: dict[int, Member]) -> int | None:
    stated = Counter(member.info.world_size for member in members.values() if member.info.world_size)
    return stated.most_common(1)[0][0] if stated else None


def _least_world_size(members: dict[int, Member], groups: Mapping[int, Group]) -> int | None:
    """The size of a group that could hold every rank that is known."""
    highest = max([*members, *(max(group.ranks) for group in groups.values() if group.ranks)], default=-1)
    largest = max((group.size or 0 for group in groups.values()), default=0)
    return largest if largest > highest >= 0 else None
