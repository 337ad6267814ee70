"""The data streams of a capture. A stream's name is that of its files, less device number and slice."""

import functools
import re
from typing import NamedTuple

TASK_LOG = "stars_soc.data"
TRACK = "ts_track.data"
AICPU = "aicpu.data"
DEVICE_STREAMS = (TRACK, AICPU, TASK_LOG)

DICTIONARY = "unaging.additional.hash_dic"
EXPANSION = "compact.expand_stream_spec"

# Each kind of host record comes in two streams. The `unaging.` one is for graphs, which replay.
API = "api_event.data"
HOST_TASKS = "compact.task_track"
OPERATORS = "compact.node_basic_info"
COLLECTIVE_OPS = "compact.hccl_op_info"
COMMUNICATION_TASKS = "additional.hccl_info"
CONTEXTS = "additional.context_id_info"
AICPU_STREAMS = "additional.mc2_comm_info"
HOST_KINDS = (HOST_TASKS, API, OPERATORS, COLLECTIVE_OPS, COMMUNICATION_TASKS, CONTEXTS, AICPU_STREAMS)


@functools.cache
def both(kind: str) -> tuple[str, str]:
    return f"aging.{kind}", f"unaging.{kind}"


@functools.cache
def kind_of(stream: str) -> str:
    return stream.partition("aging.")[2] or stream


def is_lasting(stream: str) -> bool:
    """Whether its records are a graph's, which hold for every replay."""
    return stream.startswith("unaging.")


HOST_STREAMS = tuple(stream for kind in HOST_KINDS for stream in both(kind))
# In the order in which they are best read: the log shows how much of the host's streams is needed.
STREAMS = (DICTIONARY, TRACK, TASK_LOG, AICPU, *HOST_STREAMS)


class Framing(NamedTuple):
    """Records of `size` bytes, each with the 16-bit `magic` at `offset`."""

    size: int
    offset: int
    magic: int


def framing(stream: str, *, v6: bool) -> Framing:
    if stream == TASK_LOG:
        return Framing(32 if v6 else 64, 2, 0x6BD3)
    if stream == TRACK:
        return Framing(40, 2, 40)  # it has no magic, but every record states its own size
    kind = kind_of(stream)
    return Framing(40 if kind == API else 64 if kind.startswith("compact.") else 256, 0, 0x5A5A)


_SLICE_NAME = re.compile(r"(.+?)(?:\.\d+)?\.slice_(\d{1,12})", re.ASCII)


def parse_slice_name(file_name: str) -> tuple[str, int] | None:
    """The stream and the slice number."""
    match = _SLICE_NAME.fullmatch(file_name)
    return (match[1], int(match[2])) if match else None
