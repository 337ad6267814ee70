"""Puts the explanation of a stall into a finding."""

from collections import Counter
from typing import Any

from stream_svc.analysis.endings.fates import Fate, how_it_ended, tells_of_set_up
from stream_svc.analysis.endings.roots import Explanation, Proof
from stream_svc.analysis.endings.stacks import MAX_FRAMES, MAX_LISTED_RANKS, stack_groups
from stream_svc.analysis.endings.standings import OpenCall, StoppedJob
from stream_svc.analysis.phrases import listed, where
from stream_svc.model.findings import Cause, Finding, timestamp
from stream_svc.model.ops import OP_BY_NUMBER, Op

MAX_CULPRITS = 256
MAX_SIDES = 8

_ACTIONS = {
    "host": "Look at the rank's stack (py-spy dump) and its log: its host has not launched the call.",
    "device": "Look at the card and its log: the call was launched, and the device has not got through it.",
    "unreachable": "Check whether the node is up: nothing is heard from it, and its peers are blocked on it.",
    "unknown": "Look at the rank's stack (py-spy dump), its log and its card.",
    "exited": "Find why the rank left its loop early; most often its share of the data is shorter.",
    "mismatch": "Compare the sides' stacks: a branch or a shape depends on the rank or on its data.",
    "deadlock": "Check the order of the calls on these ranks, and the links between them.",
}
_ALL_ENTERED = "Every member has entered the call: check the network, and that all ranks make the same calls."
MORE_EVIDENCE = (
    "Give the logs of every node, or Flight Recorder dumps (TORCH_NCCL_DUMP_ON_TIMEOUT=1 and "
    "TORCH_NCCL_TRACE_BUFFER_SIZE=2000), which show where each rank stood."
)


