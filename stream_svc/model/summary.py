"""What a node tells the aggregator about one job. Device tasks never leave the node.

Totals are cumulative and step rows are numbered, so a later summary repairs a lost one.
Only the calls of a lost summary are gone for good.
"""

import enum
import zlib

import msgspec

from stream_svc.model.activity import TRANSFERS, Exit, Stack
from stream_svc.model.columns import Rows, Table
from stream_svc.model.findings import Finding
from stream_svc.model.job import Group, RankInfo
from stream_svc.model.logs import LoggedRank
from stream_svc.model.read_stats import InputNote, Notice

# Upper bounds of the buckets of `CollectiveTotal.buckets`, which has one more for all that is longer.
DURATION_BUCKETS_NS = (10**5, 10**6, 3 * 10**6, 10**7, 3 * 10**7, 10**8, 3 * 10**8, 10**9, 10**10)

# Files and sources that a summary names as unreadable.
MAX_UNREADABLE = 64

# Steps of each rank that the aggregator judges by, and so that a snapshot repeats.
STEP_HISTORY = 64
# Operators whose time is sent with each step. So many hold nearly all of a model's kernel time.
STEP_OPERATORS = 12


class StepFlag(enum.IntFlag):
    INFERRED = 1  # cut at a repeating collective; `step` is UNKNOWN
    DAMAGED = 2  # records were lost in it
    PHASE = 4  # a declared phase overlaps it
    HOST_CLOCK = 8  # enqueue times
    WHOLE_CAPTURE = 16  # no steps were marked or found, so the row covers the recording
    AFTER_PHASE = 32  # a declared phase lies between it and the step before
    CHECKPOINT = 64  # that phase, or the one that overlaps it, is a checkpoint


STEPS = Table(
    rank="i4",
    generation="u4",  # see `RankProgress`
    serial="i8",  # counts the rank's rows from 0 within a generation
    step="i8",  # the framework's number
    end_ns="i8",
    span_ns="i8",
    own_ns="i8",  # outside waits for others: device time plus host gaps
    device_ns="i8",  # UNKNOWN without tasks
    overlapped_ns="i8",  # communication under compute
    bubble_ns="i8",
    preparing_ns="i8",
    gap_before_calls_ns="i8",  # idle time that a call ended, which can hide a wait that nothing recorded
    tasks="i4",
    calls="i4",
    mix="u4",  # bit n is set when op number n occurred
    flags="u1",  # `StepFlag`
    work="i8",  # as stated, or else the elements of its kernels' inputs
    loader_ns="i8",
    gc_ns="i8",
    received_bytes="i8",  # in all-to-alls
    operator_keys=f"{STEP_OPERATORS}u2",  # the costliest operators, by `operator_key`; 0 is none
    operator_ns=f"{STEP_OPERATORS}f4",
)

# Finished calls, one row for each rank.
CALLS = Table(
    rank="i4",
    group="u8",
    seq="i8",
    end_ns="i8",  # the arrival, where the duration is UNKNOWN
    duration_ns="i8",
    bytes="i8",
    wait_ns="i8",
    wait_peer="i4",
    peer="i4",
    algorithm="i2",  # index into `Summary.strings`
    op="u1",
)

# Calls that the node has settled, since it had every member's record. They are not in `CALLS`.
# A row adds up like calls of one short stretch of time. A call's transfer is its members' shortest duration.
SETTLED_CALLS = Table(
    rank="i4",  # any member
    group="u8",
    end_ns="i8",  # of the latest
    calls="u4",
    bytes="i8",  # of each
    transfer_ns="i8",
    fastest_ns="i8",
    typical_ns="i8",  # the geometric mean
    algorithm="i2",
    op="u1",
)

# A rank in a group, over those calls.
SETTLED_RANKS = Table(
    rank="i4",
    group="u8",
    end_ns="i8",  # of the latest
    duration_ns="i8",
    last_arrivals="u4",
    waited_for_ns="i8",  # by the others, in those calls to which it came last
)

# A rank's costliest operators, as the mean time in a recent step. New rows replace all of that rank's.
OPERATORS = Table(rank="i4", name="i2", duration_ns="i8")

# A rank's unfinished calls, oldest first. They replace the earlier ones of each rank in `Summary.progress`.
PENDING = Table(rank="i4", group="u8", seq="i8", start_ns="i8", peer="i4", op="u1", bytes="i8")

# The highest `seq` that a rank has finished in a group.
POSITIONS = Table(rank="i4", group="u8", seq="i8")


def operator_key(name: str) -> int:
    """The same on every node, so that steps compare without a table of names."""
    return zlib.crc32(name.encode("utf-8", "replace")) % 0xFFFF + 1


