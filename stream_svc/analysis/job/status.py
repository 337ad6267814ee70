"""A job's status, and the sentence that explains it. Unknown is not healthy."""

import numpy as np

from stream_svc.analysis.detectors.persistence import MIN_STEPS
from stream_svc.analysis.detectors.suspects import MIN_PAST_STEPS
from stream_svc.analysis.view import JobView, listed
from stream_svc.model.findings import Finding
from stream_svc.model.report import Status
from stream_svc.model.summary import Totals

HOST_CLOCK_ADVICE = (
    "These times are of enqueueing, which shows stalls and slow hosts but not a slow card. "
    "Add --timing to `stream-svc exec` to record device durations."
)


def ending(
    view: JobView, findings: list[Finding], *, all_senders_down: bool, patience_s: float
) -> tuple[Status, str] | None:
    """How a live job has ended, if it has."""
    progress = [member.progress for member in view.members.values()]
    failed = [str(each.rank) for each in progress if each.exit and each.exit.code]
    if failed:
        return "failed", f"The job failed: rank {listed(failed)} exited with an error."
    if progress and all(each.exit for each in progress):
        return "finished", "The job has finished."
    stalled = any(finding.kind == "stall" for finding in findings)
    if not all_senders_down and (stalled or view.silent_s <= patience_s):
        return None
    if all(each.ended or each.exit for each in progress):
        return "finished", "The recording has ended."
    return "lost", f"Nothing has been heard of the job for {view.silent_s:.0f} s."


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
    if not has_work:
        return "no_data", "No tasks, collectives or steps have been read."
    shortfall = _shortfall(view)
    if shortfall:
        return "insufficient_data", shortfall
    return (
        "healthy",
        f"No rank, stage or link holds the job back, in {len(view.members)} ranks.",
    )


def uses_host_clock(view: JobView) -> bool:
    return any(
        member.info.clock == "host" and not member.progress.is_dump for member in view.members.values()
    )


def _shortfall(view: JobView) -> str | None:
    if not view.members:
        return (
            "The data belongs to no known rank, so nothing can be compared. Name the ranks with --rank-map."
        )
    if len(view.members) == 1:
        return "There is data of one rank only, and nothing to compare it with."
    if uses_host_clock(view):
        return f"No stall or slow host was found. {HOST_CLOCK_ADVICE}"
    comparison = view.comparison
    with_peers = np.isfinite(comparison.own_excess) | np.isfinite(comparison.device_excess)
    alone = np.bincount(comparison.peers.like + 1)[comparison.peers.like + 1] == 1
    with_past = alone & (np.isfinite(comparison.own).sum(axis=1) >= MIN_PAST_STEPS + MIN_STEPS)
    judged = int(np.count_nonzero((with_peers.sum(axis=1) >= MIN_STEPS) | with_past))
    if not judged:
        return f"Nothing stands out, but it takes {MIN_STEPS} steps of like ranks to tell."
    world_size = view.world_size or len(view.members)
    if 2 * judged < world_size:
        return f"Nothing stands out, but only {judged} of {world_size} ranks could be compared."
    return None
