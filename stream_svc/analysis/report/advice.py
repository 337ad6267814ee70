"""Advice on a step that no finding explains, because all ranks lose the time alike."""

import numpy as np

from stream_svc.analysis.steps.history import StepGrid
from stream_svc.analysis.thresholds import COMMUNICATION_ADVICE, HOST_ADVICE, RECENT_STEPS


def budget_advice(budget: dict[str, float], grid: StepGrid) -> list[str]:
    advice = []
    span_ns = max(np.nansum(grid.span[:, -RECENT_STEPS // 2 :]), 1)
    loader, gc = (np.nansum(times[:, -RECENT_STEPS // 2 :]) / span_ns for times in (grid.loader, grid.gc))
    if min(loader, budget.get("host", loader)) >= HOST_ADVICE / 2:
        advice.append(
            f"Ranks wait for their data loaders for {loader:.0%} of the step. "
            "Give the loaders more workers, prefetch further, or check the storage."
        )
    elif min(gc, budget.get("host", gc)) >= HOST_ADVICE / 2:
        advice.append(f"The garbage collector takes {gc:.0%} of the step. Call gc.freeze() after start-up.")
    elif budget.get("host", 0) >= HOST_ADVICE:
        advice.append(
            f"The cards wait for their hosts for {budget['host']:.0%} of the step. "
            "Check data loading first, then CPU binding, and launches of many small kernels."
        )
    if budget.get("communication", 0) >= COMMUNICATION_ADVICE:
        advice.append(
            f"Transfers that no kernel overlaps take {budget['communication']:.0%} of the step. "
            "Overlap them with compute, or keep the busiest groups within a node."
        )
    return advice
