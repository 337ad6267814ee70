"""What uneven work takes from each step, as it would with the slow ranks mended.

Slow ranks are priced with the load in place, so the two add up. A finding of uneven load must be sure to
be worth an operator's time, and goodput also counts work that falls a little short of that.
"""

import numpy as np

from stream_svc.analysis import thresholds
from stream_svc.analysis.detectors.uneven_load import WORK_KEY, imbalance_of
from stream_svc.analysis.detectors.view import JobView
from stream_svc.model.columns import Floats


def uneven_work_ns(view: JobView) -> Floats | None:
    """By column; None while too little is known."""
    imbalance = imbalance_of(view, [each for each in view.previous.values() if each.kind == "slow_rank"])
    if imbalance is None:
        return None
    replay, lost = view.stretch.replay, imbalance.mended_lost_ns["load"]
    span, known = np.nan_to_num(replay.span) * replay.is_step, np.isfinite(lost)
    if known.sum() < thresholds.UNEVEN_STEPS:
        return None
    share = _around(np.nan_to_num(lost)) / np.maximum(_around(span * known), 1)
    is_counted = share >= thresholds.COUNTED_UNEVEN_COST
    if (episode := view.episodes.get(WORK_KEY)) and episode.course:
        is_counted |= view.comparison.grid.steps >= episode.course.first_step
    counted: Floats = np.where(known, np.minimum(lost, span), share * span) * is_counted
    return counted


def _around(values: Floats) -> Floats:
    """Sums over the nearest `RECENT_STEPS`."""
    sums, width = np.append(0, np.cumsum(values)), min(thresholds.RECENT_STEPS, len(values))
    firsts = np.clip(np.arange(len(values)) - width // 2, 0, len(values) - width)
    around: Floats = sums[firsts + width] - sums[firsts]
    return around
