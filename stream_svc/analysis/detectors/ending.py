"""`stall` and `crash`: the job has stopped, and who stopped it. `analysis/endings` has the reasoning."""

from functools import partial

import numpy as np
from msgspec.structs import replace

from stream_svc.analysis import thresholds
from stream_svc.analysis.calls.transfer_history import size_steps
from stream_svc.analysis.detectors.tracker import FindingTracker
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.endings.conclusion import Watch, conclude
from stream_svc.analysis.endings.fates import Fate, fate_of
from stream_svc.analysis.endings.standings import OpenCall, stopped_job
from stream_svc.analysis.job.members import Member, last_states
from stream_svc.analysis.job.past_attempts import PastAttempts
from stream_svc.model.findings import Finding, timestamp

KINDS = ("stall", "crash")
_SOUND = (Fate.NO_EXIT, Fate.LEFT)


def detect(view: JobView, _found: list[Finding]) -> list[Finding]:
    members, long_s = view.members.values(), _long_s(view.step_ns)
    ended = [each for each in members if fate_of(each.progress.exit) not in _SOUND]
    watch = None
    if view.is_live:
        long_s = max(long_s, thresholds.STALL_PAUSES * view.usual_pause_s)
        watch = _watch(view, ended, long_s)
    may_wait = watch is None or watch.idle_s >= long_s or any(each.progress.is_dump for each in members)
    if not (ended or view.logs or (may_wait and any(len(each.pending_table) for each in members))):
        return []
    # A late sidecar proves nothing, so it can neither begin a stall nor change one.
    before = [each for each in view.previous.values() if each.kind in KINDS]
    is_unheard = bool(members) and all(each.sender in view.late_senders for each in members)
    is_still = watch is not None and not watch.working and watch.idle_s >= long_s
    if before and is_still and (is_unheard or view.late_senders - view.silent_senders):
        return before
    job = stopped_job(last_states(members), view.logs, view.groups, view.world_size, long_s)
    if not job.ranks:
        return []
    if watch and not is_unheard:
        late = (each for each in members if each.sender in view.late_senders and not each.progress.exit)
        job.unreachable = {each.rank: each.sender for each in late}
    job.is_usual = partial(_is_usual, view)
    is_cut = view.is_live and is_unheard
    finding = conclude(job, None if is_cut else watch, has_steps=view.steps_seen > 0, was_cut=is_cut)
    is_new = view.is_live and view.watched_s < max(thresholds.TIME_TO_REPORT_S, 2 * view.usual_pause_s)
    if finding and is_new and any(each.rank not in job.ranks for each in finding.culprits):
        summary = f"{finding.summary} The job is new here, and some of its ranks may have yet to report."
        finding = replace(finding, confidence="low", summary=summary)
    # Only progress ends a stall; the job's death does not.
    return [finding] if finding else [each for each in before if each.kind == "stall" and is_still]


def moments_s(view: JobView, past: PastAttempts) -> list[float]:
    """When what is found of a live job may change, if no more is heard. The present means at any time."""
    members = view.members.values()
    stopped = (len(each.pending_table) or fate_of(each.progress.exit) not in _SOUND for each in members)
    if not (view.logs or past.has_changed or any(stopped)):
        return []
    patience_s = max(
        _long_s(view.step_ns),
        max(thresholds.TIME_TO_REPORT_S, thresholds.KILLED_AFTER_S),
        max(thresholds.STALL_PAUSES, thresholds.WINDOWS_FOR_LAST_STATES, 2) * view.usual_pause_s,
        *(each.progress.still_s for each in members),
    )
    quiet_s = min(view.silent_s, view.idle_s or 0, *(view.now_s - each.heard_s for each in members))
    if quiet_s <= patience_s:
        return [view.now_s]
    return [*{each.advanced_s + thresholds.LONGEST_EXCUSE_S for each in members}]


def _is_usual(view: JobView, call: OpenCall) -> bool:
    kinds = view.transfers
    alike = (kinds.op == call.op) & (kinds.size_step == size_steps(np.array([call.bytes]))[0])
    return call.group in view.lanes["group"][kinds.lane[alike]].tolist()


def _long_s(step_ns: float | None) -> float:
    return max(thresholds.MIN_STALL_S, thresholds.STALL_STEPS * (step_ns or 0) / 1e9)


def _watch(view: JobView, ended: list[Member], long_s: float) -> Watch:
    members = view.members.values()
    idle_s = {each.rank: max(view.now_s - each.advanced_s, each.progress.still_s) for each in members}
    stuck_s = [seconds for seconds in idle_s.values() if seconds >= long_s]
    all_exited = len(members) >= (view.world_size or 0) and all(each.progress.exit for each in members)
    first_exit_s = min((each.heard_s for each in ended), default=0)
    exits_are_in = all_exited or view.now_s - first_exit_s >= view.usual_pause_s
    # Ranks fall still one after another, so only those that advanced well after the others work on.
    since_s = min(max(stuck_s, default=0) - long_s / 2, long_s)
    working = {rank for rank, seconds in idle_s.items() if seconds < since_s}
    if stuck_s and working and 2 * len(stuck_s) >= len(idle_s):
        return Watch(idle_s=min(stuck_s), working=working, exits_are_in=exits_are_in)
    return Watch(idle_s=min(idle_s.values(), default=0), exits_are_in=exits_are_in)


def explain_past(view: JobView, past: PastAttempts, tracker: FindingTracker) -> None:
    """Reports how earlier attempts ended, unless that was found while they lasted."""
    if any(each.kind in KINDS for each in tracker.open.values()):
        return  # it has the same id, and would be closed in their place
    wait_s = thresholds.WINDOWS_FOR_LAST_STATES * view.usual_pause_s if view.is_live else 0
    for attempt in past.take_changed(view.now_s - wait_s):
        states = attempt.states.values()
        size = next((state.info.world_size for state in states if state.info.world_size), None)
        job = stopped_job(states, (), view.groups, size, _long_s(view.step_ns))
        finding = conclude(job, None, has_steps=view.steps_seen > 0, was_cut=True)
        first, last = (timestamp(time_ns) or "" for time_ns in (attempt.first_ns, attempt.last_ns))
        is_known = any(each.kind in KINDS and first <= (each.since or "") <= last for each in tracker.cleared)
        if finding and last and not is_known:
            summary = finding.summary.replace("The job has", "An earlier attempt", 1)
            now_ns = view.now_s * 1e9 if view.is_live else attempt.last_ns
            tracker.update([replace(finding, until=last, summary=summary)], now_ns, kinds=())
