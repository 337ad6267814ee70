"""Turns places within a group into global ranks, where those are known."""

from dataclasses import dataclass, field

import numpy as np

from stream_svc.model.arrays import distinct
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
        if len(rows := (places >= 0).nonzero()[0]):
            keys, group_of_row = distinct(groups.take(rows))
            seats, seat_of_row = distinct(group_of_row << 32 | places.take(rows))
            found = [self._rank_at(int(keys[seat >> 32]), seat & 0xFFFFFFFF) for seat in seats.tolist()]
            ranks[rows] = np.array(found).take(seat_of_row)
        return ranks

    def _rank_at(self, key: int, place: int) -> int:
        members = self.listed[key].ranks if key in self.listed else ()
        return members[place] if place < len(members) else self.by_place.get(key, {}).get(place, UNKNOWN)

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
