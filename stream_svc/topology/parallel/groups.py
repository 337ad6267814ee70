"""The communication groups of a layout.

Every type of group is a set of varying axes over a list of axes whose mixed-radix number is the
element's index: a group is the indexes that agree on all other axes.
"""

import math
from typing import NamedTuple

import numpy as np

from stream_svc.topology.parallel.dimensions import Dimension, folded_axes
from stream_svc.topology.parallel.layout import HYBRID_CP_ALGOS, Algorithm, Ints, Layout

Axes = dict[str, int]

_BASIC_TYPES: dict[str, tuple[str, ...]] = {"tp": ("tp",), "dp": ("dp",), "pp": ("pp",)}
PLAIN_TYPES = {
    **_BASIC_TYPES,
    "cp": ("cp",),
    "dp-cp": ("dp", "cp"),
    "tp-dp": ("tp", "dp"),
    "tp-cp": ("tp", "cp"),
    "tp-dp-cp": ("tp", "dp", "cp"),
    "mp": ("tp", "pp"),
}
_EXPERT_TYPES = {
    "exp": ("ep",),
    "tp_exp": ("tp", "ep"),
    "dp_modulo_exp": ("dp",),
    "dp_modulo_exp_cp": ("dp", "cp"),
    "mp_exp": ("tp", "ep", "pp"),
}


class GroupType(NamedTuple):
    axes: Axes
    varying: tuple[str, ...]

    def members(self) -> Ints:
        """One row for each group: members ascend, and so do the rows' first members."""
        names = list(reversed(self.axes))
        grid = np.arange(math.prod(self.axes.values())).reshape([self.axes[name] for name in names])
        varying_last = sorted(range(len(names)), key=lambda axis: names[axis] in self.varying)
        return grid.transpose(varying_last).reshape(-1, math.prod(self.axes[name] for name in self.varying))


def communication_groups(layout: Layout, dimension: Dimension = Dimension.TP) -> dict[str, Ints]:
    """Each type's groups, one to a row. Members are element indexes, which at TP level are ranks."""
    return {name: kind.members() for name, kind in _group_types(layout, dimension).items()}


def _group_types(layout: Layout, dimension: Dimension) -> dict[str, GroupType]:
    algorithm = layout.algorithm
    if dimension is Dimension.DP and algorithm is not Algorithm.MINDIE:
        return {}
    axes = folded_axes(layout, dimension)
    sizes = {**axes, "ep": layout.ep, "moe_tp": layout.moe_tp}
    types = _emitted(_BASIC_TYPES if algorithm.for_inference else PLAIN_TYPES, axes, sizes)
    if layout.ep > 1:
        types |= _expert_types(layout, dimension, axes, sizes)
    if algorithm is Algorithm.MINDSPEED:
        types |= _context_types(layout, axes) | _tensor_2d_types(layout, axes)
    return types


def _emitted(types: dict[str, tuple[str, ...]], axes: Axes, sizes: Axes) -> dict[str, GroupType]:
    return {
        name: GroupType(axes, varying)
        for name, varying in types.items()
        if all(sizes[axis] > 1 for axis in varying)
    }


def _divided(axes: Axes, name: str, inner: str, size: int, outer: str) -> Axes:
    """`axes` with one of them cut, in place, into an inner axis of `size` and an outer one."""
    result: Axes = {}
    for axis, whole in axes.items():
        result |= {inner: size, outer: whole // size} if axis == name else {axis: whole}
    return result


def _expert_types(layout: Layout, dimension: Dimension, axes: Axes, sizes: Axes) -> dict[str, GroupType]:
    match layout.algorithm, dimension:
        case Algorithm.MEGATRON | Algorithm.MEGATRON_DP_LAST, _:
            return _emitted(_EXPERT_TYPES, _divided(axes, "dp", "ep", layout.ep, "dp"), sizes)
        case Algorithm.MINDSPEED, Dimension.TP | Dimension.CP:
            merged = {**axes, "cp": 1, "dp": layout.dp * layout.cp}
            return _emitted(_EXPERT_TYPES, _divided(merged, "dp", "ep", layout.ep, "dp"), sizes)
        case Algorithm.MINDIE, Dimension.TP:
            regrouped = {"moe_tp": layout.moe_tp, "ep": layout.ep, "pp": layout.pp}
            return _emitted({"moeTp": ("moe_tp",), "exp": ("ep",)}, regrouped, sizes)
        case Algorithm.VLLM, Dimension.TP:
            return {"exp": GroupType(_divided(axes, "dp", "ep", layout.ep // layout.tp, "dp"), ("tp", "ep"))}
    return {}


def _context_types(layout: Layout, axes: Axes) -> dict[str, GroupType]:
    if axes["cp"] == 1:
        return {}
    types = {}
    if layout.cp_algo in HYBRID_CP_ALGOS:
        axes = _divided(axes, "cp", "ulysses", layout.ulysses, "cp")
        types = {"cp_ulysses": GroupType(axes, ("ulysses",)), "cp_ring": GroupType(axes, ("cp",))}
    if layout.cp_algo in ("hybird_cp_algo", "megatron_cp_algo") and not layout.tp2d:
        types["cp_ring_intra"] = GroupType(_divided(axes, "cp", "window", layout.window, "cp"), ("window",))
    return types


def _tensor_2d_types(layout: Layout, axes: Axes) -> dict[str, GroupType]:
    types: dict[str, GroupType] = {}
    for name, size in (("nd1", layout.nd1), ("nd2", layout.nd2)):
        # Without a cp_algo, nothing has checked these sizes.
        if layout.tp2d and axes["tp"] > 1 and size > 0 and axes["tp"] % size == 0:
            halves = _divided(axes, "tp", "dim1", size, "dim2")
            types |= {f"{name}_{half}": GroupType(halves, (half,)) for half in ("dim1", "dim2")}
    return types
