"""Keeps impossible times out of a summary. The aggregator would refuse it whole, with all that is sound."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from stream_svc.analysis.validation import MAX_TIME_NS
from stream_svc.model.activity import UNTIMED, Activity
from stream_svc.model.columns import Ints, Mask
from stream_svc.model.read_stats import ReadStats

# A second short of the limit, so that no rounding carries a time past it.
_LAST_NS = MAX_TIME_NS - 10**9
_LOWEST_ENDS = {"collectives": UNTIMED, "step_marks": 0}


def screened(activity: Activity, stats: ReadStats) -> Activity:
    """Without the rows whose times lie before 1970 or after 2116, which are counted."""
    wanted = {"tasks": _in_range(*activity.task_times, 0)}
    for name, lowest in _LOWEST_ENDS.items():
        rows = getattr(activity, name)
        wanted[name] = _in_range(rows["start_ns"], rows["end_ns"], lowest)
    if len(totals := activity.step_totals):
        parts = [totals[name] for name in ("start_ns", "compute_ns", "exposed_ns", "free_ns")]
        wanted["step_totals"] = np.sum(parts, axis=0, dtype=float) < _LAST_NS
    for name, keep in wanted.items():
        if keep is not None and not keep.all():
            cause = "has times before 1970 or after 2116; it is damaged, or its clock is"
            stats.reject(activity.origin, "bad_time", cause, int((~keep).sum()))
            activity = replace(activity, **{name: getattr(activity, name).compress(keep)})
    if not 0 <= (activity.heartbeat_ns or 0) < _LAST_NS:
        activity = replace(activity, heartbeat_ns=None)
    if activity.exit and not 0 <= (activity.exit.time_ns or 0) < _LAST_NS:
        activity = replace(activity, exit=structs.replace(activity.exit, time_ns=None))
    if activity.stack and activity.stack.time_ns >= _LAST_NS:
        activity = replace(activity, stack=None)
    phases = [each for each in activity.phases if max(each.start_ns, each.end_ns or 0) < _LAST_NS]
    return activity if len(phases) == len(activity.phases) else replace(activity, phases=phases)


def _in_range(starts: Ints, ends: Ints, lowest_end: int) -> Mask | None:
    if not len(starts):
        return None
    keep: Mask = (starts >= 0) & (ends >= lowest_end) & (np.maximum(starts, ends) < _LAST_NS)
    return keep if np.count_nonzero(keep) < len(keep) else None
