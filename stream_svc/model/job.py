"""Who takes part in a job. None means that the source did not say."""

import functools
from typing import Literal

import msgspec

# The most ranks that a job may have; every rank number is below it.
MAX_RANKS = 1 << 18
# Every node of a job sends the same few groups of more members than this. So many are kept, as checked.
LARGE_GROUP, LARGE_GROUPS_KEPT = 256, 32
# Blind spots that are kept of one rank. A producer has a few kinds.
MAX_BLIND_SPOTS = 8
# The key of calls whose group is unknown. They are counted, and never lined up across ranks.
NO_GROUP = 0


class LayoutHint(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A parallel layout as a user or a source states it, not yet validated."""

    tp: int = 1
    cp: int = 1
    dp: int | None = None  # None: whatever fills the world
    pp: int = 1
    ep: int = 1
    order: str | None = None  # fastest axis first, such as `tp-cp-ep-dp-pp`, or an algorithm's name


class StatedBlindSpot(msgspec.Struct, frozen=True, omit_defaults=True):
    """Something that a producer knows it does not record."""

    what: str
    remedy: str = ""
    hides_waits: bool = False  # then the rank's own time may hold waits for others


class RankInfo(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    rank: int | None = None  # global; without it the data is counted but compared with nobody
    job: str | None = None
    attempt: str | None = None  # a new value is a restart: `seq` and `step` begin anew
    world_size: int | None = None
    node: str | None = None
    device: int | None = None  # the physical card
    clock: Literal["device", "host"] | None = None  # `host`: times are of enqueueing, not of execution
    layout: LayoutHint | None = None
    chip: str | None = None  # `910`, `910B`, `910_93`, `310P3`, `950`; `910B|910_93` where either fits
    hccl_algo: str | None = None  # the empty string: known to be unset
    blind_spots: tuple[StatedBlindSpot, ...] | None = None

    def updated(self, newer: "RankInfo") -> "RankInfo":
        stated = {name: value for name, value in msgspec.structs.asdict(newer).items() if value is not None}
        return msgspec.structs.replace(self, **stated)


class Group(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A communicator. It is whole when `len(ranks) == size`; otherwise `ranks` is the members known."""

    key: int  # `group_key(name)`, or the hash that a profile gives in place of the name
    name: str | None = None
    role: str | None = None  # `tp`, `dp`, `pp`, `dp_cp`, ...; `stage` lists the ranks of a pipeline stage
    ranks: tuple[int, ...] = ()  # global ranks, in the order of their places when whole
    size: int | None = None

    @property
    def whole(self) -> bool:
        return len(self.ranks) == self.size

    @property
    def label(self) -> str:
        return self.name or str(self.key)

    def without(self, rank: int) -> "Group":
        """For a rank that was taken for a member by mistake. A stated list of all members stands."""
        ranks = self.ranks if self.whole else tuple(each for each in self.ranks if each != rank)
        return msgspec.structs.replace(self, ranks=ranks)

    def updated(self, newer: "Group") -> "Group":
        if newer.whole:
            ranks = newer.ranks
        elif self.whole and newer.size in (None, self.size):
            ranks = self.ranks
        else:
            ranks = tuple(sorted({*self.ranks, *newer.ranks}))
        return Group(
            key=self.key,
            name=newer.name or self.name,
            role=newer.role or self.role,
            ranks=ranks,
            size=newer.size or self.size,
        )


@functools.lru_cache(maxsize=4096)
def group_key(name: str) -> int:
    """HCCL's 64-bit hash of a string. Keying groups by it joins sources that have only one of the two."""
    high = low = 0
    for byte in name.encode("utf-8", "replace"):
        high = (high * 29 + byte) & 0xFFFFFFFF
        low = (low * 131 + byte) & 0xFFFFFFFF
    return high << 32 | low
