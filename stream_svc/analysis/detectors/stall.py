"""`stall`: the job has stopped in a collective, and who it is waiting for."""

from collections import Counter
from typing import Any

from stream_svc.analysis.detectors.view import JobView, listed, where
from stream_svc.analysis.detectors.wait_graph import Blockage, PendingCall, find_blockage
from stream_svc.analysis.job.members import Member
from stream_svc.model.findings import Cause, Finding, timestamp
from stream_svc.model.ops import OP_BY_NUMBER

MIN_STALL_S = 7.0
STALL_STEPS = 4
# Progress reaches us once a window at best, and from some sources far less often.
STALL_PAUSES = 1.3
# Start-up and declared phases take minutes. HCCL itself gives up after half an hour.
LONGEST_EXCUSE_S = 1800.0
# Ranks with heartbeats that all fall silent for this long were killed, and do not hang.
KILLED_AFTER_S = 20.0
# A job with no steps is past its start-up after this many calls in a group.
CALLS_OF_START_UP = 32
MAX_CULPRITS = 256

_ACTIONS = {
    "host": "Look at the rank's stack (py-spy dump) and its log: its host has not launched the call.",
    "device": "Look at the card and its log: the call was launched, and the device has not got through it.",
    "unreachable": "Check whether the node is up: nothing is heard from it, and its peers are blocked on it.",
    "unknown": "Look at the rank's stack (py-spy dump), its log and its card.",
}


