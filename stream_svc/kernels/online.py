"""What the check reports that a 950 runs on the device for SIMT accesses, which are too many to record."""

from enum import IntEnum
from typing import NamedTuple

from stream_svc.kernels.defects import ErrorKind

READ, WRITE = 1, 2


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
