"""Who does the same work (like peers), and who works on the same batch (a replica)."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from stream_svc.analysis.robust import median
from stream_svc.analysis.steps.history import StepGrid
from stream_svc.model.columns import UNKNOWN, Ints
from stream_svc.model.job import Group
from stream_svc.model.ops import POINT_TO_POINT
from stream_svc.topology.parallel.layout import Layout

SEND_MIX = sum(1 << op for op in POINT_TO_POINT)
_ACROSS_STAGES = ("pp", "mp", "embd", "embedding", "position_embd")
# Ranks whose numbers of kernels differ by more than this do different work.
_KERNEL_COUNT_RATIO = 1.25
_PEERS_SAMPLED = 16


@dataclass(frozen=True)
class Peers:
    """Labels for the rows of a `StepGrid`. UNKNOWN stands alone."""

    like: Ints
    replica: Ints
    is_pipeline: bool  # then `like` is the stage

    @property
    def independent_share(self) -> float:
        """Ranks of a replica share their batch's luck, and two ranks are each other's mirror."""
        ranks = max(len(self.like), 1)
        replicas = len(np.unique(self.replica)) if self.replica.max(initial=UNKNOWN) >= 0 else ranks
        return max(replicas - 1, 1) / ranks

    def like_rows(self, row: int) -> Ints:
        """Some of the row's like peers: enough for a median."""
        rows = np.flatnonzero(self.like == self.like[row])
        sample: Ints = rows[rows != row][:: len(rows) // _PEERS_SAMPLED + 1]
        return sample


def find_peers(
    grid: StepGrid, layout: Layout | None, groups: Mapping[int, Group], sending: Collection[int], edges: Ints
) -> Peers:
    """`sending` is the groups that carry sends, and `edges` the pairs of ranks known to exchange them."""
    if layout is not None:
        inside = grid.ranks < layout.world_size
        place = layout.coordinates(np.where(inside, grid.ranks, 0))
        return Peers(np.where(inside, place.pp, UNKNOWN), np.where(inside, place.dp, UNKNOWN), layout.pp > 1)
    stages = [group.ranks for group in groups.values() if group.role == "stage"]
    within_stage = [group for group in groups.values() if _is_within_stage(group)]
    batches = [group.ranks for group in groups.values() if group.role in ("tp", "cp", "pp", "mp")]
    replica = _components(grid.ranks, batches) if batches else np.full(len(grid.ranks), UNKNOWN)
    if len(stages) > 1:
        return Peers(_components(grid.ranks, stages), replica, True)
    across = [group.ranks for group in groups.values() if _is_pipeline(group, sending)]
    ringed = _components(grid.ranks, [group.ranks for group in within_stage])
    rows = {rank: row for row, rank in enumerate(grid.ranks.tolist())}
    pairs = [
        (a, b) for a, b in edges.tolist() if a in rows and b in rows and ringed[rows[a]] != ringed[rows[b]]
    ]
    across = [*map(tuple, pairs), *across] if pairs else across
    if not across and (within_stage or not np.any(grid.mix & SEND_MIX)):
        return Peers(_by_kernel_count(grid), replica, False)
    # A group is of one stage unless two of its members lie on one pipeline.
    pipeline = _components(grid.ranks, across)
    same_stage = [group.ranks for group in within_stage]
    for group in groups.values():
        members = [rows[rank] for rank in group.ranks if rank in rows]
        if group.key not in sending and not group.role and len(set(pipeline[members])) == len(members):
            same_stage.append(group.ranks)
    return Peers(_components(grid.ranks, same_stage), replica, bool(across))


def _is_within_stage(group: Group) -> bool:
    words = (group.role or "").replace("-", "_").split("_")
    return words[0] in ("tp", "dp", "cp", "ep", "exp") and not set(words) & set(_ACROSS_STAGES)


def _is_pipeline(group: Group, sending: Collection[int]) -> bool:
    is_pp = (group.role or "").split("_")[0] == "pp"
    return len(group.ranks) > 1 and (is_pp or (group.key in sending and not group.role))


def _components(ranks: Ints, sets: Iterable[tuple[int, ...]]) -> Ints:
    """Labels from 0, in order of lowest rank, that are equal for ranks joined through any of the sets."""
    parent: dict[int, int] = {}

    def root(rank: int) -> int:
        while parent.get(rank, rank) != rank:
            parent[rank] = parent.get(parent[rank], parent[rank])
            rank = parent[rank]
        return rank

    for members in sets:
        roots = {root(rank) for rank in members}
        parent.update(dict.fromkeys(roots, min(roots, default=0)))
    return np.unique([root(rank) for rank in ranks.tolist()], return_inverse=True)[1].astype(np.int64)


def _by_kernel_count(grid: StepGrid) -> Ints:
    counts = np.nan_to_num(median(grid.tasks[:, -32:]))
    order = np.argsort(counts)
    ordered = counts[order]
    labels = np.zeros(len(counts), np.int64)
    labels[order[1:]] = np.cumsum((ordered[1:] > ordered[:-1] * _KERNEL_COUNT_RATIO + 2) & (ordered[:-1] > 0))
    return labels
