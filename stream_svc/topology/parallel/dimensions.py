"""The four zoom levels of a layout, and the elements that each is made of."""

import math
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stream_svc.topology.parallel.layout import Algorithm, Coordinates, Ints, Layout, join, split


class Dimension(StrEnum):
    """Named for the finest axis that is not folded. The values are the vendor's."""

    TP = "ep-dp-pp-cp-tp"  # an element is a rank
    CP = "ep-dp-pp-cp"  # a tensor-parallel group
    PP = "ep-dp-pp"  # one stage of one replica
    DP = "ep-dp"  # a replica

    @property
    def level(self) -> str:
        return self.name.lower()


class Element(NamedTuple):
    name: str
    x: int
    y: int
    dp: int
    pp: int
    cp: int
    tp: int
    ep: int  # the band of the grid that it is drawn in, not its expert group
    moe_tp: int
    formatted_ranks: str
    ranks: list[int]


def dimensions_of(layout: Layout) -> list[Dimension]:
    return [each for each in Dimension if each is not Dimension.CP or not layout.algorithm.for_inference]


def folded_axes(layout: Layout, dimension: Dimension) -> dict[str, int]:
    kept = dimension.split("-")
    return {name: size if name in kept else 1 for name, size in layout.axes.items()}


def element_of(layout: Layout, dimension: Dimension, ranks: ArrayLike) -> Ints:
    """The index of the element that holds each rank."""
    return join(layout.coordinates(ranks), folded_axes(layout, dimension))


def element_names(layout: Layout, dimension: Dimension, indexes: ArrayLike) -> list[str]:
    axes = folded_axes(layout, dimension)
    at = split(indexes, axes)
    shown = [name for name in ("dp", "pp", "cp", "tp") if axes[name] > 1]
    if not shown:
        return [""] * len(at.dp)
    pattern = "-".join(name + "{}" for name in shown)
    return list(map(pattern.format, *(getattr(at, name).tolist() for name in shown)))


def elements(layout: Layout, dimension: Dimension) -> list[Element]:
    """Every element, in the order of their indexes."""
    axes = folded_axes(layout, dimension)
    indexes = np.arange(math.prod(axes.values()))
    at = split(indexes, axes)
    x = (at.dp * axes["cp"] + at.cp) * axes["tp"] + at.tp
    numbers = np.stack([x, at.pp, at.dp, at.pp, at.cp, at.tp, *_expert_bands(layout, dimension, indexes, at)])
    owners = element_of(layout, dimension, np.arange(layout.world_size))
    members = np.argsort(owners, kind="stable").reshape(len(indexes), -1)
    # A replica whose stages lie apart prints one run for each stage.
    runs = layout.pp if dimension is Dimension.DP and not layout.algorithm.dp_last else 1
    if layout.world_size == 1:
        members = members[:, :0]
    names = element_names(layout, dimension, indexes)
    return [
        Element._make([name, *row, _format_runs(ranks, runs), ranks])
        for name, row, ranks in zip(names, numbers.T.tolist(), members.tolist(), strict=True)
    ]


def _expert_bands(layout: Layout, dimension: Dimension, indexes: Ints, at: Coordinates) -> tuple[Ints, Ints]:
    zeros = np.zeros_like(indexes)
    match layout.algorithm, dimension:
        case Algorithm.MINDIE, Dimension.TP:
            return indexes // layout.moe_tp % layout.ep, indexes % layout.moe_tp
        case Algorithm.MINDIE, _:
            return zeros, zeros
        case Algorithm.MINDSPEED, Dimension.TP | Dimension.CP:
            return (at.cp + layout.cp * at.dp) // (layout.dp * layout.cp // layout.ep), zeros
        case Algorithm.VLLM, Dimension.TP:
            return (at.tp + layout.tp * at.dp) // (layout.dp * layout.tp // layout.ep), zeros
    return zeros if layout.dp % layout.ep else at.dp // (layout.dp // layout.ep), zeros


def _format_runs(ranks: list[int], runs: int) -> str:
    length = len(ranks) // runs
    if length < 3:
        return ",".join(map(str, ranks))
    return ",".join(f"{first}-{first + length - 1}" for first in ranks[::length])
