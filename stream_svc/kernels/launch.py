"""The checks that need only a launch's own records: bounds, on-chip capacity, and the pairing of flags."""

from typing import Any, NamedTuple

from stream_svc.kernels.defects import Defect, DefectLog, ErrorKind
from stream_svc.kernels.instructions import (
    FLAGS,
    PIPES,
    SETS,
    Access,
    Instruction,
    accesses,
    name_of,
    pipe_of,
)
from stream_svc.kernels.memory import CAPACITY, ChipFamily, Span, bytes_outside, fits_some_chip
from stream_svc.model.state import Shape

# Sets and waits of one core that await their partner. Hardware has 8 events for a pair of pipes.
MAX_PENDING_FLAGS = 4096
# What most clusters run, and the chip with the least on-chip memory.
ASSUMED_CHIP: ChipFamily = "910B"


class PendingFlag(NamedTuple):
    core: str
    is_set: bool
    source_pipe: str
    target_pipe: str
    event: int
    line: int
    pc: int

    @property
    def channel(self) -> str:
        return f"{self.core} {self.source_pipe} {self.target_pipe} {self.event}"


class KernelLaunch(Shape, kw_only=True):
    """One run of a kernel. Feed it a slot's records in order, end the slot, and go on to the next."""

    kernel: str | None = None
    device: int | None = None
    chip: ChipFamily | None = None
    faulty: bool = False
    complete: bool = True
    pending: dict[str, list[PendingFlag]] = {}  # by channel; all sets or all waits
    pending_count: int = 0
    last_on_pipe: dict[str, PendingFlag] = {}
    slot_intact: bool = True

    def check(
        self, defects: DefectLog, core: str, instruction: Instruction, memory: list[Span] | None
    ) -> None:
        """`memory` is what the program has allocated, or None to leave device memory unjudged."""
        defects.records += 1
        if instruction.type in FLAGS:
            self._check_flag(defects, core, instruction)
        elif instruction.type != "PIPE_BARRIER":
            self._interrupt(pipe_of(instruction))
            for access in accesses(instruction):
                self._check_access(defects, core, instruction, access, memory)

    def lose_records(self) -> None:
        """Some of this slot's records are missing, and any flag's partner may be among them."""
        self.complete = self.slot_intact = False
        self.last_on_pipe.clear()

    def end_slot(self, defects: DefectLog) -> None:
        if self.slot_intact:
            for flags in self.pending.values():
                for flag in flags:
                    if flag.is_set:  # as the vendor's tool: a wait may be served by an earlier kernel
                        self._report_flag(defects, "unpaired_flag", flag, "is never waited for")
        self.pending, self.pending_count, self.last_on_pipe, self.slot_intact = {}, 0, {}, True

    def end(self, defects: DefectLog) -> None:
        self.end_slot(defects)
        defects.end_launch(faulty=self.faulty, complete=self.complete)

    def report(
        self,
        defects: DefectLog,
        error: ErrorKind,
        place: str,
        message: str,
        *,
        core: str | None,
        certain: bool = True,
        **details: Any,
    ) -> None:
        if error in ("lost_records", "open_fuse_scope"):
            self.complete = False
        else:
            self.faulty = True
        known = {name: value for name, value in details.items() if value is not None}
        defects.add(
            Defect(
                error=error,
                kernel=self.kernel,
                place=place,
                message=message,
                core=core,
                device=self.device,
                certain=certain,
                details=known,
            )
        )

    def _check_access(
        self,
        defects: DefectLog,
        core: str,
        instruction: Instruction,
        access: Access,
        memory: list[Span] | None,
    ) -> None:
        chip = self.chip or ("310P" if core.startswith("aicore") else ASSUMED_CHIP)
        capacity = CAPACITY[chip].get(access.space)
        allowed = [(0, capacity)] if capacity else memory if access.space == "GM" else None
        if allowed is None or not (bad_bytes := bytes_outside(access, allowed)):
            return
        bound = f"beyond a {chip}'s {capacity // 1024} KiB" if capacity else "outside every allocation"
        verb = "writes" if access.writes else "reads"
        self.report(
            defects,
            "illegal_write" if access.writes else "illegal_read",
            place_of(instruction.line, instruction.pc),
            f"{instruction.type} at {access.address:#x} on {access.space} {verb} {bad_bytes} bytes {bound}",
            core=core,
            certain=not capacity or self.chip is not None or not fits_some_chip(access),
            space=access.space,
            address=f"{access.address:#x}",
            bytes=min(bad_bytes, 2**63 - 1),
            **position(instruction.line, instruction.pc),
        )

    def _check_flag(self, defects: DefectLog, core: str, instruction: Instruction) -> None:
        fields = instruction.fields
        pipes = name_of(PIPES, fields["src"]), name_of(PIPES, fields["dst"])
        flag = PendingFlag(
            core, instruction.type in SETS, *pipes, fields["eventID"], instruction.line, instruction.pc
        )
        pipe = flag.source_pipe if flag.is_set else flag.target_pipe
        last = self.last_on_pipe.get(pipe)
        if last is not None and (last.channel, last.is_set) == (flag.channel, flag.is_set):
            for each in (last, flag):
                self._report_flag(defects, "redundant_flag", each, "is issued twice with no work between")
        self.last_on_pipe[pipe] = flag
        self._pair(defects, flag)

    def _pair(self, defects: DefectLog, flag: PendingFlag) -> None:
        waiting = self.pending.get(flag.channel)
        if waiting and waiting[-1].is_set != flag.is_set:
            self.pending_count -= 1
            waiting.pop()
            if not waiting:
                del self.pending[flag.channel]
        elif self.pending_count < MAX_PENDING_FLAGS:
            self.pending_count += 1
            self.pending.setdefault(flag.channel, []).append(flag)
        elif self.slot_intact:
            self._report_flag(defects, "unpaired_flag", flag, f"finds {MAX_PENDING_FLAGS} flags unpaired")
            self.lose_records()

    def _interrupt(self, pipe: str | None) -> None:
        """Work on a pipe separates its flags. Work on an unknown pipe may separate any."""
        if pipe is None:
            self.last_on_pipe.clear()
        else:
            self.last_on_pipe.pop(pipe, None)

    def _report_flag(self, defects: DefectLog, error: ErrorKind, flag: PendingFlag, complaint: str) -> None:
        name = "set_flag" if flag.is_set else "wait_flag"
        source, target = f"PIPE_{flag.source_pipe}", f"PIPE_{flag.target_pipe}"
        self.report(
            defects,
            error,
            place_of(flag.line, flag.pc),
            f"{name} from {source} to {target} with event {flag.event} {complaint}",
            core=flag.core,
            source_pipe=source,
            target_pipe=target,
            event=flag.event,
            **position(flag.line, flag.pc),
        )


def place_of(line: int, pc: int) -> str:
    return f"{pc:#x}" if pc or not line else f"line{line}"


def position(line: int, pc: int) -> dict[str, Any]:
    return {"line": line or None, "pc": f"{pc:#x}"}
