"""Stands in for the check that a 950 runs on the device."""

from collections.abc import Sequence

from stream_svc.kernels.instructions import SPACES, Access, Instruction, name_of
from stream_svc.kernels.memory import KIB, bytes_outside, merged
from stream_svc.kernels.online import READ, WRITE, OnlineError, OnlineKind, Region

STATIC_UB_BYTES = 8 * KIB
_ATOMICS = frozenset({"SIMT_ATOM", "SIMT_RED"})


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