def stall_finding(job: StoppedJob, explanation: Explanation, stalled_s: float, *, is_sure: bool) -> Finding:
    graph, roots, ranks = explanation.graph, explanation.roots, explanation.ranks
    unknown = [rank for rank in ranks if rank not in job.ranks or not job.ranks[rank].is_recorded]
    only_logs = job.has_only_logs
    is_by_silence = roots and roots[0].proof <= Proof.UNLOGGED and not _errors_name_them(explanation)
    if only_logs and is_by_silence and (job.has_abridged_logs or len(ranks) >= max(len(graph.wait_of), 2)):
        ranks = []  # most of the job is missing from the logs, and probably waited too
    # Of many ranks that were never recorded, most are probably in the call too.
    is_sure &= explanation.is_sure and sum(r not in job.ranks for r in unknown) <= max(len(job.ranks) // 2, 1)
    cause: Cause = roots[0].cause if roots and (ranks or roots[0].sides) else "unknown"
    call = _stuck_call(job, explanation)
    group = job.groups.get(call.group) if call else None
    label = group.label if group else str(call.group) if call and call.group else None
    timed_out = job.having(Fate.TIMED_OUT)
    evidence: dict[str, Any] = {
        "op": _op(call),
        "seq": call.seq if call and call.seq >= 0 else None,
        "waiting_ranks": len(graph.wait_of.keys() - set(ranks)),
        "timed_out_ranks": len(timed_out),
        "not_arrived": [rank for rank in ranks if rank not in graph.wait_of][:MAX_CULPRITS],
        "furthest_behind": sorted(r for root in roots if root.cause == "device" for r in root.ranks)[
            :MAX_CULPRITS
        ],
        "stacks": {
            str(rank): list(job.ranks[rank].frames[:MAX_FRAMES])
            for rank in ranks[:MAX_SIDES]
            if rank in job.ranks and job.ranks[rank].frames
        },
        "stack_groups": stack_groups(each.progress for each in job.ranks.values()),
    }
    if sides := [side for root in roots for side in root.sides]:
        # The largest, and those that differ from it most.
        evidence["sides"] = [_side(job, side) for side in sides[:1] + sides[1:][1 - MAX_SIDES :]]
    if stalled_s:
        evidence["stalled_seconds"] = round(stalled_s, 1)
    place = f" in {evidence['op']}" if evidence["op"] else " in a collective"
    place += f" of {group.role + ' ' if group and group.role else ''}group {label}" if label else ""
    if not call and any(job.ranks[rank].progress.phase == "startup" for rank in graph.wait_of):
        place = " in its start-up"
    elif not call and any(tells_of_set_up(each.exit) for each in timed_out):
        place = " in its start-up, or in setting up a group"
    summary = f"The job has stopped{place}{_why(job, cause, ranks, evidence.get('sides', []))}."
    action = _ACTIONS[cause] if ranks or sides else _ALL_ENTERED
    if only_logs and (not is_sure or not (ranks or sides)):
        summary += f" {_what_logs_lack(job, explanation)}"
        action, is_sure = f"{action} {MORE_EVIDENCE}" if ranks or sides else MORE_EVIDENCE, False
    elif not (ranks or sides or call):
        action = MORE_EVIDENCE
    began_ns = call.start_ns if call else max(job.ranks[rank].stopped_ns for rank in graph.wait_of)
    return Finding(
        id="stall/job",
        kind="stall",
        subject=str(ranks[0]) if len(ranks) == 1 else label or "job",
        group=label,
        culprits=[job.culprit(rank) for rank in ranks[:MAX_CULPRITS]],
        cause=cause,
        confidence="high" if is_sure else "low",
        since=timestamp(began_ns),
        lost_ratio=1.0,
        lost_seconds=round(stalled_s, 1) or None,
        summary=summary,
        action=action,
        evidence=evidence,
    )


def _why(job: StoppedJob, cause: Cause, ranks: list[int], sides: list[dict[str, Any]]) -> str:
    who = listed([where(job.culprit(rank)) for rank in ranks[:MAX_CULPRITS]], 3)
    if cause == "deadlock":
        return f": {who} wait for each other"
    if cause == "mismatch":
        odd = sides[-1] if not ranks else next((s for s in sides if s["ranks"][0] in ranks), sides[-1])
        most = next(side for side in sides if side is not odd)
        return f": {_doing(odd, most, who if len(ranks) == odd['count'] else '')}, while {_doing(most, odd)}"
    if not ranks:
        return ""
    first = job.ranks.get(ranks[0])
    remark = ""
    if first and cause == "exited":
        remark = f", which {how_it_ended(first.exit)}" if first.exit else ", which is shutting down"
    elif first and len(ranks) == 1 and first.progress.phase:
        remark = f", which is in its {first.progress.phase} phase"
    elif first and len(ranks) == 1 and not first.calls and first.worked_s >= job.long_s > first.still_s:
        remark = ", which works on alone"
    elif (
        first
        and len(ranks) == 1
        and first.progress.heartbeat_ns
        and not first.exit
        and first.still_s < job.long_s / 2
    ):
        remark = ", whose heartbeats have stopped: it was killed, or is frozen"
    return f", waiting for {who}{remark}"


def _doing(side: dict[str, Any], other: dict[str, Any], who: str = "") -> str:
    is_same_call = all(side.get(key) == other.get(key) for key in ("group", "seq"))
    where_it_is = "" if is_same_call else f" (call {side.get('seq')} of group {side.get('group')})"
    is_one = side["count"] == 1
    who = who or (f"rank {side['ranks'][0]}" if is_one else f"{side['count']} ranks")
    if "group" not in side:
        return f"{who} {'is' if is_one else 'are'} past all calls"
    size = next((f" of {side[unit]:,} {unit}" for unit in ("bytes", "elements") if unit in side), "")
    return f"{who} {'is' if is_one else 'are'} in {side['op'] or 'a call'}{size}{where_it_is}"


def _side(job: StoppedJob, ranks: list[int]) -> dict[str, Any]:
    first = job.ranks[ranks[0]]
    side: dict[str, Any] = {"count": len(ranks), "ranks": sorted(ranks)[:MAX_LISTED_RANKS]}
    if first.calls:
        call = first.calls[0]
        side["group"] = job.groups[call.group].label if call.group in job.groups else None
        side |= {"op": _op(call), "seq": call.seq if call.seq >= 0 else None}
        side |= {name: n for name in ("bytes", "elements", "peer") if (n := getattr(call, name)) >= 0}
    frames = next((job.ranks[rank].frames for rank in ranks if job.ranks[rank].frames), ())
    return side | {"stack": list(frames[:MAX_FRAMES])}


def _op(call: OpenCall | None) -> str | None:
    return (
        OP_BY_NUMBER[call.op].label
        if call and (call.op != Op.OTHER or (call.start_ns and call.seq >= 0))
        else None
    )


def _errors_name_them(explanation: Explanation) -> bool:
    named = {rank for wait in explanation.graph.waits if not wait.call for rank in wait.missing}
    return bool(named) and named.issuperset(explanation.ranks)


def _what_logs_lack(job: StoppedJob, explanation: Explanation) -> str:
    if _errors_name_them(explanation):
        return "A timeout's text says so, by a place in its group: that is the rank in the default group."
    if job.has_abridged_logs:
        return "Ray has left out the lines that several ranks repeat; RAY_DEDUP_LOGS=0 keeps them."
    if any(each.is_guessed for each in job.ranks.values()):
        return "These logs give a rank's place in its group, which is its rank only in the default group."
    silent = [str(rank) for rank in range(job.size) if rank not in explanation.graph.wait_of]
    if silent:
        return (
            f"The logs hold no timeout of rank {listed(silent)}; a rank is also missing from them if it was "
            "killed before its own timeout, or if its log was not given."
        )
    beyond = "" if job.world_size else f", and they do not say whether the job has more than {job.size}"
    return f"Every rank in the logs was waiting{beyond}."


def _stuck_call(job: StoppedJob, explanation: Explanation) -> OpenCall | None:
    """The call in which most of those stand who wait directly for a culprit."""
    graph, ranks = explanation.graph, explanation.ranks
    awaiting = ([wait for wait in graph.awaiting.get(rank, ()) if wait.call] for rank in ranks)
    nearest = [waits[0] for waits in awaiting if waits]
    nearest = nearest or [graph.wait_of[rank] for rank in ranks if rank in graph.wait_of]
    nearest = nearest or [wait for wait in graph.waits if wait.call and not wait.missing] or graph.waits
    times = Counter(nearest)
    wait = max(nearest, key=lambda wait: times[wait] if ranks else len(wait.ranks) * bool(wait.call))
    calls = [call for rank in wait.ranks for call in job.ranks[rank].calls[:1]]
    ops = Counter(call.op for call in calls if call.op)
    return max(calls, key=lambda call: ops[call.op], default=None)
