"""Ranks whose own work takes longer than that of their like peers."""

import numpy as np

from stream_svc.analysis.detectors.persistence import MIN_STEPS, Series, onset
from stream_svc.analysis.detectors.suspect import Suspect
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.robust import median, median_of_others
from stream_svc.analysis.steps.comparison import Comparison, recent
from stream_svc.model.columns import Floats, Mask


def beside_peers(view: JobView, held: dict[int, float]) -> list[Suspect]:
    """`held` is the excess of each row that already has a finding, which lasts until it has cleared."""
    comparison = view.comparison
    persistent, brief = np.zeros((2, len(comparison.grid.ranks)), bool)
    # One rank that has few steps in a long recording is no reason to lower the bar.
    is_short = view.is_over and np.median(comparison.steps_compared) < MIN_STEPS
    for excess in (comparison.own_excess, comparison.device_excess):
        series = Series(excess, view.steps_seen, comparison.peers.independent_share)
        least = series.least_fault()
        found = series.persistent(least) | _beside_replica(view, excess, series, least)
        persistent |= _with_their_nodes(view, found, series.level(MIN_STEPS + 1) >= least)
        if is_short:
            brief |= series.brief()
        for row, excess_before in held.items():
            persistent[row] |= series.still_raised(row, excess_before)
    rows = np.flatnonzero(persistent | brief).tolist()
    return [_suspect(comparison, row, bool(persistent[row])) for row in rows]


def _beside_replica(view: JobView, excess: Floats, series: Series, least: float) -> Mask:
    """A long batch slows a whole replica, so its other ranks cancel that noise."""
    level = np.fmax(series.level(MIN_STEPS + 1), series.level(10))
    # A fast mate must not make this rank a suspect: only its batches can excuse a lower level.
    found: Mask = level >= least - series.noise
    if not found.any():
        return np.zeros(len(found), bool)
    mates = median_of_others(excess, view.comparison.peers.replica)
    beyond_mates = Series((1 + excess) / np.maximum(1 + mates, 0.1) - 1, view.steps_seen, 0.5)
    # A few mates are a poorer baseline than all peers, unless they take away much of the noise.
    helps = series.noise > 1.5 * beyond_mates.noise
    confirmed: Mask = found & helps & beyond_mates.persistent(1.2 * least)
    return confirmed


def _with_their_nodes(view: JobView, found: Mask, raised: Mask) -> Mask:
    """Where two ranks of a node are proven slow and all of the others look it, so are they."""
    nodes = view.node_numbers[view.comparison.grid.ranks] + 1
    whole = (np.bincount(nodes, found) >= 2) & (np.bincount(nodes, ~raised) == 0)
    widened: Mask = found | (whole[nodes] & (nodes > 0))
    return widened


def _suspect(comparison: Comparison, row: int, persistent: bool) -> Suspect:
    own, device = comparison.own_excess[row], comparison.device_excess[row]
    # Waits that nothing recorded can fill the peers' own time, and then only device time tells.
    own_level, device_level = np.nan_to_num(recent(np.stack((own, device)), MIN_STEPS), nan=-np.inf)
    leading = own if own_level >= device_level else device
    since = onset(leading) if persistent else int(np.argmax(np.isfinite(leading)))
    own_ns = float(median(np.fmin(comparison.peers_own[row, since:], comparison.grid.own[row, since:])))
    return Suspect(
        row=row,
        baseline="peers",
        persistent=persistent,
        onset=since,
        steps=int(np.isfinite(leading[since:]).sum()),
        own_ns=own_ns,
        excess_ns=float(median(leading[since:])) * own_ns,
        device_excess_ns=float(median(device[since:])) * own_ns,
    )
