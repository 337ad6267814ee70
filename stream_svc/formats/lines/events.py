"""Event lines, from files or from MessagePack arrays.

A line belongs to the job and attempt that the last `rank` line of its own source gave its rank. In a source
without one, such as a rotated file, it belongs to the rank's latest attempt.
"""

import copy
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import msgpack
import msgspec
import numpy as np

from stream_svc.formats.lines import schema
from stream_svc.formats.lines.attempt_rows import TABLES, AttemptRows
from stream_svc.formats.lines.clock_steps import RankClock, are_out_of_step, correct_clocks
from stream_svc.formats.lines.event_rows import collective_rows, step_rows, task_rows
from stream_svc.formats.lines.json_lines import Fields, plain, plain_keys
from stream_svc.formats.lines.parser import LineParser, LineParserState, Load
from stream_svc.formats.lines.reorder_buffer import ReorderBuffer
from stream_svc.formats.lines.schema import Line, RankLine
from stream_svc.formats.lines.spellings import event_line
from stream_svc.formats.lines.time_check import TimeCheck
from stream_svc.formats.text import numbered_lines, to_utf8
from stream_svc.model.activity import Exit, Phase, Stack
from stream_svc.model.bounded import BoundedDict
from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_BLIND_SPOTS, Group, LayoutHint, RankInfo, StatedBlindSpot
from stream_svc.model.read_stats import Notice, ReadStats
from stream_svc.model.state import Shape
from stream_svc.model.text import MAX_SENTENCE_CHARS, clipped_error

# How long a rank whose kinds lie in separate files waits for the slowest of them.
QUIET_NS = 5 * 10**9
# Files or topics that are remembered; the one heard from longest ago is forgotten.
MAX_SOURCES = 1 << 16
# Each member's file lists a group again, in the same words. So many are remembered as they were read.
REPEATED_GROUPS = 8

_CLOCK_STEP = (
    "its times fall by {:.0f} s while its steps or calls go on, so the node's clock was set back or had "
    "leapt ahead; they are shifted to run on, and times in the report may be off by that much"
)
_CLOCKS_APART = StatedBlindSpot(
    "A clock was set back, and a rank's files could not be shifted alike, so its later steps lack work.",
    "Write all kinds of a rank's lines to one file.",
    hides_waits=True,
)
_STRICT = msgspec.json.Decoder(schema.Frequent).decode
_STRICT_PACKED = msgspec.msgpack.Decoder(schema.Frequent).decode
_PACKED_ITEMS = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_ARRAY_MARKS = bytes([*range(0x90, 0xA0), 0xDC, 0xDD])

_Batch = dict[type[Line], list[Any]]  # lines by their kind


class SourceState(Shape):
    family: str  # its file name without digits, which rotation keeps
    job: str | None = None
    attempts: dict[int, int] = msgspec.field(default_factory=dict, name="tracks")  # their numbers, by rank
    declared: set[int] = set()  # ranks with a `rank` line here
    times: TimeCheck = msgspec.field(default_factory=TimeCheck)


class EventParserState(LineParserState):
    sources: dict[str, SourceState]
    groups: list[Group]


