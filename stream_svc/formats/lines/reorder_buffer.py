"""Turns rows of many ranks, read from many files, into activities that are in order for each rank."""

import copy
from collections.abc import Callable, Collection, Iterable
from typing import Any

import msgspec
import numpy as np

from stream_svc.formats.lines.rank_rows import NEVER, Track
from stream_svc.model.activity import IN_FLIGHT, Activity
from stream_svc.model.columns import UNKNOWN, Ints, Rows, Strings, run_starts
from stream_svc.model.job import MAX_RANKS, Group, RankInfo, group_key
from stream_svc.model.state import State
from stream_svc.model.text import clipped

# A model has hundreds of kernel names. Names that hold a counter overflow this, and share one.
MAX_NAMES = 1 << 15
OVERFLOW_NAME = "(other)"
# Of one folder or subscription: a few groups for each rank of a large job. The oldest are forgotten.
MAX_GROUPS = 1 << 16
MAX_TRACKS = MAX_RANKS


class _Memo(dict[Any, int]):
    """A function's results, looked up at the speed of a dict."""

    def __init__(self, function: Callable[[Any], int]) -> None:
        self._function = function

    def __missing__(self, key: str | None) -> int:
        value = self._function(key)
        if len(self) < MAX_NAMES and (key is None or key == clipped(key)):
            self[key] = value
        return value


class _Book(msgspec.Struct):
    tracks: dict[int, Track] = {}
    attempts: dict[int, list[int]] = {}  # for each rank: its tracks, of all jobs, oldest first
    names: dict[int, str] = {}  # of groups
    groups: dict[str, dict[int, Group]] = {}  # by job; the empty string stands for any
    counter: int = 0


