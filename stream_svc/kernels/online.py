"""The check that a 950 runs on the device for SIMT accesses, which are too many to record."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from stream_svc.kernels.defects import ErrorKind
from stream_svc.kernels.instructions import SPACES, Access, Instruction, name_of
from stream_svc.kernels.memory import KIB, bytes_outside, merged

READ, WRITE = 1, 2
STATIC_UB_BYTES = 8 * KIB
_ATOMICS = frozenset({"SIMT_ATOM", "SIMT_RED"})


class OnlineKind(IntEnum):
    ILLEGAL_WRITE = 0
    ILLEGAL_READ = 1
    MISALIGNED = 2
    THREAD_OVERLAP = 3
    READ_WRITE_RACE = 4
    WRITE_READ_RACE = 5
    WRITE_WRITE_RACE = 6
    DIVERGENT_BARRIER = 7
    BARRIERS_LOST = 8


class Region(NamedTuple):
    address: int
    size: int
    permission: int = READ | WRITE


class OnlineError(NamedTuple):
    kind: int
    address: int = 0
    size: int = 0  # bad bytes, or the alignment


_MEANINGS: dict[int, tuple[ErrorKind, str]] = {
    OnlineKind.ILLEGAL_WRITE: ("illegal_write", "writes {size} bytes at {address:#x} that it may not"),
    OnlineKind.ILLEGAL_READ: ("illegal_read", "reads {size} bytes at {address:#x} that it may not"),
    OnlineKind.MISALIGNED: ("misaligned_access", "uses {address:#x}, which is no multiple of {size}"),
    OnlineKind.THREAD_OVERLAP: ("write_overlap", "writes {address:#x}, as another thread does"),
    OnlineKind.READ_WRITE_RACE: ("race", "is in a read-write race at {address:#x}"),
    OnlineKind.WRITE_READ_RACE: ("race", "is in a write-read race at {address:#x}"),
    OnlineKind.WRITE_WRITE_RACE: ("race", "is in a write-write race at {address:#x}"),
    OnlineKind.DIVERGENT_BARRIER: ("divergent_barrier", "passed a barrier fewer times than another"),
    OnlineKind.BARRIERS_LOST: ("lost_records", "met more distinct barriers than the tool can follow"),
}


def explain(error: OnlineError) -> tuple[ErrorKind, str]:
    """The kind of error, and the rest of a sentence about the thread."""
    kind, text = _MEANINGS.get(error.kind, ("simt_error", f"has an error of unknown kind {error.kind}"))
    return kind, text.format(address=error.address, size=error.size)


class OnlineCheck:
    """Judges the accesses of one block's threads, as the device would, so that a buffer can be simulated."""

    def __init__(
        self, regions: Sequence[Region], dynamic_ub_bytes: int, *, memory: bool, races: bool
    ) -> None:
        self._allowed = {}
        for permission in (READ, WRITE):
            granted = (region[:2] for region in regions if region.permission & permission)
            self._allowed["GM", permission] = merged(granted)
            self._allowed["UB", permission] = [(0, dynamic_ub_bytes + STATIC_UB_BYTES)]
        self._checks_memory, self._checks_races = memory, races
        self._owner: dict[tuple[str, int], int] = {}
        self._since_barrier: dict[tuple[str, int, bool], set[int]] = {}

    def judge(self, thread: int, instruction: Instruction) -> list[OnlineError]:
        fields, atomic = instruction.fields, instruction.type in _ATOMICS
        writes = instruction.type.startswith("SIMT_ST")
        access = Access(name_of(SPACES, fields["space"]), writes, fields["addr"], fields["size"])
        errors = self._judge_bounds(access, atomic) if self._checks_memory else []
        if not atomic and access.space in ("GM", "UB"):
            errors += self._judge_sharing(thread, access)
        return errors

    def pass_barrier(self) -> None:
        self._since_barrier.clear()

    def _judge_bounds(self, access: Access, atomic: bool) -> list[OnlineError]:
        errors = []
        for permission, kind in ((WRITE, OnlineKind.ILLEGAL_WRITE), (READ, OnlineKind.ILLEGAL_READ)):
            allowed = self._allowed.get((access.space, permission))
            needed = atomic or access.writes == (permission == WRITE)
            if needed and allowed is not None and (bad_bytes := bytes_outside(access, allowed)):
                errors.append(OnlineError(kind, access.address, bad_bytes))
        if access.length and access.address % access.length:
            errors.append(OnlineError(OnlineKind.MISALIGNED, access.address, access.length))
        return errors

    def _judge_sharing(self, thread: int, access: Access) -> list[OnlineError]:
        kinds = set()
        for address in range(access.address, access.address + access.length):
            byte = (access.space, address)
            if access.writes and self._owner.setdefault(byte, thread) != thread and self._checks_memory:
                kinds.add(OnlineKind.THREAD_OVERLAP)
            if self._checks_races:
                if self._since_barrier.get((*byte, True), set()) - {thread}:
                    kinds.add(OnlineKind.WRITE_WRITE_RACE if access.writes else OnlineKind.WRITE_READ_RACE)
                if access.writes and self._since_barrier.get((*byte, False), set()) - {thread}:
                    kinds.add(OnlineKind.READ_WRITE_RACE)
                self._since_barrier.setdefault((*byte, access.writes), set()).add(thread)
        return [OnlineError(kind, access.address) for kind in sorted(kinds)]
