"""Writes what the SIMT threads of one block leave in a buffer: errors only, each in its thread's area."""

import math

import numpy as np
from numpy.typing import NDArray

from stream_svc.formats.kernels.sanitizer import layout
from stream_svc.formats.kernels.sanitizer.buffer import read_regions
from stream_svc.formats.kernels.sanitizer.records import ErrorRecord
from stream_svc.kernels.instructions import Instruction
from stream_svc.kernels.online import OnlineError, OnlineKind
from stream_svc.simulator.sanitizer.online_check import OnlineCheck
from stream_svc.simulator.sanitizer.recorder import BufferRecorder, append

BARRIERS = 64
_BARRIER_ADDRESSES_AT, _BARRIER_HITS_AT = 32, 544


class ThreadRecorder:
    """An instruction names its thread in the fields `idX`, `idY` and `idZ`. Fuse scopes do not apply."""

    def __init__(self, recorder: BufferRecorder, dimensions: tuple[int, int, int]) -> None:
        self._recorder, self._dimensions, self._threads = recorder, dimensions, math.prod(dimensions)
        if not 0 < self._threads <= layout.THREADS:
            raise ValueError(f"a block has 1 to {layout.THREADS} threads, not {self._threads}")
        self._active = recorder.is_target and bool(recorder.head.simt)
        self._ends: list[Instruction] = []
        if self._active:
            recorder.set_fields(threads_x=dimensions[0], threads_y=dimensions[1], threads_z=dimensions[2])
            self._check = self._new_check()

    def access(self, instruction: Instruction) -> None:
        if self._active and (errors := self._check.judge(self._thread(instruction), instruction)):
            self._store(instruction, errors)

    def barrier(self, instruction: Instruction) -> None:
        if not self._active:
            return
        if self._recorder.head.sync_check:
            self._count_barrier(instruction)
        if self._all_arrived("threads_at_barrier"):
            self._check.pass_barrier()

    def end(self, instruction: Instruction) -> None:
        if not self._active:
            return
        self._ends.append(instruction)
        if self._all_arrived("threads_ended_again"):
            self._store_divergence()
        if self._all_arrived("threads_ended"):
            self._recorder.increment("functions_ended")
            self._check, self._ends = self._new_check(), []

    def _new_check(self) -> OnlineCheck:
        recorder, head = self._recorder, self._recorder.head
        table = recorder.buffer[recorder.start + layout.BLOCK_HEAD_BYTES : recorder.start + head.head_bytes]
        regions = read_regions(table, recorder.field("regions"))
        return OnlineCheck(
            regions, head.dynamic_ub_bytes, memory=bool(head.memory_check), races=bool(head.race_check)
        )

    def _all_arrived(self, counter: str) -> bool:
        if self._recorder.increment(counter) < self._threads:
            return False
        self._recorder.set_fields(**{counter: 0})
        return True

    def _count_barrier(self, instruction: Instruction) -> None:
        addresses, hits = self._barriers(instruction)
        places = np.flatnonzero((addresses == instruction.pc) | (hits == 0))
        if places.size:
            addresses[places[0]] = instruction.pc
            hits[places[0]] += 1
        else:
            self._store(instruction, [OnlineError(OnlineKind.BARRIERS_LOST)])

    def _store_divergence(self) -> None:
        passed = []
        most: dict[int, int] = {}
        for end in self._ends:
            addresses, hits = self._barriers(end)
            passed.append(dict(zip(addresses[hits > 0].tolist(), hits[hits > 0].tolist(), strict=True)))
            most |= {address: max(count, most.get(address, 0)) for address, count in passed[-1].items()}
        for end, counts in zip(self._ends, passed, strict=True):
            if counts != most:
                self._store(end, [OnlineError(OnlineKind.DIVERGENT_BARRIER)])

    def _barriers(self, instruction: Instruction) -> tuple[NDArray[np.uint64], NDArray[np.uint32]]:
        buffer, start = self._recorder.buffer, self._area(instruction)
        return (
            np.frombuffer(buffer, "<u8", BARRIERS, start + _BARRIER_ADDRESSES_AT),
            np.frombuffer(buffer, "<u4", BARRIERS, start + _BARRIER_HITS_AT),
        )

    def _store(self, instruction: Instruction, errors: list[OnlineError]) -> None:
        start, limit = self._area(instruction), self._recorder.head.simt_size
        append(
            self._recorder.buffer,
            start,
            start + layout.THREAD_HEAD_BYTES,
            limit,
            ErrorRecord(instruction, errors),
        )

    def _area(self, instruction: Instruction) -> int:
        return self._recorder.start + self._recorder.head.thread_offset(self._thread(instruction))

    def _thread(self, instruction: Instruction) -> int:
        x, y, z = (instruction.fields.get(name, 0) for name in ("idX", "idY", "idZ"))
        thread = x + self._dimensions[0] * (y + self._dimensions[1] * z)
        if thread >= self._threads:
            raise ValueError(f"thread ({x},{y},{z}) is outside {self._dimensions}")
        return thread
