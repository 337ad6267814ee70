"""The JSON files about communication: times of calls, matrices of traffic and lists of groups."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stream_svc.formats.exports.builder import Builders, PartBuilder, hash_key, is_total, step_number
from stream_svc.formats.exports.numbers import counter, is_absent, scaled, timestamp_ns
from stream_svc.formats.exports.parts import Contents, ParseContext, split_call_name
from stream_svc.formats.text import load_json, load_json_object, to_utf8
from stream_svc.formats.values import fields, label, rank_list
from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_RANKS, Group

# A float does not show how many digits it was written with, so such timestamps are read as text.
_TIME_IN_EXPONENT_FORM = re.compile(rb'(\(us\)"\s{0,8}:\s{0,8})(\d[\d.]{0,30}[eE][-+]?\d{1,3})')

# The step, the operation's name, its group's hash, and its entry.
_UseEntry = Callable[[int, str, int, dict[str, Any]], None]


def parse_communication(data: bytes, context: ParseContext) -> Contents:
    builders = Builders(context.strings)
    _each_entry(data, context, lambda *entry: _add_call(builders[None], *entry))
    return Contents(builders.parts())


def parse_cluster_communication(data: bytes, context: ParseContext) -> Contents:
    builders = Builders(context.strings, of_cluster=True)

    def add(step: int, name: str, group: int, by_rank: dict[str, Any]) -> None:
        for rank, entry in by_rank.items():
            try:
                _add_call(builders[counter(rank, MAX_RANKS)], step, name, group, fields(entry))
            except InputError as error:
                context.reject_row(f"{name} of rank {rank}", error)

    groups = _each_entry(data, context, add)
    return Contents(builders.parts(), groups)


def parse_matrix(data: bytes, context: ParseContext, *, of_cluster: bool = False) -> Contents:
    builders = Builders(context.strings, of_cluster=of_cluster)
    groups = _each_entry(data, context, lambda _, *entry: _add_links(builders, *entry))
    return Contents(builders.parts(), groups)


def parse_groups(data: bytes, context: ParseContext) -> Contents:
    """`communication_group.json`. Its plain lists of ranks name no communicator, and so join with nothing."""
    document = fields(load_json(data))
    if not {"collective", "p2p"} & document.keys():
        raise InputError("it has neither `collective` nor `p2p`")
    listed = document.get("comm_group_parallel_info")
    groups: list[Group] = []
    for number, entry in enumerate(listed if isinstance(listed, list) else (), 1):
        try:
            groups += mapped_groups({name.replace("_", ""): item for name, item in fields(entry).items()})
        except InputError as error:
            context.reject_row(f"group {number}", error)
    return Contents(groups=groups)


def mapped_groups(row: Mapping[str, Any]) -> Iterator[Group]:
    """The size is left unknown, because only the ranks that were captured are listed."""
    if is_absent(row.get("groupname")):  # ranks that the vendor has joined up from their sends
        return
    yield Group(
        key=hash_key(row.get("groupname")),
        name=label(row.get("groupid")),
        role=label(row.get("pgname")),
        ranks=tuple(sorted(rank_list(row.get("rankset")))),
    )


def _each_entry(data: bytes, context: ParseContext, use: _UseEntry) -> list[Group]:
    """A rank's file nests by step and section, a cluster's by members and step. Returns those members."""
    document = load_json_object(_TIME_IN_EXPONENT_FORM.sub(rb'\1"\2"', to_utf8(data)))
    groups: dict[tuple[int, str], Group] = {}
    for outer, inner in _objects(document, context):
        for middle, entries in _objects(inner, context):
            step, members = (outer, "") if outer.strip().lower().startswith("step") else (middle, outer)
            for key, entry in _objects(entries, context):
                if is_total(key):
                    continue
                name, has_hash, digits = key.partition("@")
                try:
                    group = hash_key(digits) if has_hash else max(split_call_name(name[:256])[2], 0)
                    use(step_number(step), name, group, fields(entry))
                except InputError as error:
                    context.reject_row(key, error)
                    continue
                if members and (group, members) not in groups:
                    groups[group, members] = Group(key=group, ranks=tuple(sorted(rank_list(members))))
    return [group for group in groups.values() if group.ranks]


def _objects(parent: dict[str, Any], context: ParseContext) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in parent.items():
        if isinstance(value, dict):
            yield key, value
        elif value not in (None, []):
            context.reject_row(key, InputError("expected a JSON object"))


def _add_call(builder: PartBuilder, step: int, name: str, group: int, entry: dict[str, Any]) -> None:
    # Wait and Transit are left unread: they are measured on one stream, and can point at the wrong rank.
    times = fields(entry.get("communication time info"))
    start, elapsed = times.get("start timestamp(us)"), times.get("elapse time(ms)")
    if start is None or elapsed is None:
        raise InputError("it lacks `Start Timestamp(us)` or `Elapse Time(ms)`")
    start_ns = timestamp_ns(start)
    builder.add_call(step, (start_ns, start_ns + scaled(elapsed, 10**6)), name, group)
    for transport, traffic in fields(entry.get("communication bandwidth info")).items():
        builder.add_link(name, group, None, transport, *_amounts(fields(traffic)))


def _add_links(builders: Builders, name: str, group: int, links: dict[str, Any]) -> None:
    for ends, entry in links.items():
        traffic = fields(entry)
        builders.add_link(
            name, group, ends.partition("-")[::2], traffic.get("transport type"), *_amounts(traffic)
        )


def _amounts(traffic: dict[str, Any]) -> tuple[Any, Any]:
    return traffic.get("transit size(mb)") or 0, traffic.get("transit time(ms)") or 0
