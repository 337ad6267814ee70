"""Works out global ranks from the places that captures have in their groups.

Records do not say which group is the world. A capture's largest group is taken for it unless a stated
rank disagrees, or the groups of its *siblings*: the captures that were recorded beside it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stream_svc.matching.collectives.rank_resolver import Places
from stream_svc.model.job import RankInfo


@dataclass
class CaptureGroups:
    info: RankInfo  # as stated, never as inferred
    places: Places = field(default_factory=dict)


def may_share_job(one: CaptureGroups, other: CaptureGroups) -> bool:
    """PyTorch gives the groups of every job the same names, but within a job a name has one size."""
    return all(one.places[key][1] == other.places[key][1] for key in one.places.keys() & other.places.keys())


def world_groups(own: CaptureGroups, siblings: Sequence[CaptureGroups]) -> list[int]:
    """The groups in which each member's place is its global rank."""
    if not own.places:
        return []
    size = max(size for _, size in own.places.values())
    largest = [key for key, (_, each) in own.places.items() if each == size]
    if (
        size < 2
        or own.info.world_size not in (None, size)
        or len({own.places[key][0] for key in largest}) > 1
    ):
        return []
    if any(_contradicts(capture, own, largest, size) for capture in (own, *siblings)):
        return []
    if own.info.world_size is None and not _is_plausible(own, siblings, largest[0]):
        return []
    return largest


def _contradicts(capture: CaptureGroups, own: CaptureGroups, largest: list[int], size: int) -> bool:
    sizes = [each for _, each in capture.places.values()]
    shared = [capture.places[key][0] for key in largest if key in capture.places]
    if size in sizes and len(shared) < len(largest):
        return True  # it is in another group of this size, so there are several
    least_world = max([*sizes, capture.info.world_size or 0, (capture.info.rank or 0) + 1])
    if least_world > size and not capture.places.keys().isdisjoint(own.places):
        return True  # it is of the same job, which has more ranks
    return any(capture.info.rank not in (None, place) for place in shared)


def _is_plausible(own: CaptureGroups, siblings: Sequence[CaptureGroups], key: int) -> bool:
    members = [own, *(sibling for sibling in siblings if key in sibling.places)]
    if own.info.rank == 0 and len(own.places) > 1 and len(members) == 1:
        return False  # rank 0 is first in every one of its groups
    if _places_taken(members, key) < own.places[key][1]:
        return True
    # If all ranks of the world were captured, so were all members of every other group.
    return all(_places_taken(members, other) == size for other, (_, size) in own.places.items())


def _places_taken(captures: Sequence[CaptureGroups], key: int) -> int:
    return len({capture.places[key][0] for capture in captures if key in capture.places})


def ranks_by_place(
    own: CaptureGroups, siblings: Sequence[CaptureGroups], world: int | None
) -> dict[int, dict[int, int]]:
    """For each group of a capture, the global rank at each place that it or a sibling has."""
    by_place: dict[int, dict[int, int]] = {key: {} for key in own.places}
    for capture in (*siblings, own):
        rank = capture.info.rank
        if rank is None and world is not None and world in capture.places:
            rank = capture.places[world][0]
        for key in capture.places.keys() & by_place.keys():
            if rank is not None:
                by_place[key][capture.places[key][0]] = rank
    return by_place
