"""Clears suspects whose long gaps are waits that nothing recorded, or whose replica simply has more to do."""

import numpy as np

from stream_svc.analysis.detectors.suspects import Suspect
from stream_svc.analysis.job.peers import SEND_MIX
from stream_svc.analysis.robust import median
from stream_svc.analysis.view import JobView


def is_device(suspect: Suspect) -> bool:
    return suspect.device_excess_ns >= 0.5 * suspect.excess_ns


def without_victims(view: JobView, suspects: list[Suspect]) -> list[Suspect]:
    peers = view.comparison.peers
    hiding = [suspect for suspect in suspects if _may_hide_a_wait(view, suspect)]
    hiding_rows = {suspect.row for suspect in hiding}
    certain = [suspect for suspect in suspects if suspect.row not in hiding_rows]
    worst_ns = max((suspect.excess_ns for suspect in certain), default=0.0)
    worst_in_replica: dict[int, float] = {}
    for suspect in certain:
        replica = int(peers.replica[suspect.row])
        worst_in_replica[replica] = max(worst_in_replica.get(replica, 0), suspect.excess_ns)
    # Ranks that are late together are each last only now and then, so their waits are pooled.
    waited_ns = np.zeros(peers.like.max(initial=0) + 2)
    for suspect in hiding:
        waited_ns[peers.like[suspect.row]] += _waited_ns(view, suspect)
    for suspect in hiding:
        delays_others = waited_ns[peers.like[suspect.row]] >= 0.1 * suspect.excess_ns
        explained = worst_ns >= 0.7 * suspect.excess_ns
        passes_it_on = worst_in_replica.get(int(peers.replica[suspect.row]), 0) >= 0.7 * suspect.excess_ns
        if not passes_it_on and (delays_others or (view.waited_ns is None and not explained)):
            certain.append(suspect)
    return certain


def _may_hide_a_wait(view: JobView, suspect: Suspect) -> bool:
    comparison = view.comparison
    grid, row = comparison.grid, suspect.row
    if is_device(suspect) or np.isnan(suspect.device_excess_ns):
        return False
    if comparison.peers.is_pipeline and grid.mix[row] and not grid.mix[row] & SEND_MIX:
        return True
    gaps = median(
        grid.gap_before_calls[:, suspect.onset :][comparison.peers.like == comparison.peers.like[row]]
    )
    usual = float(np.nanmin(gaps)) if len(gaps) > 1 and np.isfinite(gaps).any() else 0.0
    return bool(median(grid.gap_before_calls[row, suspect.onset :]) - usual >= 0.7 * suspect.excess_ns)


def _waited_ns(view: JobView, suspect: Suspect) -> float:
    rank = view.comparison.grid.ranks[suspect.row]
    return float(view.waited_ns[rank]) if view.waited_ns is not None and rank < len(view.waited_ns) else 0.0


def overloaded_replicas(view: JobView, suspects: list[Suspect]) -> set[int]:
    """Replicas that are slow as a whole, on several nodes. So many cards do not fail in just that shape."""
    comparison = view.comparison
    peers = comparison.peers
    overloaded = set()
    for replica in {int(peers.replica[suspect.row]) for suspect in suspects if is_device(suspect)} - {-1}:
        rows = np.flatnonzero(peers.replica == replica)
        nodes = {view.node_of(rank) for rank in comparison.grid.ranks[rows].tolist()}
        spans_nodes = len(nodes) > 1 or (None in nodes and len(np.unique(peers.like[rows])) > 1)
        excess = median(comparison.device_excess[rows, -8:])
        if spans_nodes and len(rows) > 2 and np.all(excess > 0.5 * np.max(excess)):
            overloaded.add(replica)
    return overloaded
