"""Event lines, from files or from MessagePack arrays.

A line belongs to the job and attempt that the last `rank` line of its own source gave its rank. In a source
without one, such as a rotated file, it belongs to the rank's latest attempt.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import msgspec

from stream_svc.formats.lines import schema
from stream_svc.formats.lines.event_rows import collective_rows, integers, step_rows, task_rows
from stream_svc.formats.lines.json_lines import BadLine, Fields, as_text, decode_lines, plain, plain_keys
from stream_svc.formats.lines.parser import LineParser
from stream_svc.formats.lines.rank_rows import Track
from stream_svc.formats.lines.reorder_buffer import ReorderBuffer
from stream_svc.formats.lines.schema import Line, RankLine
from stream_svc.formats.lines.spellings import event_line
from stream_svc.formats.lines.time_check import TimeCheck
from stream_svc.formats.text import to_utf8
from stream_svc.model.activity import Exit, Phase, Stack
from stream_svc.model.job import Group, LayoutHint, RankInfo
from stream_svc.model.read_stats import Notice, ReadStats
from stream_svc.model.state import State

# How long a rank whose kinds lie in separate files waits for the slowest of them.
QUIET_NS = 5 * 10**9
# Files or topics that are remembered; the one heard from longest ago is forgotten.
MAX_SOURCES = 1 << 16

_STRICT = msgspec.json.Decoder(schema.Frequent).decode
_STRICT_PACKED = msgspec.msgpack.Decoder(schema.Frequent).decode
_PACKED_ITEMS = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_ARRAY_MARKS = bytes([*range(0x90, 0xA0), 0xDC, 0xDD])


class _Source(msgspec.Struct):
    family: str
    job: str | None = None
    tracks: dict[int, int] = {}  # by rank
    declared: set[int] = set()  # ranks with a `rank` line here
    times: TimeCheck = msgspec.field(default_factory=TimeCheck)


class EventParser(LineParser):
    name = "event lines"
    start_pattern = re.compile(rb'tart_ns": ?(\d{1,19})')

    def __init__(self, origin: str) -> None:
        super().__init__(ReorderBuffer(origin, quiet_ns=QUIET_NS))
        self._sources: dict[str, _Source] = {}

    @staticmethod
    def recognises(fields: Fields) -> bool:
        kind = fields.get("kind")
        return isinstance(kind, str) and plain(kind) in schema.KINDS and bool({"rank", "ranks"} & set(fields))

    def feed(
        self, source: str, text: bytes, stats: ReadStats, *, first_line: int = 1, written_ns: int = 0
    ) -> None:
        def lenient(fields: Fields) -> Line | None:
            return self._lenient(fields, stats)

        lines = decode_lines(text, _STRICT, lenient, path=source, first_line=first_line, stats=stats)
        self._take(source, lines, written_ns, stats)

    def feed_packed(self, source: str, payload: bytes, stats: ReadStats) -> None:
        """Take a MessagePack array of the same objects, or lines of JSON."""
        if not payload or payload[0] not in _ARRAY_MARKS:
            self.feed(source, to_utf8(payload), stats)
            return
        try:
            items = _PACKED_ITEMS(payload)
        except (ValueError, RecursionError):
            stats.reject(source, "bad_line", "not a valid MessagePack array")
            return
        lines = []
        for number, item in enumerate(items, 1):
            try:
                if line := self._unpack(item, stats):
                    lines.append(line)
            except BadLine as error:
                stats.reject(source, error.reason, f"object {number}: {error}")
        self._take(source, lines, 0, stats)

    def _unpack(self, item: msgspec.Raw, stats: ReadStats) -> Line | None:
        try:
            line: Line = _STRICT_PACKED(item)
        except (ValueError, RecursionError):
            try:
                value = msgspec.msgpack.decode(item)
            except (ValueError, TypeError, OverflowError, RecursionError):
                raise BadLine("not valid MessagePack") from None
            return self._lenient(plain_keys(value), stats)
        return line

    def _lenient(self, fields: Fields, stats: ReadStats) -> Line | None:
        if "kind" not in fields:
            raise BadLine("it has no `kind`")
        kind = as_text("kind", fields["kind"])
        if plain(kind) in schema.KINDS:
            return event_line(schema.KINDS[plain(kind)], fields)
        self._skip(kind, stats)
        return None

    def _take(self, name: str, lines: list[Line], written_ns: int, stats: ReadStats) -> None:
        source = self._sources.pop(name, None) or _Source(
            re.sub(r"\d+", "", PurePath(name).name.split(".")[0])
        )
        self._sources[name] = source
        if len(self._sources) > MAX_SOURCES:
            self.forget(next(iter(self._sources)))
        batch: dict[type[Line], list[Any]] = defaultdict(list)
        for line in lines:
            if type(line) is RankLine:
                if self._switches(source, line):  # what came before belongs to the former track
                    self._take_batch(name, batch, written_ns, stats)
                    batch.clear()
                self._declare(name, line, stats)
            else:
                batch[type(line)].append(line)
        self._take_batch(name, batch, written_ns, stats)

    def _switches(self, source: _Source, line: RankLine) -> bool:
        if source.declared and line.job and line.job != source.job:
            return True
        track = self.ledger.tracks.get(self._likeliest(source, line.rank))
        if not track or not track.declared:
            return False
        same_job = line.job in (None, track.info.job) or line.rank in source.declared
        return same_job and not _describes(line, track.info)

    def _likeliest(self, source: _Source, rank: int) -> int:
        """The number of the track that the rank's lines in this source belong to; 0 for none."""
        if rank in source.tracks:
            return source.tracks[rank]
        tracks = self.ledger.tracks
        numbers = [n for n in self.ledger.attempts_of(rank) if source.job in (None, tracks[n].info.job)]
        return max(numbers, key=lambda number: (tracks[number].family == source.family, number), default=0)

    def _declare(self, name: str, line: RankLine, stats: ReadStats) -> None:
        source, tracks = self._sources[name], self.ledger.tracks
        likeliest = self._likeliest(source, line.rank)
        fitting = [
            number
            for number in (likeliest, *reversed(self.ledger.attempts_of(line.rank)))
            if number in tracks and (not tracks[number].declared or _describes(line, tracks[number].info))
        ]
        former = tracks.get(source.tracks.get(line.rank, 0))
        if fitting:
            number = fitting[0]
        else:
            if former:
                self.ledger.enlist(former)
            inherited = former.info if former and line.job in (None, former.info.job) else RankInfo()
            number = self.ledger.begin(
                line.rank, msgspec.structs.replace(inherited, attempt=None), source.family
            )
            source.times = TimeCheck()
        track = tracks[number]
        track.describe(_rank_info(line))
        track.declared = True
        source.tracks[line.rank], source.job = number, track.info.job
        source.declared.add(line.rank)
        stats.records["event"] += 1
        if line.v > schema.FORMAT_VERSION:
            message = f"is of format version {line.v}; only what version {schema.FORMAT_VERSION} has is read"
            stats.notices.append(Notice(name, "newer_version", message))

    def _take_batch(
        self, name: str, batch: dict[type[Line], list[Any]], written_ns: int, stats: ReadStats
    ) -> None:
        source = self._sources[name]

        def track_of(rank: int) -> Track | None:
            if rank not in source.tracks:
                info = RankInfo(rank=rank, job=source.job)
                source.tracks[rank] = self._likeliest(source, rank) or self.ledger.begin(
                    rank, info, source.family
                )
            if track := self.ledger.tracks.get(source.tracks[rank]):
                track.heard_ns = max(track.heard_ns, written_ns)
            return track

        calls = _with_identity(batch.pop(schema.CollectiveLine, []), name, stats)
        tasks, steps = batch.pop(schema.TaskLine, []), batch.pop(schema.StepLine, [])
        taken = superseded = 0
        if tasks or calls or steps:
            tables = [task_rows(tasks, self.ledger), collective_rows(calls, self.ledger), step_rows(steps)]
            masks = source.times.plausible(tables, name, stats)
            names = ("tasks", "collectives", "step_marks")
            for table, lines, rows, keep in zip(names, (tasks, calls, steps), tables, masks, strict=True):
                ranks = integers([line.rank for line in lines])[keep]
                superseded += self.ledger.hold(table, rows.compress(keep), ranks, track_of, name)
                taken += len(ranks)
        groups = batch.pop(schema.GroupLine, [])
        for line in (line for lines in batch.values() for line in lines):
            taken += 1
            if track := track_of(line.rank):
                _note(track, line)
            else:
                superseded += 1
        for line in groups:
            self._define(source, line)
        stats.records["event"] += taken + len(groups) - superseded
        if superseded:
            stats.reject(name, "old_attempt", "has lines of an attempt that a later one replaced", superseded)

    def _define(self, source: _Source, line: schema.GroupLine) -> None:
        ranks = tuple(dict.fromkeys(line.ranks))
        role = line.role.strip().lower() if line.role else None
        key = self.ledger.group_key(line.group)
        group = Group(key=key, name=line.group, role=role, ranks=ranks, size=len(ranks))
        if not self.ledger.define(source.job, group):
            return
        # Its members may all be elsewhere, or yet to come.
        if track := self.ledger.tracks.get(next(reversed(source.tracks.values()), 0)):
            track.new_groups[key], track.news = group, True
        else:
            self._loose_groups.append(group)

    def _tracks_of(self, source: str) -> Iterable[int]:
        return self._sources[source].tracks.values() if source in self._sources else ()

    def rename(self, source: str, name: str) -> None:
        if source in self._sources:
            self._sources[name] = self._sources.pop(source)

    def forget(self, source: str) -> None:
        gone = self._sources.pop(source, None)
        for rank, number in gone.tracks.items() if gone else ():
            if (track := self.ledger.tracks.get(number)) and track.exited and not (track.held or track.news):
                self.ledger.drop(rank, number)

    def save(self) -> State:
        return super().save() | {"sources": copy.deepcopy(self._sources), "groups": list(self._loose_groups)}

    def load(self, state: State) -> None:
        super().load(state)
        self._sources = msgspec.convert(state["sources"], dict[str, _Source])
        self._loose_groups = msgspec.convert(state["groups"], list[Group])


