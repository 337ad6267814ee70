"""Communication times folded to each dimension, and the vendor's search for the slow rank.

Members of a collective finish together, so the one that spent least time in it came last. The search
goes from replicas to context-parallel groups to ranks. It is evidence only: it cannot see a slow stage,
and it lists a culprit's innocent neighbours.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from stream_svc.topology.parallel.dimensions import (
    Dimension,
    dimensions_of,
    element_names,
    folded_axes,
)
from stream_svc.topology.parallel.layout import Algorithm, Floats, Ints, Layout, join, split
from stream_svc.topology.parallel.rounding import round3

# The share of its group's longest time by which a member must fall short to be a suspect.
THRESHOLD = 0.05
TOP = 3
_NEGLIGIBLE_US = 1e-9
_PASSES = {"dp": Dimension.PP, "cp": Dimension.CP, "tp": Dimension.TP}
_UNFOLDABLE_ROLES = {Algorithm.MINDIE: ("moeTp", "exp"), Algorithm.VLLM: ("exp",)}


class Times(NamedTuple):
    """Time in the communicators of one role, waiting included. A rank with two of them has two rows."""

    indexes: Ints  # ranks, or elements once folded
    microseconds: Floats


class DrillDownSuspect(NamedTuple):
    element: int
    name: str
    synchronize_us: dict[str, float]  # by axis: how much longer the longest-waiting member took
    longest_us: dict[str, float]


class Advice(NamedTuple):
    matched: bool  # false: the layout does not fit the run
    top: list[DrillDownSuspect]

    @property
    def has_slow_rank(self) -> bool:
        return bool(self.top) or not self.matched


def fold_times(layout: Layout, dimension: Dimension, by_role: Mapping[str, Times]) -> dict[str, Times]:
    """For each role, the mean time of each element's ranks."""
    if dimension is Dimension.TP:
        return dict(by_role)
    if dimension is Dimension.DP or dimension not in dimensions_of(layout):
        return {}
    width = layout.tp if dimension is Dimension.CP else layout.tp * layout.cp
    folded = {}
    for role, times in by_role.items():
        if role and role not in _UNFOLDABLE_ROLES.get(layout.algorithm, ()):
            indexes, owner, counts = np.unique(
                times.indexes // width, return_inverse=True, return_counts=True
            )
            folded[role] = Times(indexes, round3(np.bincount(owner, weights=times.microseconds) / counts))
    return folded


def drill_down(layout: Layout, dimension: Dimension, by_role: Mapping[str, Times]) -> Advice:
    advice = Advice(True, [])
    parent_level = Dimension.DP
    fine_to_coarse = list(Dimension)
    for axis, level in _PASSES.items():
        if layout.axes[axis] == 1 or fine_to_coarse.index(level) < fine_to_coarse.index(dimension):
            continue
        times = fold_times(layout, level, {axis: by_role[axis]} if axis in by_role else {}).get(axis)
        if times is None or not len(times.indexes):
            advice = Advice(False, [])
            continue
        advice = Advice(True, _suspects(layout, axis, times, advice.top, parent_level))
        parent_level = level
    return advice


def _suspects(
    layout: Layout, axis: str, times: Times, parents: list[DrillDownSuspect], parent_level: Dimension
) -> list[DrillDownSuspect]:
    level = _PASSES[axis]
    axes = folded_axes(layout, level)
    indexes, first_rows = np.unique(times.indexes, return_index=True)
    inside = indexes < np.prod(list(axes.values()))
    indexes, spent = indexes[inside], times.microseconds[first_rows[inside]]

    at = split(indexes, axes)
    group = join(at, {**axes, axis: 1})
    longest_of_group = np.zeros(layout.world_size)
    np.maximum.at(longest_of_group, group, spent)
    longest = longest_of_group[group]
    synchronize = round3(longest - spent)

    # A suspect of the pass before keeps its whole group in the running, and no other.
    owner = join(at, folded_axes(layout, parent_level))
    inherited = {parent.element: parent for parent in parents}
    score = synchronize.copy()
    for parent in parents:
        score[owner == parent.element] += sum(parent.synchronize_us.values())
    with np.errstate(divide="ignore", invalid="ignore"):
        chosen = np.isin(owner, list(inherited)) if parents else synchronize / longest > THRESHOLD
    rows = np.flatnonzero(chosen & (longest >= _NEGLIGIBLE_US))
    rows = rows[np.argsort(-score[rows], kind="stable")[:TOP]]

    suspects = []
    for row, name in zip(rows, element_names(layout, level, indexes[rows]), strict=True):
        before = inherited.get(int(owner[row]), DrillDownSuspect(0, "", {}, {}))
        suspects.append(
            DrillDownSuspect(
                int(indexes[row]),
                name,
                {**before.synchronize_us, axis: float(synchronize[row])},
                {**before.longest_us, axis: float(longest[row])},
            )
        )
    return suspects
