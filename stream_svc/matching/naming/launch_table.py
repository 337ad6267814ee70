"""Host tasks that may yet run, and the search for the one that a device task is a run of.

Ids recur: at a wrap, when a stream is made anew, and at each replay of a graph. So a device task takes the
latest host task of its id that was launched before it started. The two clocks drift apart, which is made
up for by the shortest delay seen between a launch and its start.
"""

from typing import Annotated

import numpy as np

from stream_svc.matching.naming import roles
from stream_svc.matching.naming.host_tasks import LaunchedWork, member_key
from stream_svc.matching.naming.lookup import around
from stream_svc.model.arrays import MAX_TIME, MIN_TIME, find
from stream_svc.model.columns import Columns, Ints, Mask, Rows, Table
from stream_svc.model.state import Shape

# Host tasks kept. Graphs, which stay for good, have tens of thousands.
MAX_HOST_TASKS = 1 << 19
# Twice the drift that real captures show, which is about 100 ms an hour.
MAX_DRIFT = 60e-6
# How much later than its task a launch may seem: before any task has been named, and afterwards.
FIRST_TOLERANCE_NS = 250_000_000
TOLERANCE_NS = 20_000_000
# Noise between the two clocks once their drift is taken off.
_JITTER_NS = 20_000
# Streams run in order, so a host task is done with once its stream has run one launched this much later.
_RAN_MARGIN_NS = 20_000_000
_NEVER_RAN_MARGIN_NS = 1_000_000_000

_UNUSED, _NO_ROW = np.int32(-(1 << 30)), np.int32(1 << 30)
_NOT_RUN = MIN_TIME

_HOST_TASKS = Table(
    id="i8",
    stream="u2",
    ns="i8",
    serial="i8",
    name="i4",
    task_class="u1",
    role="u1",
    op="i8",
    batch="i4",
    ran_ns="i8",  # when its latest run ended, on the host's clock, or `_NOT_RUN`
    wraps="i4",  # of its stream on the device, at that run
)
_CONTEXT_NAMES = Table(key="i8", name="i4")


class LaunchTableState(Shape):
    rows: Annotated[Columns, _HOST_TASKS] = _HOST_TASKS.field()
    context_names: Annotated[Columns, _CONTEXT_NAMES] = _CONTEXT_NAMES.field()
    skew_ns: int = 0  # the device's clock less the host's, as far as launches show
    measured_ns: int | None = None  # when the skew was last measured