class ReorderBuffer:
    def __init__(self, origin: str, *, hold_ns: int = 0, quiet_ns: int) -> None:
        """Rows stay `hold_ns` behind their rank's slowest lane, until it has been silent for `quiet_ns`."""
        self._origin, self._hold_ns, self._quiet_ns = origin, hold_ns, quiet_ns
        self._open(_Book(), [])

    def _open(self, book: _Book, strings: list[str]) -> None:
        self._book = book
        self._strings = Strings(strings)
        self.string_number = _Memo(self._string_number).__getitem__
        self.group_key = _Memo(self._group_key).__getitem__
        self.held_rows = sum(map(_held_rows, book.tracks.values()))

    @property
    def tracks(self) -> dict[int, Track]:
        return self._book.tracks

    def attempts_of(self, rank: int) -> list[int]:
        return self._book.attempts.get(rank, [])

    def begin(self, rank: int, info: RankInfo, family: str = "") -> int:
        """The number of a new track."""
        book = self._book
        if len(book.tracks) >= MAX_TRACKS:
            self.drop(next(iter(book.attempts)), book.attempts[next(iter(book.attempts))][0])
        book.counter += 1
        book.tracks[book.counter] = Track(info=info, family=family)
        book.attempts.setdefault(rank, []).append(book.counter)
        return book.counter

    def drop(self, rank: int, number: int) -> None:
        del self._book.tracks[number]
        self._book.attempts[rank].remove(number)
        if not self._book.attempts[rank]:
            del self._book.attempts[rank]

    def enlist(self, track: Track) -> None:
        """Fix its place among its rank's attempts."""
        if track.order == NEVER:
            track.order = self._book.counter = self._book.counter + 1

    def hold(
        self, table: str, rows: Rows, ranks: Ints, track_of: Callable[[int], Track | None], lane: str
    ) -> int:
        """Keep the rows, each with its rank's track. Returns how many had none."""
        if not len(rows):
            return 0
        if (ranks[1:] < ranks[:-1]).any():
            order = np.argsort(ranks, kind="stable")
            rows, ranks = rows.take(order), ranks[order]
        starts = run_starts(ranks)
        times = np.maximum(rows["start_ns"], rows["end_ns"])
        firsts = np.minimum.reduceat(times, starts).tolist()
        latests = np.maximum.reduceat(np.where(rows["end_ns"] == IN_FLIGHT, -1, times), starts).tolist()
        bounds, homeless = [*starts.tolist(), len(rows)], 0
        for index, rank in enumerate(ranks[starts].tolist()):
            if track := track_of(rank):
                self.enlist(track)
                track.hold(
                    table, rows[bounds[index] : bounds[index + 1]], lane, firsts[index], latests[index]
                )
            else:
                homeless += bounds[index + 1] - bounds[index]
        self.held_rows += len(rows) - homeless
        return homeless

    def define(self, job: str | None, group: Group) -> bool:
        """Tell the members, and later every track that uses the group. Returns whether this is news."""
        known = self._book.groups.setdefault(job or "", {})
        if known.get(group.key) == group:
            return False
        _put(known, group.key, group)
        for rank in group.ranks:
            for track in map(self.tracks.__getitem__, self.attempts_of(rank)):
                if not job or track.info.job == job:
                    track.new_groups[group.key], track.news = group, True
        return True

    def release(self, frontier_ns: int, busy: Collection[int], now_ns: int | None) -> list[Activity]:
        """All that is due. Nothing unread starts before the frontier; `busy` tracks have unread lines.

        Without the time now, no more is expected, and nothing waits for a lane.
        """
        activities: list[Activity] = []
        for rank, numbers in list(self._book.attempts.items()):
            jobs: dict[str | None, list[int]] = {}
            for number in numbers:
                jobs.setdefault(self.tracks[number].info.job, []).append(number)
            for attempts in jobs.values():
                activities += self._release_rank(rank, attempts, frontier_ns, busy, now_ns)
        self.held_rows = sum(map(_held_rows, self.tracks.values()))
        return activities

    def _release_rank(
        self, rank: int, attempts: list[int], frontier_ns: int, busy: Collection[int], now_ns: int | None
    ) -> Iterable[Activity]:
        *older, current = self._in_order(attempts)
        for number in older:
            if number in busy or (self.tracks[current].order == NEVER and frontier_ns != NEVER):
                current = number
                break
            yield from self._take(self.tracks[number], NEVER, last_words=True)
            self.drop(rank, number)
        track = self.tracks[current]
        horizon = frontier_ns
        if track.held and now_ns is not None and not track.ended and now_ns - track.heard_ns < self._quiet_ns:
            horizon = min(horizon, track.lagging_ns())
            if self._hold_ns:
                horizon = min(horizon, min(track.lagging_ns(), track.latest_ns or 0) - self._hold_ns)
        yield from self._take(track, horizon, last_words=frontier_ns == NEVER)

    def _in_order(self, attempts: list[int]) -> list[int]:
        """By when they began. Where they overlap in the reading, by their numbers if they have some."""
        if len(attempts) == 1:
            return attempts
        ordered = sorted(attempts, key=lambda number: self.tracks[number].order)
        tracks = [self.tracks[number] for number in ordered]
        spans = [min(track.lanes.values(), default=(NEVER,))[0] for track in tracks]
        overlap = any(
            first <= (track.latest_ns or 0) for track, first in zip(tracks, spans[1:], strict=False)
        )
        if overlap and all((track.info.attempt or "").isdecimal() for track in tracks):
            ordered.sort(key=lambda number: int(self.tracks[number].info.attempt or 0))
        return ordered

    def _take(self, track: Track, horizon_ns: int, *, last_words: bool) -> Iterable[Activity]:
        if not (track.held or track.news or track.phases):
            return
        if activity := track.take(horizon_ns, self._origin, last_words=last_words):
            for key in set(activity.collectives["group"].tolist()) - track.used_groups:
                track.new_groups[key] = self._group_for(track.info, key)
                if len(track.used_groups) < MAX_GROUPS:
                    track.used_groups.add(key)
            activity.groups, track.new_groups = list(track.new_groups.values()), {}
            activity.strings = self._strings.values
            yield activity

    def _group_for(self, info: RankInfo, key: int) -> Group:
        for job in (info.job or "", ""):
            if group := self._book.groups.get(job, {}).get(key):
                return group
        return Group(key=key, name=self._book.names.get(key), ranks=() if info.rank is None else (info.rank,))

    def _string_number(self, value: str | None) -> int:
        if not value:
            return UNKNOWN
        value = clipped(value)
        fits = value in self._strings or len(self._strings.values) < MAX_NAMES
        return self._strings.number(value if fits else OVERFLOW_NAME)

    def _group_key(self, name: str) -> int:
        name = clipped(name)
        _put(self._book.names, group_key(name), name)
        return group_key(name)

    def save(self) -> State:
        return {"book": copy.deepcopy(self._book), "strings": list(self._strings.values)}

    def load(self, state: State) -> None:
        self._open(msgspec.convert(state["book"], _Book), state["strings"])


def _held_rows(track: Track) -> int:
    return sum(len(rows) for parts in track.held.values() for rows in parts)


def _put(table: dict[int, Any], key: int, value: Any) -> None:
    table[key] = value
    if len(table) > MAX_GROUPS:
        del table[next(iter(table))]
