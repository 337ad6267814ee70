"""Collectives, their waits and their traffic, from the tables of a profiler database."""

import itertools

import numpy as np

from stream_svc.formats.exports.parts import (
    LINKS,
    ParseContext,
    Part,
    group_keys,
    link_type,
    look_up,
    mapped,
    split_call_name,
    without_dispatchers,
)
from stream_svc.formats.exports.profiler_tables import ProfilerTables, within
from stream_svc.model.activity import COLLECTIVES, LinkType
from stream_svc.model.arrays import largest_in_runs
from stream_svc.model.columns import UNKNOWN, Columns, Mask, Rows, run_starts
from stream_svc.model.job import MAX_RANKS, Group, group_key
from stream_svc.model.ops import Op

# Elements in one call: far above any buffer, and small enough that its bytes fit a 64-bit column.
_MAX_COUNT = 1 << 40


def add_calls(
    part: Part, tables: ProfilerTables, tasks: Columns, calls: Columns, context: ParseContext
) -> None:
    names, strings = tables.names, context.strings
    groups = {number: _group(tables, calls, number, context) for number in group_keys(calls["groupName"])}
    split = list(map(split_call_name, map(names.get, calls["opName"].tolist(), itertools.repeat(""))))
    op_types, ops, _, indexes, runs = zip(*split, strict=True) if split else [()] * 5
    type_numbers = {op_type: strings.number(op_type) for op_type in dict.fromkeys(op_types)}
    rows = COLLECTIVES.rows(
        len(split),
        start_ns=calls["startNs"],
        end_ns=calls["endNs"],
        group=mapped(calls["groupName"], lambda number: groups[number].key, np.uint64),
        count=within(calls["count"], _MAX_COUNT),
        algorithm=tables.strings(calls["algType"]),
        data_type=mapped(calls["dataType"], lambda number: strings.number(tables.data_types.get(number))),
        op_type=np.fromiter(map(type_numbers.get, op_types), np.int32),
        op=np.frombuffer(bytes(ops), np.uint8),
        index=np.fromiter(indexes, np.int32),
        run=np.fromiter(runs, np.int32),
    )
    if tables.traffic.size:
        members = _timed_members(tables, tasks, calls)
        _add_peers(rows, members, tables.is_named(members["taskType"], "Notify_Wait"))
        part.rough_links = _links(tables, rows, members)
    part.collectives = without_dispatchers(rows, strings)
    part.groups += groups.values()


def _group(tables: ProfilerTables, calls: Columns, number: int, context: ParseContext) -> Group:
    name = tables.names.get(number)
    if name is None:  # the number means nothing outside this file
        return Group(key=group_key(f"{context.path} {number}"))
    size = int(within(calls["rankSize"][calls["groupName"] == number], MAX_RANKS + 1).max())
    is_hash = name.isascii() and name.isdigit() and len(name) > 12 and int(name) < 1 << 64
    key = int(name) if is_hash else group_key(name)
    return Group(key=key, name=None if is_hash else name, size=size if size > 0 else None)


def _timed_members(tables: ProfilerTables, tasks: Columns, calls: Columns) -> Columns:
    """Sub-tasks that name a place, each with its duration and the row of its call."""
    members = Columns(tables.traffic)
    durations = tasks["endNs"] - tasks["startNs"]
    members["duration"] = look_up(members["globalTaskId"], tasks["globalTaskId"], durations)
    members["call"] = look_up(members["opId"], calls["opId"], np.arange(len(calls["opId"])))
    return members.where((members["duration"] != UNKNOWN) & (members["call"] != UNKNOWN))


def _add_peers(rows: Rows, members: Columns, is_wait: Mask) -> None:
    is_remote = (members["dstRank"] != UNKNOWN) & (members["dstRank"] != members["srcRank"])
    remote = members.where(is_remote)
    has_one_peer = np.isin(rows["op"][remote["call"]], (Op.SEND, Op.RECEIVE))
    rows["peer"][remote["call"][has_one_peer]] = remote["dstRank"][has_one_peer]

    waits = members.where(is_remote & is_wait).sorted_by("call")
    longest = waits.take(largest_in_runs(waits["duration"], run_starts(waits["call"])))
    rows["wait_ns"][longest["call"]] = longest["duration"]
    rows["wait_peer"][longest["call"]] = longest["dstRank"]


def _links(tables: ProfilerTables, rows: Rows, members: Columns) -> Rows:
    """A row for each sub-task. An RDMA task only rings a doorbell, so its time says nothing of the link."""
    links = mapped(members["linkType"], lambda number: link_type(tables.link_types.get(number)))
    copies = tables.is_named(members["taskType"], "Memcpy", "Reduce_Inline") & (links != LinkType.RDMA)
    return LINKS.rows(
        len(links),
        group=rows["group"][members["call"]],
        op=rows["op"][members["call"]],
        source=members["srcRank"],
        target=np.where(members["dstRank"] == UNKNOWN, members["srcRank"], members["dstRank"]),
        bytes=np.where(copies, np.maximum(within(members["size"], _MAX_COUNT), 0), 0),
        duration_ns=np.where(copies, members["duration"], 0),
        link=links,
    )
