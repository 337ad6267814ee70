"""Who does the same work (like peers), and who works on the same batch (a replica)."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stream_svc.analysis.robust import median
from stream_svc.analysis.steps.history import StepGrid
from stream_svc.model.columns import UNKNOWN, Ints
from stream_svc.model.job import MAX_RANKS, Group
from stream_svc.model.ops import POINT_TO_POINT, Op
from stream_svc.topology.parallel.layout import Layout

SEND_MIX = sum(1 << op for op in POINT_TO_POINT)
ALL_TO_ALL_MIX = 1 << Op.ALL_TO_ALL | 1 << Op.ALL_TO_ALL_V | 1 << Op.ALL_TO_ALL_VC
_ACROSS_STAGES = ("pp", "mp", "embd", "embedding", "position_embd")
# Ranks whose numbers of kernels differ by more than this do different work.
_KERNEL_COUNT_RATIO = 1.25


@dataclass(frozen=True)
class Peers:
    """Labels for the rows of a `StepGrid`. UNKNOWN stands alone."""

    like: Ints
    replica: Ints
    is_pipeline: bool  # then `like` is the stage
    context: Ints  # the place in context parallelism; 0 without it
    experts: int  # replicas that exchange tokens in each layer

    @cached_property
    def pipelines(self) -> Ints:
        """Replicas, for a replay. Where they are unknown, each rank is one, or the whole pipeline."""
        if self.replica.max(initial=UNKNOWN) >= 0:
            return np.maximum(self.replica, 0)
        return np.arange(len(self.like)) * (not self.is_pipeline)

    @property
    def lockstep(self) -> Ints:
        return self.pipelines // self.experts

    @cached_property
    def same_work(self) -> Ints:
        """Like peers at the same place in the context, where other replicas have that place too."""
        if self.replica.max(initial=0) < 1:
            return self.like
        return _pairs(self.like, self.context)

    @cached_property
    def same_data(self) -> Ints:
        return _pairs(self.replica, self.context)

    @cached_property
    def mates(self) -> Ints:
        """Ranks that share a batch's luck. Across stages, it takes four replicas to tell which is slow."""
        return self.same_data if self.replica.max(initial=0) > 2 else _pairs(self.same_data, self.like + 1)

    @property
    def independent_share(self) -> float:
        """Ranks of a replica share their batch's luck, and two ranks are each other's mirror."""
        ranks = max(len(self.like), 1)
        replicas = len(np.unique(self.replica)) if self.replica.max(initial=UNKNOWN) >= 0 else ranks
        return max(replicas - 1, 1) / ranks


def find_peers(
    grid: StepGrid, layout: Layout | None, groups: Mapping[int, Group], sending: Collection[int], edges: Ints
) -> Peers:
    """`sending` is the groups that carry sends, and `edges` the pairs of ranks known to exchange them."""
    if layout is not None:
        inside = grid.ranks < layout.world_size
        place = layout.coordinates(np.where(inside, grid.ranks, 0))
        like, replica = np.where(inside, place.pp, UNKNOWN), np.where(inside, place.dp, UNKNOWN)
        is_pipeline, context, experts = layout.pp > 1, place.cp, layout.ep
    else:
        like, replica, is_pipeline = _from_groups(grid, groups, sending, edges)
        places = {rank: at for g in groups.values() if g.role == "cp" for at, rank in enumerate(g.ranks)}
        context = np.array([places.get(rank, 0) for rank in grid.ranks.tolist()], np.int64)
        experts = max((len(group.ranks) for group in groups.values() if group.role == "ep"), default=1)
    if experts == 1 and not context.any() and is_usual(grid, ALL_TO_ALL_MIX):
        experts = MAX_RANKS
    return Peers(like, replica, is_pipeline, context, experts)


def is_usual(grid: StepGrid, ops: int) -> bool:
    """Whether most ranks make such a call in most steps. One odd call says nothing of how a job works."""
    steps = np.count_nonzero(grid.calls > 0)
    return bool(3 * np.count_nonzero(grid.mix & ops) > 2 * steps)


def _pairs(first: Ints, second: Ints) -> Ints:
    """A label for each pair of labels."""
    return np.where(first >= 0, first * (second.max(initial=0) + 1) + second, UNKNOWN)


def _from_groups(
    grid: StepGrid, groups: Mapping[int, Group], sending: Collection[int], edges: Ints
) -> tuple[Ints, Ints, bool]:
    """Like peers, replicas, and whether it is a pipeline."""
    sends = is_usual(grid, SEND_MIX)
    if not sends and grid.mix.any():
        sending, edges = (), edges[:0]
    stages = [group.ranks for group in groups.values() if group.role == "stage"]
    within_stage = [group for group in groups.values() if _is_within_stage(group)]
    batches = [group.ranks for group in groups.values() if group.role in ("tp", "cp", "pp", "mp")]
    replica = _components(grid.ranks, batches) if batches else np.full(len(grid.ranks), UNKNOWN)
    if len(stages) > 1:
        return _components(grid.ranks, stages), replica, True
    across = [group.ranks for group in groups.values() if _is_pipeline(group, sending)]
    ringed = _components(grid.ranks, [group.ranks for group in within_stage])
    rows = {rank: row for row, rank in enumerate(grid.ranks.tolist())}
    pairs = [
        (a, b) for a, b in edges.tolist() if a in rows and b in rows and ringed[rows[a]] != ringed[rows[b]]
    ]
    across = [*map(tuple, pairs), *across] if pairs else across
    if not across and (within_stage or not sends):
        return _by_kernel_count(grid), replica, False
    # A group is of one stage unless two of its members lie on one pipeline.
    pipeline = _components(grid.ranks, across)
    same_stage = [group.ranks for group in within_stage]
    for group in groups.values():
        members = [rows[rank] for rank in group.ranks if rank in rows]
        if group.key not in sending and not group.role and len(set(pipeline[members])) == len(members):
            same_stage.append(group.ranks)
    return _components(grid.ranks, same_stage), replica, bool(across)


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
