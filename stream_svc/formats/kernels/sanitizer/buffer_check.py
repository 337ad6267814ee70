"""Runs the checks over the parts of a buffer."""

import math

from stream_svc.formats.kernels.sanitizer import layout
from stream_svc.formats.kernels.sanitizer.buffer import Counters, Damage, Part, Slot, Thread
from stream_svc.formats.kernels.sanitizer.layout import MIB
from stream_svc.formats.kernels.sanitizer.records import ErrorRecord
from stream_svc.kernels.defects import DefectLog
from stream_svc.kernels.instructions import CORE_TYPES, SPACES, Instruction, name_of
from stream_svc.kernels.launch import KernelLaunch, place_of, position
from stream_svc.kernels.memory import Span, merged
from stream_svc.kernels.online import explain

# How the host divides a slot's cache on a SIMT chip.
_RECORDS_SHARE, _THREADS_SHARE = 0.3, 0.1


class BufferCheck:
    def __init__(self, defects: DefectLog) -> None:
        self._defects = defects
        self._launch: KernelLaunch | None = None
        self._memory: list[Span] | None = None

    def feed(self, part: Part) -> None:
        if isinstance(part, Slot):
            self._begin_slot(part)
        elif self._launch is None:
            return
        elif isinstance(part, Instruction):
            self._launch.check(self._defects, self._core(part.block), part, self._memory)
        elif isinstance(part, ErrorRecord):
            self._report_online(self._launch, part)
        elif isinstance(part, Thread):
            self._report_lost(self._launch, part.counters, thread=part.number)
        elif isinstance(part, Damage):
            self._defects.add_gap(f"slot {self._slot.number}: {part.message}")
            self._launch.lose_records()

    def end(self, problem: str | None = None) -> None:
        if problem:
            self._defects.add_gap(problem)
        if self._launch is not None:
            if problem:
                self._launch.lose_records()
            self._launch.end(self._defects)
        self._launch = None

    def _begin_slot(self, slot: Slot) -> None:
        if self._launch is None or slot.number == 0:
            self.end()
            self._launch = KernelLaunch(chip="950" if slot.head.simt else None)
        launch, self._slot = self._launch, slot
        launch.end_slot(self._defects)
        # The host fills the table only on a SIMT chip.
        parameters = (slot.fields["parameters_address"], slot.fields["parameters_size"])
        known = slot.head.simt and slot.regions
        self._memory = merged([parameters, *(region[:2] for region in slot.regions)]) if known else None
        self._report_lost(launch, slot.counters)
        if slot.fields["fuse_depth"]:
            launch.lose_records()
            message = "a fuse scope was never left, so the records after it were dropped uncounted"
            launch.report(self._defects, "open_fuse_scope", "slot", message, core=f"slot-{slot.number}")

    def _core(self, block: int) -> str:
        return f"{name_of(CORE_TYPES, self._slot.fields['core_type'])}-{block}"

    def _report_online(self, launch: KernelLaunch, record: ErrorRecord) -> None:
        instruction, fields = record.instruction, record.instruction.fields
        thread = ",".join(str(fields.get(name, 0)) for name in ("idX", "idY", "idZ"))
        self._defects.records += 1
        for error in record.errors:
            kind, text = explain(error)
            launch.report(
                self._defects,
                kind,
                place_of(instruction.line, instruction.pc),
                f"{instruction.type} of thread ({thread}) {text}",
                core=self._core(instruction.block),
                thread=thread,
                space=name_of(SPACES, fields["space"]) if "space" in fields else None,
                address=f"{error.address:#x}" if "addr" in fields else None,
                bytes=error.size or None,
                **position(instruction.line, instruction.pc),
            )

    def _report_lost(self, launch: KernelLaunch, counters: Counters, thread: int | None = None) -> None:
        lost = counters.seen - counters.written
        if lost <= 0:
            return
        if thread is None:
            launch.lose_records()
        advised = self._cache_needed(counters, in_thread=thread is not None)
        owner = "the slot" if thread is None else f"the area of thread {thread}"
        launch.report(
            self._defects,
            "lost_records",
            "slot" if thread is None else "thread",
            f"{lost} of {counters.seen} records did not fit {owner} and went unchecked",
            core=f"slot-{self._slot.number}",
            lost_records=lost,
            cache_size=advised,
        )

    def _cache_needed(self, counters: Counters, *, in_thread: bool) -> int:
        head, needed = self._slot.head, counters.seen_bytes + layout.MARGIN_BYTES + 1
        if in_thread:
            needed = math.ceil((layout.THREAD_HEAD_BYTES + needed) * layout.THREADS / _THREADS_SHARE)
        elif head.simt:
            needed = math.ceil(needed / _RECORDS_SHARE)
        else:
            return head.cache_mib + max(counters.seen_bytes - counters.written_bytes, 0) // MIB + 1
        return max(needed // MIB, head.cache_mib) + 1
