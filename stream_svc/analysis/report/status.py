"""A job's status, and the sentence that explains it. Unknown is not healthy."""

from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.report.ending import standstill
from stream_svc.model.findings import Finding
from stream_svc.model.report import BlindSpot, Status
from stream_svc.model.summary import Totals

_HELD_BACK = (
    "The host has launched work, but no device record has come. A raw capture holds back its last 2 MiB "
    "of them until profiling stops, so a short or stalled job can show none."
)
_BREAKS_OFF = (
    "No slow rank was found, but the capture breaks off in unfinished tasks: the job was still running, "
    "or had stalled. A raw capture cannot tell which; event lines or Flight Recorder dumps can."
)


def condition(
    view: JobView, findings: list[Finding], totals: Totals, blind: list[BlindSpot]
) -> tuple[Status, str]:
    """`blind` is what could hide a slow rank."""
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
    hidden = (
        blind
        and f"Nothing was found, but a slow rank could have been missed. {blind[0].what} {blind[0].remedy}"
    )
    shortfall = hidden or standstill(view) or _breaks_off(view, totals)
    if shortfall:
        return "insufficient_data", shortfall
    return "healthy", f"No rank, stage or link holds the job back, in {len(view.members)} ranks."


def _breaks_off(view: JobView, totals: Totals) -> str | None:
    """Lost records leave as many ends as starts without their other half; a cut leaves only starts."""
    starts, ends = (totals.unmatched.get(side, 0) for side in ("start", "end"))
    return _BREAKS_OFF if not view.is_live and not ends and starts >= max(len(view.members) - 1, 1) else None
