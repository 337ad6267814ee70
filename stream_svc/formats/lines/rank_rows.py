"""The rows of one attempt of one rank, held until no earlier row can come."""

import msgspec
import numpy as np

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
from stream_svc.model.columns import Rows
from stream_svc.model.job import Group, RankInfo

NEVER = (1 << 63) - 1  # later than any time
TABLES = {"tasks": TASKS, "collectives": COLLECTIVES, "step_marks": STEP_MARKS}

# A lane this far behind the rank's latest row has dried up, and is not waited for.
MAX_LANE_LAG_NS = 90 * 10**9
# A rank's kinds may lie in a file each; rotation leaves older lanes behind.
MAX_LANES = 8


class Track(msgspec.Struct, kw_only=True):
    info: RankInfo
    family: str = ""  # the name of the file that began it, without digits
    declared: bool = False  # by a line that describes the rank
    order: int = NEVER  # among a rank's attempts: when its first row came
    news: bool = True  # there is something to report besides rows
    held: dict[str, list[np.ndarray]] = {}  # by table
    # Rows come in time order only within a lane, such as a file. For each: its first and latest time.
    lanes: dict[str, tuple[int, int]] = {}
    heard_ns: int = 0  # when its last rows were written, on the reader's clock
    latest_ns: int | None = None
    used_groups: set[int] = set()
    new_groups: dict[int, Group] = {}
    phases: list[Phase] = []
    stack: Stack | None = None
    exit: Exit | None = None
    heartbeat_ns: int | None = None
    exited: bool = False
    ended: bool = False

    def describe(self, info: RankInfo) -> None:
        self.info = self.info.updated(info)
        self.news = True

    def hold(self, table: str, rows: Rows, lane: str, first_ns: int, latest_ns: int) -> None:
        self.held.setdefault(table, []).append(rows)
        if latest_ns < 0:  # only calls in flight, which show no progress
            return
        before = self.lanes.pop(lane, (first_ns, latest_ns))
        self.lanes[lane] = (min(first_ns, before[0]), max(latest_ns, before[1]))
        self.latest_ns = max(latest_ns, self.latest_ns or 0)
        if len(self.lanes) > MAX_LANES:
            del self.lanes[next(iter(self.lanes))]

    def lagging_ns(self) -> int:
        """The time of the slowest lane that runs beside the foremost one; NEVER when there is none."""
        if len(self.lanes) < 2:
            return NEVER
        *others, (first, latest) = sorted(self.lanes.values(), key=lambda lane: lane[1])
        since = max(first, latest - MAX_LANE_LAG_NS)
        return min((other + 1 for _, other in others if other > since), default=NEVER)

    def take(self, horizon_ns: int, origin: str, *, last_words: bool) -> Activity | None:
        """What lies before the horizon. With `last_words` also its exit, stack and heartbeat."""
        due = {table: self._take_rows(table, horizon_ns) for table in list(self.held)}
        phases = [phase for phase in self.phases if phase.start_ns < horizon_ns]
        last_words = last_words and not self.held
        if not (phases or any(map(len, due.values())) or (last_words and self.news)):
            return None
        self.phases = [phase for phase in self.phases if phase.start_ns >= horizon_ns]
        activity = Activity(info=self.info, origin=origin, phases=sorted(phases, key=_phase_order))
        for table, rows in due.items():
            setattr(activity, table, rows)
        if self.latest_ns is not None:
            activity.complete_ns = min(self.latest_ns, horizon_ns - 1)
        if last_words:
            activity.stack, activity.exit, activity.heartbeat_ns = self.stack, self.exit, self.heartbeat_ns
            activity.ended = self.ended
            self.exited |= self.exit is not None
            self.stack = self.exit = self.heartbeat_ns = None
            self.news = self.ended = False
        return activity

    def _take_rows(self, table: str, horizon_ns: int) -> Rows:
        rows = TABLES[table].join(self.held.pop(table))
        due = np.maximum(rows["start_ns"], rows["end_ns"]) < horizon_ns
        if not due.all():
            self.held[table] = [rows.compress(~due)]
            rows = rows.compress(due)
        starts = rows["start_ns"]
        if (starts[1:] > starts[:-1]).all():
            return rows
        return rows.take(np.lexsort((rows["end_ns"] != IN_FLIGHT, starts)))  # a launch before its end


def _phase_order(phase: Phase) -> tuple[int, bool]:
    return phase.start_ns, phase.end_ns is not None
