"""Finds out which rank a capture is of, and who its peers are."""

import contextlib
import functools
import heapq
import itertools
import math
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stream_svc.formats.capture import host, streams
from stream_svc.formats.capture.control import Control, InfoJson
from stream_svc.formats.capture.framing import Framer
from stream_svc.formats.capture.records import only
from stream_svc.matching.collectives.rank_resolver import Places, RankResolver
from stream_svc.matching.collectives.runs import MAX_GROUPS, note_places
from stream_svc.matching.collectives.world import CaptureGroups, may_share_job, ranks_by_place, world_groups
from stream_svc.model.bounded import BoundedDict
from stream_svc.model.job import Group, RankInfo, group_key
from stream_svc.model.ranks import mapped_rank
from stream_svc.model.state import Shape
from stream_svc.sources.capture import facts
from stream_svc.sources.capture.slices import SliceFolder, SliceTail
from stream_svc.sources.files.listing import Stamp, stamp_of
from stream_svc.sources.reader import ReadOptions

# Live, a group must have been the largest for this long to be taken for the world.
SETTLE_S = 4.0
# PyTorch names the world `group_name_0`. A lone group with a later number is more likely a tensor-parallel
# one, in a step that has yet to come to the others, so it must have been alone for the length of a step.
NUMBERED_GROUP_SETTLE_S = 15.0
# Rows are held this long at most for a rank that may be about to turn up.
MAX_RANK_WAIT_S = 20.0
# How often the answer is worked out again.
REVIEW_S = 1.0
# Captures that begin this close to each other are taken to be of one job.
SIBLING_NS = 120 * 10**9
MAX_SIBLINGS = 64
MAX_KNOWN_CAPTURES = 4096
# Bytes of `hccl_info` searched for groups ahead of the reading: 32,768 communication tasks.
SURVEY_BYTES = 8 << 20
# Its last slices are searched too: the widest groups come at the end of a step, where captures stop.
SURVEY_LAST_SLICES = 2
_SURVEY_PIECE_BYTES = 1 << 20


@functools.cache
def _numbered_groups() -> frozenset[int]:
    return frozenset(group_key(f"group_name_{number}") for number in range(1, MAX_GROUPS))


@dataclass(kw_only=True)
class _KnownCapture(CaptureGroups):
    job: str | None
    begin_ns: int
    folders: tuple[str, ...]  # its path
    host_data: Path | None  # the folder to search for its groups; None once some are found

    def survey(self) -> None:
        """Searches its files for its groups, since a sibling may ask before they have been read."""
        if self.host_data is None:
            return
        folder = SliceFolder(self.host_data, streams.both(streams.COMMUNICATION_TASKS), {})
        with contextlib.suppress(OSError):
            folder.refresh(0, final=True)
            for stream, tail in folder.tails.items():
                self._survey_on(stream, tail)
                tail.skip_to_last(SURVEY_LAST_SLICES)
                self._survey_on(stream, tail)
        if self.places:
            self.host_data = None

    def _survey_on(self, stream: str, tail: SliceTail) -> None:
        framer = Framer(streams.framing(stream, v6=False))
        for _ in range(SURVEY_BYTES // _SURVEY_PIECE_BYTES):
            if tail.look(0, ended=True):
                framer.cut(b"", last=True)
            if not tail.ready:
                return
            records, valid, _stray = framer.cut(tail.read(_SURVEY_PIECE_BYTES))
            note_places(self.places, host.places(only(records, valid)))


def _shared_folders(one: _KnownCapture, other: _KnownCapture) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one.folders, other.folders)))


class _KnownCaptures(BoundedDict[Path, _KnownCapture]):
    """All that are being read, or were, so that each can ask the others for their groups."""

    def __init__(self) -> None:
        super().__init__(MAX_KNOWN_CAPTURES)


class _Answer(NamedTuple):
    resolver: RankResolver | None
    given_s: float
    hurried: bool


class RankFinderState(Shape):
    recorded: RankInfo = RankInfo()  # kept, since the writing process may be gone after a restart
    places: Places = {}
    world: list[int] = []  # groups that have been taken for the world


