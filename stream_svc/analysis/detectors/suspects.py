"""Ranks whose own work takes too long: beside like peers, beside their replica, or beside their own past."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from stream_svc.analysis.detectors.persistence import CLEAR_EXCESS, MIN_EXCESS, MIN_STEPS, Series, onset
from stream_svc.analysis.robust import median, median_of_others, quantile
from stream_svc.analysis.view import JobView
from stream_svc.model.columns import Floats, Mask

# A rank's past is a weaker yardstick than its peers: the work itself can change.
MIN_EXCESS_OVER_PAST = 0.10
MIN_PAST_STEPS = 3


@dataclass(frozen=True)
class Suspect:
    row: int
    yardstick: Literal["peers", "past"]
    persistent: bool
    onset: int  # a column
    steps: int  # since then
    own_ns: float  # the yardstick's own time
    excess_ns: float
    device_excess_ns: float  # NaN where device time is unknown
    past_ns: float | None = None

    @property
    def excess(self) -> float:
        return self.excess_ns / self.own_ns


def beside_peers(view: JobView, held: dict[int, float]) -> list[Suspect]:
    """`held` is the excess of each row that already has a finding, which lasts until it has cleared."""
    comparison = view.comparison
    persistent = np.zeros(len(comparison.grid.ranks), bool)
    brief = persistent.copy()
    both = []
    for excess in (comparison.own_excess, comparison.device_excess):
        series = _series(view, excess)
        least = min(max(MIN_EXCESS, 4 * series.spread()), 0.12)
        persistent |= series.persistent(least) | _beside_replica(view, excess, series, least)
        brief |= series.brief() & view.is_over
        both.append(series)
    brief &= np.maximum(both[0].steps, both[1].steps) < MIN_STEPS
    for row, excess_before in held.items():
        persistent[row] |= any(each.steps[row] and not each.has_cleared(row, excess_before) for each in both)
    suspects = []
    for row in np.flatnonzero(persistent | brief).tolist():
        own, device = comparison.own_excess[row], comparison.device_excess[row]
        # Waits that nothing recorded can fill the peers' own time, and then only device time tells.
        own_level, device_level = (np.nan_to_num(each.values[row, -MIN_STEPS:]).sum() for each in both)
        leading = own if np.isfinite(own).any() and own_level >= device_level else device
        leading = leading if np.isfinite(leading).any() else own
        since = onset(leading) if persistent[row] else int(np.argmax(np.isfinite(leading)))
        scale = float(median(np.fmin(comparison.peers_own[row, since:], comparison.grid.own[row, since:])))
        suspects.append(
            Suspect(
                row=row,
                yardstick="peers",
                persistent=bool(persistent[row]),
                onset=since,
                steps=int(np.isfinite(leading[since:]).sum()),
                own_ns=scale,
                excess_ns=float(median(leading[since:])) * scale,
                device_excess_ns=float(median(device[since:])) * scale,
            )
        )
    return [suspect for suspect in suspects if suspect.excess > 0]


def _series(view: JobView, excess: Floats) -> Series:
    peers = view.comparison.peers
    replicas = len(np.unique(peers.replica)) if peers.replica.max(initial=-1) >= 0 else len(excess)
    # Ranks of a replica share their batch's luck, and two ranks are each other's mirror.
    independent = max(replicas - 1, 1) / max(len(excess), 1)
    return Series(excess, len(excess) * view.steps_seen, independent)


def _beside_replica(view: JobView, excess: Floats, series: Series, least: float) -> Mask:
    """A long batch slows a whole replica, so its other ranks cancel that noise."""
    mates = median_of_others(excess, view.comparison.peers.replica)
    beyond_mates = Series((1 + excess) / np.maximum(1 + mates, 0.1) - 1, len(excess) * view.steps_seen, 0.5)
    # A mate that is unusually fast must not make this rank a suspect.
    above_peers = np.fmax(series.level(MIN_STEPS), series.level(8)) >= least - series.noise
    found: Mask = beyond_mates.persistent(least) & above_peers
    return found


def beside_their_past(view: JobView, held: dict[int, float]) -> list[Suspect]:
    """For ranks with no peers, or whose peers mostly slowed too. `held` is the past of each such row."""
    comparison = view.comparison
    work, like = comparison.work, comparison.peers.like
    known = np.isfinite(work)
    past_steps = np.maximum(known.sum(axis=1, keepdims=True) // 4, MIN_PAST_STEPS)
    in_past = np.cumsum(known, axis=1) <= past_steps
    found: dict[int, tuple[int, float]] = {}
    for measure in (comparison.own, work) if work is not comparison.own else (work,):
        past = median(np.where(in_past, measure, np.nan))
        growth = measure / np.maximum(past, 1)[:, None]
        # When all ranks grow, the work has changed.
        common = np.maximum(quantile(growth, 0.15, axis=0), 1)
        excess = np.where(in_past | (np.isfinite(growth).sum(axis=0) < 2), np.nan, growth / common - 1)
        slowed = _series(view, excess).persistent(MIN_EXCESS_OVER_PAST, float(np.median(past_steps)))
        sizes, counts = np.bincount(like + 1), np.bincount(like + 1, slowed)
        # Where all of a stage slowed, it is the stage; where few did, their peers are the better judge.
        stands_out = (sizes == 1) | (
            (2 * counts > sizes) & ((counts < sizes) | (not comparison.peers.is_pipeline))
        )
        for row in np.flatnonzero(slowed & stands_out[like + 1] & (like >= 0)).tolist():
            found.setdefault(
                row, (onset(excess[row]), float(median(np.where(in_past[row], comparison.own[row], np.nan))))
            )
    for row, past_ns in held.items():
        if not median(comparison.own[row][np.isfinite(comparison.own[row])][-5:]) < past_ns * (
            1 + 2 * CLEAR_EXCESS
        ):
            found[row] = (found[row][0] if row in found else max(work.shape[1] - MIN_STEPS, 0), past_ns)
    suspects = []
    for row, (since, past_ns) in found.items():
        device = comparison.device[row]
        suspects.append(
            Suspect(
                row=row,
                yardstick="past",
                persistent=True,
                onset=since,
                steps=int(known[row, since:].sum()),
                own_ns=past_ns,
                excess_ns=float(median(comparison.own[row, since:])) - past_ns,
                device_excess_ns=float(median(device[since:]) - median(device[in_past[row]])),
                past_ns=past_ns,
            )
        )
    return [suspect for suspect in suspects if suspect.own_ns > 0 and suspect.excess_ns > 0]
