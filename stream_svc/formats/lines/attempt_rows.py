"""The rows of one attempt of one rank, held until no earlier row can come.

Rows arrive in lanes, such as one file or one kind of record, and are in time order only within a lane.
"""

from typing import Annotated

import msgspec
import numpy as np

from stream_svc.formats.lines.clock_steps import RankClock, next_clock
from stream_svc.formats.lines.seq_gaps import SeqGaps
from stream_svc.model.activity import (
    COLLECTIVES,
    IN_FLIGHT,
    STEP_MARKS,
    TASKS,
    Activity,
    Exit,
    Phase,
    Stack,
)
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.bounded import BoundedDict
from stream_svc.model.columns import Rows
from stream_svc.model.job import Group, RankInfo
from stream_svc.model.state import Shape, tables_of

UNORDERED = (1 << 63) - 1  # sorts last
# A lane this far behind the rank's latest row is taken to have ended, and is not waited for.
MAX_LANE_LAG_NS = 90 * 10**9
# A rank's kinds may lie in a file each; rotation leaves older lanes behind.
MAX_LANES = 8


class UnreleasedRows(Shape):
    """Each field has the name that its table has in an `Activity`."""

    tasks: Annotated[list[Rows], TASKS] = []
    collectives: Annotated[list[Rows], COLLECTIVES] = []
    step_marks: Annotated[list[Rows], STEP_MARKS] = []

    def __bool__(self) -> bool:
        return bool(self.tasks or self.collectives or self.step_marks)

    @property
    def size(self) -> int:
        return sum(map(len, self.tasks + self.collectives + self.step_marks))


TABLES = tables_of(UnreleasedRows)


class AttemptRows(Shape, kw_only=True):
    info: RankInfo
    family: str = ""  # the name of the file that began it, without digits
    declared: bool = False  # by a line that describes the rank
    order: int = UNORDERED  # its place among its rank's attempts, fixed by its first row
    changed: bool = msgspec.field(default=True, name="news")  # there is something to report besides rows
    held: UnreleasedRows = msgspec.field(default_factory=UnreleasedRows)
    lanes: dict[str, tuple[int, int]] = {}  # the first and the latest time in each
    heard_ns: int = 0  # when its last rows were written, on the reader's clock
    latest_ns: int | None = None
    used_groups: set[int] = set()
    new_groups: dict[int, Group] = {}
    phases: list[Phase] = []
    stack: Stack | None = None
    exit: Exit | None = None
    heartbeat_ns: int | None = None
    seq_gaps: SeqGaps = msgspec.field(default_factory=SeqGaps)
    clocks: dict[str, RankClock] = {}  # by lane
    exited: bool = False
    ended: bool = False

    def __post_init__(self) -> None:
        self.lanes = BoundedDict(MAX_LANES, self.lanes)
        self.clocks = BoundedDict(MAX_LANES, self.clocks)

    def clock_of(self, lane: str, family: str) -> RankClock:
        clock = self.clocks.pop(lane, None) or next_clock(family, self.clocks.values())
        self.clocks[lane] = clock
        return clock

    def describe(self, info: RankInfo) -> None:
        self.info = self.info.updated(info)
        self.changed = True

    def hold(self, table: str, rows: Rows, lane: str, first_ns: int, latest_ns: int) -> None:
        getattr(self.held, table).append(rows)
        if latest_ns < 0:  # only calls in flight, which show no progress
            return
        before = self.lanes.pop(lane, (first_ns, latest_ns))
        self.lanes[lane] = (min(first_ns, before[0]), max(latest_ns, before[1]))
        self.latest_ns = max(latest_ns, self.latest_ns or 0)

    def lagging_ns(self) -> int:
        """The time of the slowest lane that runs beside the foremost one; MAX_TIME when there is none."""
        if len(self.lanes) < 2:
            return MAX_TIME
        *others, (first, latest) = sorted(self.lanes.values(), key=lambda lane: lane[1])
        since = max(first, latest - MAX_LANE_LAG_NS)
        return min((other + 1 for _, other in others if other > since), default=MAX_TIME)

    def take(self, horizon_ns: int, origin: str, *, with_status: bool) -> Activity | None:
        """What lies before the horizon. With `with_status` also its exit, stack and heartbeat."""
        due = {table: self._take_rows(table, horizon_ns) for table in TABLES if getattr(self.held, table)}
        phases = [phase for phase in self.phases if phase.start_ns < horizon_ns]
        with_status = with_status and not self.held
        if not (phases or any(map(len, due.values())) or (with_status and self.changed)):
            return None
        self.phases = [phase for phase in self.phases if phase.start_ns >= horizon_ns]
        activity = Activity(info=self.info, origin=origin, phases=sorted(phases, key=_phase_order))
        for table, rows in due.items():
            setattr(activity, table, rows)
        if self.latest_ns is not None:
            activity.complete_ns = min(self.latest_ns, horizon_ns - 1)
        if with_status:
            activity.stack, activity.exit, activity.heartbeat_ns = self.stack, self.exit, self.heartbeat_ns
            activity.ended = self.ended
            self.exited |= self.exit is not None
            self.stack = self.exit = self.heartbeat_ns = None
            self.changed = self.ended = False
        return activity

    def _take_rows(self, table: str, horizon_ns: int) -> Rows:
        parts = getattr(self.held, table)
        rows = TABLES[table].join(parts)
        parts.clear()
        due = np.maximum(rows["start_ns"], rows["end_ns"]) < horizon_ns
        if not (count := np.count_nonzero(due)):
            parts.append(rows)
            return rows[:0]
        if count < len(rows):
            parts.append(rows.compress(~due))
            rows = rows.compress(due)
        starts = rows["start_ns"]
        if not np.count_nonzero(starts[1:] <= starts[:-1]):
            return rows
        return rows.take(np.lexsort((rows["end_ns"] != IN_FLIGHT, starts)))  # a launch before its end


def _phase_order(phase: Phase) -> tuple[int, bool]:
    return phase.start_ns, phase.end_ns is not None