class PhaseTimes(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The declared phases of one attempt in which a rank did not train."""

    began_ns: int  # the start of the first
    until_ns: int  # they are added up to here
    startup_ns: int = 0  # with compiling
    checkpoint_ns: int = 0
    is_starting: bool = False  # it has declared its start-up, and no step yet


class RankProgress(msgspec.Struct, kw_only=True, omit_defaults=True):
    rank: int
    generation: int = 0  # changes when the rank restarts, or when its steps are cut in a new way
    started_ns: int | None = None  # the start of its first work in this attempt
    former_end_ns: int | None = None  # after a restart: the end of its last work in the attempt before
    progress_ns: int | None = None  # the end of its latest work
    heartbeat_ns: int | None = None
    last_call_ns: int | None = None  # the end of its latest finished call
    rival_ns: int | None = None  # when another process was last seen to have this rank too
    lost_calls: bool = False  # its calls skip a number, so other lines may be missing too
    phase: str | None = None  # the phase that is open
    phase_times: PhaseTimes | None = None
    stack: Stack | None = None  # only one taken since its latest work
    exit: Exit | None = None
    is_dump: bool = False
    ended: bool = False
    withdrawn: bool = False  # the sender took a recording for this rank's, and it was another's

    @property
    def alive_ns(self) -> int:
        """Its last sign of life; 0 for none."""
        if self.exit and self.exit.time_ns:
            return self.exit.time_ns
        return max(self.heartbeat_ns or 0, self.stack.time_ns if self.stack else 0, self.progress_ns or 0)

    @property
    def still_s(self) -> float:
        """How long its own clock proves that it has done no work."""
        return max(self.alive_ns - self.progress_ns, 0) / 1e9 if self.progress_ns else 0.0


class LastState(msgspec.Struct, kw_only=True):
    """Where a rank stands, or stood when its attempt ended."""

    info: RankInfo
    progress: RankProgress
    pending: list[tuple[int, int, int, int, int, int]]  # rows of `PENDING`, without the rank
    positions: list[tuple[int, int]]  # rows of `POSITIONS`, likewise


class CollectiveTotal(msgspec.Struct, array_like=True):
    op: str
    algorithm: str
    role: str
    calls: int
    bytes: int
    duration_ns: int
    buckets: list[int]  # timed calls in each bucket, not cumulative


class Totals(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Since the sender's epoch began."""

    records: dict[str, int] = {}
    rejected: dict[str, int] = {}
    unmatched: dict[str, int] = {}
    tasks: dict[str, int] = {}
    task_ns: dict[str, int] = {}
    kernel_checks: dict[str, int] = {}
    kernel_errors: dict[str, int] = {}
    collectives: list[CollectiveTotal] = []
    mishaps: dict[str, int] = {}


# The fields of `Totals` that map a label to a count.
COUNTERS = tuple(name for name in Totals.__struct_fields__ if name != "collectives")


class Summary(msgspec.Struct, kw_only=True):
    """The news since the last summary or, in a snapshot, all but the calls that a new aggregator needs."""

    job: str
    node: str  # the sender
    epoch: int  # new, and higher, whenever the sender starts without its state
    sequence: int  # counts this job's summaries from 1 within the epoch; a snapshot repeats the last number
    is_snapshot: bool = False
    totals: Totals
    last_data_s: float | None = None  # Unix time at which the sender last read something
    ranks: list[RankInfo] = []
    groups: list[Group] = []
    progress: list[RankProgress] = []
    strings: list[str] = []
    steps: Rows = msgspec.field(default_factory=STEPS.rows)
    calls: Rows = msgspec.field(default_factory=CALLS.rows)
    settled_calls: Rows = msgspec.field(default_factory=SETTLED_CALLS.rows)
    settled_ranks: Rows = msgspec.field(default_factory=SETTLED_RANKS.rows)
    operators: Rows = msgspec.field(default_factory=OPERATORS.rows)
    pending: Rows = msgspec.field(default_factory=PENDING.rows)
    positions: Rows = msgspec.field(default_factory=POSITIONS.rows)
    transfers: Rows = msgspec.field(default_factory=TRANSFERS.rows)
    findings: list[Finding] = []
    notices: list[Notice] = []
    inputs: list[InputNote] = []
    unreadable: list[Notice] = []  # what the sender cannot read now; it replaces the earlier list
    endings: list[LastState] = []  # of attempts that a restart has replaced
    logs: list[LoggedRank] = []
    offers_settling: bool = False  # the sender would settle calls, if it were asked to

    def without_increments(self) -> "Summary":
        """Without the tables that add to what came before, and so must not be taken twice."""
        names = ("calls", "settled_calls", "settled_ranks", "transfers")
        return msgspec.structs.replace(self, **{name: TABLES[name].rows() for name in names})


TABLES = {
    "steps": STEPS,
    "calls": CALLS,
    "operators": OPERATORS,
    "pending": PENDING,
    "positions": POSITIONS,
    "transfers": TRANSFERS,
    "settled_calls": SETTLED_CALLS,
    "settled_ranks": SETTLED_RANKS,
}
