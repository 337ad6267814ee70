"""The sanitizer's buffers, record logs and reports, and PyPTO's graph dumps."""

import gzip
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from fuzz.case import Case, written_by
from fuzz.pipeline import file_case
from stream_svc.kernels.instructions import Instruction
from stream_svc.kernels.online import READ, Region
from stream_svc.simulator.kernels import FAULTS, write_canary
from stream_svc.simulator.sanitizer.recorder import C310, BufferRecorder, new_buffer
from stream_svc.simulator.sanitizer.thread_recorder import ThreadRecorder

_ACCESS = "======    PIPE_V Write at RAW()+0x0 in block 0 (aiv) on device 0 at pc current 0xa (serialNo:14)\n"
_REPORT = (
    "[mssanitizer] Start memcheck and racecheck sanitizer on kernel k\n"
    f"====== ERROR: Potential RAW hazard detected at GM in k on device 0:\n"
    f"{_ACCESS}======    #0 a.h:1:1\n{_ACCESS}\n"
    "====== ERROR: illegal write of size 8 byte(s)\n"
    "======    Access to 0x9 on GM is 1 byte(s) after the nearest allocation at 0x1\n"
    "======    by thread (1,0,0) in block aiv(0-3,7) on device 0\n\n"
    "====== ERROR: LeakCheck: detected memory leaks\n\n"
    "======    Direct leak of 100 byte(s)\n======      at 0x10 on GM allocated in a.cpp:4 (serialNo:2)\n\n"
    "====== WARNING: Unused memory of 10 byte(s)\n======    at 1240c0 on GM\n======    code in a.cpp:2\n\n"
)
_LOG = (
    "[I] Receive kernel summary. kernelName: k, pcStartAddr:0x0, blockDim:1, kernelType:1\n"
    "STORE, 1, aiv-0, loc-0-3, 0x60, type:UB;addr:0x4b000;size:4, deviceId:0\n"
    "MOV_ALIGN, 2, aiv-0, loc-0-4, 0x80, dst:(type:UB;addr:0x0;gap:0);src:(type:GM;addr:0x1000;gap:1);"
    "nburst:2;lenburst:4;datatype:B16;leftpaddingnum:1;rightpaddingnum:0, deviceId:0\n"
    "BLOCK_FINISH, 3, deviceId:0\nKERNEL_FINISH, 4, deviceId:0\n"
)


def cases() -> Iterator[Case]:
    files = written_by(lambda folder: write_canary(folder, FAULTS))
    for path, data in files.items():
        if path.endswith(".gz"):
            yield _buffer_case("buffer", gzip.decompress(data))
        else:
            yield file_case(PurePath(path).name.partition("_")[0].lower(), {path: data}, path)
    yield _buffer_case("buffer_checked", _checked_buffer())
    yield file_case("report", {"a.log": _REPORT.encode()}, "a.log")
    yield file_case("record_log", {"mssanitizer_1_1.log": _LOG.encode()}, "mssanitizer_1_1.log")


def _checked_buffer() -> bytes:
    """With allocations, errors that the kernel found itself, and the areas of threads."""
    simt: dict[str, Any] = {"simt": 1, "simt_offset": 4096, "simt_size": 1024}
    buffer = new_buffer(
        slots=1, cache_mib=5, regions=[Region(0x1000, 256, READ)], memory_check=1, sync_check=1, **simt
    )
    recorder = BufferRecorder(buffer, 0, core_id=18, build=C310)
    recorder.record(Instruction("STORE", fields={"addr": 300 << 10, "size": 4, "space": 6}))
    recorder.record(Instruction("MOV_ALIGN", fields={"src": 0x1000, "nBurst": 2, "lenBurst": 400}))
    threads = ThreadRecorder(recorder, (1, 1, 1))
    threads.access(Instruction("SIMT_STG", fields={"addr": 0x1000, "size": 4, "space": 1}))
    threads.end(Instruction("SIMT_END"))
    return bytes(buffer)


def _buffer_case(name: str, buffer: bytes) -> Case:
    """A buffer is MiBs of zeros. The input is its other parts, without most of the register files."""
    used = (match.span() for match in re.finditer(rb"[^\0](?:\0{0,96}[^\0])*", buffer))
    spans = [(start // 64 * 64, end // 64 * 64 + 64) for start, end in used if not 1024 < start < 38_500]

    def scatter(data: bytes) -> bytes:
        whole = bytearray(buffer)
        for start, end in spans:
            piece, data = data[: end - start], data[end - start :]
            if len(piece) < end - start:
                return bytes(whole[:start]) + piece
            whole[start:end] = piece
        return bytes(whole)

    return file_case(name, {"a.bin": b"".join(buffer[start:end] for start, end in spans)}, "a.bin", scatter)
