"""Dumps of PyTorch's Flight Recorder, as pickles or JSON: a rank's latest calls, and which are unfinished."""

import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from stream_svc.formats.lines.spellings import frame_texts
from stream_svc.formats.text import load_json
from stream_svc.formats.traces.document import Document, object_keys
from stream_svc.formats.traces.plain_pickle import load_plain
from stream_svc.formats.traces.pytorch import WORLD, byte_count, elements, process_group, text
from stream_svc.formats.values import nanoseconds, number, number_or_unknown, rank_number, whole_number
from stream_svc.model.activity import COLLECTIVES, IN_FLIGHT, UNTIMED, Activity, Stack
from stream_svc.model.columns import UNKNOWN, Rows, Strings
from stream_svc.model.errors import InputError
from stream_svc.model.job import NO_GROUP, Group, RankInfo, group_key
from stream_svc.model.ops import POINT_TO_POINT, Op, parse_op
from stream_svc.model.read_stats import Notice, ReadStats
from stream_svc.model.reading import Reading

# The default ring of 2,000 entries is 1 MB of JSON, or a few with stacks.
MAX_BYTES = 128 << 20
MAX_ENTRIES = 200_000
# A pickle can repeat a large part at no cost to its size, so these bound the work on one dump.
MAX_KEYS = 64  # of an entry
MAX_SHAPES = 2_000_000
MAX_MEMBER_CHARS = 16 << 20  # in the lists of all its groups

_MAX_NUMBER = 1 << 53
_MAX_DURATION_MS = 1e9
# HCCL's batch of sends and receives is this one entry, which is not flagged as point-to-point.
_HCCL_BATCH = "hccl:coalesced"
# NCCL runs a gather or scatter of unequal sizes as a batch of broadcasts or reductions. The entry after them
# is named like `nccl:ALLGATHER_coalesced`. An ordinary coalesced collective is too, but it has sizes.
_OF_UNEQUAL_PARTS = {Op.ALL_GATHER: Op.ALL_GATHER_V, Op.REDUCE_SCATTER: Op.REDUCE_SCATTER_V}
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_PEER = re.compile(r"\d+\s*(?:->|<-)\s*(\d{1,9})")
_NUMBERED_NAME = re.compile(r"(?<!\d)(\d{1,9})(\.[a-z]+)*$", re.IGNORECASE)


@dataclass(kw_only=True)
class _DumpEntry:
    name: str
    op: Op
    group: str
    seq: int
    created_ns: int
    duration_ns: int | None
    state: str
    retired: bool
    count: int
    bytes: int
    frames: Any
    finished: bool = False


def recognises(head: bytes) -> bool:
    if _PICKLE.match(head):
        return b"pg_config" in head or b"pg_status" in head or b"profiling_name" in head
    found = object_keys(head)
    return b"profiling_name" in found or b"pg_status" in found or {b"pg_config", b"version"} <= found


def parse(document: Document) -> Reading:
    data, stats = document.data, ReadStats()
    dump = _members(load_plain(data) if _PICKLE.match(data) else load_json(data))
    listed = dump.get("entries") or []
    if not dump.keys() & {"entries", "pg_config"} or not isinstance(listed, list):
        raise InputError("not a Flight Recorder dump: it has no list of `entries`")
    groups = _groups(dump.get("pg_config"))
    entries = _settled(_entries(listed, groups, document.path, stats))
    rank, strings = _rank(document, stats), Strings()
    timed = any(entry.duration_ns is not None for entry in entries)
    on_host = bool(entries) and all(entry.name.startswith("gloo") for entry in entries)
    world = next((group for group in groups.values() if group.role == WORLD), None)
    activity = Activity(
        info=RankInfo(
            rank=rank,
            world_size=world.size if world else None,
            clock="device" if timed or on_host else "host",
        ),
        origin=document.origin,
        collectives=_rows(entries, groups, strings),
        strings=strings.values,
        groups=[group.updated(_with_member(group, rank)) for group in groups.values()],
        stack=_stack(entries),
        is_dump=True,
        ended=True,
    )
    if any(entry.finished for entry in entries) and not (timed or on_host):
        message = "has no durations; TORCH_NCCL_ENABLE_TIMING=1 adds them on NCCL, and HCCL records none"
        stats.notices.append(Notice(document.path, "no_durations", message, "advice"))
    return Reading(activities=[activity], stats=stats)


def _members(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or len(value) > MAX_KEYS:
        return {}
    return {text(key).lower(): item for key, item in value.items()}


def _rank(document: Document, stats: ReadStats) -> int | None:
    rank = document.rank()
    if rank is None and (numbered := _NUMBERED_NAME.search(PurePath(document.path).name)):
        rank = rank_number(numbered[1])
    if rank is None:
        message = "only a dump's name holds its rank; end the name with it, as in trace_3"
        stats.notices.append(Notice(document.path, "rank_unknown", message))
    return rank


def _groups(config: Any) -> dict[str, Group]:
    groups, room = {}, MAX_MEMBER_CHARS
    for key, value in config.items() if isinstance(config, dict) else ():
        described = _members(value)
        ranks = described.get("ranks")
        room -= len(ranks) if isinstance(ranks, str | list) else 0
        if room < 0:
            raise InputError(f"the lists of its groups' members exceed {MAX_MEMBER_CHARS >> 20} MiB")
        if name := text(key):  # gloo has one nameless entry, for whichever group came last
            groups[name] = process_group(name, text(described.get("desc")), ranks)
    return groups


def _with_member(group: Group, rank: int | None) -> Group:
    return group if group.whole or rank is None else Group(key=group.key, ranks=(rank,))


def _entries(listed: list[Any], groups: dict[str, Group], path: str, stats: ReadStats) -> list[_DumpEntry]:
    if len(listed) > MAX_ENTRIES:
        raise InputError(f"has over {MAX_ENTRIES:,} entries")
    entries, shapes = [], 0
    for index, value in enumerate(listed):
        fields = _members(value)
        sizes = (fields.get("input_sizes"), fields.get("output_sizes"))
        shapes += sum(len(size) for size in sizes if isinstance(size, list | tuple))
        if shapes > MAX_SHAPES:
            raise InputError(f"its entries have over {MAX_SHAPES:,} tensors")
        try:
            entry = _entry(fields, groups)
        except InputError as error:
            stats.reject(path, error.reason or "bad_line", f"entry {index}: {error}")
        else:
            entries.append((whole_number(fields.get("record_id"), _MAX_NUMBER) or 0, entry))
    stats.records["event"] += len(entries)
    return [entry for _, entry in sorted(entries, key=lambda pair: pair[0])]


def _entry(fields: dict[str, Any], groups: dict[str, Group]) -> _DumpEntry:
    created = fields.get("time_created_ns")
    created_ns = nanoseconds("time_created_ns", text(created) if isinstance(created, str) else created)
    if not 0 <= created_ns < 1 << 62:
        raise InputError("`time_created_ns` is no time", "bad_time")
    pair = fields.get("process_group")
    group, description = map(text, pair) if isinstance(pair, list | tuple) and len(pair) == 2 else ("", "")
    if group and group not in groups:
        groups[group] = process_group(group, description, None)
    name = text(fields.get("profiling_name"))
    op = parse_op(name)
    if _flag(fields.get("is_p2p")) and op not in POINT_TO_POINT:
        op = Op.BATCH_SEND_RECV
    elif op == Op.BATCH_SEND_RECV and "is_p2p" in fields and not _flag(fields["is_p2p"]):
        op = op if name == _HCCL_BATCH else Op.OTHER  # a batch of collectives
    key = "p2p_seq_id" if op in POINT_TO_POINT else "collective_seq_id"
    duration = number(fields.get("duration_ms"))
    count = max(elements(fields.get("input_sizes")), elements(fields.get("output_sizes")))
    if name.endswith("_coalesced") and not fields.get("input_sizes"):
        op = _OF_UNEQUAL_PARTS.get(op, op)
    types = fields.get("input_dtypes") or fields.get("output_dtypes")
    return _DumpEntry(
        name=name,
        op=op,
        group=group,
        seq=number_or_unknown(fields.get(key, fields.get("seq_id")), _MAX_NUMBER),
        created_ns=created_ns,
        duration_ns=round(duration * 1e6) if duration and 0 < duration < _MAX_DURATION_MS else None,
        state=text(fields.get("state")).lower(),
        retired=_flag(fields.get("retired")),
        count=count,
        bytes=byte_count(count, text(types[0])) if isinstance(types, list | tuple) and types else UNKNOWN,
        frames=fields.get("frames"),
    )


def _flag(value: Any) -> bool:
    return text(value).lower() in ("true", "1")


def _settled(entries: list[_DumpEntry]) -> list[_DumpEntry]:
    """Decide which have finished. Leave out the entries that only wrap a batch, or are parts of one call."""
    # A call that timed out is retired too. That shows only where finished calls have a state of their own.
    has_states = any(entry.state in ("completed", "started") for entry in entries)
    went_on: set[str] = set()  # groups with a later call that finished
    kept: list[_DumpEntry] = []
    batch: _DumpEntry | None = None
    for entry in reversed(entries):
        # The calls of a batch stay `scheduled` for ever; the entry after them has their state.
        unwatched = entry.state == "scheduled" and not entry.retired
        if batch and unwatched and (entry.group, entry.seq) == (batch.group, batch.seq):
            if batch.op in _OF_UNEQUAL_PARTS.values():
                batch.bytes = max(batch.bytes, 0) + entry.bytes if entry.bytes >= 0 else batch.bytes
                continue
            entry.finished = batch.finished
            if kept[-1] is batch:
                kept.pop()
        else:
            trusted = not has_states or entry.group in went_on or entry.name.startswith("gloo")
            entry.finished = entry.state == "completed" or (entry.retired and trusted)
            wraps = entry.name.endswith(":coalesced") and entry.name != _HCCL_BATCH
            batch = entry if wraps or entry.op in _OF_UNEQUAL_PARTS.values() else None
        if entry.finished:
            went_on.add(entry.group)
        kept.append(entry)
    return kept[::-1]


def _rows(entries: list[_DumpEntry], groups: dict[str, Group], strings: Strings) -> Rows:
    starts, ends, free_ns = [], [], dict[str, int]()
    for entry in entries:
        start, end = entry.created_ns, UNTIMED if entry.finished else IN_FLIGHT
        if entry.finished and entry.duration_ns is not None:
            # The host runs ahead, so a call starts no earlier than the group's last one ends.
            start = max(start, free_ns.get(entry.group, 0))
            end = free_ns[entry.group] = min(start + entry.duration_ns, 1 << 62)
        starts.append(start)
        ends.append(end)
    return COLLECTIVES.rows(
        len(entries),
        start_ns=starts,
        end_ns=ends,
        group=np.array([group_key(entry.group) if entry.group else NO_GROUP for entry in entries], np.uint64),
        # The numbers of sends and receives differ between peers, and only tell unfinished ones apart.
        seq=[UNKNOWN if entry.finished and entry.op in POINT_TO_POINT else entry.seq for entry in entries],
        bytes=[entry.bytes for entry in entries],
        count=[entry.count for entry in entries],
        peer=[_peer(entry, groups.get(entry.group)) for entry in entries],
        op_type=[strings.number(entry.name.split(" ")[0]) for entry in entries],
        op=[entry.op for entry in entries],
    )


def _peer(entry: _DumpEntry, group: Group | None) -> int:
    """The entry's name gives the peer's place in the group."""
    named = _PEER.search(entry.name)
    place = rank_number(named[1]) if named else None
    if place is None or group is None:
        return UNKNOWN
    if place < len(group.ranks):
        return group.ranks[place]
    return place if group.role == WORLD else UNKNOWN


def _stack(entries: list[_DumpEntry]) -> Stack | None:
    """From where the oldest unfinished call was launched."""
    oldest = next((entry for entry in entries if not entry.finished), None)
    if oldest is None or not oldest.frames:
        return None
    try:
        return Stack(oldest.created_ns, frame_texts(oldest.frames))
    except InputError:
        return None