class EventParser(LineParser):
    name = "event lines"
    kinds = schema.KINDS
    start_pattern = re.compile(rb'tart_ns": ?([0-9]{1,19})')

    def __init__(self, origin: str) -> None:
        super().__init__(ReorderBuffer(origin, quiet_ns=QUIET_NS))
        self._sources = BoundedDict[str, SourceState](MAX_SOURCES, on_evict=self._drop_exited)
        self._group_lines = BoundedDict[bytes, schema.GroupLine](REPEATED_GROUPS)

    @staticmethod
    def recognises(fields: Fields) -> bool:
        kind = fields.get("kind")
        return isinstance(kind, str) and plain(kind) in schema.KINDS and bool({"rank", "ranks"} & set(fields))

    def feed(
        self, source: str, text: bytes, stats: ReadStats, *, first_line: int = 1, written_ns: int = 0
    ) -> None:
        lines = self._decode(numbered_lines(text, first_line), _STRICT, source, stats)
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
        lines = self._decode(enumerate(items, 1), _STRICT_PACKED, source, stats, _load_packed)
        self._take(source, lines, 0, stats)

    def _loose(self, item: bytes, load: Load, source: str, stats: ReadStats) -> Any:
        line = self._group_lines.get(text := bytes(item)) or super()._loose(item, load, source, stats)
        if type(line) is schema.GroupLine:
            self._group_lines.renew(text, line)
        return line

    def _from_fields(self, kind: str, fields: Fields, source: str, stats: ReadStats) -> Line:
        return event_line(schema.KINDS[kind], fields)

    def _take(self, name: str, lines: list[Line], written_ns: int, stats: ReadStats) -> None:
        source = self._sources.get(name) or SourceState(re.sub(r"\d+", "", PurePath(name).name.split(".")[0]))
        self._sources.renew(name, source)
        batch: _Batch = defaultdict(list)
        first = 0
        for index, line in enumerate(lines):
            if type(line) is RankLine:
                may_be_rerun = self._may_be_rerun(source, line)
                if may_be_rerun or self._switches(source, line):  # what came before is the former attempt's
                    self._take_batch(name, batch, lines[first:index], written_ns, stats)
                    batch, first = defaultdict(list), index
                self._declare(name, line, stats, is_new=may_be_rerun)
            else:
                batch[type(line)].append(line)
        self._take_batch(name, batch, lines[first:], written_ns, stats)

    def _may_be_rerun(self, source: SourceState, line: RankLine) -> bool:
        """A file describes its rank again, with no `attempt`. What follows is kept apart."""
        number = source.attempts.get(line.rank)
        attempt = self.buffer.attempts.get(number or 0)
        if line.attempt or line.rank not in source.declared or not attempt or attempt.info.attempt:
            return False
        return all(
            other is source or other.attempts.get(line.rank) != number for other in self._sources.values()
        )

    def _switches(self, source: SourceState, line: RankLine) -> bool:
        """Whether the line begins another job or attempt."""
        if source.declared and line.job and line.job != source.job:
            return True
        attempt = self.buffer.attempts.get(self._likeliest(source, line.rank))
        if not attempt or not attempt.declared:
            return False
        same_job = line.job in (None, attempt.info.job) or line.rank in source.declared
        return same_job and not _describes(line, attempt.info)

    def _likeliest(self, source: SourceState, rank: int) -> int:
        """The number of the attempt that the rank's lines in this source belong to; 0 for none."""
        if rank in source.attempts:
            return source.attempts[rank]
        attempts = self.buffer.attempts
        numbers = [n for n in self.buffer.numbers_of(rank) if source.job in (None, attempts[n].info.job)]
        return max(numbers, key=lambda n: (attempts[n].family == source.family, n), default=0)

    def _declare(self, name: str, line: RankLine, stats: ReadStats, *, is_new: bool) -> None:
        source, attempts = self._sources[name], self.buffer.attempts
        likeliest = self._likeliest(source, line.rank)
        fitting = [
            number
            for number in (likeliest, *reversed(self.buffer.numbers_of(line.rank)))
            if number in attempts
            and (not attempts[number].declared or _describes(line, attempts[number].info))
        ]
        former = attempts.get(source.attempts.get(line.rank, 0))
        if fitting and not is_new:
            number = fitting[0]
        else:
            if former:
                self.buffer.fix_order(former)
            inherited = former.info if former and line.job in (None, former.info.job) else RankInfo()
            number = self.buffer.begin(
                line.rank,
                msgspec.structs.replace(inherited, attempt=None, blind_spots=inherited.blind_spots and ()),
                source.family,
            )
            source.times = TimeCheck()
            if former and is_new:  # it may well be the same run
                attempts[number].clocks.update(copy.deepcopy(former.clocks))
        attempt = attempts[number]
        attempt.describe(_rank_info(line))
        attempt.declared = True
        source.attempts[line.rank], source.job = number, attempt.info.job
        source.declared.add(line.rank)
        stats.records["event"] += 1
        if line.v > schema.FORMAT_VERSION:
            message = f"is of format version {line.v}; only what version {schema.FORMAT_VERSION} has is read"
            stats.notices.append(Notice(name, "newer_version", message))

    def _take_batch(
        self, name: str, batch: _Batch, in_order: list[Any], written_ns: int, stats: ReadStats
    ) -> None:
        source, rejected = self._sources[name], stats.rejected.total()
        new_clocks = self._correct_clocks(name, in_order, batch, stats)

        def attempt_of(rank: int) -> AttemptRows | None:
            if rank not in source.attempts:
                info = RankInfo(rank=rank, job=source.job)
                source.attempts[rank] = self._likeliest(source, rank) or self.buffer.begin(
                    rank, info, source.family
                )
            if attempt := self.buffer.attempts.get(source.attempts[rank]):
                attempt.heard_ns = max(attempt.heard_ns, written_ns)
                if rank in new_clocks:
                    attempt.clocks[name] = new_clocks.pop(rank)
                if len(attempt.clocks) > 1 and are_out_of_step(attempt.clocks.values()):
                    _add_blind_spot(attempt, _CLOCKS_APART)
            return attempt

        calls = _with_identity(batch.pop(schema.CollectiveLine, []), name, stats)
        tasks, steps = batch.pop(schema.TaskLine, []), batch.pop(schema.StepLine, [])
        taken = superseded = 0
        if tasks or calls or steps:
            tables = [task_rows(tasks, self.buffer), collective_rows(calls, self.buffer), step_rows(steps)]
            masks = source.times.plausible(tables, name, stats)
            for table, lines, rows, keep in zip(TABLES, (tasks, calls, steps), tables, masks, strict=True):
                ranks = [line.rank for line in lines]
                if np.count_nonzero(keep) < len(keep):
                    rows, ranks = rows.compress(keep), list(itertools.compress(ranks, keep))
                superseded += self.buffer.hold(table, rows, ranks, attempt_of, name)
                taken += len(ranks)
        groups = batch.pop(schema.GroupLine, [])
        for line in (line for lines in batch.values() for line in lines):
            taken += 1
            if attempt := attempt_of(line.rank):
                _note(attempt, line)
            else:
                superseded += 1
        for line in groups:
            self._define(source, line)
        stats.records["event"] += taken + len(groups) - superseded
        self.buffer.note_rejected(stats.rejected.total() - rejected)
        if superseded:
            stats.reject(name, "old_attempt", "has lines of an attempt that a later one replaced", superseded)

    def _correct_clocks(
        self, name: str, in_order: list[Any], batch: _Batch, stats: ReadStats
    ) -> dict[int, RankClock]:
        """Returns the clocks of ranks that have no attempt yet, since only a sound line may begin one."""
        source, clocks, new_clocks = self._sources[name], {}, {}
        for rank in {line.rank for kind in batch.keys() - {schema.GroupLine} for line in batch[kind]}:
            if attempt := self.buffer.attempts.get(self._likeliest(source, rank)):
                clocks[rank] = attempt.clock_of(name, source.family)
            else:
                clocks[rank] = new_clocks[rank] = RankClock(source.family)
        for fall_ns in correct_clocks(clocks, in_order, batch[schema.CollectiveLine], batch[schema.StepLine]):
            stats.mishap(name, "clock_step", _CLOCK_STEP.format(fall_ns / 1e9))
        return new_clocks

    def _define(self, source: SourceState, line: schema.GroupLine) -> None:
        ranks = _distinct(line.ranks)
        role = line.role.strip().lower() if line.role else None
        key = self.buffer.group_key(line.group)
        group = Group(key=key, name=line.group, role=role, ranks=ranks, size=len(ranks))
        if not self.buffer.define(source.job, group):
            return
        # Its members may all be elsewhere, or yet to come.
        if attempt := self.buffer.attempts.get(next(reversed(source.attempts.values()), 0)):
            attempt.new_groups[key], attempt.changed = group, True
        else:
            self._loose_groups.append(group)

    def _attempts_of(self, source: str) -> Iterable[int]:
        return self._sources[source].attempts.values() if source in self._sources else ()

    def rename(self, source: str, name: str) -> None:
        if source in self._sources:
            self._sources[name] = self._sources.pop(source)

    def forget(self, source: str) -> None:
        if source in self._sources:
            self._drop_exited(source, self._sources.pop(source))

    def _drop_exited(self, _name: str, source: SourceState) -> None:
        for rank, number in source.attempts.items():
            attempt = self.buffer.attempts.get(number)
            if attempt and attempt.exited and not (attempt.held or attempt.changed):
                self.buffer.drop(rank, number)

    def save(self) -> EventParserState:
        sources = copy.deepcopy(dict(self._sources))
        return EventParserState(self.buffer.save(), dict(self.skipped_kinds), sources, [*self._loose_groups])

    def load(self, state: EventParserState) -> None:
        self._load_shared(state)
        self._sources.clear()
        self._sources.update(state.sources)
        self._loose_groups = state.groups


