"""Which rank failed first. Those who fail after it, or while they wait for it, are its victims."""

import re
from typing import Any

from msgspec.structs import replace

from stream_svc.analysis import thresholds
from stream_svc.analysis.endings.fates import (
    Fate,
    how_it_ended,
    signal_name,
    tells_of_mismatch,
    without_place,
)
from stream_svc.analysis.endings.stall import MAX_CULPRITS, MORE_EVIDENCE
from stream_svc.analysis.endings.standings import Standing, StoppedJob
from stream_svc.analysis.phrases import listed, where
from stream_svc.model.findings import Cause, Finding, timestamp

_SKEW_NS = thresholds.CLOCK_SKEW_S * 10**9
_ACTIONS = {
    "exception": "Read this rank's traceback. The other ranks' timeouts and lost connections follow from it.",
    "killed": "Look at its node's kernel log (dmesg) for the out-of-memory killer or a fault of the card.",
    "unknown": "Read the end of this rank's log, and its node's kernel log (dmesg).",
}
_NO_CULPRIT = "The cause is probably in the program, its data or its settings, and not in a node."


def first_to_fail(job: StoppedJob) -> list[Standing]:
    """The ranks that died of their own error or of a fatal signal, before anything else had ended the job."""
    ended_ns = earliest_exit_ns(job.having(Fate.TIMED_OUT, Fate.STOPPED, Fate.FAILED))
    failed = [each for each in job.having(Fate.FAILED) if _exit_ns(each) <= ended_ns + _SKEW_NS]
    # An error that we do not know, raised in a call, may still be a victim's.
    failed = [each for each in failed if not each.calls or not (each.exit and each.exit.error)] or failed
    return sorted(failed, key=lambda each: _exit_ns(each) or ended_ns)


