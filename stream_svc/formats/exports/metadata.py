"""`profiler_metadata.json` and `profiler_info_<rank>.json`: who a rank is, and which groups it is in."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from stream_svc.formats.text import load_json, load_json_object
from stream_svc.formats.values import fields, label, rank_list, rank_number, whole_number
from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_RANKS, Group, LayoutHint, RankInfo, group_key
from stream_svc.model.ranks import rank_in_name
from stream_svc.model.text import clipped

# Bytes of one of these files. Each group of 100,000 ranks adds about 1 MB.
MAX_METADATA_BYTES = 64 << 20

METADATA_NAME = "profiler_metadata.json"
INFO_NAME = re.compile(r"profiler_info(?:_(\d{1,9}))?\.json", re.IGNORECASE)

_AXES = {
    "tp": "tensor_model_parallel_size",
    "cp": "context_parallel_size",
    "dp": "data_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
}


@dataclass(kw_only=True)
class Metadata:
    info: RankInfo = field(default_factory=RankInfo)
    groups: list[Group] = field(default_factory=list)
    level: int | None = None  # the profiler's level, 0 to 2


def parse_metadata(data: bytes) -> Metadata:
    """From the bytes of `profiler_metadata.json`."""
    return _metadata(load_json_object(data))


def metadata_from_rows(rows: Iterable[tuple[Any, ...]]) -> Metadata:
    """From a database's table of names and values, which holds the file's members as JSON text."""
    document = {}
    for name, value in rows:
        with contextlib.suppress(InputError):  # some values are plain text
            document[name] = load_json(str(value).encode())
    return _metadata(document)


def _metadata(document: Any) -> Metadata:
    members = fields(document)
    arguments = fields(members.get("distributed_args"))
    rank = rank_number(arguments.get("rank"))
    world_size = whole_number(arguments.get("world_size"), MAX_RANKS + 1) or None
    groups = []
    listed = members.get("parallel_group_info")
    for name, entry in listed.items() if isinstance(listed, dict) else ():
        described = fields(entry)
        ranks = rank_list(described.get("global_ranks"))
        role = label(described.get("group_name"))
        groups.append(
            Group(key=group_key(name), name=clipped(name), role=role, ranks=ranks, size=len(ranks) or None)
        )
        place = whole_number(described.get("group_rank"), len(ranks))
        if rank is None and place is not None:
            rank = ranks[place]
        if role == "default_group" and world_size is None:
            world_size = len(ranks) or None
    algorithm = fields(members.get("env_variables")).get("hccl_algo")
    info = RankInfo(
        rank=rank,
        world_size=world_size,
        layout=_layout(arguments),
        hccl_algo=clipped(algorithm, 4096) if isinstance(algorithm, str) else None,
    )
    return Metadata(info=info, groups=groups)


def parse_profiler_info(data: bytes, file_name: str = "") -> Metadata:
    """From the bytes of `profiler_info_<rank>.json`."""
    members = fields(load_json_object(data))
    rank = rank_in_name(file_name) if INFO_NAME.fullmatch(file_name) else None
    if rank is None:
        rank = rank_number(members.get("rank_id"))
    settings = fields(fields(members.get("config")).get("experimental_config"))
    level = re.fullmatch(r"level([0-2])", (label(settings.get("_profiler_level")) or "").lower())
    return Metadata(info=RankInfo(rank=rank), level=int(level[1]) if level else None)


def _layout(arguments: dict[str, Any]) -> LayoutHint | None:
    sizes = {axis: whole_number(arguments.get(key), MAX_RANKS + 1) for axis, key in _AXES.items()}
    if not (sizes["tp"] and sizes["pp"]):
        return None
    return msgspec.convert({axis: size for axis, size in sizes.items() if size}, LayoutHint)
