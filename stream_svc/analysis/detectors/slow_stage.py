"""`slow_stage`: a pipeline stage with more work than the others. No card is at fault."""

import numpy as np

from stream_svc.analysis.detectors.persistence import MIN_STEPS, onset
from stream_svc.analysis.job.comparison import recent
from stream_svc.analysis.robust import median_of_others, quantile, right_justified
from stream_svc.analysis.view import JobView, cost_clause, listed, timestamp
from stream_svc.model.findings import Finding

# The last stage of a healthy job is often a tenth heavier.
MIN_EXCESS = 0.18
CLEAR_EXCESS = 0.14


def detect(view: JobView, found: list[Finding]) -> list[Finding]:
    comparison = view.comparison
    grid, like = comparison.grid, comparison.peers.like
    if not comparison.peers.is_pipeline or not view.step_ns:
        return []
    work = comparison.stage_work
    excess = work / np.maximum(median_of_others(work, np.zeros(len(work), np.int64)), 1) - 1
    latest = right_justified(excess)[0][:, -8:]
    steps = np.isfinite(latest).sum(axis=1)
    level = np.fmin(quantile(latest[:, -5:], 0.3), recent(excess, 3))
    blamed = np.isin(grid.ranks, [culprit.rank for finding in found for culprit in finding.culprits])
    levels = recent(work)
    findings = []
    for stage in range(len(work)):
        lasting = f"slow_stage/{stage}" in view.previous
        heavy = recent(excess)[stage] >= CLEAR_EXCESS if lasting else level[stage] >= MIN_EXCESS
        rows = np.flatnonzero(like == stage)
        # Light first and last stages do not make the ordinary ones between them heavy.
        among_few = 2 * np.count_nonzero(levels >= levels[stage] / (1 + CLEAR_EXCESS)) <= len(work)
        if not (heavy and among_few) or 2 * blamed[rows].sum() >= len(rows):
            continue
        if steps[stage] < MIN_STEPS and not view.is_over:
            continue
        since = onset(excess[stage])
        size = float(recent(excess)[stage])
        lost_ratio = round(float(np.clip((levels[stage] - np.nanmean(levels)) / view.step_ns, 0, 1)), 4)
        ranks = grid.ranks[rows].tolist()
        nodes = sorted({node for rank in ranks if (node := view.node_of(rank))})
        findings.append(
            Finding(
                id=f"slow_stage/{stage}",
                kind="slow_stage",
                subject=str(stage),
                stage=stage,
                culprits=[],
                confidence="high" if steps[stage] >= MIN_STEPS else "low",
                since=timestamp(grid.end_ns[rows, since].max() - view.step_ns),
                lost_ratio=lost_ratio,
                summary=f"Pipeline stage {stage} (ranks {listed([str(rank) for rank in ranks])}) has "
                f"{size:.0%} more work than the other stages{cost_clause(lost_ratio)}.",
                action="Move layers off this stage, or split its loss. Its ranks are equally slow, "
                "so suspect hardware only if they share one node and the stage was faster before.",
                evidence={
                    "excess": round(size, 4),
                    "stage_seconds": [
                        None if np.isnan(time) else round(time / 1e9, 6) for time in levels.tolist()
                    ],
                    "nodes": nodes[:16],
                },
            )
        )
    return findings
