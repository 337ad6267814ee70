"""What is wrong with a kernel, and the bounded log of one input that turns repeats into one entry."""

from typing import Any, Literal

import msgspec

from stream_svc.model.state import Shape
from stream_svc.model.text import clipped

ErrorKind = Literal[
    "illegal_read",
    "illegal_write",
    "misaligned_access",
    "uninitialized_read",
    "write_overlap",
    "race",
    "missing_dcci",
    "unpaired_flag",
    "redundant_flag",
    "divergent_barrier",
    "deadlock",
    "simt_error",
    "illegal_free",
    "memory_leak",
    "unused_memory",
    "register_not_reset",
    "lost_records",
    "open_fuse_scope",
    "other",
]
Outcome = Literal["clean", "faulty", "incomplete"]

# Distinct places listed for each kind of error in one input. By kind, so that warnings cannot hide an error.
MAX_PLACES = 16
# Cores and devices named in one entry: enough to tell one from all.
MAX_CORES = 16
# Messages about parts that could not be read. After so many, more tell nothing new.
MAX_GAPS = 8
# The largest `--cache-size` that the tool takes, in MiB.
MAX_CACHE_MIB = 8192


class Defect(Shape, kw_only=True):
    error: ErrorKind
    kernel: str | None
    place: str  # tells it from the kernel's other defects of this kind, and is the same in every launch
    message: str
    core: str | None = None
    device: int | None = None
    certain: bool = True
    details: dict[str, int | str | list[str]] = {}

    @property
    def key(self) -> str:
        return f"{self.kernel}/{self.error}/{self.place}"


class DefectEntry(Shape):
    example: Defect
    count: int = 0
    cores: list[str] = []
    devices: list[int] = []


class DefectLog(Shape):
    entries: dict[ErrorKind, dict[str, DefectEntry]] = {}
    # The rest is what has happened since `take_counts`.
    errors: dict[ErrorKind, int] = {}  # every occurrence, listed or not
    unlisted: int = 0
    launches: dict[Outcome, int] = {}
    records: int = 0
    gaps: list[str] = []  # why "nothing found" would not mean clean

    def add(self, defect: Defect) -> None:
        self.errors[defect.error] = self.errors.get(defect.error, 0) + 1
        places = self.entries.setdefault(defect.error, {})
        if defect.key not in places and len(places) >= MAX_PLACES:
            self.unlisted += 1
            return
        entry = places.setdefault(defect.key, DefectEntry(defect))
        entry.count += 1
        if _outweighs(defect, entry.example):
            entry.example = defect
        _note(entry.cores, defect.core, MAX_CORES)
        _note(entry.devices, defect.device, MAX_CORES)

    def amend(self, defect: Defect) -> None:
        """Replace a first occurrence by a fuller account of it."""
        entry = self.entries.get(defect.error, {}).get(defect.key)
        if entry is not None and entry.count == 1:
            entry.example = defect

    def take_counts(self) -> "DefectLog":
        """The counts and gaps, which start again from nothing."""
        counts = msgspec.structs.replace(self, entries={})
        self.errors, self.unlisted, self.launches, self.records, self.gaps = {}, 0, {}, 0, []
        return counts

    def add_gap(self, message: str) -> None:
        _note(self.gaps, clipped(message), MAX_GAPS)

    def end_launch(self, *, faulty: bool, complete: bool) -> None:
        outcome: Outcome = "faulty" if faulty else "clean" if complete else "incomplete"
        self.launches[outcome] = self.launches.get(outcome, 0) + 1


def _outweighs(defect: Defect, example: Defect) -> bool:
    """Show a certain case over a doubtful one, and the cache size that is enough for every slot."""
    weights = [(each.certain, each.details.get("cache_size", 0)) for each in (defect, example)]
    return weights[0] > weights[1]


def _note(known: list[Any], value: Any, limit: int) -> None:
    if value is not None and len(known) < limit and value not in known:
        known.append(value)
