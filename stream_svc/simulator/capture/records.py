"""Byte layouts of host records. Stamps are packed as offsets into the launch, and moved later."""

import struct
from dataclasses import dataclass

from stream_svc.model.job import group_key

NONE = 0xFFFFFFFF
HOST_MAGIC = 0x5A5A
NODE, HCCL, RUNTIME, AICPU = 10000, 5500, 5000, 6000  # levels
LAUNCH, MASTER, SLAVE = 5, 0x10001, 0x10002  # span types
COMPACT_BYTES, ADDITIONAL_BYTES = 64, 256

API = "aging.api_event.data"
TRACK = "aging.compact.task_track"
NODE_INFO = "aging.compact.node_basic_info"
OP_INFO = "aging.compact.hccl_op_info"
HCCL_INFO = "aging.additional.hccl_info"
CONTEXTS = "aging.additional.context_id_info"
COMMUNICATORS = "unaging.additional.mc2_comm_info"
EXPANSION = "unaging.compact.expand_stream_spec"
HASHES = "unaging.additional.hash_dic"
TYPES = "unaging.additional.type_info_dic"

HOST_TASK_TYPES = {
    "KERNEL_AICORE": 0,
    "KERNEL_AICPU": 1,
    "MEMCPY_ASYNC": 5,
    "NOTIFY_WAIT": 14,
    "NOTIFY_RECORD": 15,
    "RDMA_DB_SEND": 25,
    "FFTS_PLUS": 52,
    "KERNEL_AIVEC": 66,
    "REDUCE_ASYNC_V2": 92,
    "FLIP_TASK": 98,
    "KERNEL_MIX_AIC": 108,
}
TYPE_NAMES = {
    **{(RUNTIME, number): name for name, number in HOST_TASK_TYPES.items()},
    (RUNTIME, 802): "task_track",
    (RUNTIME, 804): "expand_stream_spec",
    (HCCL, 0): "hccl_info",
    (HCCL, 4): "context_id_info",
    (HCCL, MASTER): "master",
    (HCCL, SLAVE): "slave",
    (NODE, 0): "node_basic_info",
    (NODE, 4): "context_id_info",
    (NODE, LAUNCH): "launch",
    (NODE, 10): "hccl_op_info",
    (NODE, 12): "mc2_comm_info",
}


@dataclass(frozen=True)
class DescribedCall:
    """A collective as one rank describes it."""

    op_type: str
    group: str
    place: int  # the rank's, within the group
    size: int
    count: int
    data_type: int
    algorithm: str


@dataclass(frozen=True)
class Link:
    """What one communication task moves, and how."""

    remote: int = NONE  # a place in the group
    plane: int = 0
    bytes: int = 0
    kind: int = NONE
    transport: int = 0
    rdma_type: int = NONE


class HostRecords:
    """Packs one thread's records, and remembers the strings that they refer to."""

    def __init__(self, thread: int, device: int) -> None:
        self._thread, self._device = thread, device
        self.strings: dict[str, int] = {}

    def hash(self, text: str) -> int:
        if text not in self.strings:
            self.strings[text] = group_key(text)
        return self.strings[text]

    def framed(self, size: int, level: int, kind: int, stamp: int, payload: bytes) -> bytes:
        header = struct.pack("<HHIIIQ", HOST_MAGIC, level, kind, self._thread, len(payload), stamp)
        return (header + payload).ljust(size, b"\0")

    def span(self, level: int, kind: int, begin: int, end: int, item: str) -> bytes:
        return struct.pack("<HHIIIQQQ", HOST_MAGIC, level, kind, self._thread, 0, begin, end, self.hash(item))

    def track(self, stamp: int, stream: int, host_type: str, kernel: str = "") -> bytes:
        """Its task id and flip number are left 0."""
        name = self.hash(kernel) if kernel else 0
        payload = struct.pack("<HHIQQ", self._device, stream, 0, HOST_TASK_TYPES[host_type], name)
        return self.framed(COMPACT_BYTES, RUNTIME, 802, stamp, payload)

    def node_info(self, stamp: int, name: str, engine: int) -> bytes:
        payload = struct.pack("<QIQII", self.hash(name), engine, self.hash(name), 24, 0)
        return self.framed(COMPACT_BYTES, NODE, 0, stamp, payload)

    def contexts(self, level: int, stamp: int, name: str, *ids: int) -> bytes:
        payload = struct.pack(f"<QI{len(ids)}I", self.hash(name), len(ids), *ids)
        return self.framed(ADDITIONAL_BYTES, level, 4, stamp, payload)

    def op_payload(self, call: DescribedCall) -> bytes:
        algorithm, group = self.hash(call.algorithm), self.hash(call.group)
        return struct.pack("<BBQQQ", 0, call.data_type, algorithm, call.count, group)

    def op_info(self, stamp: int, call: DescribedCall) -> bytes:
        return self.framed(COMPACT_BYTES, NODE, 10, stamp, self.op_payload(call))

    def task_identity(self, name: str, call: DescribedCall, link: Link) -> bytes:
        """How the host's and the AI CPU's descriptions of a communication task both begin."""
        hashes = self.hash(name), self.hash(call.op_type + call.group), self.hash(call.group)
        return struct.pack("<3Q3I", *hashes, call.place, link.remote, call.size)

    def hccl_info(self, stamp: int, name: str, call: DescribedCall, link: Link, context: int) -> bytes:
        reduces = name == "Reduce_Inline"
        payload = (
            self.task_identity(name, call, link)
            + struct.pack("<3I", 1, link.plane, context)  # 1 is the eager workflow
            + struct.pack("<QIId3Q", 0, 0, 0, 0.0, 0, 0, link.bytes)
            + struct.pack("<2I", *((0, call.data_type) if reduces else (NONE, NONE)))
            + struct.pack("<3I", link.kind, link.transport, link.rdma_type)
        )
        return self.framed(ADDITIONAL_BYTES, HCCL, 0, stamp, payload)

    def communicator(
        self, stamp: int, call: DescribedCall, rank: int, kernel_stream: int, streams: list[int]
    ) -> bytes:
        head = struct.pack("<Q4I", self.hash(call.group), call.size, call.place, rank, kernel_stream)
        payload = head + struct.pack(f"<{1 + len(streams)}I", len(streams), *streams)
        return self.framed(ADDITIONAL_BYTES, NODE, 12, stamp, payload)

    def stream_expansion(self, stamp: int) -> bytes:
        return self.framed(COMPACT_BYTES, RUNTIME, 804, stamp, b"\1")
