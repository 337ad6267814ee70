"""One collective or point-to-point call, from an entry of Flight Recorder to an event line."""

from __future__ import annotations

import functools
import json
import math
import re
from typing import Any

from stream_svc.probe.groups import Group

POINT_TO_POINT = ("send", "receive", "batch_send_recv")

# By a name's letters alone, so that every library's spelling fits. The first match counts.
_OPS = (
    ("barrier", "barrier"),
    ("allreduce", "all_reduce"),
    ("allgather", "all_gather"),
    ("reducescatter", "reduce_scatter"),
    ("alltoall", "all_to_all"),
    ("broadcast", "broadcast"),
    ("sendrec", "batch_send_recv"),
    ("send", "send"),
    ("rec", "receive"),
    ("reduce", "reduce"),
    ("gather", "gather"),
    ("scatter", "scatter"),
)
# The side of an op that holds one rank's share of the full buffer.
_SHARE = {"all_gather": "input", "gather": "input", "reduce_scatter": "output", "scatter": "output"}
_ELEMENT_BYTES = {
    **dict.fromkeys(("Byte", "Char", "Bool"), 1),
    **dict.fromkeys(("Half", "BFloat16", "Short", "UInt16"), 2),
    **dict.fromkeys(("Float", "Int", "UInt32", "ComplexHalf"), 4),
    **dict.fromkeys(("Double", "Long", "UInt64", "ComplexFloat"), 8),
    "ComplexDouble": 16,
}

quoted = functools.lru_cache(maxsize=4096)(json.dumps)


@functools.lru_cache(maxsize=1024)
def parse_name(name: str) -> tuple[str, int | None]:
    """The op, and the peer's place in the group: `nccl:send 3->2` gives `send` and 2."""
    letters = re.sub("[^a-z]", "", name.lower())
    peer = re.search(r"(?:->|<-)(\d+)$", name)
    return next((op for word, op in _OPS if word in letters), "other"), int(peer[1]) if peer else None


class Call:
    duration_ns: int | None = None  # on the device, the wait for peers included
    noticed_ns: int | None = None  # when the host saw that it had ended
    done_at_ns: int | None = None  # when the probe did
    settled = False  # it has ended, and the recorder will say no more about it
    announced = False  # written as in flight
    in_batch = False  # launched as one with the call before it
    # Where the device is known or estimated to have run it.
    start_ns: int | None = None
    end_ns: int | None = None
    algorithm: str | None = None

    def __init__(self, entry: dict[str, Any], group: Group, *, on_device: bool) -> None:
        self.group = group
        self.on_device = on_device
        self.torch_group: str = entry["process_group"][0]
        self.created_ns = int(entry["time_created_ns"])
        self.seq = int(entry["collective_seq_id"])
        self.op, place = parse_name(entry["profiling_name"])
        if entry.get("is_p2p") and self.op not in POINT_TO_POINT:
            self.op = "batch_send_recv"
        self.peer = group.ranks[place] if place is not None and place < len(group.ranks) else None
        side = _SHARE.get(self.op)
        self.bytes = _bytes(entry, side, len(group.ranks)) if side else _bytes(entry, "input", 1)

    def line(self, rank: int) -> str:
        """Formatted by hand: `json.dumps` would double the probe's cost for each call."""
        text = (
            f'{{"kind":"collective","rank":{rank},"group":{quoted(self.group.name)},"op":"{self.op}",'
            f'"seq":{self.seq},"start_ns":{self.created_ns if self.end_ns is None else self.start_ns}'
        )
        if self.end_ns is not None:
            text += f',"end_ns":{self.end_ns}'
        elif self.done_at_ns is not None:
            text += ',"finished":true'
        if self.bytes is not None:
            text += f',"bytes":{self.bytes}'
        if self.peer is not None:
            text += f',"peer":{self.peer}'
        if self.algorithm:
            text += f',"algorithm":{quoted(self.algorithm)}'
        return text + "}\n"


def _bytes(entry: dict[str, Any], side: str, shares: int) -> int | None:
    total = None
    for shape, dtype in zip(entry.get(f"{side}_sizes", ()), entry.get(f"{side}_dtypes", ())):
        element = _ELEMENT_BYTES.get(dtype) or (1 if "Float8" in dtype else None)
        if element is None:
            return None
        total = (total or 0) + math.prod(shape) * element * shares
    return total