def own_failure(job: StoppedJob, failed: list[Standing]) -> Finding | None:
    """None when the whole job was killed from outside."""
    alike = [each for each in failed if _kind_of_failure(each) == _kind_of_failure(failed[0])]
    is_most = len(alike) > max(job.size // 2, 1 if job.world_size else 2)
    if (
        is_most
        and _kind_of_failure(failed[0]) == "SIGKILL"
        and not any(r.is_victim for r in job.ranks.values())
    ):
        return None
    if is_most and len({each.info.node for each in job.ranks.values()}) <= len({r.info.node for r in alike}):
        how = how_it_ended(failed[0].exit).replace("was ", "were ", 1)
        summary = f"The job has failed, and no rank stands out: {len(alike)} ranks {how}."
        return crash_finding(job, [], is_sure=True, first=failed[0], summary=summary)
    # Only one node's clock can tell which of two different failures came first.
    one_clock = len({each.info.node for each in failed}) == 1 and all(map(_exit_ns, failed))
    is_sure = (len(alike) == len(failed) or one_clock) and not any(each.is_guessed for each in alike)
    return crash_finding(job, sorted(each.rank for each in alike), is_sure=is_sure)


def signalled_alone(job: StoppedJob) -> Finding | None:
    """A scheduler signals the launcher too, so one worker that is ended under its launcher is suspect."""
    ended = [each for each in job.having(Fate.STOPPED) if each.exit and not each.exit.by_launcher]
    if not job.has_only_logs or len(ended) != 1 or not ended[0].exit or ended[0].exit.error:
        return None
    summary = (
        f"The job has failed: {where(ended[0].culprit)} {how_it_ended(ended[0].exit)}, "
        "and the log shows neither its launcher nor a scheduler sending that."
    )
    return crash_finding(job, [ended[0].rank], is_sure=False, summary=summary)


def sort_out_unexplained(job: StoppedJob) -> list[Standing]:
    """Marks as victims the ranks whose unexplained exit is one's, and returns the others.

    A victim had reached a call that a rank which is now gone never did.
    """
    unexplained = job.having(Fate.UNEXPLAINED)
    ended_ns = earliest_exit_ns(unexplained)
    gone = [each for each in job.ranks.values() if not each.calls and not outlives(each, ended_ns)]
    hindmost: dict[int, int] = {}
    for each in gone:
        for group, seq in each.positions.items():
            hindmost[group] = min(seq, hindmost.get(group, seq))

    def is_ahead(rank: Standing) -> bool:
        return any(seq > hindmost.get(group, seq) for group, seq in rank.positions.items())

    own = [each for each in unexplained if not each.calls and not is_ahead(each)]
    silent = [each for each in job.having(Fate.NO_EXIT, Fate.STOPPED) if not each.calls]
    # One rank that hung or vanished explains more than many that failed alike.
    if len(own) > max(len(silent), 1) and silent:
        own = []
    owners = {each.rank for each in own}
    for each in unexplained:
        if each.rank not in owners:
            each.fate = Fate.TIMED_OUT if each.still_s >= job.long_s else Fate.DISCONNECTED
    return own


def outlives(rank: Standing, time_ns: int) -> bool:
    return bool(time_ns) and rank.alive_ns > time_ns + _SKEW_NS


def unexplained_failure(job: StoppedJob, failed: list[Standing]) -> Finding:
    first = min(failed, key=lambda each: _exit_ns(each) or 2**63)
    if tells_of_mismatch(first.exit):
        summary = f"The job has failed: its ranks made different calls, as rank {first.rank} noticed."
        finding = crash_finding(job, [], is_sure=True, first=first, summary=summary)
        return replace(finding, id="stall/job", kind="stall", cause="mismatch", action=MORE_EVIDENCE)
    if len(failed) > max(job.size // 2, 1):
        summary = (
            f"The job has failed: {len(failed)} ranks exited with an error, and nothing shows which first."
        )
        return crash_finding(job, [], is_sure=False, first=first, summary=summary)
    # It must have ended first, or others must be seen to wait for it.
    others = [each for each in job.ranks.values() if each is not first]
    is_first = _exit_ns(first) <= (earliest_exit_ns([each for each in others if each.is_victim]) or 2**63)
    is_sure = len(failed) == 1 and first.is_recorded and (is_first or any(each.calls for each in others))
    return crash_finding(job, sorted(each.rank for each in failed), is_sure=is_sure)


def crash_finding(
    job: StoppedJob, ranks: list[int], *, is_sure: bool, first: Standing | None = None, summary: str = ""
) -> Finding:
    first = first or (job.ranks.get(ranks[0]) if ranks else None)
    end = first.exit if first else None
    signal = signal_name(end) if end else None
    has_vanished = bool(first and not end and first.progress.heartbeat_ns)
    cause: Cause = "exception" if end and end.error else "killed" if signal or has_vanished else "unknown"
    culprits = [job.culprit(rank) for rank in ranks[:MAX_CULPRITS]]
    victims = sum(each.is_victim for each in job.ranks.values() if each.rank not in ranks)
    stated = {"error": end.error, "signal": signal, "exit_code": end.code} if end else {}
    evidence: dict[str, Any] = {key: value for key, value in stated.items() if value is not None}
    evidence["victims"] = victims
    if first and first.progress.phase:
        evidence["phase"] = first.progress.phase
    if not summary:
        who, how = listed([where(each) for each in culprits], 3), how_it_ended(end)
        summary = f"The job has failed: {who} {how if len(ranks) == 1 else how.replace('was ', 'were ', 1)}."
    known = [each for each in job.ranks.values() if each.is_victim]
    return Finding(
        id="crash/job",
        kind="crash",
        subject=str(ranks[0]) if len(ranks) == 1 else "job",
        culprits=culprits,
        cause=cause,
        confidence="high" if is_sure else "low",
        since=timestamp((first.alive_ns if first else 0) or earliest_exit_ns(known)),
        lost_ratio=1.0,
        # What a crash costs beyond the wait for it is the restart, which is counted apart.
        lost_seconds=round(max((each.still_s for each in job.ranks.values() if each.calls), default=0), 1),
        summary=summary,
        action=_ACTIONS[cause] if ranks else _NO_CULPRIT,
        evidence=evidence,
    )


def _exit_ns(rank: Standing) -> int:
    return rank.exit.time_ns or 0 if rank.exit else 0


def earliest_exit_ns(ranks: list[Standing]) -> int:
    return min(filter(None, map(_exit_ns, ranks)), default=0)


def _kind_of_failure(rank: Standing) -> str | None:
    """The same for ranks that failed alike, whatever sizes and devices their messages name."""
    if rank.exit and rank.exit.error:
        return re.sub(r"[\d.]+ ?(?:[KMG]i?B|bytes)?", "", without_place(rank.exit.error))[:60]
    return signal_name(rank.exit) if rank.exit else None
