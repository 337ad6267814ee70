"""A job's status, and the sentence that explains it. Unknown is not healthy."""

import numpy as np

from stream_svc.analysis.detectors.beside_past import MIN_PAST_STEPS
from stream_svc.analysis.detectors.persistence import MIN_STEPS
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.report.ending import standstill
from stream_svc.model.findings import Finding
from stream_svc.model.report import Status
from stream_svc.model.summary import Totals

HOST_CLOCK_ADVICE = (
    "These times are of enqueueing, which shows stalls and slow hosts but not a slow card. "
    "Add --timing to `stream-svc exec` to record device durations."
)
_HELD_BACK = (
    "The host has launched work, but no device record has come. A raw capture holds back its last 2 MiB "
    "of them until profiling stops, so a short or stalled job can show none."
)
_BREAKS_OFF = (
    "No slow rank was found, but the capture breaks off in unfinished tasks: the job was still running, "
    "or had stalled. A raw capture cannot tell which; event lines or Flight Recorder dumps can."
)


def condition(view: JobView, findings: list[Finding], totals: Totals) -> tuple[Status, str]:
    if findings:
        more = f" There are {len(findings)} findings in all." if len(findings) > 1 else ""
        status: Status = "stalled" if any(finding.kind == "stall" for finding in findings) else "degraded"
        return status, findings[0].summary + more
    has_work = bool(view.members or totals.tasks or totals.collectives)
    if not has_work and totals.kernel_checks:
        if set(totals.kernel_checks) == {"clean"}:
            return "healthy", "The kernels and graphs that were checked are clean."
        return "insufficient_data", "Some kernels or graphs could not be checked in full."
    if totals.records.get("host") and not (totals.tasks or totals.collectives):
        return "insufficient_data", _HELD_BACK
    if not has_work and (view.logs or totals.records.get("log")):
        return "insufficient_data", "The logs show no timeout and no failed rank."
    if not has_work:
        return "no_data", "No tasks, collectives or steps have been read."
    shortfall = _shortfall(view) or standstill(view) or _breaks_off(view, totals)
    if shortfall:
        return "insufficient_data", shortfall
    return "healthy", f"No rank, stage or link holds the job back, in {len(view.members)} ranks."


def _breaks_off(view: JobView, totals: Totals) -> str | None:
    """Lost records leave as many ends as starts without their other half; a cut leaves only starts."""
    starts, ends = (totals.unmatched.get(side, 0) for side in ("start", "end"))
    return _BREAKS_OFF if not view.is_live and not ends and starts >= max(len(view.members) - 1, 1) else None


def _shortfall(view: JobView) -> str | None:
    if not view.members:
        return (
            "The data belongs to no known rank, so nothing can be compared. Name the ranks with --rank-map."
        )
    if len(view.members) == 1:
        return "There is data of one rank only, and nothing to compare it with."
    if view.uses_host_clock:
        return f"No stall or slow host was found. {HOST_CLOCK_ADVICE}"
    comparison = view.comparison
    if not comparison.has_kernels and not np.any(comparison.grid.calls > 0) and comparison.grid.own.size:
        return "There are steps, but no tasks or collectives, so a rank's work cannot be told from its waits."
    alone = np.bincount(comparison.peers.like + 1)[comparison.peers.like + 1] == 1
    with_past = alone & (np.isfinite(comparison.own).sum(axis=1) >= MIN_PAST_STEPS + MIN_STEPS)
    judged = int(np.count_nonzero((comparison.steps_compared >= MIN_STEPS) | with_past))
    if not judged:
        return f"Nothing stands out, but it takes {MIN_STEPS} steps of like ranks to tell."
    world_size = view.world_size or len(view.members)
    if 2 * judged < world_size:
        return f"Nothing stands out, but only {judged} of {world_size} ranks could be compared."
    return None
