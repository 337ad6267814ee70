"""What is known about each group: its chip, its HCCL_ALGO and the places of its members."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from stream_svc.model.errors import InputError
from stream_svc.model.job import Group, RankInfo
from stream_svc.model.options import HcclOptions
from stream_svc.topology.hccl.chips import IN_SCOPE, parse_chip
from stream_svc.topology.hccl.communicator import Communicator, Place, Setting, Shape, views
from stream_svc.topology.hccl.names import Device
from stream_svc.topology.hccl.placement import NO_DEVICE, Placement
from stream_svc.topology.hccl.rank_table import parse_rank_table
from stream_svc.topology.hccl.requests import NO_REQUESTS, Requests, parse_hccl_algo

_T = TypeVar("_T")
_cached_rank_table = lru_cache(maxsize=2)(parse_rank_table)


@dataclass(frozen=True, kw_only=True, eq=False)
class Situation:
    """All that the audit knows of a group. Like groups share one object, which compares by identity."""

    size: int | None
    shape: Shape | None
    cards_known: bool
    chips: tuple[Device, ...] | None  # those that it may be; empty when out of scope or mixed
    requests: Requests | None  # None also where the members differ
    link_speeds: tuple[tuple[str, float], ...]

    def views(self, chip: Device, requests: Requests | None = None) -> tuple[Communicator, ...]:
        if self.shape is None:
            return ()
        asked = requests or self.requests or NO_REQUESTS
        return views(self.shape, Setting(device=chip, requests=asked, link_speeds=self.link_speeds))


class JobFacts:
    """The user's options win over what the sources report."""

    def __init__(self, ranks: Iterable[RankInfo], options: HcclOptions) -> None:
        self.problems: list[str] = []
        self.ranks = {info.rank: info for info in ranks if info.rank is not None}
        self._world_size = max((info.world_size or 0 for info in self.ranks.values()), default=0)
        table = options.rank_table() if options.rank_table else None
        self._placement = Placement(self._from_table(table) or self._from_sources())
        self._link_speeds = options.link_speeds
        self._chips = self._stated("chip", options.chip)
        self.hccl_algos = self._stated("hccl_algo", options.hccl_algo)
        self._chip_names = {name: _chips_named(name) for name in set(self._chips.values())}
        self.requests = {text: self._parsed(parse_hccl_algo, text) for text in set(self.hccl_algos.values())}
        self._situations: dict[object, Situation] = {}

    def situation(self, group: Group) -> Situation:
        members = self.members(group)
        placed = self._placement.shape(members) if members and len(members) == group.size else None
        names = _values(self._chips, self._chip_names, members)
        texts = _values(self.hccl_algos, self.requests, members)
        key = group.size, placed, names, texts
        if (found := self._situations.get(key)) is None:
            asked = {self.requests[text] for text in texts}
            found = self._situations[key] = Situation(
                size=group.size,
                shape=placed[0] if placed else None,
                cards_known=placed[1] if placed else False,
                chips=_common_chips([self._chip_names[name] for name in names]),
                requests=asked.pop() if len(asked) == 1 else None,
                link_speeds=self._link_speeds,
            )
        return found

    def members(self, group: Group) -> Sequence[int]:
        """A group as large as the job holds every rank, captured or not."""
        return range(self._world_size) if group.size == self._world_size else group.ranks

    def _stated(self, field: str, option: str | None) -> dict[int, str]:
        if option is not None:
            return {-1: option}
        return {rank: text for rank, info in self.ranks.items() if (text := getattr(info, field)) is not None}

    def _from_sources(self) -> dict[int, Place]:
        return {
            rank: Place(info.node, NO_DEVICE if info.device is None else info.device)
            for rank, info in self.ranks.items()
            if info.node is not None
        }

    def _from_table(self, text: str | None) -> dict[int, Place]:
        table = None if text is None else self._parsed(_cached_rank_table, text)
        if table is None or not table.ready:
            return {}
        listed, least = len(table.places), max(self._world_size, max(self.ranks, default=0) + 1)
        if listed < least or self._world_size not in (0, listed):
            self.problems.append(
                f"The rank table is not used: it lists {listed} ranks, and the job has {least}."
            )
            return {}
        self._world_size = listed
        return dict(enumerate(table.places))

    def _parsed(self, parse: Callable[[str], _T], text: str) -> _T | None:
        try:
            return parse(text)
        except InputError as error:
            self.problems.append(f"The algorithm audit cannot use {error}.")
            return None


def _values(
    by_rank: Mapping[int, str], distinct: Mapping[str, object], members: Sequence[int]
) -> frozenset[str]:
    """What the members state. One value throughout the job also stands for the ranks that state none."""
    if len(distinct) <= 1:
        return frozenset(distinct)
    return frozenset(by_rank[rank] for rank in members if rank in by_rank)


def _chips_named(name: str) -> tuple[Device, ...]:
    try:
        chips = parse_chip(name)
    except InputError:  # another maker's
        return ()
    return chips if set(chips).issubset(IN_SCOPE) else ()


def _common_chips(stated: list[tuple[Device, ...]]) -> tuple[Device, ...] | None:
    return tuple(chip for chip in IN_SCOPE if all(chip in each for each in stated)) if stated else None
