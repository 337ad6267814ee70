"""Tests a layout against the communicators that a job was seen to use."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from stream_svc.model.job import Group
from stream_svc.topology.parallel.groups import PLAIN_TYPES
from stream_svc.topology.parallel.layout import Layout, join

# The axes along which a role's members may differ. Expert groups are not here: their places differ
# between releases of one framework, and they say nothing about stages.
_VARYING = {name.replace("-", "_"): axes for name, axes in PLAIN_TYPES.items()} | {
    "stage": ("tp", "cp", "dp")
}
_ALIASES = {"pp_new_stream": "pp", "cp_dp": "dp_cp"}
_MAX_RANKS_QUOTED = 8

ByRole = Mapping[str, Sequence[Group]]


def by_role(groups: Iterable[Group]) -> dict[str, list[Group]]:
    """The groups whose role fixes their place in a layout."""
    stated: dict[str | None, list[Group]] = {}
    for group in groups:
        if group.ranks:
            stated.setdefault(group.role, []).append(group)
    found: dict[str, list[Group]] = {}
    for name, members in stated.items():
        role = (name or "").lower().replace("-", "_")
        if (role := _ALIASES.get(role, role)) in _VARYING:
            found.setdefault(role, []).extend(members)
    return found


def fits(layout: Layout, groups: ByRole) -> bool:
    # Sizes first: they rule out nearly every wrong layout, at no cost.
    sizes_fit = all(_size_fits(layout, role, members[0].size) for role, members in groups.items())
    return sizes_fit and next(contradictions(layout, groups), None) is None


def contradictions(layout: Layout, groups: ByRole) -> Iterator[str]:
    """One sentence for each role whose groups do not fit."""
    for role, members in groups.items():
        wrong_sizes = {
            size for size in {group.size for group in members} if not _size_fits(layout, role, size)
        }
        misplaced = _misplaced(layout, role, members)
        wrong = [
            group for group, out in zip(members, misplaced, strict=True) if out or group.size in wrong_sizes
        ]
        if not wrong:
            continue
        first = wrong[0]
        ranks = ", ".join(map(str, first.ranks[:_MAX_RANKS_QUOTED])) + ", ..." * (
            len(first.ranks) > _MAX_RANKS_QUOTED
        )
        why = (
            f"has {first.size} members, not {_size(layout, _VARYING[role])}"
            if first.size in wrong_sizes
            else "joins ranks that the layout keeps apart"
        )
        yield (
            f"The layout {layout} ({layout.algorithm.order}) contradicts {len(wrong)} of the {len(members)} "
            f"{role} groups seen: {first.label} (ranks {ranks}) {why}."
        )


def _size(layout: Layout, axes: tuple[str, ...]) -> int:
    return math.prod(layout.axes[axis] for axis in axes)


def _size_fits(layout: Layout, role: str, size: int | None) -> bool:
    if size is None or role == "stage":
        return True
    if role == "pp" and size == 2:  # frameworks make a communicator for each pair of neighbours
        return layout.pp > 1
    # Gradients travel over dp and cp together, and people call that group `dp` too.
    return size == _size(layout, _VARYING[role]) or (role == "dp" and size == layout.dp * layout.cp)


def _misplaced(layout: Layout, role: str, members: Sequence[Group]) -> list[bool]:
    counts = np.array([len(group.ranks) for group in members])
    ranks = np.fromiter(chain.from_iterable(group.ranks for group in members), np.int64, counts.sum())
    starts = counts.cumsum() - counts

    def differ(varying: tuple[str, ...]) -> NDArray[np.bool_]:
        fixed = join(layout.coordinates(ranks), layout.axes | dict.fromkeys(varying, 1))
        return np.not_equal(np.maximum.reduceat(fixed, starts), np.minimum.reduceat(fixed, starts))

    apart = differ(_VARYING[role])
    if role == "dp" and layout.cp > 1:
        apart = np.where([group.size == layout.dp for group in members], apart, differ(_VARYING["dp_cp"]))
    return list((apart | (np.maximum.reduceat(ranks, starts) >= layout.world_size)).tolist())
