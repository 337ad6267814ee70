"""Decides whether an attempt has crashed, has stalled, or has only been stopped."""

from collections.abc import Set
from dataclasses import dataclass
from statistics import median

from stream_svc.analysis import thresholds
from stream_svc.analysis.endings import crash
from stream_svc.analysis.endings.fates import Fate
from stream_svc.analysis.endings.roots import Explanation, Proof, explain
from stream_svc.analysis.endings.stall import stall_finding
from stream_svc.analysis.endings.standings import Standing, StoppedJob
from stream_svc.model.findings import Finding


@dataclass(frozen=True, kw_only=True)
class Watch:
    """What the aggregator has seen of a live job, beyond its ranks' own clocks."""

    idle_s: float  # since the ranks advanced, but for those in `working`
    working: Set[int] = frozenset()
    exits_are_in: bool = True  # every sender has had time to report the first


def conclude(
    job: StoppedJob, watch: Watch | None, *, has_steps: bool, was_cut: bool = False
) -> Finding | None:
    """Without `watch`, no more will be heard of the attempt. If it `was_cut`, open calls prove nothing."""
    has_ended = watch is None or watch.exits_are_in
    unexplained = crash.sort_out_unexplained(job) if has_ended else []
    failed = crash.first_to_fail(job) if has_ended else []
    timed_out = job.having(Fate.TIMED_OUT)
    waiters = _waiters(job, watch.working if watch else frozenset())
    stalled_s = _stalled_s(job, waiters, watch)
    is_long = stalled_s >= job.long_s and (
        stalled_s >= thresholds.LONGEST_EXCUSE_S or not _is_excused(job, has_steps)
    )
    explanation = explain(job, waiters, watch.working if watch else frozenset()) if waiters else None
    causes = {root.cause for root in explanation.roots if root.proof == Proof.CERTAIN} if explanation else ()

    # A rank that fails in a call which could never end is a victim of that.
    is_doomed = "mismatch" in causes or bool(
        explanation and explanation.ranks and is_long and all(each.still_s >= job.long_s for each in failed)
    )
    if failed and not (is_doomed and all(each.calls for each in failed)):
        if finding := crash.own_failure(job, failed):
            return finding
    elif unexplained:
        return crash.unexplained_failure(job, unexplained)
    if explanation is None:
        return crash.signalled_alone(job) if has_ended else None

    has_victims = has_ended and any(each.is_victim for each in waiters.values())
    if timed_out or (causes and (has_victims or failed)):
        return stall_finding(job, explanation, stalled_s, is_sure=True)
    is_untimed = not was_cut and _is_untimed(job, waiters, watch, has_steps)
    is_untimed |= all(each.progress.is_dump for each in waiters.values())
    if is_long or is_untimed or (causes and stalled_s >= job.long_s):
        return _standstill(job, explanation, stalled_s, watch)
    return _vanished(job, waiters) if has_victims else None


def _waiters(job: StoppedJob, working: Set[int]) -> dict[int, Standing]:
    timeout_ns = crash.earliest_exit_ns(job.having(Fate.TIMED_OUT))
    waiters = {}
    for rank, each in job.ranks.items():
        # A rank that came only after another had given up on it fails too, but did not wait.
        is_late = 0 < timeout_ns < each.stopped_ns and each.still_s < job.long_s and each.is_recorded
        if is_late and each.fate != Fate.TIMED_OUT:
            each.calls = []
        elif (each.calls or each.is_victim) and rank not in working and rank not in job.unreachable:
            waiters[rank] = each
    return waiters


def _has_clock(rank: Standing) -> bool:
    return bool(rank.progress.heartbeat_ns or (rank.exit and rank.exit.time_ns))


def _stalled_s(job: StoppedJob, waiters: dict[int, Standing], watch: Watch | None) -> float:
    own_s = max((each.still_s for each in waiters.values()), default=0)
    if watch is None or all(each.exit for each in waiters.values()):
        return own_s
    if not any(each.progress.heartbeat_ns for each in waiters.values()):
        return watch.idle_s
    # Summaries come late, so heartbeats may prove more than our clock has seen. If they have stopped, the
    # ranks were killed, and stood still no longer.
    return max(own_s, min(watch.idle_s, 2 * own_s, own_s + job.long_s))


def _is_excused(job: StoppedJob, has_steps: bool) -> bool:
    """Start-up and declared phases take minutes."""
    ranks = job.ranks.values()
    if any(each.progress.phase and each.fate != Fate.LEFT for each in ranks):
        return True
    seqs = (seq for each in ranks for seq in each.positions.values())
    return not has_steps and not any(seq >= thresholds.CALLS_OF_START_UP for seq in seqs)


def _is_untimed(job: StoppedJob, waiters: dict[int, Standing], watch: Watch | None, has_steps: bool) -> bool:
    """Finished files without heartbeats cannot tell how long the ranks have waited, only for whom."""
    ended = job.having(Fate.STOPPED, Fate.FAILED, Fate.DISCONNECTED)
    return not (watch or ended or any(map(_has_clock, waiters.values())) or _is_excused(job, has_steps))


