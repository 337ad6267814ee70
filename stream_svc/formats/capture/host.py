"""The host's records. Each has the `thread` that made it and a `stamp` in host ticks; names are hashes."""

from collections.abc import Callable

import numpy as np

from stream_svc.formats.capture import streams
from stream_svc.formats.capture.records import Records, field, fields, only
from stream_svc.model.columns import Columns, run_starts
from stream_svc.model.job import group_key

NONE = 0xFFFFFFFF

_OPERATOR_LEVEL = 10000
_HCCL_LEVEL = 5500
_LAUNCH = 5
_MASTER_STREAM = 0x10001
_MAX_LISTED_CONTEXTS = 55
_MAX_LISTED_STREAMS = 8

# Host task types.
KERNEL_AICPU = 1
MAINTENANCE = 6
FFTS_PLUS = 52
FLIP = 98
KERNEL_TYPES = (0, KERNEL_AICPU, 50, FFTS_PLUS, 66, 108, 109)

# Of a communication task.
NOTIFY_WAIT = group_key("Notify_Wait")
COPIES = (group_key("Memcpy"), group_key("Reduce_Inline"))
SDMA_TRANSPORT = 0
UB_TRANSPORT = 3
RDMA_PAYLOAD = 1
DESTINATION_ROLE = 0

# Older releases pack an algorithm into 16 bits, in a payload of this length.
_OLD_OP_LENGTH = 20
_OLD_STAGES = ("NONE", "MESH", "RING", "NB", "HD", "NHR", "PIPELINE", "PAIRWISE", "STAR")


def _stamped(records: Records, **layout: tuple[int, str]) -> Columns:
    return fields(records, thread=(8, "u4"), stamp=(16, "i8"), **layout)


def newest_stamp(kind: str, records: Records) -> int | None:
    """How far the stream has come. A span is written when it ends."""
    stamps = field(records[-64:], 24 if kind == streams.API else 16, "i8")
    stamps = stamps[stamps > 0]  # a point event has no end
    return int(stamps[-1]) if len(stamps) else None


def expands_streams(data: bytes) -> bool:
    """From the bytes of `expand_stream_spec`."""
    return data[24:25] == b"\x01"


def launch_spans(records: Records) -> Columns:
    level_and_type = field(records, 0, "u8") >> 16
    return _spans(only(records, level_and_type == _LAUNCH << 16 | _OPERATOR_LEVEL))


def hccl_spans(records: Records) -> Columns:
    spans = _spans(only(records, field(records, 2, "u2") == _HCCL_LEVEL), master=(4, "u4"))
    spans["master"] = spans["master"] == _MASTER_STREAM
    return spans


def _spans(records: Records, **more: tuple[int, str]) -> Columns:
    spans = fields(records, thread=(8, "u4"), begin=(16, "i8"), stamp=(24, "i8"), item=(32, "u8"), **more)
    return spans.where((spans["begin"] < spans["stamp"]) & (spans["begin"] >= 0))


def tasks(records: Records, *, device: int, v6: bool) -> Columns:
    """Those of one device, with `id` as in the device's log."""
    found = _stamped(records, ids=(24, "u8"), type=(32, "u1"), kernel=(40, "u8"))
    words = found.pop("ids").view(np.uint16)
    found["stream"] = words[1::4].copy()
    if v6:
        found["id"] = words.view(np.uint32)[1::2].astype(np.int64)
    else:
        found["id"] = found["stream"].astype(np.int64) << 16 | words[2::4]
    return found.where(words[0::4] == device)


def operators(records: Records) -> Columns:
    return _stamped(records, name=(24, "u8"))


def collective_ops(records: Records) -> Columns:
    ops = _stamped(records, data_type=(25, "u1"), algorithm=(26, "u8"), count=(34, "i8"), group=(42, "u8"))
    old = field(records, 12, "u4") == _OLD_OP_LENGTH
    if old.any():
        for name, place in {"algorithm": (26, "u2"), "count": (28, "i8"), "group": (36, "u8")}.items():
            ops[name][old] = field(records, *place)[old]
    return ops


def packed_algorithm(value: int) -> str | None:
    """The name of an algorithm that is given as up to four stages, not as a hash."""
    stages = [value >> shift & 0xF for shift in range(0, value.bit_length(), 4)]
    if len(stages) > 4 or any(stage >= len(_OLD_STAGES) for stage in stages):
        return None
    return "-".join(_OLD_STAGES[stage] for stage in stages)


def communication_tasks(records: Records) -> Columns:
    """`place` and `peer` count within the group."""
    return _stamped(
        records,
        name=(24, "u8"),
        group=(40, "u8"),
        place=(48, "i4"),
        peer=(52, "i4"),
        size=(56, "i4"),
        plane=(64, "u2"),
        context=(68, "u4"),
        role=(84, "u1"),
        bytes=(112, "i8"),
        link=(128, "u1"),
        transport=(132, "u1"),
        rdma_type=(136, "u1"),
    )


def places(records: Records) -> Columns:
    """Of `communication_tasks`, only what tells this rank's place in each group."""
    changes = run_starts(field(records, 40, "u8").copy())
    layout = {"group": (40, "u8"), "place": (48, "i4"), "size": (56, "i4")}
    return Columns({name: field(records, *place)[changes] for name, place in layout.items()})


def context_ranges(records: Records) -> Columns:
    """The last context of each FFTS+ launch of a collective."""
    return _stamped(only(records, field(records, 2, "u2") == _HCCL_LEVEL), last=(40, "u4"))


def context_names(records: Records) -> Columns:
    """One row for each context that an operator owns."""
    owners, contexts = _listed(
        records, 32, _MAX_LISTED_CONTEXTS * (field(records, 2, "u2") == _OPERATOR_LEVEL)
    )
    return Columns(_stamped(records, name=(24, "u8")).take(owners), context=contexts)


def aicpu_streams(records: Records) -> Columns:
    """One row for each stream on which the AICPU runs a group's communication tasks."""
    owners, listed = _listed(records, 48, _MAX_LISTED_STREAMS)
    groups = fields(records, group=(24, "u8"), size=(32, "i4"), place=(36, "i4"))
    return Columns(groups.take(owners), stream=listed)


def _listed(records: Records, offset: int, limit: int | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The items of a 32-bit count followed by as many 32-bit values, and the record of each."""
    counts = np.minimum(field(records, offset, "u4"), limit)
    if counts.max(initial=0) <= 1:
        owners = np.flatnonzero(counts)
        return owners, field(records, offset + 4, "u4")[owners]
    owners, places = np.nonzero(np.arange(counts.max()) < counts[:, None])
    return owners, records.view("<u4")[owners, offset // 4 + 1 + places]


# What each kind of stream holds besides host tasks: the tables, and how each is decoded.
TABLES: dict[str, dict[str, Callable[[Records], Columns]]] = {
    streams.API: {"launches": launch_spans, "hccl_spans": hccl_spans},
    streams.OPERATORS: {"operators": operators},
    streams.COLLECTIVE_OPS: {"ops": collective_ops},
    streams.COMMUNICATION_TASKS: {"members": communication_tasks},
    streams.CONTEXTS: {"context_ranges": context_ranges, "context_names": context_names},
}
