"""Tells, where no `attempt` says so, that a rank's data is of another run than what came before.

A run that follows is a restart. One that goes on at the same time is another job of the same name.
"""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from stream_svc.analysis.node.rank import RankTracker
from stream_svc.model.activity import IN_FLIGHT, Activity
from stream_svc.model.columns import Ints, Rows, run_starts
from stream_svc.model.job import RankInfo
from stream_svc.model.ops import IS_POINT_TO_POINT

# No process starts faster.
SHORTEST_RESTART_NS = 10**9
# A run's first recorded call has at most this number, unless it resumes its count from a checkpoint.
FIRST_SEQS = 8
# A count that falls back further is a restart only after such a pause, in which two jobs seldom both rest.
RESUMED_AFTER_NS = 20 * 10**9

_TIMED = ("tasks", "collectives", "step_marks")


def rerun_start_ns(tracker: RankTracker, activity: Activity) -> int | None:
    """The time from which the activity is of a new run."""
    progress, info = tracker.progress, activity.info
    # A capture's `attempt` is its process's id, which a container that starts again gives out again.
    may_be_reused = activity.is_whole_origin and info.attempt == tracker.info.attempt
    if (
        (info.attempt is not None and not may_be_reused)
        or activity.is_dump
        or not (progress.progress_ns or len(activity.collectives))
    ):
        return None
    first_ns = first_start_ns(activity) if progress.progress_ns else None
    if first_ns is not None and first_ns > (progress.progress_ns or 0):
        has_exited = progress.exit is not None and first_ns > (progress.exit.time_ns or 0)
        known, size = tracker.info.world_size, info.world_size
        # A capture learns its job's size from ever larger groups, so only a smaller one is news.
        is_resized = known and size and (size < known or (size > known and not activity.is_whole_origin))
        if has_exited or is_resized:
            return 0
    if fall := _first_fall(tracker, activity.collectives):
        seq, since_ns, start_ns = fall
        pause_ns = SHORTEST_RESTART_NS if seq <= FIRST_SEQS else RESUMED_AFTER_NS
        if start_ns - since_ns >= pause_ns:
            return _run_start_ns(activity, since_ns, start_ns)
    return None


def is_of_rival(tracker: RankTracker, activity: Activity, captures: Container[str]) -> bool:
    """Whether another process has the same rank at the same time. `captures` is the origins that are raw."""
    info, first_ns = activity.info, first_start_ns(activity)
    if first_ns is None or activity.is_dump:
        return False
    progress, calls = tracker.progress, activity.collectives
    overlaps = (progress.started_ns or first_ns) < first_ns < (progress.progress_ns or 0)
    if tracker.restarts_with(info):
        former = next((each for each in tracker.endings if each.info.attempt == info.attempt), None)
        positions, calls = dict(former.positions) if former else {}, _numbered(calls)
        counts_on = len(calls) and calls["seq"][0] > positions.get(int(calls["group"][0]), calls["seq"][0])
        return (
            former is not None
            and first_ns > (former.progress.progress_ns or 0)
            and bool(overlaps or counts_on)
        )
    # Inputs of different kinds may number the same card in different ways.
    alike = (each for each in tracker.open_origins if (each in captures) == (activity.origin in captures))
    if (
        overlaps
        and not activity.ended
        and set(alike) - {activity.origin}
        and runs_elsewhere(tracker.info, info)
    ):
        return True
    return (
        info.attempt is None
        and _first_fall(tracker, calls.compress(calls["end_ns"] != IN_FLIGHT)) is not None
    )


def runs_elsewhere(first: RankInfo, second: RankInfo) -> bool:
    """Whether the two cannot describe one process. A host has a short name and a long one."""
    hosts = [info.node and info.node.partition(".")[0] for info in (first, second)]
    pairs = (hosts, (first.device, second.device), (first.world_size, second.world_size))
    return any(one is not None and other is not None and one != other for one, other in pairs)


def first_start_ns(activity: Activity) -> int | None:
    starts = (activity.task_times[0], activity.collectives["start_ns"], activity.step_marks["start_ns"])
    return min((int(each.min()) for each in starts if len(each)), default=None)


def _numbered(calls: Rows) -> Rows:
    return calls.compress((calls["seq"] >= 0) & ~IS_POINT_TO_POINT.take(calls["op"]))


def _first_fall(tracker: RankTracker, calls: Rows) -> tuple[int, int, int] | None:
    """A call with a lower number than one that was over before it began: that number, and both times."""
    calls, falls = _numbered(calls), []
    if not len(calls) or _count_up(tracker, calls):
        return None
    for group in sorted(set(calls["group"].tolist())):
        own = calls["group"] == group
        seqs = np.append(tracker.in_flight.position(group), calls["seq"][own])
        starts = calls["start_ns"][own]
        ends = np.append(tracker.progress.last_call_ns or 0, np.maximum(starts, calls["end_ns"][own]))
        for at in np.flatnonzero((seqs[1:] < seqs[:-1]) & (starts > ends[:-1]))[:1]:
            falls.append((int(seqs[at + 1]), int(ends[at]), int(starts[at])))
    return min(falls, key=lambda fall: fall[2], default=None)


def _count_up(tracker: RankTracker, calls: Rows) -> bool:
    """Whether no number falls in any group. That is usual, and can be seen in one pass."""
    order = calls["group"].argsort(kind="stable")
    groups, seqs = calls["group"].take(order), calls["seq"].take(order)
    firsts = run_starts(groups)
    before = np.empty_like(seqs)
    before[1:] = seqs[:-1]
    before[firsts] = [tracker.in_flight.position(group) for group in groups.take(firsts).tolist()]
    return not np.count_nonzero(seqs < before)


def _run_start_ns(activity: Activity, since_ns: int, until_ns: int) -> int:
    """Between the two calls: its declared start-up, or else the end of the longest pause."""
    starts: Ints = np.sort(np.concatenate([getattr(activity, name)["start_ns"] for name in _TIMED]))
    starts = starts[(starts > since_ns) & (starts <= until_ns)]
    startups = [phase.start_ns for phase in activity.phases if phase.name == "startup"]
    if startup_ns := max((each for each in startups if since_ns < each <= until_ns), default=None):
        return startup_ns
    return int(starts[np.diff(starts, prepend=since_ns).argmax()])


def split(activity: Activity, time_ns: int) -> tuple[Activity, Activity]:
    """What began before the time, and the rest."""
    before = Activity(
        info=activity.info,
        origin=activity.origin,
        strings=activity.strings,
        kernel_names=activity.kernel_names,
    )
    after = replace(activity)
    for name in _TIMED:
        rows = getattr(activity, name)
        setattr(before, name, rows.compress(rows["start_ns"] < time_ns))
        setattr(after, name, rows.compress(rows["start_ns"] >= time_ns))
    before.phases = [phase for phase in activity.phases if phase.start_ns < time_ns]
    after.phases = [phase for phase in activity.phases if phase.start_ns >= time_ns]
    if activity.exit and (activity.exit.time_ns or time_ns) < time_ns:
        before.exit, after.exit = activity.exit, None
    return before, after
