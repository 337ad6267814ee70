"""`slow_stage`: a pipeline stage with more work than the others. No card is at fault."""

import numpy as np

from stream_svc.analysis.detectors.persistence import MIN_STEPS, onset
from stream_svc.analysis.detectors.view import JobView, cost_clause
from stream_svc.analysis.phrases import listed
from stream_svc.analysis.robust import median_of_others, quantile, right_justified
from stream_svc.analysis.steps.comparison import Comparison, recent
from stream_svc.analysis.steps.peers import SEND_MIX
from stream_svc.model.columns import Floats
from stream_svc.model.findings import Finding, timestamp
from stream_svc.model.summary import StepFlag

# The last stage of a healthy job is often a tenth heavier.
MIN_EXCESS = 0.18
CLEAR_EXCESS = 0.14

_MOVE_LAYERS = (
    "Move layers off this stage, or split its loss. Its ranks are equally slow, "
    "so suspect hardware only if they share one node and the stage was faster before."
)
_CHECK_HOSTS = "Its gaps are long, not its kernels: check its hosts' CPU load and data loading."


def detect(view: JobView, found: list[Finding]) -> list[Finding]:
    comparison = view.comparison
    if not comparison.peers.is_pipeline or not view.step_ns or not _steps_compare(comparison):
        return []
    findings = _heavy_stages(view, found, comparison.stage_work, view.step_ns, _MOVE_LAYERS)
    # Gaps count only where the waits between stages are recorded, and no slow rank can have caused them.
    if not (findings or found) and comparison.has_kernels and np.all(comparison.grid.mix & SEND_MIX):
        return _heavy_stages(view, found, comparison.by_stage(comparison.own), view.step_ns, _CHECK_HOSTS)
    return findings


def _steps_compare(comparison: Comparison) -> bool:
    """Steps that were inferred may be whole steps in one stage and micro-batches in another."""
    if not np.any(comparison.grid.flags & StepFlag.INFERRED):
        return True
    spans = recent(comparison.by_stage(comparison.grid.span), 32)
    return bool(np.fmax.reduce(spans, initial=np.nan) <= 1.15 * np.fmin.reduce(spans, initial=np.nan))


def _heavy_stages(
    view: JobView, found: list[Finding], work: Floats, step_ns: float, action: str
) -> list[Finding]:
    grid, like = view.comparison.grid, view.comparison.peers.like
    excess = work / np.maximum(median_of_others(work, np.zeros(len(work), np.int64)), 1) - 1
    steps, levels, now = np.isfinite(excess).sum(axis=1), recent(work), recent(excess)
    sustained = np.fmin(quantile(right_justified(excess)[0][:, -5:], 0.3), recent(excess, 3))
    blamed = np.isin(grid.ranks, [culprit.rank for finding in found for culprit in finding.culprits])
    findings = []
    for stage in np.flatnonzero((now >= CLEAR_EXCESS) & ((steps >= MIN_STEPS) | view.is_over)).tolist():
        rows = np.flatnonzero(like == stage)
        is_heavy = sustained[stage] >= MIN_EXCESS or f"slow_stage/{stage}" in view.previous
        # Light first and last stages do not make the ordinary ones between them heavy.
        among_few = 2 * np.count_nonzero(levels >= levels[stage] / (1 + CLEAR_EXCESS)) <= len(work)
        if not (is_heavy and among_few) or 2 * blamed[rows].sum() >= len(rows):
            continue
        lost_ratio = round(float(np.clip((levels[stage] - np.nanmean(levels)) / step_ns, 0, 1)), 4)
        ranks = grid.ranks[rows]
        nodes = np.setdiff1d(view.node_numbers[ranks], [-1])[:16]
        findings.append(
            Finding(
                id=f"slow_stage/{stage}",
                kind="slow_stage",
                subject=str(stage),
                stage=stage,
                culprits=[],
                confidence="high" if steps[stage] >= MIN_STEPS else "low",
                since=timestamp(grid.end_ns[rows, onset(excess[stage])].max() - step_ns),
                lost_ratio=lost_ratio,
                summary=f"Pipeline stage {stage} (ranks {listed([str(rank) for rank in ranks])}) takes "
                f"{now[stage]:.0%} longer than the other stages{cost_clause(lost_ratio)}.",
                action=action,
                evidence={
                    "excess": round(float(now[stage]), 4),
                    "stage_seconds": [None if np.isnan(ns) else round(ns / 1e9, 6) for ns in levels.tolist()],
                    "nodes": [view.node_names[node] for node in nodes],
                },
            )
        )
    return findings
