"""`slow_rank` for a rank that sent no data, from the waits that name it.

It may itself be waiting for someone else, so the confidence is always low.
"""

import numpy as np

from stream_svc.analysis.detectors.view import JobView, cost_clause
from stream_svc.analysis.thresholds import MIN_EVIDENCE_NS, UNSEEN_SHARE_OF_STEP, UNSEEN_SHARE_OF_WAITS
from stream_svc.model.findings import Culprit, Finding


def detect(view: JobView, found: list[Finding]) -> list[Finding]:
    waited, comparison = view.waited_ns, view.comparison
    if (
        found
        or waited is None
        or not view.step_ns
        or comparison.peers.is_pipeline
        or waited.max() < MIN_EVIDENCE_NS
    ):
        return []
    rank = int(np.argmax(waited))
    share = float(waited[rank]) / len(view.members) / view.step_ns
    if (
        rank in view.members
        or waited[rank] < UNSEEN_SHARE_OF_WAITS * waited.sum()
        or share < UNSEEN_SHARE_OF_STEP
    ):
        return []
    # A wait that is longer than a step lies outside the steps, so its share of one is unknown.
    lost_ratio = round(share, 4) if share < 1 else None
    return [
        Finding(
            id=f"slow_rank/{rank}",
            kind="slow_rank",
            subject=str(rank),
            culprits=[Culprit(rank)],
            cause="unknown",
            confidence="low",
            lost_ratio=lost_ratio,
            lost_seconds=lost_ratio and round(lost_ratio * view.step_ns * view.steps_seen / 1e9, 6),
            summary=f"Rank {rank} sent no data, but the others mostly wait for it{cost_clause(lost_ratio)}.",
            action=f"Record rank {rank} too before you act: it may itself be waiting for another rank.",
            evidence={"waited_for_seconds_per_step": round(float(waited[rank]) / 1e9, 6)},
        )
    ]
