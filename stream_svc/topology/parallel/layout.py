"""A parallel layout: its sizes, the rules they obey, and where each rank sits."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stream_svc.model.errors import InputError

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

# The vendor's limits, in ranks. They also bound every array made from a layout.
MAX_AXIS_SIZE = 10_000
MAX_WORLD_SIZE = 1_000_000

SIZES = ("pp", "tp", "dp", "cp", "ep", "moe_tp")
# "hybird" is MindStudio Insight's spelling.
HYBRID_CP_ALGOS = ("hybird_cp_algo", "hybird_adaptive_cp_algo")
CP_ALGOS = ("ulysses_cp_algo", "megatron_cp_algo", *HYBRID_CP_ALGOS)


class Algorithm(StrEnum):
    MEGATRON = "megatron-lm(tp-cp-ep-dp-pp)"
    MEGATRON_DP_LAST = "megatron-lm(tp-cp-pp-ep-dp)"
    MINDSPEED = "mindspeed(tp-cp-ep-dp-pp)"
    MINDIE = "mindie-llm(tp-dp-ep-pp-moetp)"
    VLLM = "vllm(tp-pp-dp-ep)"

    @property
    def framework(self) -> str:
        return self.partition("(")[0]

    @property
    def order(self) -> str:
        return self.partition("(")[2].removesuffix(")")

    @property
    def dp_last(self) -> bool:
        return self in (Algorithm.MEGATRON_DP_LAST, Algorithm.VLLM)

    @property
    def for_inference(self) -> bool:
        return self in (Algorithm.MINDIE, Algorithm.VLLM)


def algorithm_named(name: str) -> Algorithm:
    """By its full name, its rank order or its framework. Megatron-LM wins where two share one."""
    for algorithm in Algorithm:
        short = algorithm.framework.partition("-")[0]
        if name in (algorithm, algorithm.order, algorithm.framework, short):
            return algorithm
    # Megatron-LM skips axes of size 1, and people leave them out: `tp-pp-dp`.
    axes = name.split("-")
    for algorithm in (Algorithm.MEGATRON, Algorithm.MEGATRON_DP_LAST):
        if axes == [axis for axis in algorithm.order.split("-") if axis in axes]:
            return algorithm
    raise InputError(f"unknown rank order `{name}`; use one of {', '.join(Algorithm)}")


class Coordinates(NamedTuple):
    tp: Ints
    cp: Ints
    dp: Ints
    pp: Ints


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Always valid: making one that breaks a rule raises InputError."""

    algorithm: Algorithm = Algorithm.MEGATRON
    tp: int = 1
    cp: int = 1
    dp: int = 1
    pp: int = 1
    # These two regroup the ranks that the four above make.
    ep: int = 1
    moe_tp: int = 1
    # MindSpeed only.
    cp_algo: str = ""
    ulysses: int = 1
    window: int = 1
    tp2d: bool = False
    nd1: int = 1
    nd2: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.algorithm, Algorithm):
            raise InputError(f"unknown layout algorithm `{self.algorithm}`")
        for name in SIZES:
            if not 1 <= getattr(self, name) <= MAX_AXIS_SIZE:
                raise InputError(f"{name} must be from 1 to {MAX_AXIS_SIZE}, not {getattr(self, name)}")
        if self.algorithm is Algorithm.MINDIE and self.cp != 1:
            raise InputError("MindIE has no context parallelism, so cp must be 1")
        if self.world_size > MAX_WORLD_SIZE:
            raise InputError(f"tp*cp*dp*pp is {self.world_size}, above the limit of {MAX_WORLD_SIZE} ranks")
        self._check_experts()
        if self.algorithm is Algorithm.MINDSPEED and self.cp_algo:
            self._check_mindspeed()

    def __str__(self) -> str:
        sizes = {name: getattr(self, name) for name in ("tp", "cp", "dp", "pp", "ep", "moe_tp")}
        return ",".join(f"{name}={size}" for name, size in sizes.items() if size > 1) or "dp=1"

    @property
    def world_size(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    @property
    def axes(self) -> dict[str, int]:
        """Sizes by axis, the fastest first: a rank is their mixed-radix number."""
        outer = ("pp", "dp") if self.algorithm.dp_last else ("dp", "pp")
        return {name: getattr(self, name) for name in ("tp", "cp", *outer)}

    def coordinates(self, ranks: ArrayLike) -> Coordinates:
        """For ranks below `world_size`. `.pp` is the pipeline stage."""
        return split(ranks, self.axes)

    def _check_experts(self) -> None:
        match self.algorithm:
            case Algorithm.MINDSPEED:
                require_divides("ep", self.ep, "dp*cp", self.dp * self.cp)
            case Algorithm.MINDIE:
                if self.moe_tp * self.ep != self.tp * self.dp:
                    raise InputError(
                        f"moe_tp*ep ({self.moe_tp * self.ep}) must equal tp*dp ({self.tp * self.dp})"
                    )
            case Algorithm.VLLM:
                if self.ep > 1:
                    require_divides("ep", self.ep, "dp*tp", self.dp * self.tp)
                    require_divides("tp", self.tp, "ep", self.ep)
            case _:
                require_divides("ep", self.ep, "dp", self.dp)

    def _check_mindspeed(self) -> None:
        if self.cp_algo not in CP_ALGOS:
            raise InputError(f"unknown cp_algo `{self.cp_algo}`; use one of {', '.join(CP_ALGOS)}")
        if self.tp2d:
            require_divides("nd1", self.nd1, "tp", self.tp)
            require_divides("nd2", self.nd2, "tp", self.tp)
        if self.cp_algo in HYBRID_CP_ALGOS:
            require_divides("ulysses", self.ulysses, "cp", self.cp)
        if self.tp2d:
            return
        if self.window < 1:
            raise InputError(f"window must be 1 or more, not {self.window}")
        if self.cp_algo == "hybird_cp_algo":
            require_divides("ulysses*window", self.ulysses * self.window, "cp", self.cp)
        if self.cp_algo == "megatron_cp_algo":
            require_divides("window", self.window, "cp", self.cp)


def require_divides(part_name: str, part: int, whole_name: str, whole: int) -> None:
    if part < 1 or whole % part:
        raise InputError(f"{part_name} ({part}) must divide {whole_name} ({whole})")


def split(indexes: ArrayLike, axes: dict[str, int]) -> Coordinates:
    """The digits of mixed-radix numbers."""
    rest = np.asarray(indexes, dtype=np.int64)
    digits = {}
    for name, size in axes.items():
        rest, digits[name] = np.divmod(rest, size)
    return Coordinates(**digits)


def join(coordinates: Coordinates, axes: dict[str, int]) -> Ints:
    """The inverse of `split`. An axis of size 1 adds nothing, whatever its coordinate."""
    index = np.zeros_like(coordinates.dp)
    for name, size in reversed(axes.items()):
        index = index * size + getattr(coordinates, name) % size
    return index
