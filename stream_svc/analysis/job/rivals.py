"""Notices two live jobs that have the same name. Their ranks would be compared as one job's."""

from collections.abc import Mapping

from stream_svc.analysis import thresholds
from stream_svc.analysis.job.members import TAKEOVER_S, Member, RivalClaim
from stream_svc.analysis.node.reruns import runs_elsewhere
from stream_svc.model.summary import RankProgress

_REMEDY = (
    "Two jobs seem to have this name, so no rank is judged: {}. Name each with --job or --job-pattern, "
    "or with `job` in its rank lines. If they are one job, give its ranks with --rank-map."
)


def why_not_one_job(
    members: Mapping[int, Member], claims: Mapping[tuple[str, int], RivalClaim], now_s: float
) -> str | None:
    # After this long without the other job, its ranks have been taken over.
    recent = [
        each for each in members.values() if now_s - each.heard_s <= TAKEOVER_S and not each.progress.exit
    ]
    for member in recent:
        rival_ns = member.progress.rival_ns
        if rival_ns and rival_ns > (member.progress.progress_ns or 0) - TAKEOVER_S * 1e9:
            return _REMEDY.format(f"{member.sender} reads two processes that are both rank {member.rank}")
    for (sender, rank), claim in claims.items():
        owner = members.get(rank)
        if owner is None or owner.sender == sender or now_s - claim.heard_s > 2 * TAKEOVER_S:
            continue
        attempts = {owner.info.attempt, claim.info.attempt}
        is_other = runs_elsewhere(owner.info, claim.info) or len(attempts - {None}) > 1
        if is_other and _ran_together(owner.progress, claim.progress):
            return _REMEDY.format(f"rank {rank} runs on {owner.sender} and on {sender} at the same time")
    latest = {each.info.world_size: each for each in sorted(recent, key=lambda each: each.advanced_s)}
    sized = [each for size, each in latest.items() if size]
    if len(sized) > 1 and _ran_together(sized[0].progress, sized[1].progress):
        sizes = sorted(each.info.world_size or 0 for each in sized[:2])
        return _REMEDY.format(f"some ranks are of a job of {sizes[0]}, and some of one of {sizes[1]}")
    return None


def _ran_together(first: RankProgress, second: RankProgress) -> bool:
    # Two sidecars that read the same files see the same start.
    if not (first.started_ns and second.started_ns) or first.started_ns == second.started_ns:
        return False
    until_ns = min(first.progress_ns or 0, second.progress_ns or 0)
    return until_ns - max(first.started_ns, second.started_ns) > thresholds.CLOCK_SKEW_S * 10**9
