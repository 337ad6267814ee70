"""Ranks that have slowed against their own past, for when they have no peers or those slowed too."""

import numpy as np

from stream_svc.analysis.detectors.persistence import CLEAR_EXCESS, MIN_STEPS, Series, onset
from stream_svc.analysis.detectors.suspect import Suspect
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.robust import median, quantile
from stream_svc.analysis.steps.comparison import Comparison, recent
from stream_svc.model.columns import Floats, Mask
from stream_svc.model.summary import StepFlag

# A rank's past is a weaker baseline than its peers: the work itself can change.
MIN_EXCESS_OVER_PAST = 0.10
MIN_PAST_STEPS = 3


def beside_past(view: JobView, held: dict[int, float]) -> list[Suspect]:
    """`held` is the past own time of each row that already has a finding: the window moves on without it."""
    comparison = view.comparison
    # Enqueueing slows on every rank once any device's queue is full.
    known = np.isfinite(comparison.own) & (comparison.grid.flags & StepFlag.HOST_CLOCK == 0)
    past_steps = np.maximum(known.sum(axis=1, keepdims=True) // 4, MIN_PAST_STEPS)
    past = known & (np.cumsum(known, axis=1) <= past_steps)
    own, device = (_growth(times, past, known & ~past) for times in (comparison.own, comparison.device))
    own_slowed, device_slowed = (
        Series(growth, view.steps_seen, comparison.peers.independent_share).persistent(
            MIN_EXCESS_OVER_PAST, float(np.median(past_steps))
        )
        for growth in (own, device)
    )
    slowed = own_slowed | device_slowed
    only_gaps = own_slowed & ~(recent(device) >= MIN_EXCESS_OVER_PAST / 2) & np.isfinite(device).any(axis=1)
    onsets = {
        row: onset((device if device_slowed[row] else own)[row])
        for row in np.flatnonzero(_stand_out(view, slowed, only_gaps)).tolist()
    }
    pasts_ns = {row: float(median(comparison.own[row, past[row]])) for row in onsets}
    for row, past_ns in held.items():
        if recent(comparison.own[row, None])[0] >= past_ns * (1 + 1.5 * CLEAR_EXCESS):
            pasts_ns[row] = past_ns
            onsets.setdefault(row, int(np.flatnonzero(np.isfinite(comparison.own[row]))[-MIN_STEPS:][0]))
    return [_suspect(comparison, row, since, past[row], pasts_ns[row]) for row, since in onsets.items()]


def _growth(times: Floats, past: Mask, since: Mask) -> Floats:
    """Over the past, less what all ranks have grown by: then the work has changed."""
    growth = np.where(since, times, np.nan) / np.maximum(median(np.where(past, times, np.nan)), 1)[:, None]
    common = np.maximum(quantile(growth, 0.1, axis=0), 1)
    return np.where(np.isfinite(growth).sum(axis=0) > 1, growth / common - 1, np.nan)


def _stand_out(view: JobView, slowed: Mask, only_gaps: Mask) -> Mask:
    """Where few of a stage slowed, their peers are the better judge; where all did, it is the stage."""
    if not slowed.any():
        return slowed
    peers = view.comparison.peers
    like = peers.like + 1
    size, count = np.bincount(like)[like], np.bincount(like, slowed)[like]
    is_stage = peers.is_pipeline & (count == size) & (size > 1)
    nodes = view.node_numbers[view.comparison.grid.ranks]
    for node in np.unique(nodes[slowed & is_stage & (nodes >= 0)]).tolist():
        # Or its node: more layers neither lengthen gaps alone nor come to two stages at once.
        rows = nodes == node
        is_confined = not slowed[~rows & np.isin(like, like[rows])].any()
        if is_confined and slowed[rows].all() and (only_gaps[rows].all() or np.ptp(like[rows])):
            is_stage[rows] = False
    found: Mask = slowed & (like > 0) & (2 * count > size) & ~is_stage
    return found


def _suspect(comparison: Comparison, row: int, since: int, past: Mask, past_ns: float) -> Suspect:
    own, device = comparison.own[row], comparison.device[row]
    device_excess_ns = float(median(device[since:]) - median(device[past]))
    return Suspect(
        row=row,
        baseline="past",
        persistent=True,
        onset=since,
        steps=int(np.isfinite(own[since:]).sum()),
        own_ns=past_ns,
        excess_ns=float(median(own[since:])) - past_ns,
        device_excess_ns=device_excess_ns,
    )
