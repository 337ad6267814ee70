"""HCCL's vocabulary. Level 0 is inside a module, level 1 between modules, level 2 between super pods."""

from enum import IntEnum, StrEnum
from typing import NamedTuple

from stream_svc.model import ops


class Device(StrEnum):
    A1 = "910"
    P3 = "310P3"
    A2 = "910B"
    P1 = "310P1"
    A3 = "910_93"
    NOSOC = "NOSOC"
    A5 = "950"
    MC62 = "MC62"
    A6 = "960"
    COUNT = "COUNT"  # the first invalid value


class HcclOp(IntEnum):
    INVALID = 0
    BROADCAST = 1
    ALLREDUCE = 2
    REDUCE = 3
    SEND = 4
    RECEIVE = 5
    ALLGATHER = 6
    REDUCE_SCATTER = 7
    ALLTOALLV = 8
    ALLTOALLVC = 9
    ALLTOALL = 10
    GATHER = 11
    SCATTER = 12
    BATCH_SEND_RECV = 13
    BATCH_PUT = 14
    BATCH_GET = 15
    ALLGATHER_V = 16
    REDUCE_SCATTER_V = 17
    BATCH_WRITE = 18
    HALF_ALLTOALLV = 20
    ALL = 21  # stands for the communicator
    FINALIZE = 100
    INTER_GROUP_SYNC = 101
    INIT = 102
    BARRIER = 103


OP_COUNT = 104  # HCCL configures every number below this, named or not
BIG3 = frozenset({HcclOp.ALLREDUCE, HcclOp.ALLGATHER, HcclOp.REDUCE_SCATTER})
ALL_TO_ALL = frozenset({HcclOp.ALLTOALL, HcclOp.ALLTOALLV, HcclOp.ALLTOALLVC})
VARIABLE = frozenset({HcclOp.ALLGATHER_V, HcclOp.REDUCE_SCATTER_V})


class AlgoRequest(StrEnum):
    """The user's wish for one level. The values are HCCL_ALGO's words; DEFAULT has none."""

    DEFAULT = ""
    RING = "ring"
    PIPELINE = "pipeline"
    FULLMESH = "fullmesh"
    HDR = "H-D_R"
    PAIRWISE = "pairwise"
    NHR = "NHR"
    NHR_V1 = "NHR_V1"
    NB = "NB"
    NULL = "null"
    NA = "NA"
    AHC = "AHC"
    AHC_BROKE = "AHC_BROKE"


class Inner(StrEnum):
    """The level-0 algorithms that the configurator or an operator can choose."""

    WHOLE_RING = "WHOLE_RING"
    RING_8P = "8P_RING"
    MESH_4P = "4P_MESH"
    MESH_2P = "2P_MESH"
    SINGLE_RING = "NP_SINGLE_RING"
    DOUBLE_RING = "NP_DOUBLE_RING"
    MESH = "NP_MESH"
    HD = "NP_HD"
    STAR = "NP_STAR"
    RESERVED = "RESERVED"

    @property
    def profile_name(self) -> str:
        return "NA" if self is Inner.RESERVED else self.rpartition("_")[2]


class Outer(StrEnum):
    """The algorithms of levels 1 and 2."""

    WHOLE_RING = "WHOLE_RING"
    HD = "HD"  # recursive halving and doubling
    RING = "RING"
    PIPELINE = "PIPELINE"
    STAR = "STAR"
    NHR = "NHR"  # non-uniform hierarchical ring
    NHR_V1 = "NHR_V1"
    NB = "NB"  # non-uniform Bruck
    AHC = "AHC"  # asymmetric hierarchical concatenation
    AHC_BROKE = "AHC_BROKE"

    @property
    def profile_name(self) -> str:
        return "RING" if self is Outer.WHOLE_RING else self.value


class Triple(NamedTuple):
    level0: Inner = Inner.WHOLE_RING
    level1: Outer = Outer.WHOLE_RING
    level2: Outer = Outer.WHOLE_RING

    def __str__(self) -> str:
        """As profiles print it."""
        return "-".join(self.profile_names)

    @property
    def profile_names(self) -> tuple[str, str, str]:
        return self.level0.profile_name, self.level1.profile_name, self.level2.profile_name

    @property
    def flat_ring(self) -> bool:
        return self.level0 is Inner.WHOLE_RING and self.level1 is Outer.WHOLE_RING

    @property
    def rejected(self) -> bool:
        """HCCL has no executor for a whole ring under halving-doubling."""
        return self.level0 is Inner.WHOLE_RING and self.level1 is Outer.HD

    @property
    def effective_level0(self) -> Inner:
        return Inner.STAR if self.level1 is Outer.STAR else self.level0


_INNER_NAMES = {each.profile_name for each in Inner} | {"PAIRWISE"}
_OUTER_NAMES = {each.profile_name for each in Outer} | {"NA"}


def parse_reported(text: str) -> tuple[str, ...] | None:
    """The levels of a profile's string, of which older releases print two. None for a hash or `N/A`."""
    inner, *outer = text.split("-")
    if inner in _INNER_NAMES and len(outer) in (1, 2) and _OUTER_NAMES.issuperset(outer):
        return inner, *outer
    return None


# The collectives that HCCL configures, by the product's name for them. A barrier runs as an all-reduce.
COLLECTIVES = {
    ops.Op.ALL_REDUCE: HcclOp.ALLREDUCE,
    ops.Op.ALL_GATHER: HcclOp.ALLGATHER,
    ops.Op.REDUCE_SCATTER: HcclOp.REDUCE_SCATTER,
    ops.Op.BROADCAST: HcclOp.BROADCAST,
    ops.Op.REDUCE: HcclOp.REDUCE,
    ops.Op.SCATTER: HcclOp.SCATTER,
    ops.Op.GATHER: HcclOp.GATHER,
    ops.Op.ALL_TO_ALL: HcclOp.ALLTOALL,
    ops.Op.ALL_TO_ALL_V: HcclOp.ALLTOALLV,
    ops.Op.ALL_TO_ALL_VC: HcclOp.ALLTOALLVC,
    ops.Op.ALL_GATHER_V: HcclOp.ALLGATHER_V,
    ops.Op.REDUCE_SCATTER_V: HcclOp.REDUCE_SCATTER_V,
    ops.Op.BARRIER: HcclOp.ALLREDUCE,
}
