"""One collective, send or receive, and its event line."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence

from stream_svc.probe.groups import RankGroup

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

quoted = functools.lru_cache(maxsize=4096)(json.dumps)


@functools.lru_cache(maxsize=1024)
def parse_op(name: str) -> str:
    letters = re.sub("[^a-z]", "", name.lower())
    return next((op for word, op in _OPS if word in letters), "other")


class CallCounter:
    """Numbers a group's collectives, or its sends to one peer, or its receives from one."""

    count = 0


class CallKind:
    """What calls have in common."""

    def __init__(
        self, group: RankGroup, op: str, peer: int | None = None, counter: CallCounter | None = None
    ) -> None:
        self.group, self.op, self.peer = group, op, peer
        self.on_device = group.accelerated
        self.counter = counter or CallCounter()
        self.label = 0  # its number in `LastCall`
        self.fields = f'"group":{quoted(group.name)},"op":"{op}"' + (
            "" if peer is None else f',"peer":{peer}'
        )


class Call:
    """No `__init__`, and defaults on the class: making one then costs the training thread little."""

    kind: CallKind
    seq: int
    launch_ns: int
    launched_ns = 0  # when its launch returned
    start_ns: int  # the host was blocked in it from here
    end_ns = 0  # to here
    bytes: int | None = None
    received_bytes: int | None = None
    others: Sequence[Call] = ()  # launched and waited for as one with this call
    awaited = False
    overlapped = False  # it ran beside other work, so the wait is less than its duration
    in_background = False  # on a thread that training does not wait for
    failed = False  # it raised, so it is what the rank was stuck in
    announced = False  # written as in flight
    native = False  # known from the recorder alone, so its wait is not
    # For a call on a device, where the host does not wait:
    running: bool | None = None  # as the recorder last showed it
    noticed_ns = 0  # when the backend's watchdog saw that it had ended

    def line(self, rank: int, start_ns: int, ending: str) -> str:
        """Formatted by hand: `json.dumps` would double the probe's cost for each call."""
        if self.bytes is not None:
            ending += f',"bytes":{self.bytes}'
        if self.received_bytes is not None:
            ending += f',"received_bytes":{self.received_bytes}'
        return (
            f'{{"kind":"collective","rank":{rank},{self.kind.fields},'
            f'"seq":{self.seq},"start_ns":{start_ns}{ending}}}\n'
        )


def new_call(kind: CallKind, seq: int, size: int | None, now_ns: int) -> Call:
    call = Call()
    call.kind, call.bytes, call.seq = kind, size, seq
    call.launch_ns = call.start_ns = now_ns
    return call
