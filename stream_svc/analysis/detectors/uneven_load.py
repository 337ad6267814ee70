"""`uneven_load`: replicas get batches of different cost, so every step waits for one. No card is at fault."""

import numpy as np

from stream_svc.analysis.detectors.view import JobView, cost_clause
from stream_svc.analysis.robust import mean, median, quantile
from stream_svc.analysis.steps.comparison import Comparison
from stream_svc.model.columns import Floats, Ints
from stream_svc.model.findings import Finding, timestamp

# How far the slowest replica usually stands above the mean of the others, to raise the finding and to end it.
MIN_EXCESS = 0.11
CLEAR_EXCESS = 0.07
# The share of a step that this must cost.
MIN_LOST = 0.03
MIN_STEPS = 6
WINDOW = 32


def detect(view: JobView, found: list[Finding]) -> list[Finding]:
    comparison = view.comparison
    grid, peers = comparison.grid, comparison.peers
    blamed = np.isin(grid.ranks, [culprit.rank for finding in found for culprit in finding.culprits])
    rows = np.flatnonzero(~blamed & (peers.like >= 0) & (comparison.steps_compared > 0))
    labels = np.where(peers.replica >= 0, peers.replica, ~grid.ranks)[rows]
    replicas, replica_of = np.unique(labels, return_inverse=True)
    findings = _judged(view, rows, replica_of)
    # Replicas that were inferred from groups without roles can be wrong, and then average the load away.
    if not findings and len(replicas) < len(rows):
        return _judged(view, rows, np.arange(len(rows)))
    return findings


def _judged(view: JobView, rows: Ints, replica_of: Ints) -> list[Finding]:
    comparison = view.comparison
    grid = comparison.grid
    loads, columns = _loads(comparison, rows, replica_of)
    if len(columns) < MIN_STEPS or not view.step_ns:
        return []
    usual, replicas = mean(loads, axis=0), np.isfinite(loads).sum(axis=0)
    above = np.nanmax(loads, axis=0) - usual
    over_others = above * replicas / (replicas - 1)
    excess = float(median(over_others))
    spans = np.maximum(median(grid.span[:, columns], axis=0), 1)
    lost = above * np.fmax.reduce(comparison.stage_work[:, columns]) / spans
    lost_ratio = round(min(float(median(lost)), 1.0), 4)
    if "uneven_load/job" in view.previous:
        is_large = excess >= CLEAR_EXCESS
    else:
        # A running job gets many looks, so the few steps at its start must agree the more.
        level = excess if view.is_over else quantile(over_others, 0.5 - 0.8 / np.sqrt(len(columns)))
        is_large = bool(level >= MIN_EXCESS and lost_ratio >= MIN_LOST)
    slowest = np.bincount(np.nanargmax(loads, axis=0))
    moves = slowest.max() <= 0.8 * len(columns) and _varies(loads)
    # One rank that is always last, and not yet named, is no matter of load.
    is_one_replica = not moves and _is_evenly_slow(comparison, rows[replica_of == slowest.argmax()])
    if not is_large or not (moves or is_one_replica):
        return []
    which = (
        "a different replica is slowest from step to step" if moves else "one whole replica is always slowest"
    )
    return [
        Finding(
            id="uneven_load/job",
            kind="uneven_load",
            subject="job",
            culprits=[],
            confidence="high",
            since=timestamp(grid.end_ns[:, columns[0]].max() - view.step_ns),
            lost_ratio=lost_ratio,
            summary=f"The load is uneven: {which}, by {excess:.0%}{cost_clause(lost_ratio)}.",
            action="Balance batches by sequence length, or pack them. Replacing a card will not help.",
            evidence={
                "excess": round(excess, 4),
                "steps": len(columns),
                "replicas": len(loads),
                "replicas_ever_slowest": int((slowest > 0).sum()),
            },
        )
    ]


def _loads(comparison: Comparison, rows: Ints, replica_of: Ints) -> tuple[Floats, Ints]:
    """Each replica's work over its stages' usual work, in the latest columns that most replicas have."""
    replicas, width = replica_of.max(initial=-1) + 1, len(comparison.grid.steps)
    load = comparison.work[rows] / np.maximum(comparison.stage_work[comparison.peers.like[rows]], 1)
    known = np.isfinite(load)
    cells = (replica_of[:, None] * width + np.arange(width))[known]
    sums, counts = (
        np.bincount(cells, each, replicas * width).reshape(replicas, width) for each in (load[known], None)
    )
    columns = np.flatnonzero((counts > 0).sum(axis=0) >= max(2, replicas // 2))[-WINDOW:]
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)[:, columns], columns


def _varies(loads: Floats) -> bool:
    """A fault that begins or ends also changes who is slowest, but only once."""
    changes = np.fmax.reduce(np.abs(np.diff(loads, axis=1)))
    return bool(median(changes) >= CLEAR_EXCESS / 2)


def _is_evenly_slow(comparison: Comparison, rows: Ints) -> bool:
    excess = median(comparison.work_excess[rows, -8:])
    return len(rows) > 2 and bool(np.min(excess) > max(0.5 * np.max(excess), CLEAR_EXCESS / 2))
