"""The status of a job that has ended or stands still, and the sentence that explains it."""

from stream_svc.analysis import thresholds
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.endings.fates import Fate, fate_of, signal_name
from stream_svc.analysis.endings.stacks import stack_groups
from stream_svc.analysis.endings.standings import current_logs
from stream_svc.analysis.phrases import listed
from stream_svc.model.activity import Exit
from stream_svc.model.findings import CODE_KINDS, Finding
from stream_svc.model.report import Status


def ending(
    view: JobView, findings: list[Finding], *, all_senders_down: bool, patience_s: float
) -> tuple[Status, str] | None:
    """How the job has ended, if it has. Of finished files, only a failure is told so."""
    ended = _failure(view, findings) or (
        _live_end(view, findings, all_senders_down, patience_s) if view.is_live else None
    )
    others = [each for each in findings if each.kind != "crash"]
    if ended and ended[0] == "degraded":
        return "degraded", f"{ended[1]} {others[0].summary}"
    return (ended[0], f"{ended[1]} Before that: {others[0].summary}") if ended and others else ended


def _failure(view: JobView, findings: list[Finding]) -> tuple[Status, str] | None:
    if crash := next((each for each in findings if each.kind == "crash"), None):
        return "failed", crash.summary
    exits = _bad_exits(view)
    # A preemption is no failure of the job.
    failed = [rank for rank, end in exits.items() if not (end.signal and fate_of(end) == Fate.STOPPED)]
    if not failed:
        return None
    if any(each.kind == "stall" for each in findings):
        return "failed", "The job has failed."
    if all(fate_of(end) == Fate.STOPPED for end in exits.values()):
        return "failed", "The job was stopped from outside; no rank is to blame."
    return "failed", f"The job failed: rank {listed([str(rank) for rank in failed])} exited with an error."


def _bad_exits(view: JobView) -> dict[int, Exit]:
    progress = {rank: member.progress for rank, member in view.members.items()}
    exits = {log.rank: log.exit for log in current_logs(view.logs, progress) if log.exit}
    exits |= {rank: each.exit for rank, each in progress.items() if each.exit}
    return {rank: end for rank, end in sorted(exits.items()) if fate_of(end) != Fate.LEFT}


def _stopped_by(view: JobView) -> str | None:
    signals = (signal_name(end) for end in _bad_exits(view).values())
    return next((f"The job was stopped from outside by {name}, as on preemption." for name in signals), None)


def _live_end(
    view: JobView, findings: list[Finding], all_senders_down: bool, patience_s: float
) -> tuple[Status, str] | None:
    progress = [member.progress for member in view.members.values()]
    if progress and all(each.exit for each in progress):
        stopped = _stopped_by(view)
        return ("lost", stopped) if stopped else ("finished", "The job has finished.")
    has_heartbeats = any(each.heartbeat_ns for each in progress)
    if any(each.kind == "stall" for each in findings) and progress and not all_senders_down:
        # Without heartbeats, a job that hangs is as silent as one that has been killed.
        if not has_heartbeats:
            return None
        patience_s = max(patience_s, thresholds.KILLED_AFTER_S)
    if any(each.phase for each in progress) and not has_heartbeats:
        # Such a producer has nothing to say during a checkpoint either.
        patience_s = max(patience_s, thresholds.LONGEST_EXCUSE_S)
    if not all_senders_down and view.silent_s <= patience_s:
        return None
    if findings and not progress and all(each.kind in CODE_KINDS for each in findings):
        return "degraded", "The checks have ended, and the errors that they found are still in the code."
    if all(each.ended or each.exit for each in progress) and (progress or not findings):
        return "finished", "The recording has ended."
    return "lost", silence_sentence(view.silent_s)


def silence_sentence(silent_s: float) -> str:
    return f"Nothing has been heard of the job for {silent_s:.0f} s."


def standstill_s(view: JobView) -> float:
    """For how long a job may do no work, and still be healthy."""
    steps_s = thresholds.STANDSTILL_STEPS * (view.step_ns or 0) / 1e9
    return max(thresholds.STANDSTILL_S, steps_s, 2.5 * view.usual_pause_s)


def standstill(view: JobView) -> str | None:
    """Something is wrong, or may be, and no call shows who is to blame."""
    progress = [member.progress for member in view.members.values()]
    if stopped := _stopped_by(view):
        return f"No slow rank or stall was found. {stopped}"
    if all(each.exit for each in progress) or any(each.phase for each in progress):
        return None
    if not view.has_advanced and any(len(member.pending_table) for member in view.members.values()):
        return "Calls are in flight, and the job has not been seen to advance yet."
    idle_s = min(each.still_s for each in progress) if view.idle_s is None else view.idle_s
    if view.step_ns and idle_s > standstill_s(view):
        return (
            f"No work has been recorded for {idle_s:.0f} s, though the ranks are alive, and no call shows "
            f"who holds them up. {_odd_stack(view) or 'Look at their stacks (py-spy dump) and logs.'}"
        )
    beat_s = max(each.heartbeat_ns or 0 for each in progress) / 1e9
    is_dead = beat_s and not view.is_live and abs(view.now_s - beat_s) > thresholds.CLOCK_SKEW_S
    if is_dead and not any(each.exit for each in progress):
        return (
            "No slow rank or stall was found, but the heartbeats stop and no rank has exited: the job was "
            "killed, or still ran when the files were copied. Its log may show who failed; give that too."
        )
    return None


def _odd_stack(view: JobView) -> str | None:
    groups = stack_groups(member.progress for member in view.members.values())
    if len(groups) < 2 or groups[0]["count"] == groups[-1]["count"]:
        return None
    odd, most = groups[0], groups[-1]
    return (
        f"Rank {listed([str(rank) for rank in odd['ranks']])} stands at {odd['frames'][0]}, "
        f"and {most['count']} ranks at {most['frames'][0]}."
    )
