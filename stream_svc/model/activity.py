"""What one rank did, as every reader reports it. Times are Unix ns on the rank's own clock."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from stream_svc.model.columns import Ints, Rows, Table
from stream_svc.model.job import Group, RankInfo
from stream_svc.model.name_table import NameTable


class TaskClass(enum.IntEnum):
    OTHER = 0  # also an FFTS+ parent, whose sub-tasks hold its time
    COMPUTE = 1
    COMMUNICATION = 2  # also every member task of a collective
    COPY = 3
    SYNC = 4


NO_CONTEXT = 0xFFFFFFFF

# Columns marked "string" hold an index into `Activity.strings`.
TASKS = Table(
    start_ns="i8",
    end_ns="i8",
    name="i4",  # string
    task_type="i4",  # string
    stream="i4",
    batch="i4",
    task_id="i8",
    context="i8",  # NO_CONTEXT or UNKNOWN where there is none
    elements="f4",  # of all its inputs together, where the source gives their shapes; else 0
    task_class="u1",
)

# Values of `COLLECTIVES.end_ns` that are no time.
IN_FLIGHT = -1  # a later row with the same group, seq and peer completes it
UNTIMED = -2  # it ended, and nobody knows when

# One row for each call that the rank took part in. Unfinished ones come in the order of their launch.
COLLECTIVES = Table(
    start_ns="i8",
    end_ns="i8",
    group="u8",  # `Group.key`
    seq="i8",  # only a number known to be equal on all members; never one counted from a capture's start
    bytes="i8",  # the full buffer: see `ops.full_buffer_bytes`
    received_bytes="i8",  # of an all-to-all: what this rank received
    count="i8",  # elements, as the source states them
    wait_ns="i8",  # the longest wait on one peer
    wait_peer="i4",  # that peer's global rank
    peer="i4",  # of a send or receive; a global rank
    algorithm="i4",  # string
    data_type="i4",  # string: a name of `ops.DATA_TYPES` for HCCL, so that a missing `bytes` can be derived
    op_type="i4",  # string: the source's spelling, such as `hcom_allReduce_`
    index="i4",  # with `run`: the numbers in the vendor's name, `<op_type>_<hash digits>_<index>_<run>`
    run="i4",
    op="u1",  # `ops.Op`
    overlapped="u1",  # it ran beside other work, and its times are those of the wait for it alone
    is_partial="?",  # the record of its first or last task is lost, so it took longer than its times say
)

# Steps that the framework marked. Where there are none, they are inferred from the collectives.
STEP_MARKS = Table(
    step="i8",
    start_ns="i8",
    end_ns="i8",
    work="i8",  # tokens, or any count that the step's work grows with
    loader_ns="i8",  # spent waiting for the data loader
    gc_ns="i8",  # spent in the garbage collector
)

# Steps that the profiler has already added up. They replace what tasks and collectives would give.
STEP_TOTALS = Table(
    step="i8",  # UNKNOWN: the row covers the whole capture
    start_ns="i8",  # may be UNKNOWN
    compute_ns="i8",  # includes `overlapped_ns`
    exposed_ns="i8",  # communication that no compute overlaps
    overlapped_ns="i8",
    free_ns="i8",
    bubble_ns="i8",
    preparing_ns="i8",
)


class LinkType(enum.IntEnum):
    OTHER = 0
    HCCS = 1
    PCIE = 2
    RDMA = 3
    SIO = 4
    UB = 5


# Data that crossed a link since the last activity. Ranks are global, or UNKNOWN. On-chip copies are left out.
TRANSFERS = Table(source="i4", target="i4", bytes="i8", duration_ns="i8", link="u1")


class Phase(msgspec.Struct, frozen=True):
    """Declared work outside training, such as a checkpoint. A later one with the same start ends it."""

    name: str
    start_ns: int
    end_ns: int | None = None


class Stack(msgspec.Struct, frozen=True):
    time_ns: int
    frames: tuple[str, ...]  # innermost first


class Exit(msgspec.Struct, frozen=True, omit_defaults=True):
    code: int | None = None
    time_ns: int | None = None
    error: str | None = None  # `Type: message (file:line)`
    signal: int | None = None
    by_launcher: bool = False  # the launcher sent the signal, as it does once any worker has failed

    def completed_by(self, later: "Exit | None") -> "Exit":
        """A process and its launcher may each tell a part. What was said first stands."""
        if later is None:
            return self
        said = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
        return msgspec.structs.replace(later, **said | {"by_launcher": self.by_launcher or later.by_launcher})


@dataclass(kw_only=True)
class Activity:
    """The news about one rank on one device. Each row is reported once."""

    info: RankInfo
    # Names the recording, such as a capture's folder and device, and is the same for all its files.
    # Where two origins cover the same time of one rank, the first one read counts.
    origin: str
    # The origin records one rank only, so a new `info.rank` corrects the one given before.
    is_whole_origin: bool = False
    # Every task and collective that ends by this time is in this activity or an earlier one.
    # None: so is everything up to the latest time in it.
    complete_ns: int | None = None
    strings: Sequence[str] = ()  # may be a table that the reader keeps and only appends to
    # The first of `strings`, where only those name kernels. A reader keeps it, so that each is examined once.
    kernel_names: NameTable | None = None
    groups: list[Group] = field(default_factory=list)  # those that are new or changed
    tasks: Rows = field(default_factory=TASKS.rows)
    collectives: Rows = field(default_factory=COLLECTIVES.rows)
    step_marks: Rows = field(default_factory=STEP_MARKS.rows)
    step_totals: Rows = field(default_factory=STEP_TOTALS.rows)
    transfers: Rows = field(default_factory=TRANSFERS.rows)
    phases: list[Phase] = field(default_factory=list)
    losses: list[tuple[int, int]] = field(default_factory=list)  # spans of time in which records were lost
    stack: Stack | None = None
    exit: Exit | None = None
    heartbeat_ns: int | None = None  # the process was alive at this time, whether or not it advanced
    is_dump: bool = False  # a Flight Recorder dump: it lists all that the rank has left unfinished
    ended: bool = False  # the recording is over; the process may well go on
    _times: tuple[Rows, Ints, Ints] | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def names(self) -> NameTable:
        """Those that a kernel can have."""
        return self.kernel_names or NameTable(self.strings)

    @property
    def task_times(self) -> tuple[Ints, Ints]:
        """The starts and the ends, only to be read. They are much faster to work on than the rows."""
        if self._times is None or self._times[0] is not self.tasks:
            self._times = self.tasks, self.tasks["start_ns"].copy(), self.tasks["end_ns"].copy()
        return self._times[1:]