def detect(view: JobView, _found: list[Finding]) -> list[Finding]:
    if any(member.progress.exit and member.progress.exit.code for member in view.members.values()):
        return []
    # A late sidecar proves nothing, so it can neither begin a stall nor change one.
    before = view.previous.get("stall/job")
    if before and view.late_senders - view.silent_senders and (view.idle_s or 0) >= MIN_STALL_S:
        return [before]
    heard = {
        rank: member
        for rank, member in view.members.items()
        if not (member.progress.exit or (view.is_live and member.sender in view.late_senders))
    }
    blocked = [member for member in heard.values() if len(member.pending_table) and len(member.pending())]
    if not blocked:
        return []
    is_dump = all(member.progress.is_dump for member in blocked)
    has_heartbeats = any(member.progress.heartbeat_ns for member in blocked)
    idle_s = _idle_s(view, blocked)
    if not is_dump and not _has_stood_still(view, blocked, idle_s, has_heartbeats):
        return []
    blockage = find_blockage(heard, view.groups)
    culprits, cause = _culprits(view, heard, blockage)
    if not culprits and any(
        view.members[rank].progress.exit for rank in blockage.absent & view.members.keys()
    ):
        return []
    if blockage.behind and not blockage.first_waiters and not has_heartbeats:
        # Nobody waits for it: the record of its call's end may just be missing.
        return []
    is_alive = is_dump or has_heartbeats or any(member.progress.stack for member in blocked)
    if not is_alive and _looks_cut_off(view, heard, culprits):
        return []
    everyone_waits = len(blockage.heads.keys() | set(culprits)) >= len(heard)
    sure = is_alive or view.is_live or everyone_waits
    # Of many ranks that were never recorded, most are probably in the call too.
    sure = sure and sum(rank not in view.members for rank in culprits) <= max(len(view.members) // 2, 1)
    return [_finding(view, blockage, culprits, cause, idle_s, sure)]


def _has_stood_still(view: JobView, blocked: list[Member], idle_s: float, has_heartbeats: bool) -> bool:
    threshold_s = max(MIN_STALL_S, STALL_STEPS * (view.step_ns or 0) / 1e9)
    if has_heartbeats and (
        max(map(stuck_s, blocked)) < threshold_s / 2 or view.silent_s > _killed_after_s(view)
    ):
        return False
    if view.is_live:
        threshold_s = max(threshold_s, STALL_PAUSES * view.usual_pause_s)
    # Finished files with no heartbeats cannot tell how long, only who.
    if (view.is_live or has_heartbeats) and idle_s < threshold_s:
        return False
    return idle_s >= LONGEST_EXCUSE_S or not _is_excused(view)


def _killed_after_s(view: JobView) -> float:
    return max(KILLED_AFTER_S, 3 * view.usual_pause_s)


def _looks_cut_off(view: JobView, heard: dict[int, Member], culprits: list[int]) -> bool:
    """A job that is killed, or copied while it runs, also leaves calls open, with most ranks yet to come."""
    if not culprits:
        return not view.is_live
    recorded = [heard[rank] for rank in culprits if rank in heard]
    nodes = {member.info.node for member in recorded}
    is_one_node = len(nodes) == 1 and sum(each.info.node in nodes for each in heard.values()) == len(recorded)
    return 2 * len(recorded) > len(heard) and not is_one_node


def stuck_s(member: Member) -> float:
    """How long the rank's own clock proves that it has stood still."""
    progress = member.progress
    alive_ns = max(progress.heartbeat_ns or 0, progress.stack.time_ns if progress.stack else 0)
    return max(alive_ns - (progress.progress_ns or alive_ns), 0) / 1e9


def _idle_s(view: JobView, blocked: list[Member]) -> float:
    if view.idle_s is None:
        return max(map(stuck_s, blocked))
    # Summaries come late, so the ranks' own heartbeats can prove more than our clock has seen.
    return max(view.idle_s, min(stuck_s(member) for member in view.members.values()))


def _is_excused(view: JobView) -> bool:
    if any(member.progress.phase for member in view.members.values()):
        return True
    return not view.steps_seen and not any(
        seq >= CALLS_OF_START_UP for member in view.members.values() for seq in member.positions().values()
    )


def _culprits(view: JobView, heard: dict[int, Member], blockage: Blockage) -> tuple[list[int], Cause]:
    absent = blockage.absent & heard.keys()
    if absent or blockage.behind or blockage.deadlocked:
        culprits = sorted(absent | blockage.behind | blockage.deadlocked)
        if not absent:
            return culprits, "device" if blockage.behind else "host"
        if _nodes_fell_silent(view, heard, absent):
            return culprits, "unreachable"
        on_the_host = all(heard[rank].progress.is_dump or heard[rank].progress.stack for rank in absent)
        return culprits, "host" if on_the_host and not blockage.behind else "unknown"
    senders = {
        view.members[rank].sender for rank in blockage.absent if rank in view.members
    } & view.late_senders
    if senders:
        return [rank for rank, member in view.members.items() if member.sender in senders], "unreachable"
    return sorted(blockage.absent - view.members.keys()), "unreachable"


def _nodes_fell_silent(view: JobView, heard: dict[int, Member], absent: set[int]) -> bool:
    """On a shared file system, a dead node shows as ranks whose heartbeats stop while the others' go on."""
    nodes = {heard[rank].info.node for rank in absent}
    on_them = [member for member in heard.values() if member.info.node in nodes]
    longest_s = max(stuck_s(member) for member in heard.values())
    return len(on_them) < len(heard) and all(
        m.progress.heartbeat_ns and stuck_s(m) < longest_s / 2 for m in on_them
    )


def _finding(
    view: JobView, blockage: Blockage, ranks: list[int], cause: Cause, idle_s: float, sure: bool
) -> Finding:
    call = _stuck_call(blockage, ranks)
    group = view.groups[call.group].label if call.group in view.groups else str(call.group)
    op = OP_BY_NUMBER[call.op].label
    culprits = [view.culprit(rank) for rank in ranks[:MAX_CULPRITS]]
    who = listed([where(culprit) for culprit in culprits], 3)
    evidence: dict[str, Any] = {
        "op": op,
        "seq": call.seq if call.seq >= 0 else None,
        "waiting_ranks": len(blockage.heads.keys() - set(ranks)),
        "not_arrived": sorted(blockage.absent & set(ranks))[:MAX_CULPRITS],
        "furthest_behind": sorted(blockage.behind)[:MAX_CULPRITS],
        "stacks": {
            str(rank): list(stack.frames[:16])
            for rank in ranks[:8]
            if rank in view.members and (stack := view.members[rank].progress.stack)
        },
    }
    if idle_s:
        evidence["stalled_seconds"] = round(idle_s, 1)
    role = view.groups[call.group].role if call.group in view.groups else None
    kind_of_group = f"{role} group" if role else "group"
    no_culprit = (
        "Every member has entered the call: check the network, and that all ranks make the same calls."
    )
    return Finding(
        id="stall/job",
        kind="stall",
        subject=str(ranks[0]) if len(ranks) == 1 else group,
        group=group,
        culprits=culprits,
        cause=cause if culprits else "unknown",
        confidence="high" if sure else "low",
        since=timestamp(call.start_ns),
        lost_ratio=1.0,
        summary=f"The job has stopped in {op} of {kind_of_group} {group}"
        + (f", waiting for {who}." if culprits else "."),
        action=_ACTIONS[cause] if culprits else no_culprit,
        evidence=evidence,
    )


def _stuck_call(blockage: Blockage, ranks: list[int]) -> PendingCall:
    """The call in which most of those who wait directly for a culprit stand."""
    heads = blockage.heads
    waiters = [blockage.first_waiters[rank] for rank in ranks if rank in blockage.first_waiters]
    nearest = [heads[rank] for rank in waiters or [rank for rank in ranks if rank in heads] or heads]
    commonest, _ = Counter(call[:2] for call in nearest).most_common(1)[0]
    return next(call for call in nearest if call[:2] == commonest)
