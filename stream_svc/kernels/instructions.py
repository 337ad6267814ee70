"""One executed instruction, as a buffer and a record log both describe it: what it touches, on which pipe."""

from collections.abc import Mapping
from typing import NamedTuple

# The recorder's numberings. A move numbers its memories differently from a scalar access.
PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "ALL", "MTE4", "MTE5", "V2", "FIX")
SPACES = ("PRIVATE", "GM", "L1", "L0A", "L0B", "L0C", "UB", "BT", "FB")
MEMORIES = ("L1", "L0A", "L0B", "L0C", "UB", "BT", "GM", "PRIVATE", "FB")
CORE_TYPES = ("aiv", "aic", "aicore")

SCALAR_READS = frozenset({"LOAD", "LD", "LD_IO", "LDP", "LD_DEV"})
SCALAR_ACCESSES = SCALAR_READS | {
    *("STORE", "ST", "ST_IO", "STP", "STI", "STI_IO", "ST_ATOMIC", "STI_ATOMIC", "ST_DEV")
}
SETS = frozenset({"SET_FLAG", "SET_FLAGI", "SET_FLAG_V", "SET_FLAGI_V"})
FLAGS = SETS | {"WAIT_FLAG", "WAIT_FLAGI", "WAIT_FLAG_V", "WAIT_FLAGI_V"}
BLOCK_BYTES = 32

_PIPE_OF_TYPE = {
    **dict.fromkeys(SCALAR_ACCESSES, "S"),
    **dict.fromkeys(("UNARY_OP", "BINARY_OP", "TERNARY_OP", "REDUCE_OP", "VEC_DUP", "VSEL_OP"), "V"),
    **dict.fromkeys(("MATRIX_MUL_OP", "MMAD_A5"), "M"),
}


class Instruction(NamedTuple):
    type: str
    block: int = 0
    line: int = 0  # 0 under launch-time instrumentation
    pc: int = 0
    fields: Mapping[str, int] = {}  # under the vendor's names
    file: int = 0


class Access(NamedTuple):
    """`bursts` runs of `length` bytes, `pitch` bytes from the start of one to the start of the next."""

    space: str
    writes: bool
    address: int
    length: int
    bursts: int = 1
    pitch: int = 0


def name_of(names: tuple[str, ...], number: int) -> str:
    return names[number] if 0 <= number < len(names) else f"unknown_{number}"


def accesses(instruction: Instruction) -> list[Access]:
    """The memory that it reads and writes. Empty for the types and modes that are not judged."""
    fields = instruction.fields
    if instruction.type in SCALAR_ACCESSES:
        writes = instruction.type not in SCALAR_READS
        return [Access(name_of(SPACES, fields["space"]), writes, fields["addr"], fields["size"])]
    if instruction.type == "DMA_MOV" and not fields["padMode"] and not fields["byteMode"]:
        return [_block_move(fields, side) for side in ("src", "dst")]
    if instruction.type == "MOV_ALIGN":
        return [_byte_move(fields, side) for side in ("src", "dst")]
    return []


def pipe_of(instruction: Instruction) -> str | None:
    """The pipe that runs it, or None where that is not known."""
    fields = instruction.fields
    if instruction.type in ("DMA_MOV", "MOV_ALIGN"):
        if _memory(fields, "src") == "GM":
            return "MTE2"
        return "MTE3" if _memory(fields, "dst") == "GM" else None
    return _PIPE_OF_TYPE.get(instruction.type)


def _memory(fields: Mapping[str, int], side: str) -> str:
    return name_of(MEMORIES, fields[side + "MemType"])


def _block_move(fields: Mapping[str, int], side: str) -> Access:
    length = BLOCK_BYTES * fields["lenBurst"]
    pitch = length + BLOCK_BYTES * fields[side + "Stride"]
    return Access(_memory(fields, side), side == "dst", fields[side], length, fields["nBurst"], pitch)


def _byte_move(fields: Mapping[str, int], side: str) -> Access:
    space, length, gap = _memory(fields, side), fields["lenBurst"], fields[side + "Gap"]
    if space == "GM":
        pitch = length + gap
    else:
        if side == "dst":
            element_bits = 4 << (fields["dataType"] & 3)
            padding = (fields["leftPaddingNum"] + fields["rightPaddingNum"]) * element_bits // 8
            length = _whole_blocks(length + padding)
        pitch = _whole_blocks(length) + BLOCK_BYTES * gap
    return Access(space, side == "dst", fields[side], length, fields["nBurst"], pitch)


def _whole_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES
