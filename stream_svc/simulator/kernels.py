"""A canary run of one small kernel, clean or with known faults, in every form that the kernel checks read.

The kernel copies a tile into UB and back out, in each of two blocks. The report is composed from the faults,
not from the checks, so the forms can be tested against each other.
"""

import gzip
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stream_svc.kernels.instructions import BLOCK_BYTES, MEMORIES, PIPES, Instruction
from stream_svc.simulator.sanitizer.recorder import BufferRecorder, new_buffer

Fault = Literal["illegal_write", "unpaired_flag", "assemble_overlap"]
FAULTS: tuple[Fault, ...] = ("illegal_write", "unpaired_flag", "assemble_overlap")

KERNEL, FUNCTION = "canary_copy", "TENSOR_canary"
_BLOCKS, _SLOTS_PER_BLOCK, _TILE_BYTES = 2, 3, 256
_INPUT, _OUTPUT = 0x12C0_0000_0000, 0x12C0_0020_0000
_FIRST_VECTOR_CORE = 25
_COPY_OUT_LINE, _STRAY_FLAG_LINE = 14, 15


@dataclass(frozen=True)
class Canary:
    buffer: Path
    record_log: Path
    report: Path
    graph: Path


def write_canary(folder: Path, faults: Collection[Fault] = ()) -> Canary:
    """A buffer lacks the allocations, so it alone cannot show the `illegal_write`."""
    canary = Canary(
        buffer=folder / "canary.bin.gz",
        record_log=folder / "mindstudio_sanitizer_log" / "mssanitizer_20260101000000_1000.log",
        report=folder / "sanitizer_report.log",
        graph=folder / "output" / "Pass_05_SplitReshape" / f"Before_005_SplitReshape_{FUNCTION}.json",
    )
    programs = [_program(block, faults if block == _BLOCKS - 1 else ()) for block in range(_BLOCKS)]
    contents = {
        canary.buffer: gzip.compress(_buffer(programs), mtime=0),
        canary.record_log: _record_log(programs).encode(),
        canary.report: _report(faults).encode(),
        canary.graph: json.dumps(_graph("assemble_overlap" in faults)).encode(),
    }
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return canary


def _pc(line: int) -> int:
    return 0x20 * line


def _program(block: int, faults: Collection[Fault]) -> list[Instruction]:
    def move(line: int, source: tuple[str, int], target: tuple[str, int]) -> Instruction:
        fields = {"nBurst": 1, "lenBurst": _TILE_BYTES // BLOCK_BYTES}
        for side, (memory, address) in (("src", source), ("dst", target)):
            fields |= {side: address, side + "MemType": MEMORIES.index(memory)}
        return Instruction("DMA_MOV", block, line, _pc(line), fields)

    def flag(line: int, name: str, source: str, target: str) -> Instruction:
        fields = {"src": PIPES.index(source), "dst": PIPES.index(target), "eventID": 0}
        return Instruction(name, block, line, _pc(line), fields)

    offset = block * _TILE_BYTES
    overrun = BLOCK_BYTES if "illegal_write" in faults else 0
    program = [
        move(11, ("GM", _INPUT + offset), ("UB", 0)),
        flag(12, "SET_FLAG", "MTE2", "MTE3"),
        flag(13, "WAIT_FLAG", "MTE2", "MTE3"),
        move(_COPY_OUT_LINE, ("UB", 0), ("GM", _OUTPUT + offset + overrun)),
    ]
    if "unpaired_flag" in faults:
        program.append(flag(_STRAY_FLAG_LINE, "SET_FLAG", "MTE3", "MTE2"))
    return program


def _buffer(programs: list[list[Instruction]]) -> bytearray:
    buffer = new_buffer(slots=_BLOCKS * _SLOTS_PER_BLOCK)
    for block, program in enumerate(programs):
        recorder = BufferRecorder(buffer, block, core_id=_FIRST_VECTOR_CORE + block)
        for instruction in program:
            recorder.record(instruction)
    return buffer


def _record_log(programs: list[list[Instruction]]) -> str:
    lines = ["[I] Receive device summary. device:2, blockSize:32, blockNum:24, deviceId:0"]
    lines += [
        f"RecordVersion:MEMORY_RECORD, serialNo:{serial}, type:MALLOC, coreId:-1, srcAddr:0x0, "
        f"dstAddr:{address:#x}, memInfoSrc:ACL, memSize:{_BLOCKS * _TILE_BYTES}, deviceId:0"
        for serial, address in enumerate((_INPUT, _OUTPUT))
    ]
    lines.append(
        f"[I] Receive kernel summary. kernelName: {KERNEL}, pcStartAddr:0x0, blockDim:{_BLOCKS}, kernelType:1"
    )
    records = []
    for slot in range(_BLOCKS * _SLOTS_PER_BLOCK):
        records += [(each.type, _log_fields(each)) for each in (programs[slot] if slot < _BLOCKS else [])]
        records.append(("BLOCK_FINISH", ""))
    records.append(("KERNEL_FINISH", ""))
    lines += [f"{name}, {serial}, {fields}deviceId:0" for serial, (name, fields) in enumerate(records, 2)]
    return "\n".join(lines) + "\n"


def _log_fields(instruction: Instruction) -> str:
    fields = instruction.fields
    if instruction.type == "DMA_MOV":
        sides = [
            f"{side}:(type:{MEMORIES[fields[side + 'MemType']]};addr:{fields[side]:#x};stride:0)"
            for side in ("dst", "src")
        ]
        text = f"{';'.join(sides)};nburst:1;lenburst:{fields['lenBurst']};padmode:NONE;bytemode:DISABLE"
    else:
        text = f"dst:PIPE_{PIPES[fields['dst']]};src:PIPE_{PIPES[fields['src']]};eventid:{fields['eventID']}"
    return f"aiv-{instruction.block}, loc-0-{instruction.line}, {instruction.pc:#x}, {text}, "


def _report(faults: Collection[Fault]) -> str:
    def finding(title: str, detail: str, line: int) -> str:
        return (
            f"====== {title}\n======    {detail} in {KERNEL}\n"
            f"======    in block aiv({_BLOCKS - 1}) on device 0\n"
            f"======    code in pc current {_pc(line):#x} (serialNo:{line})\n"
            f"======    #0 canary.cpp:{line}:5\n\n"
        )

    findings = ""
    if "illegal_write" in faults:
        where = f"at {_OUTPUT + _BLOCKS * _TILE_BYTES:#x} on GM"
        findings += finding(f"ERROR: illegal write of size {BLOCK_BYTES}", where, _COPY_OUT_LINE)
    if "unpaired_flag" in faults:
        title = "WARNING: Unpaired set_flag instructions detected"
        findings += finding(title, "from PIPE_MTE3 to PIPE_MTE2", _STRAY_FLAG_LINE)
    verdict = "See all detected errors above" if findings else "No error detected"
    return (
        f"[mssanitizer] Start memcheck and synccheck sanitizer on kernel {KERNEL}\n{findings}"
        f"[mssanitizer] Sanitizer finished on kernel {KERNEL}. {verdict}.\n"
    )


def _graph(overlapping: bool) -> dict[str, Any]:
    offsets = [[0, 0], [0, 128], [0, 256], [0, 383 if overlapping else 384]]
    return assemble_graph([16, 128], offsets)


def assemble_graph(shape: list[int], offsets: list[list[int]]) -> dict[str, Any]:
    """A dump of one function, which assembles tensor 0 from a piece of this shape at each offset."""
    whole = [max(starts) + size for starts, size in zip(zip(*offsets, strict=True), shape, strict=True)]
    tensors = [{"magic": 0, "shape": whole}]
    operations = []
    for magic, offset in enumerate(offsets, 1):
        tensors.append({"magic": magic, "shape": shape})
        operations.append(
            {
                "opcode": "ASSEMBLE",
                "opmagic": 10_000 + magic,
                "ioperands": [magic],
                "ooperands": [0],
                "attr": [23, len(offset), *offset, len(offset), *([0, start] for start in offset), 0],
                "file": "canary.py",
                "line": 20 + magic,
            }
        )
    function = {"func_magicname": FUNCTION, "funcmagic": 1, "operations": operations, "tensors": tensors}
    return {"version": "2.0", "functions": [function]}
