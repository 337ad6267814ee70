"""Summaries to and from bytes. Whatever arrives, decoding gives a summary or raises `InputError`."""

import functools
import itertools
import zlib
from collections.abc import Container, Sequence

import msgspec
import numpy as np

from stream_svc.model.columns import Rows, Table
from stream_svc.model.errors import InputError
from stream_svc.model.findings import Finding
from stream_svc.model.job import LARGE_GROUP, LARGE_GROUPS_KEPT, MAX_RANKS, Group
from stream_svc.model.summary import TABLES, Summary
from stream_svc.transport import messages
from stream_svc.transport.messages import Details, Packed, PackedGroup, PackedTable
from stream_svc.transport.topics import MessageKind, NodeTopic

# Sizes after inflating. Details become Python objects, which take far more room than their bytes.
MAX_DETAILS_BYTES = 8 << 20
MAX_TABLES_BYTES = 64 << 20
# Members of all the groups in one message: eight times the largest job.
MAX_MEMBERS = 8 * MAX_RANKS
# Times are noise below their top bytes, so a higher level gains little.
DEFLATE_LEVEL = 1

_NODE_FINDINGS = ("kernel_error", "assemble_overlap")
_COPIED = [name for name in Details.__struct_fields__ if name != "groups"]

Runs = tuple[tuple[int, int, int], ...]


def encode_summary(summary: Summary) -> bytes:
    """Raises `InputError` for what a receiver would refuse as too large."""
    groups = [
        PackedGroup(
            key=group.key, name=group.name, role=group.role, size=group.size, runs=to_runs(group.ranks)
        )
        for group in summary.groups
    ]
    _check_members(groups)
    details = Details(groups=groups, **{name: getattr(summary, name) for name in _COPIED})
    tables = {name: _pack_table(TABLES[name], rows) for name in TABLES if len(rows := getattr(summary, name))}
    packed = Packed(
        v=messages.VERSION,
        epoch=summary.epoch,
        sequence=summary.sequence,
        details=_deflate(details, MAX_DETAILS_BYTES),
        tables=_deflate(tables, MAX_TABLES_BYTES),
    )
    payload = messages.encode(packed)
    if len(payload) > messages.MAX_MESSAGE_BYTES:
        raise InputError(f"the message would take {len(payload)} bytes", "oversized")
    return payload


def decode_summary(topic: NodeTopic, payload: bytes, ignored: Container[str] = ()) -> Summary:
    """The job and the sender come from the topic, which the broker can vouch for. `ignored` names tables."""
    packed = messages.decode(payload, Packed)
    details = messages.decode_part(_inflate(packed.details, MAX_DETAILS_BYTES), Details)
    tables = messages.decode_part(_inflate(packed.tables, MAX_TABLES_BYTES), dict[str, PackedTable])
    tables = {name: table for name, table in tables.items() if name in TABLES and name not in ignored}
    if sum(table.rows * TABLES[name].dtype.itemsize for name, table in tables.items()) > MAX_TABLES_BYTES:
        raise InputError("its tables have too many rows", "oversized")
    _check_members(details.groups)
    for finding in details.findings:
        _check_finding(finding)
    fields = {name: getattr(details, name) for name in _COPIED}
    fields |= {name: _unpack_table(TABLES[name], table) for name, table in tables.items()}
    return Summary(
        job=topic.job,
        node=topic.node,
        epoch=packed.epoch,
        sequence=packed.sequence,
        is_snapshot=topic.kind == MessageKind.SNAPSHOT,
        groups=[
            Group(
                key=group.key, name=group.name, role=group.role, size=group.size, ranks=from_runs(group.runs)
            )
            for group in details.groups
        ],
        **fields,
    )


def to_runs(ranks: Sequence[int]) -> Runs:
    return _kept_runs(tuple(ranks)) if len(ranks) > LARGE_GROUP else _runs(ranks)


def _runs(ranks: Sequence[int]) -> Runs:
    runs = []
    start = 0
    while start < len(ranks):
        end = min(start + 2, len(ranks))
        stride = ranks[end - 1] - ranks[start]
        while end < len(ranks) and ranks[end] - ranks[end - 1] == stride:
            end += 1
        runs.append((ranks[start], end - start, stride))
        start = end
    return tuple(runs)