def _standstill(
    job: StoppedJob, explanation: Explanation, stalled_s: float, watch: Watch | None
) -> Finding | None:
    """Nobody has given up yet, so what looks like a stall may be a flaw of the recording."""
    graph, ranks = explanation.graph, explanation.ranks
    waiters = [job.ranks[rank] for rank in graph.wait_of]
    if watch and watch.working:
        # A rank also advances while its backlog is read, but that work is from before the others stopped.
        stopped_ns = median(each.stopped_ns for each in waiters) + job.long_s / 2 * 1e9
        has_caught_up = all(job.ranks[rank].stopped_ns > stopped_ns for rank in watch.working)
        calls = [wait.call for rank in ranks for wait in graph.awaiting.get(rank, ())]
        if not (has_caught_up and set(ranks) <= watch.working and any(c and not c.is_send for c in calls)):
            return None
    has_clock = any(map(_has_clock, waiters))
    if not has_clock and not graph.awaiting and any(wait.passed for wait in graph.waits):
        return None  # nobody waits for the rank that is behind: the record of its call's end may be missing
    is_alive = has_clock or any(each.progress.is_dump or each.frames for each in waiters)
    if not is_alive and _looks_cut_off(job, explanation, is_live=watch is not None):
        return None
    everyone_waits = len(graph.wait_of.keys() | set(ranks)) >= len(job.ranks)
    return stall_finding(job, explanation, stalled_s, is_sure=is_alive or watch is not None or everyone_waits)


def _looks_cut_off(job: StoppedJob, explanation: Explanation, *, is_live: bool) -> bool:
    """A job that is killed, or copied while it runs, also leaves calls open, with most ranks yet to come."""
    if not explanation.ranks:
        return not is_live and not any(root.sides for root in explanation.roots)
    heard = [each for rank, each in job.ranks.items() if rank not in job.unreachable]
    idle = [each for each in heard if not each.calls and each.fate != Fate.LEFT]
    nodes = {each.info.node for each in idle}
    is_one_node = len(nodes) == 1 and sum(each.info.node in nodes for each in heard) == len(idle)
    return 2 * len(idle) > len(heard) and not is_one_node


def _vanished(job: StoppedJob, waiters: dict[int, Standing]) -> Finding | None:
    """Ranks have lost their connection to a peer that told of no failure."""
    victims = [each for each in waiters.values() if each.is_victim]
    first_ns = crash.earliest_exit_ns(victims)
    first_on_node = {each.info.node: each for each in sorted(victims, key=lambda each: -each.alive_ns)}

    def was_there(rank: Standing) -> bool:
        mate = first_on_node.get(rank.info.node)
        if rank.exit:
            return rank.exit.by_launcher or bool(mate and 0 < mate.alive_ns < rank.alive_ns)
        return crash.outlives(rank, first_ns)

    others = job.having(Fate.NO_EXIT, Fate.STOPPED)
    gone = [each for each in others if not was_there(each)]
    if 2 * len(gone) > job.size:
        # The whole job was ended, and a few noticed first; or their launcher ended the rest for them.
        unexplained = [each.rank for each in victims if each.exit and not each.exit.error]
        is_launchers = unexplained and not any(each.exit for each in gone)
        return crash.crash_finding(job, unexplained, is_sure=False) if is_launchers else None
    if not gone and any(each.exit and each.exit.by_launcher for each in others) and not _has_gaps(job):
        return None
    explanation = explain(job, waiters | {each.rank: each for each in others if was_there(each)})
    ranks = [rank for rank in explanation.ranks if rank not in explanation.graph.wait_of]
    if job.has_only_logs and not _silence_tells(job, ranks, victims):
        ranks = [rank for rank in ranks if rank in job.ranks]
    # After a long wait, a rank that was not recorded may only have been the first to time out.
    may_have_waited = any(each.still_s >= job.long_s for each in victims) and not job.ranks.keys() >= set(
        ranks
    )
    is_sure = explanation.is_sure and bool(ranks) and not may_have_waited
    if not ranks:  # it may have died within a call
        ranks, is_sure = [each.rank for each in gone], len(gone) == 1 and not _has_gaps(job)
    if not ranks or len(ranks) > max(len(waiters), 1):
        summary = "The job has failed: ranks lost their connection to a peer, and nothing shows to which."
        return crash.crash_finding(job, [], is_sure=False, summary=summary)
    return crash.crash_finding(job, ranks, is_sure=is_sure)


def _silence_tells(job: StoppedJob, ranks: list[int], victims: list[Standing]) -> bool:
    """Whether ranks that the logs never mention may be the lost peer, which can as well be beyond them."""
    if job.has_abridged_logs:
        return False
    silent = sum(rank not in job.ranks for rank in ranks)
    # torchrun lists a worker that dies, unless the whole node has gone with it.
    has_table = any(each.exit and each.exit.code is not None for each in victims)
    return silent < len(victims) and (not has_table or silent >= thresholds.SMALLEST_NODE)


def _has_gaps(job: StoppedJob) -> bool:
    return len(job.ranks) < job.size
