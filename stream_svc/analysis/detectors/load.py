"""Tells a rank that has more to do from one that is slower at the same work."""

from typing import Literal

import numpy as np

from stream_svc.analysis import thresholds
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.robust import mean, median, quantile, sampled
from stream_svc.analysis.steps.peers import ALL_TO_ALL_MIX, is_usual
from stream_svc.analysis.steps.series import Series
from stream_svc.model.columns import Floats, Ints, Mask

Reason = Literal["load", "rank", "either"]

_MATES_SAMPLED = 4


def reason_for(view: JobView, row: int, columns: Ints, signal: str) -> Reason:
    """Why the rank's kernels, or its own work, took longer in these steps."""
    comparison = view.comparison
    series, operators, peers = comparison.signals[signal], comparison.operators, comparison.peers
    level = float(mean(series.values[row, columns]))
    if _is_shared(view, row, columns):
        return "load"
    has_experts = peers.experts > 1 or is_usual(comparison.grid, ALL_TO_ALL_MIX)
    if operators is None:
        routing_is_unknown = has_experts and not (comparison.grid.received_bytes[row] > 0).any()
        return (
            "either" if routing_is_unknown or level < _reach_of_load(view, row, columns, series) else "rank"
        )
    excess, weights = operators.excess(row, columns), mean(operators.beside_peers(row, columns)[1], axis=0)
    if signal == "replica":
        # With the same batch, every operator is a reference.
        mates = np.setdiff1d(np.flatnonzero(peers.mates == peers.mates[row]), row)
        theirs = [operators.excess(mate, columns) for mate in mates[sampled(len(mates), _MATES_SAMPLED)]]
        excess -= median(np.array(theirs), axis=0)
    references = (operators.is_reference | (signal == "replica")) & np.isfinite(mean(excess, axis=0))
    if not references.any():
        return "either"
    # One by one, the references must bear it out. Few of them may show only a little of it.
    in_references = np.average(mean(excess, axis=0)[references], weights=weights[references])
    if in_references < max(
        level * (thresholds.LEAST_SLOWED if signal == "kernels" else 0.5), series.least / 2
    ):
        return "load"
    if (reached := breadth(excess, weights, references)) >= thresholds.BROAD:
        return "rank"
    # Where nothing in the job has ever made work differ, it may be a card whose memory keeps its speed.
    is_even = operators.is_reference.all() and not has_experts and not peers.context.any()
    may_be_card = (
        is_even and reached >= thresholds.BROAD / 2 and series.steps[row] >= 4 * thresholds.MIN_STEPS
    )
    return "either" if may_be_card else "load"


def is_confined(excess: Floats, weights: Floats, references: Mask) -> bool:
    return breadth(excess, weights, references) < thresholds.BROAD


def breadth(excess: Floats, weights: Floats, references: Mask) -> float:
    """The share of operators that are slower alike. It is 1 unless one that peers agree on is unchanged.

    `excess` is by step and operator, and `weights` is each operator's usual time.
    """
    levels = median(excess, axis=0)
    # What moves most operators together leaves no doubt about how they compare.
    changes = np.diff(excess, axis=0)
    noise = np.fmin(*(median(np.abs(each), axis=0) for each in (changes, changes - median(changes)[:, None])))
    error = np.nan_to_num(1.3 * noise / np.sqrt(len(excess)))
    shares = np.where(np.isfinite(levels), np.nan_to_num(weights), 0)
    shares /= max(shares.sum(), 1)
    # The time of a small operator is mostly its launch, which nothing changes.
    counted = shares >= 0.01
    if not (references := references & counted).any():
        return 1
    lowest, size = levels - error, np.average(levels[references], weights=shares[references])
    is_same = lowest[references].min() <= max(thresholds.HEALTHY_SPREAD, thresholds.LEAST_SLOWED * size)
    top = lowest[counted].max()
    is_near_top = levels >= min(thresholds.ALIKE * top, top - thresholds.HEALTHY_SPREAD)
    # Their number counts as well as their time, since attention or the experts alone can take most of that.
    share = float(np.average(is_near_top, weights=np.sqrt(shares))) if is_same else 1
    is_spared = references & (levels + error < thresholds.LEAST_SLOWED * top)
    return (
        min(share, thresholds.BROAD / 2) if (shares[is_spared] > thresholds.MAJOR_OPERATOR).any() else share
    )


def _reach_of_load(view: JobView, row: int, columns: Ints, series: Series) -> float:
    """How far load could lift a rank, by how much its like peers differ. A slow node says nothing of that."""
    like, nodes = view.comparison.peers.like, view.node_numbers[view.comparison.grid.ranks]
    levels, node = mean(series.values[:, columns]), nodes == nodes[row]
    suspected = node if (levels[node] >= levels[row] / 2).all() else np.arange(len(like)) == row
    others = levels[(like == like[row]) & ~suspected]
    spread = quantile(np.abs(others - median(others)), 0.75) - series.noise / np.sqrt(len(columns))
    # Few peers can agree by chance, hence the wide margin over what sound cards differ by.
    return float(np.fmax(2 * series.noise, 10 * (spread - thresholds.HEALTHY_SPREAD / 2)))


def _is_shared(view: JobView, row: int, columns: Ints) -> bool:
    """Whether all who had the same data took longer, in a shape in which cards do not fail."""
    comparison = view.comparison
    peers, values = comparison.peers, comparison.signals["references"].values
    mates = np.flatnonzero(peers.same_data == peers.same_data[row])

    def are_raised(rows: Ints) -> bool:
        return not (
            mean(values[np.ix_(rows, columns)]) < max(float(mean(values[row, columns])) / 2, 0.01)
        ).any()

    if peers.same_data[row] < 0 or np.isfinite(values[mates]).any(axis=1).sum() < 2 or not are_raised(mates):
        return False
    nodes = view.node_numbers[comparison.grid.ranks]
    if nodes[row] < 0:
        return bool(np.ptp(peers.like[mates]))
    # Neighbours in one node can share a cooler, or be the two dies of a card. Operators tell which it is.
    return bool(np.ptp(nodes[mates])) or not (
        comparison.operators or are_raised(np.flatnonzero(nodes == nodes[row]))
    )
