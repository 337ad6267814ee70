"""Collective operations: one vocabulary for every source, and the arithmetic of their sizes."""

import enum
import functools
import re

import numpy as np
from numpy.typing import NDArray


class Op(enum.IntEnum):
    """The numbers travel on the wire: add at the end, never renumber."""

    OTHER = 0
    ALL_REDUCE = 1
    ALL_GATHER = 2
    REDUCE_SCATTER = 3
    ALL_TO_ALL = 4
    BROADCAST = 5
    SEND = 6
    RECEIVE = 7
    REDUCE = 8
    SCATTER = 9
    GATHER = 10
    BARRIER = 11
    BATCH_SEND_RECV = 12
    ALL_GATHER_V = 13
    REDUCE_SCATTER_V = 14
    ALL_TO_ALL_V = 15
    ALL_TO_ALL_VC = 16

    @property
    def label(self) -> str:
        return self.name.lower()


POINT_TO_POINT = (Op.SEND, Op.RECEIVE, Op.BATCH_SEND_RECV)
# For any byte, since a newer sender may know ops that this release does not.
OP_BY_NUMBER = (*Op, *[Op.OTHER] * (256 - len(Op)))

_SPELLINGS = {op.label.replace("_", ""): op for op in Op} | {
    "recv": Op.RECEIVE,
    "irecv": Op.RECEIVE,
    "isend": Op.SEND,
    "sendrecv": Op.BATCH_SEND_RECV,
    "batchisendirecv": Op.BATCH_SEND_RECV,
    "coalesced": Op.BATCH_SEND_RECV,
    "allreducebarrier": Op.BARRIER,
}
_LONGEST_FIRST = sorted(_SPELLINGS, key=len, reverse=True)
_LIBRARY_PREFIX = re.compile(r"^(hcom|hccl|nccl(dev)?(kernel)?|gloo|xccl|c10d)")


@functools.lru_cache(maxsize=1024)
def parse_op(name: str) -> Op:
    """The op in any library's spelling: `hcom_allReduce__210_0_1`, `nccl:_all_gather_base`, `recv`."""
    letters = _LIBRARY_PREFIX.sub("", re.sub("[^a-z0-9]", "", name.lower()))
    return next((_SPELLINGS[word] for word in _LONGEST_FIRST if letters.startswith(word)), Op.OTHER)


def op_table(*ops: Op) -> NDArray[np.bool_]:
    """A look-up table that a column of op numbers can index."""
    table = np.zeros(256, bool)
    table[list(ops)] = True
    return table


IS_POINT_TO_POINT = op_table(*POINT_TO_POINT)
_COUNTS_ONE_SHARE = op_table(
    Op.ALL_GATHER, Op.REDUCE_SCATTER, Op.SCATTER, Op.ALL_TO_ALL, Op.ALL_GATHER_V, Op.REDUCE_SCATTER_V
)
_KEEPS_OWN_SHARE = _COUNTS_ONE_SHARE | op_table(Op.GATHER, Op.ALL_TO_ALL_V, Op.ALL_TO_ALL_VC)

# HCCL's data types by number: the name, and the bytes of an element.
DATA_TYPES = {
    0: ("INT8", 1),
    1: ("INT16", 2),
    2: ("INT32", 4),
    3: ("FP16", 2),
    4: ("FP32", 4),
    5: ("INT64", 8),
    6: ("UINT64", 8),
    7: ("UINT8", 1),
    8: ("UINT16", 2),
    9: ("UINT32", 4),
    10: ("FP64", 8),
    11: ("BFP16", 2),
    12: ("INT128", 16),
    14: ("HIF8", 1),
    15: ("FP8E4M3", 1),
    16: ("FP8E5M2", 1),
    17: ("FP8E8M0", 1),
}
ELEMENT_BYTES = dict(DATA_TYPES.values())

SIZE_CLASSES = ("64KiB", "1MiB", "16MiB", "256MiB", "larger")
_SIZE_CLASS_BOUNDS = np.array([64 << 10, 1 << 20, 16 << 20, 256 << 20])


def size_classes(full_bytes: NDArray[np.int64]) -> NDArray[np.intp]:
    """Indexes into `SIZE_CLASSES`."""
    return np.searchsorted(_SIZE_CLASS_BOUNDS, full_bytes)


def full_buffer_bytes(
    ops: NDArray[np.uint8], counted_bytes: NDArray[np.int64], group_sizes: NDArray[np.int64] | int
) -> NDArray[np.int64]:
    """The whole buffer, from HCCL's `count` times the element size; -1 where that does not tell.

    For some ops the count is one rank's share, so a group size below 1 (unknown) leaves them unknown.
    """
    factor = np.where(_COUNTS_ONE_SHARE[ops], group_sizes, 1)
    known = (counted_bytes >= 0) & (factor > 0) & (ops != Op.BATCH_SEND_RECV)
    return np.where(known, counted_bytes * factor, -1)


def bus_factors(ops: NDArray[np.uint8], group_sizes: NDArray[np.int64]) -> NDArray[np.float64]:
    """Bus bandwidth over algorithm bandwidth, as NCCL's tests define them."""
    others = (group_sizes - 1) / np.maximum(group_sizes, 1)
    return np.where(ops == Op.ALL_REDUCE, 2 * others, np.where(_KEEPS_OWN_SHARE[ops], others, 1.0))
