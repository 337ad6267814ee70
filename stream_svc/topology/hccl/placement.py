"""The shapes of many groups, from the places of a job's ranks."""

from collections import Counter
from collections.abc import Mapping, Sequence

from stream_svc.topology.hccl.communicator import Place, Shape, shape_of

NO_DEVICE = -1
_FIELD_BITS = 40  # wider than any device id or count of servers


class Placement:
    """Groups that differ only by a shift along the servers are worked out once."""

    def __init__(self, places: Mapping[int, Place]) -> None:
        self._places = places
        servers: dict[str, int] = {}
        pods: dict[str | None, int] = {}
        self._hosts: dict[int, int] = {}
        self._codes: dict[int, int] = {}
        for rank, (server, device, pod, networked) in sorted(places.items()):
            host = pods.setdefault(pod, len(pods)) << _FIELD_BITS | servers.setdefault(server, len(servers))
            self._hosts[rank] = host << _FIELD_BITS
            self._codes[rank] = self._hosts[rank] + 2 * (device - NO_DEVICE) + networked
        self._shapes: dict[tuple[int, ...], tuple[Shape, bool]] = {}

    def shape(self, ranks: Sequence[int]) -> tuple[Shape, bool] | None:
        """The shape, and whether its cards are known. None if some member's server is not."""
        codes = self._codes
        try:
            origin = self._hosts[ranks[0]]
            key = tuple([codes[rank] - origin for rank in ranks])
        except KeyError:
            return None
        if key not in self._shapes:
            self._shapes[key] = _shape([self._places[rank] for rank in ranks])
        return self._shapes[key]


def _shape(places: list[Place]) -> tuple[Shape, bool]:
    # Containers may each call their card 0. Then, as with no ids at all, number the cards in order.
    if len(set(places)) == len(places) and all(place.device != NO_DEVICE for place in places):
        return shape_of(places), True
    taken: Counter[str] = Counter()
    numbered = []
    for place in places:
        numbered.append(place._replace(device=taken[place.server]))
        taken[place.server] += 1
    return shape_of(numbered), False
