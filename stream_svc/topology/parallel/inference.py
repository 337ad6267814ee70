"""A layout from the groups seen, when nobody states one.

Every way to factor the world is tried. The answer is None unless the best fits agree on the pipeline:
ranks of different stages do different work, and taking them for peers would blame a healthy card.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, product
from operator import mul

from stream_svc.model.job import MAX_RANKS, Group
from stream_svc.topology.parallel.evidence import ByRole, fits
from stream_svc.topology.parallel.layout import MAX_AXIS_SIZE, Algorithm, Layout

# Groups of each role that every factoring is tried on. The winner is then checked against all.
SAMPLED_GROUPS = 8

_Sample = tuple[tuple[str, tuple[Group, ...]], ...]  # groups by role


def infer_layout(
    groups: Sequence[Group], roles: ByRole, world_size: int, point_to_point: Collection[int] | None
) -> Layout | None:
    if not 1 <= world_size <= MAX_RANKS:
        return None
    unnamed = [
        group for group in groups if group.role is None and group.whole and 1 < len(group.ranks) < world_size
    ]
    pipes = [group for group in unnamed if group.key in (point_to_point or ())]
    if pipes and "pp" not in roles:
        # Ring attention sends and receives too, but it never leaves a stage, so its groups are narrower.
        widest = max(map(_span, pipes))
        stride = math.gcd(
            *(rank - group.ranks[0] for group in pipes if _span(group) == widest for rank in group.ranks)
        )
        roles = {**roles, "pp": [group for group in pipes if _span(group) >= stride]}
    sample = _sample(roles)
    pipelined = None if point_to_point is None else bool(point_to_point)
    cuts = _cuts(unnamed, world_size)
    usual, other = (
        [layout for layout in _best_fits(world_size, order, sample, cuts, pipelined) if fits(layout, roles)]
        for order in (Algorithm.MEGATRON, Algorithm.MEGATRON_DP_LAST)
    )
    # Pairs of ranks that make short pipelines would also fit in one long one.
    shorter = "pp" in roles and usual and other and other[0].pp < usual[0].pp
    layouts = other if shorter or not usual else usual
    return layouts[0] if len({layout.pp for layout in layouts}) == 1 else None


def guessed_axes(layout: Layout, roles: ByRole) -> tuple[str, ...]:
    """Those that could have another size. Only its role tells a tp group from a cp or dp group."""
    # A group named dp may span cp as well. It is taken at its word.
    settled = ("pp", "cp") if "dp" in roles else ("pp",)
    others = _fitting(layout.world_size, layout.algorithm, _sample(roles))
    fitting = [
        other for other in others if all(getattr(other, axis) == getattr(layout, axis) for axis in settled)
    ]
    return tuple(axis for axis in ("tp", "cp", "dp") if len({getattr(other, axis) for other in fitting}) > 1)


def _sample(roles: ByRole) -> _Sample:
    return tuple(
        (role, tuple(members[:: math.ceil(len(members) / SAMPLED_GROUPS)])) for role, members in roles.items()
    )


def _span(group: Group) -> int:
    return max(group.ranks) - min(group.ranks)


def _cuts(groups: Sequence[Group], world_size: int) -> frozenset[int]:
    """Where one axis ends and the next begins: evenly spaced members show a stride and an extent."""
    cuts = set()
    for span, size in {(_span(group), len(group.ranks)) for group in groups}:
        stride, uneven = divmod(span, size - 1)
        if stride and not uneven and world_size % (stride * size) == 0:
            cuts |= {stride, stride * size}
    return frozenset(cuts - {1, world_size})


@lru_cache(maxsize=64)
def _best_fits(
    world_size: int,
    order: Algorithm,
    sample: _Sample,
    cuts: frozenset[int],
    pipelined: bool | None,
) -> list[Layout]:
    """One layout for each depth of pipeline that fits the sample as well as any."""
    roles = dict(sample)
    layouts = _fitting(world_size, order, sample)
    if pipelined is not None:
        layouts = _least(layouts, lambda layout: (layout.pp > 1) != pipelined)
    if "pp" in roles:
        layouts = _least(layouts, lambda layout: layout.pp)
    layouts = _least(layouts, lambda layout: len(cuts.difference(accumulate(layout.axes.values(), mul))))
    layouts = _least(layouts, lambda layout: layout.cp)
    return list({layout.pp: layout for layout in sorted(layouts, key=lambda layout: layout.dp)}.values())


@lru_cache(maxsize=16)
def _fitting(world_size: int, order: Algorithm, sample: _Sample) -> list[Layout]:
    roles = dict(sample)
    return [layout for layout in _factorings(world_size, order) if fits(layout, roles)]


def _least(layouts: list[Layout], cost: Callable[[Layout], int]) -> list[Layout]:
    least = min(map(cost, layouts), default=0)
    return [layout for layout in layouts if cost(layout) == least]


def _factorings(world_size: int, algorithm: Algorithm) -> Iterator[Layout]:
    divisors = [size for size in range(1, min(world_size, MAX_AXIS_SIZE) + 1) if world_size % size == 0]
    for tp, cp in product(divisors, repeat=2):
        rest, uneven = divmod(world_size, tp * cp)
        for pp in () if uneven else divisors:
            if rest % pp == 0 and rest // pp <= MAX_AXIS_SIZE:
                yield Layout(algorithm=algorithm, tp=tp, cp=cp, dp=rest // pp, pp=pp)