class RankFinder:
    def __init__(
        self,
        folder: Path,
        control: Control,
        info: InfoJson,
        options: ReadOptions,
        state: RankFinderState,
        *,
        shared: bool,
    ) -> None:
        """`shared`: one process drives several devices, so its rank and groups are not this device's."""
        self._metadata_folder = None if shared else folder.parent.parent
        self._metadata_stamp: tuple[Stamp, bool] | None = None
        recorded = facts.recorded_info(control, info, options)
        if not shared:
            recorded = facts.writer_info(info, control.begin_ns).updated(recorded)
        self.state, state.recorded = state, state.recorded.updated(recorded)
        rank = mapped_rank(options.rank_map, folder, control.device, options.node, info.hostname)
        self._mapped = RankInfo(rank=rank)
        self._listed: dict[int, Group] = {}
        self._own = _KnownCapture(
            self.state.recorded.updated(self._mapped),
            state.places,
            job=options.job_of(folder),
            begin_ns=control.begin_ns,
            folders=folder.parts,
            host_data=None if shared else folder.parent / "host" / "data",
        )
        self._read_metadata(hurried=False)
        self._known = options.shared(_KnownCaptures)
        self._known[folder] = self._own
        self._candidate: tuple[list[int], float] = ([], 0.0)  # groups that may be the world, and since when
        self._asked_s: float | None = None
        self._answer: _Answer | None = None

    @property
    def stated(self) -> RankInfo:
        return self._own.info

    def identify(self, places: Places, now_s: float, *, hurried: bool) -> RankResolver | None:
        """None while the rank may be about to turn up. With `hurried` there is always an answer."""
        is_news = not places.keys() <= self._own.places.keys()
        self._own.places.update(places)
        answer = self._answer
        if answer is None or is_news or answer.hurried != hurried or now_s - answer.given_s >= REVIEW_S:
            answer = self._answer = _Answer(self._review(now_s, hurried), now_s, hurried)
        return answer.resolver

    def _review(self, now_s: float, hurried: bool) -> RankResolver | None:
        self._read_metadata(hurried=hurried)
        own = self._own
        own.survey()
        siblings = self._siblings() if own.places.keys() - self._listed.keys() else []
        world = world_groups(own, siblings)
        if world[:1] != self._candidate[0][:1]:
            self._candidate = world, now_s
            # A rank that has been disproved is withdrawn at once.
            self._asked_s = -math.inf if self.state.world and not world else now_s
        is_news = bool(world) and set(world).isdisjoint(self.state.world)
        if hurried or not is_news or now_s - self._candidate[1] >= self._settle_s():
            self.state.world = world
        elif own.info.rank is None:
            self.state.world = world = []
        self._asked_s = now_s if self._asked_s is None else self._asked_s
        if own.info.rank is None and not world and not hurried:
            wait_s = MAX_RANK_WAIT_S if own.places else SETTLE_S
            if now_s - self._asked_s < wait_s:
                return None
        info, listed = own.info, {}
        if world:
            place, size = own.places[world[0]]
            info = RankInfo(rank=place, world_size=size if self.state.world == world else None).updated(info)
            listed = {key: Group(key=key, ranks=tuple(range(size)), size=size) for key in world}
        by_place = ranks_by_place(own, siblings, world[0] if world else None)
        return RankResolver(info, listed | self._listed, by_place)

    def _settle_s(self) -> float:
        keys = list(self._own.places)
        is_numbered = len(keys) == 1 and keys[0] in _numbered_groups()
        return NUMBERED_GROUP_SETTLE_S if is_numbered else SETTLE_S

    def _siblings(self) -> list[_KnownCapture]:
        own = self._own
        near = [
            other
            for other in self._known.values()
            if other.job == own.job and abs(other.begin_ns - own.begin_ns) <= SIBLING_NS
        ]
        # A card runs one rank. Its other captures are of another job or attempt, so the closest counts.
        near.sort(key=lambda other: (_shared_folders(own, other), -abs(other.begin_ns - own.begin_ns)))
        by_card = {(other.info.node, other.info.device): other for other in near}
        by_card.pop((own.info.node, own.info.device), None)
        nearest = heapq.nsmallest(
            MAX_SIBLINGS,
            by_card.values(),
            lambda other: (other.info.node != own.info.node, abs(other.begin_ns - own.begin_ns)),
        )
        for sibling in nearest:
            sibling.survey()
        return [sibling for sibling in nearest if may_share_job(own, sibling)]

    def _read_metadata(self, *, hurried: bool) -> None:
        """The framework writes it when the capture ends."""
        folder = self._metadata_folder
        if folder and (stamp := stamp_of(folder)) and (stamp, hurried) != self._metadata_stamp:
            self._metadata_stamp = stamp, hurried
            info, groups = facts.framework_metadata(folder)
            self._own.info = info.updated(self.state.recorded).updated(self._mapped)
            self._listed = {group.key: group for group in groups}
