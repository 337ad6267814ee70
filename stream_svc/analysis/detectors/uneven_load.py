"""`uneven_load`: replicas get batches of different cost, so every step waits for one. No card is at fault."""

import numpy as np

from stream_svc.analysis.robust import mean, median
from stream_svc.analysis.view import JobView, cost_clause, timestamp
from stream_svc.model.findings import Finding

# The share of a step that is lost to the slowest replica, to raise the finding and to end it.
MIN_LOST = 0.10
CLEAR_LOST = 0.06
MIN_STEPS = 6
WINDOW = 24


def detect(view: JobView, found: list[Finding]) -> list[Finding]:
    comparison = view.comparison
    grid = comparison.grid
    blamed = np.isin(grid.ranks, [culprit.rank for finding in found for culprit in finding.culprits])
    replica = np.where(comparison.peers.replica >= 0, comparison.peers.replica, grid.ranks + (1 << 20))
    rows = np.flatnonzero(~blamed & (comparison.peers.like >= 0))
    labels, replica_of = np.unique(replica[rows], return_inverse=True)
    if len(labels) < 2 or not view.step_ns:
        return []
    usual = comparison.stage_work[comparison.peers.like[rows]]
    load = comparison.work[rows] / np.maximum(usual, 1)
    sums, counts = np.zeros((2, len(labels), load.shape[1]))
    for column in range(max(load.shape[1] - 2 * WINDOW, 0), load.shape[1]):
        known = np.isfinite(load[:, column])
        sums[:, column] = np.bincount(replica_of[known], load[known, column], len(labels))
        counts[:, column] = np.bincount(replica_of[known], minlength=len(labels))
    columns = np.flatnonzero((counts > 0).sum(axis=0) >= max(2, len(labels) // 2))[-WINDOW:]
    if len(columns) < MIN_STEPS:
        return []
    loads = np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)[:, columns]
    above = np.nanmax(loads, axis=0) - mean(loads, axis=0)
    lost = above * np.fmax.reduce(comparison.stage_work[:, columns]) / median(grid.span[:, columns], axis=0)
    lost_ratio = round(min(float(median(lost)), 1.0), 4)
    slowest = np.bincount(np.nanargmax(loads, axis=0))
    moves = slowest.max() <= 0.8 * len(columns)
    # One rank that is always last, and not yet named, is no matter of load.
    always_a_whole_replica = not moves and np.count_nonzero(replica_of == slowest.argmax()) > 2
    least = CLEAR_LOST if "uneven_load/job" in view.previous else MIN_LOST
    if not lost_ratio >= least or not (moves or always_a_whole_replica):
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
            summary=f"The load is uneven: {which}, by {float(median(above)):.0%}{cost_clause(lost_ratio)}.",
            action="Balance batches by sequence length, or pack them. Replacing a card will not help.",
            evidence={
                "steps": len(columns),
                "replicas": len(labels),
                "replicas_ever_slowest": int((slowest > 0).sum()),
            },
        )
    ]