@functools.lru_cache(maxsize=REPEATED_GROUPS)
def _distinct(ranks: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(ranks))


def _load_packed(item: bytes) -> Fields:
    try:
        value = msgpack.unpackb(item, strict_map_key=False)
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise InputError("not valid MessagePack") from None
    return plain_keys(value)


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


def _add_blind_spot(attempt: AttemptRows, spot: StatedBlindSpot) -> None:
    spots = dict.fromkeys((*(attempt.info.blind_spots or ()), spot))
    attempt.describe(RankInfo(blind_spots=tuple(spots)[:MAX_BLIND_SPOTS]))


def _note(attempt: AttemptRows, line: Line) -> None:
    attempt.changed = True
    match line:
        case schema.PhaseLine():
            attempt.phases.append(Phase(line.name, line.start_ns, line.end_ns))
        case schema.StackLine() if not attempt.stack or attempt.stack.time_ns <= line.time_ns:
            attempt.stack = Stack(line.time_ns, line.frames)
        case schema.ExitLine():
            error = line.error and clipped_error(line.error)
            told = Exit(line.code, line.time_ns, error or None, line.signal or None, line.by_launcher)
            attempt.exit = attempt.exit.completed_by(told) if attempt.exit else told
        case schema.BlindSpotLine():
            spot = StatedBlindSpot(
                line.what[:MAX_SENTENCE_CHARS], line.remedy[:MAX_SENTENCE_CHARS], line.hides_waits
            )
            _add_blind_spot(attempt, spot)
        case schema.HeartbeatLine():
            attempt.heartbeat_ns = max(line.time_ns, attempt.heartbeat_ns or 0)
