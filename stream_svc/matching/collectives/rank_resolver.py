"""Turns places within a group into global ranks, where those are known."""

from dataclasses import dataclass, field

import numpy as np

from stream_svc.model.columns import UNKNOWN, Ints, Rows
from stream_svc.model.job import Group, RankInfo

# By group: a rank's place, which is its rank within the group, and the group's size.
Places = dict[int, list[int]]


@dataclass
class RankResolver:
    """Who a capture's rank is, and who the others in its groups are."""

    info: RankInfo
    listed: dict[int, Group] = field(default_factory=dict)  # groups with all their members
    by_place: dict[int, dict[int, int]] = field(default_factory=dict)  # of other groups: the rank at a place

    def ranks(self, groups: Rows, places: Rows) -> Ints:
        ranks = np.full(len(groups), UNKNOWN)
        for key in np.unique(groups[places >= 0]).tolist():
            rows = np.flatnonzero((groups == key) & (places >= 0))
            members = self.listed[key].ranks if key in self.listed else ()
            by_place = self.by_place.get(key, {})
            distinct, which = np.unique(places[rows], return_inverse=True)
            found = [
                members[at] if at < len(members) else by_place.get(at, UNKNOWN) for at in distinct.tolist()
            ]
            ranks[rows] = np.array(found)[which]
        return ranks

    def group(self, key: int, name: str | None, size: int | None) -> Group:
        listed = self.listed.get(key)
        if listed is not None:
            return Group(
                key=key, name=name or listed.name, role=listed.role, ranks=listed.ranks, size=listed.size
            )
        own = () if self.info.rank is None else (self.info.rank,)
        by_place = self.by_place.get(key, {})
        ranks = tuple(by_place[place] for place in sorted(by_place)) if len(by_place) == size else own
        return Group(key=key, name=name, ranks=ranks, size=size)