def from_runs(runs: Runs) -> tuple[int, ...]:
    return _kept_members(runs) if sum(run[1] for run in runs) > LARGE_GROUP else _members(runs)


def _members(runs: Runs) -> tuple[int, ...]:
    for first, count, stride in runs:
        if count < 1 or (count > 1 and stride == 0) or not 0 <= first + (count - 1) * stride < MAX_RANKS:
            raise InputError("a group's members are out of range", "malformed")
    ranges = (range(first, first + count * (stride or 1), stride or 1) for first, count, stride in runs)
    return tuple(itertools.chain.from_iterable(ranges))


_kept_runs = functools.lru_cache(LARGE_GROUPS_KEPT)(_runs)
_kept_members = functools.lru_cache(LARGE_GROUPS_KEPT)(_members)


def _check_members(groups: list[PackedGroup]) -> None:
    sizes = [sum(run[1] for run in group.runs) for group in groups]
    if sum(sizes) > MAX_MEMBERS or max(sizes, default=0) > MAX_RANKS:
        raise InputError("its groups have too many members", "oversized")


def _check_finding(finding: Finding) -> None:
    if finding.kind not in _NODE_FINDINGS:
        raise InputError(f"a node cannot report a finding of kind {finding.kind}", "malformed")
    try:
        msgspec.json.encode(finding.evidence)
        _check_nesting(finding.evidence)
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        raise InputError("a finding's evidence is not plain JSON", "malformed") from error


def _check_nesting(value: object, levels: int = 64) -> None:
    """Evidence that only just fits the stack here would exhaust it inside a report."""
    if isinstance(value, dict | list):
        if not levels:
            raise ValueError("nested too deeply")
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, levels - 1)


@functools.cache
def _columns(table: Table) -> list[tuple[str, int, bytes]]:
    """The name, offset and default of each."""
    blank = table.rows(1)
    return [(name, field[1], blank[name].tobytes()) for name, field in (table.dtype.fields or {}).items()]


def _default_planes(default: bytes, rows: int) -> bytes:
    return default[:1] * (len(default) * rows)  # all bytes of -1 are alike, as are those of 0


def _pack_table(table: Table, rows: Rows) -> PackedTable:
    """A column goes as all its first bytes, then all its second bytes, and so on, which deflates better."""
    planes = np.ascontiguousarray(rows).view(np.uint8).reshape(len(rows), -1).T
    columns = {}
    for name, offset, default in _columns(table):
        data = planes[offset : offset + len(default)].tobytes()
        if data != _default_planes(default, len(rows)):
            columns[name] = data
    return PackedTable(len(rows), columns)


def _unpack_table(table: Table, packed: PackedTable) -> Rows:
    planes = []
    for name, _, default in _columns(table):
        data = packed.columns.get(name)
        if data is not None and len(data) != packed.rows * len(default):
            raise InputError(f"column {name} does not hold {packed.rows} values", "malformed")
        planes.append(data or _default_planes(default, packed.rows))
    matrix = np.frombuffer(b"".join(planes), np.uint8).reshape(table.dtype.itemsize, packed.rows)
    return matrix.T.copy().reshape(-1).view(table.dtype)


def _deflate(value: object, limit: int) -> bytes:
    data = messages.encode(value)
    if len(data) > limit:
        raise InputError(f"a part of the message would inflate to {len(data)} bytes", "oversized")
    return zlib.compress(data, DEFLATE_LEVEL)


def _inflate(data: bytes, limit: int) -> bytes:
    inflater = zlib.decompressobj()
    try:
        inflated = inflater.decompress(data, limit + 1)
    except zlib.error as error:
        raise InputError(str(error), "malformed") from error
    if len(inflated) > limit:
        raise InputError(f"a part of it inflates to over {limit} bytes", "oversized")
    if not inflater.eof:
        raise InputError("a deflated part is cut short", "malformed")
    return inflated