def _describes(line: RankLine, info: RankInfo) -> bool:
    return line.job in (None, "", info.job) and line.attempt in (None, "", info.attempt)


def _rank_info(line: RankLine) -> RankInfo:
    return RankInfo(
        rank=line.rank,
        job=line.job or None,
        attempt=line.attempt or None,
        world_size=line.world_size,
        node=line.node or None,
        device=line.device if line.device is not None and line.device >= 0 else None,
        clock=line.clock,
        layout=LayoutHint(**msgspec.structs.asdict(line.layout)) if line.layout else None,
        chip=line.chip or None,
        hccl_algo=line.hccl_algo,
    )


def _with_identity(
    calls: list[schema.CollectiveLine], path: str, stats: ReadStats
) -> list[schema.CollectiveLine]:
    kept = [call for call in calls if call.end_ns is not None or call.seq not in (None, -1)]
    if len(kept) < len(calls):
        stats.reject(path, "missing_seq", "a collective without `end_ns` needs `seq`", len(calls) - len(kept))
    return kept


def _note(track: Track, line: Line) -> None:
    track.news = True
    match line:
        case schema.PhaseLine():
            track.phases.append(Phase(line.name, line.start_ns, line.end_ns))
        case schema.StackLine() if not track.stack or track.stack.time_ns <= line.time_ns:
            track.stack = Stack(line.time_ns, line.frames)
        case schema.ExitLine():
            track.exit = Exit(line.code, line.time_ns)
        case schema.HeartbeatLine():
            track.heartbeat_ns = max(line.time_ns, track.heartbeat_ns or 0)
