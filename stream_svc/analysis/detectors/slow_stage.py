"""`slow_stage`: a pipeline stage with more work than the others. No card is at fault."""

import numpy as np
from msgspec.structs import replace

from stream_svc.analysis.detectors.spell import Spell
from stream_svc.analysis.detectors.tracker import Episode
from stream_svc.analysis.detectors.view import JobView, cost_clause
from stream_svc.analysis.phrases import listed, where
from stream_svc.analysis.robust import mean, median, quantile
from stream_svc.analysis.thresholds import MIN_EVIDENCE_NS, MIN_STEPS, STAGE_EXCESS
from stream_svc.model.columns import Floats
from stream_svc.model.findings import Finding

_ACTIONS = {
    "busy": "Move layers off this stage, or split its loss. Its ranks are equally slow, "
    "so suspect hardware only if they share one node and the stage was faster before.",
    "own": "Its gaps are long, not its kernels: check its hosts' CPU load and data loading.",
}


def detect(view: JobView, found: list[Finding]) -> list[Episode]:
    comparison = view.comparison
    held = {key: each for key, each in view.episodes.items() if each.finding.kind == "slow_stage"}
    if not view.end:
        return list(held.values())
    if not comparison.stages:
        return []
    blamed = np.isin(comparison.grid.ranks, [each.rank for finding in found for each in finding.culprits])
    like, episodes = comparison.peers.like, list[Episode]()
    stages = range(len(comparison.stages["busy"][0]))
    for stage in stages:
        before = held.get(f"slow_stage/{stage}")
        # Where half of its ranks are named, they are the finding.
        if 2 * blamed[like == stage].sum() >= (like == stage).sum():
            continue
        if before and before.course and before.course.signal in comparison.stages:
            spell: Spell | None = Spell.follow(
                view, before.course, comparison.stages[before.course.signal][1][stage], 0
            )
        else:
            spell = _heavy(view, stage, "busy")
            # Gaps count only where nothing else can have caused them.
            if not (spell or found or any(_heavy(view, each, "busy") for each in stages)):
                spell = _heavy(view, stage, "own")
        if spell and spell.has_news(view):
            episodes.append(_episode(view, stage, spell))
        elif spell and before and not spell.is_over:
            episodes.append(before)
    episodes += [_as_rank(view, each.finding) for each in episodes if _may_be_its_rank(view, each.finding)]
    return episodes


def _heavy(view: JobView, stage: int, signal: str) -> Spell | None:
    if signal not in view.comparison.stages:
        return None
    times, excess = view.comparison.stages[signal]
    key = f"slow_stage/{stage}"
    columns = view.known_columns(key, excess[stage])[-MIN_STEPS - 1 :]
    if len(columns) < (1 if view.is_over else MIN_STEPS) or not excess[stage, columns[-1]] > STAGE_EXCESS / 2:
        return None
    levels = median(times[:, columns])
    # Light first and last stages do not make the ordinary ones between them heavy.
    among_few = 2 * np.count_nonzero(levels * (1 + 0.75 * STAGE_EXCESS) >= levels[stage]) <= len(levels)
    is_large = quantile(excess[stage, columns], 0.3) >= STAGE_EXCESS
    if not (among_few and is_large and levels[stage] * STAGE_EXCESS * len(columns) >= MIN_EVIDENCE_NS):
        return None
    return Spell.begin(view, key, signal, excess[stage], len(columns))


def _episode(view: JobView, stage: int, spell: Spell) -> Episode:
    comparison, signal = view.comparison, spell.course.signal
    times: Floats = comparison.stages[signal][0][:, spell.columns]
    rows = np.flatnonzero(comparison.peers.like == stage)
    # The work can only move to other stages, so it is priced against an even split.
    even = np.broadcast_to(mean(times, axis=0), times.shape)
    actual_ns, even_ns = view.stretch.replay.schedule.pipelines(
        np.stack((np.where(np.isnan(times), even, times), even))
    )
    outcome = spell.settle(view, spell.values[spell.columns], actual_ns - even_ns, rows[:64])
    ranks = comparison.grid.ranks[rows]
    is_sure = outcome.course.steps >= MIN_STEPS and (comparison.has_kernels or comparison.sees_waits)
    finding = Finding(
        id=f"slow_stage/{stage}",
        kind="slow_stage",
        subject=str(stage),
        stage=stage,
        culprits=[],
        confidence="high" if is_sure else "low",
        summary=f"Pipeline stage {stage} (ranks {listed([str(rank) for rank in ranks])}) takes "
        f"{outcome.excess:.0%} longer than the other stages{cost_clause(outcome.lost_ratio)}.",
        action=_ACTIONS[signal],
        evidence={
            "excess": outcome.excess,
            "stage_seconds": [None if np.isnan(ns) else round(ns / 1e9, 6) for ns in median(times).tolist()],
            "nodes": [view.node_names[node] for node in np.setdiff1d(view.node_numbers[ranks], [-1])[:16]],
        },
    )
    return Episode(outcome.stamp(finding), outcome.course if is_sure else None)


def _may_be_its_rank(view: JobView, finding: Finding) -> bool:
    """The first and last stages have work of their own. Those between seldom do, and one rank has no peer."""
    like = view.comparison.peers.like
    return len(like) == view.world_size == like.max() + 1 and 0 < (finding.stage or 0) < like.max()


def _as_rank(view: JobView, finding: Finding) -> Episode:
    comparison = view.comparison
    culprit = view.culprit(int(comparison.grid.ranks[comparison.peers.like == finding.stage][0]))
    return Episode(
        replace(
            finding,
            id=f"slow_rank/{culprit.rank}",
            kind="slow_rank",
            subject=str(culprit.rank),
            culprits=[culprit],
            cause="unknown",
            confidence="low",
            summary=f"Stage {finding.stage} is {where(culprit)} alone, which may be slow or have more to do.",
            action="If the stages have equal layers, move this one to another card to tell which.",
        )
    )