class LaunchTable:
    def __init__(self, anchor_ns: int, state: LaunchTableState) -> None:
        self._anchor_ns, self.state = anchor_ns, state

    @property
    def rows(self) -> Columns:
        return self.state.rows

    def add(self, launched: LaunchedWork) -> None:
        count = launched.tasks.size
        tasks = Columns(launched.tasks, ran_ns=np.full(count, _NOT_RUN), wraps=np.zeros(count, np.int32))
        self.state.rows = self.rows.plus(tasks).sorted_by("ns")
        if self.rows.size > MAX_HOST_TASKS:
            eager_first = np.argsort(self.rows["role"] & roles.LASTING, kind="stable")
            self.state.rows = self.rows.take(np.sort(eager_first[-MAX_HOST_TASKS:]))
        self.state.context_names = self.state.context_names.plus(launched.context_names).newest(
            MAX_HOST_TASKS
        )

    def keep_first_streams(self) -> None:
        """Where an id alone identifies a task, the first record of it says which stream it is on."""
        ids, task_streams = self.rows["id"], self.rows["stream"]
        if (ids[1:] <= ids[:-1]).any():
            first = around(ids, self.rows["ns"], ids, np.full(len(ids), MIN_TIME))[1]
            self.state.rows = self.rows.where(task_streams == task_streams[first])

    def reach_ns(self, start_ns: int) -> int:
        """What to add to a start near this time to get the latest launch that it can be a run of."""
        drift_ns, measured_ns = MAX_DRIFT * abs(start_ns - self._anchor_ns), self.state.measured_ns
        if measured_ns is None:
            return FIRST_TOLERANCE_NS + int(drift_ns)
        # A queue that never empties looks like drift, so the skew may be too high by some of that.
        doubt_ns = min(2 * drift_ns, FIRST_TOLERANCE_NS) + 2 * MAX_DRIFT * abs(start_ns - measured_ns)
        return TOLERANCE_NS + int(doubt_ns) - self.state.skew_ns

    def locate(self, ids: Ints, starts_ns: Ints, wraps: Rows) -> tuple[Ints, Mask]:
        """The row of each device task or -1, and whether that row has not run before."""
        before, after = self._around(ids, starts_ns)
        used_in = np.append(np.where(self.rows["ran_ns"] == _NOT_RUN, _UNUSED, self.rows["wraps"]), _NO_ROW)
        found, fresh = self._choose(before, after, starts_ns, wraps, used_in)
        claimed_in = np.empty_like(used_in)
        claimed_in[found] = wraps
        if ((claimed_in[found] != wraps) & fresh).any():
            # Tasks of several wraps claim one row, so each wrap must see what the earlier ones took.
            for wrap in np.unique(wraps):
                part = np.flatnonzero(wraps == wrap)
                chosen = self._choose(before[part], after[part], starts_ns[part], wraps[part], used_in)
                found[part], fresh[part] = chosen
                used_in[found[part][fresh[part]]] = wrap
        return found, fresh

    def launches_of(self, ids: Ints, times_ns: Ints) -> Ints:
        """The row of each task that was running at that time, or -1. It may have been located already."""
        before, after = self._around(ids, times_ns)
        is_over = self.rows.pick("ran_ns", before, 0) != _NOT_RUN
        return np.where(is_over & self._seem_early(after, times_ns), after, before)

    def _around(self, ids: Ints, times_ns: Ints) -> tuple[Ints, Ints]:
        return around(self.rows["id"], self.rows["ns"], ids, times_ns + (_JITTER_NS - self.state.skew_ns))

    def _seem_early(self, launches: Ints, starts_ns: Ints) -> Mask:
        """Whether drift can explain that these tasks started before those launches."""
        latest_ns = starts_ns + self.reach_ns(int(starts_ns[-1]))
        return self.rows.pick("ns", launches, MAX_TIME) <= latest_ns

    def _choose(
        self, before: Ints, after: Ints, starts_ns: Ints, wraps: Rows, used_in: Rows
    ) -> tuple[Ints, Mask]:
        """`used_in` has, for each row, the wrap of its stream in which it ran."""
        found, fresh = before.copy(), used_in[before] == _UNUSED
        if not fresh.all():
            rest = np.flatnonzero(~fresh)
            before, after = before[rest], after[rest]
            drifted = (used_in[after] == _UNUSED) & self._seem_early(after, starts_ns[rest])
            replayed = (used_in[before] == wraps[rest]) | (
                self.rows.pick("role", before, 0) & roles.LASTING > 0
            )
            found[rest] = np.where(drifted, after, np.where(replayed, before, -1))
            fresh[rest] = drifted
        return found, fresh

    def sub_task_names(self, found: Ints, contexts: Ints, names: Rows) -> Rows:
        """`names`, but for contexts that an operator of their own has."""
        named = self.state.context_names
        if not named.size:
            return names
        owned = find(named["key"], member_key(self.rows.pick("serial", found, -1), contexts))
        return np.where(owned >= 0, named["name"][owned], names)

    def note_runs(self, runs: Columns) -> None:
        """Device tasks that were given out, with the `row` of each, and let go of what cannot run again."""
        runs = runs.only("row", "fresh", "start", "end", "context", "wraps").where(runs["row"] >= 0)
        if not runs.size:
            return
        rows, found = self.rows, runs["row"]
        launched_ns = rows["ns"].take(found)
        first_runs = runs["fresh"] & (rows["role"].take(found) & roles.LASTING == 0)
        self._measure_skew((runs["start"] - launched_ns).compress(first_runs), int(runs["end"][-1]))
        whole = runs.only("row", "end", "wraps").where(runs["context"] < 0)
        rows["ran_ns"][whole["row"]] = whole["end"] - self.state.skew_ns
        rows["wraps"][whole["row"]] = whole["wraps"]

        moved_to_ns = np.full(int(rows["stream"].max()) + 1, MIN_TIME)
        moved_to_ns[rows["stream"].take(found).astype(np.intp)] = launched_ns
        moved_to_ns = moved_to_ns.take(rows["stream"])
        may_run = (rows["ran_ns"] == _NOT_RUN) & (rows["ns"] + _NEVER_RAN_MARGIN_NS >= moved_to_ns)
        may_run |= (rows["ran_ns"] != _NOT_RUN) & (rows["ran_ns"] + _RAN_MARGIN_NS >= moved_to_ns)
        self.state.rows = rows.where(may_run | (rows["role"] & roles.LASTING > 0))

    def _measure_skew(self, delays_ns: Ints, now_ns: int) -> None:
        if len(delays_ns):
            state = self.state
            since_ns = self._anchor_ns if state.measured_ns is None else state.measured_ns
            state.skew_ns = min(int(delays_ns.min()), state.skew_ns + int(MAX_DRIFT * abs(now_ns - since_ns)))
            state.measured_ns = now_ns
