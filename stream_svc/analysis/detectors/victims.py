"""Clears suspects whose long gaps are waits that nothing recorded, or whose replica simply has more to do."""

from collections import defaultdict

import numpy as np

from stream_svc.analysis.detectors.suspect import Suspect
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.robust import median
from stream_svc.analysis.steps.comparison import Comparison
from stream_svc.analysis.steps.peers import SEND_MIX

# A delay that explains this share of another is taken to be its cause.
_EXPLAINS = 0.7


def without_victims(view: JobView, suspects: list[Suspect]) -> list[Suspect]:
    """A suspect that may hide a wait stays only if others wait for it, and no mate's delay explains it."""
    peers = view.comparison.peers
    overloaded = _overloaded_replicas(view, suspects)
    suspects = [suspect for suspect in suspects if peers.replica[suspect.row] not in overloaded]
    suspects = [suspect for suspect in suspects if not _is_outwaited(view, suspect)]
    certain, doubtful = [], []
    worst_ns: dict[int, float] = defaultdict(float)  # by replica
    # Ranks that are late together are each last only now and then, so a stage's waits are pooled.
    waited_ns: dict[int, float] = defaultdict(float)
    for suspect in suspects:
        if _may_hide_a_wait(view.comparison, suspect):
            doubtful.append(suspect)
            waited_ns[peers.like[suspect.row]] += _waited_ns(view, suspect)
        else:
            certain.append(suspect)
            replica = peers.replica[suspect.row]
            worst_ns[replica] = max(worst_ns[replica], suspect.excess_ns)
    worst_of_all_ns = max(worst_ns.values(), default=0.0)
    for suspect in doubtful:
        if view.waited_ns is None:
            stays = worst_of_all_ns < _EXPLAINS * suspect.excess_ns
        else:
            has_mates = len(view.groups) > 1 or peers.is_pipeline
            passes_it_on = has_mates and worst_ns[peers.replica[suspect.row]] >= _EXPLAINS * suspect.excess_ns
            stays = not passes_it_on and waited_ns[peers.like[suspect.row]] >= 0.1 * suspect.excess_ns
        if stays:
            certain.append(suspect)
    return certain


def _is_outwaited(view: JobView, suspect: Suspect) -> bool:
    """Long gaps in a step or two prove little while all wait far longer for a rank that sent no data."""
    if suspect.persistent or suspect.cause == "device" or view.waited_ns is None:
        return False
    latest = int(np.argmax(view.waited_ns))
    longer = view.waited_ns[latest] > suspect.excess_ns > 10 * _waited_ns(view, suspect)
    return bool(longer and latest not in view.members)


def _may_hide_a_wait(comparison: Comparison, suspect: Suspect) -> bool:
    grid, row, since = comparison.grid, suspect.row, suspect.onset
    if suspect.cause == "device":
        return False
    like = comparison.peers.like_rows(row)
    if median(grid.calls[row, since:]) < median(grid.calls[like, since:].ravel()):
        return True
    if suspect.cause == "unknown":
        return False
    if comparison.peers.is_pipeline and grid.mix[row] and not grid.mix[row] & SEND_MIX:
        return True
    gaps = median(grid.gap_before_calls[[row, *like], since:])
    usual = np.fmin.reduce(gaps) if len(like) else 0.0
    return bool(gaps[0] - usual >= _EXPLAINS * suspect.excess_ns)


def _waited_ns(view: JobView, suspect: Suspect) -> float:
    """In each of its slow steps. The waits of finished files are spread over all of their steps."""
    spread = 1.0 if view.is_live else max(view.steps_seen / suspect.steps, 1.0)
    return view.waited_for_ns(int(view.comparison.grid.ranks[suspect.row])) * spread


def _overloaded_replicas(view: JobView, suspects: list[Suspect]) -> set[int]:
    """Replicas that are slow as a whole, on several nodes. So many cards do not fail in just that shape."""
    comparison = view.comparison
    peers = comparison.peers
    overloaded = set()
    for replica in {int(peers.replica[each.row]) for each in suspects if each.cause != "host"} - {-1}:
        rows = np.flatnonzero(peers.replica == replica)
        nodes = set(view.node_numbers[comparison.grid.ranks[rows]].tolist())
        spans_nodes = len(nodes) > 1 or (-1 in nodes and np.ptp(peers.like[rows]))
        excess = median(comparison.work_excess[rows, -8:])
        if spans_nodes and len(rows) > 2 and np.all(excess > 0.5 * np.max(excess)):
            overloaded.add(replica)
    return overloaded
