"""From a layout as someone states it to a valid one."""

import math
import re
from typing import Any

from stream_svc.model.errors import InputError
from stream_svc.model.job import LayoutHint
from stream_svc.model.text import clipped
from stream_svc.topology.parallel.layout import Algorithm, Layout, algorithm_named, require_divides

_NUMBERS = ("tp", "cp", "dp", "pp", "ep", "moe_tp", "ulysses", "window", "nd1", "nd2")
_KEYS = (*_NUMBERS, "order", "cp_algo", "tp2d")
_MINDSPEED_KEYS = {"cp_algo", "ulysses", "window", "tp2d", "nd1", "nd2"}


def layout_from_hint(hint: LayoutHint, algorithm: Algorithm, world_size: int | None, **more: Any) -> Layout:
    """Raises InputError if the hint breaks a rule of the algorithm or does not fill the world."""
    dp = hint.dp
    if dp is None:
        if world_size is None:
            raise InputError("dp is not given, and the number of ranks is not known")
        require_divides("tp*cp*pp", hint.tp * hint.cp * hint.pp, "the number of ranks", world_size)
        dp = world_size // (hint.tp * hint.cp * hint.pp)
    if algorithm is Algorithm.MINDIE and hint.ep > 0:
        more.setdefault("moe_tp", max(1, hint.tp * dp // hint.ep))
    layout = Layout(algorithm=algorithm, tp=hint.tp, cp=hint.cp, dp=dp, pp=hint.pp, ep=hint.ep, **more)
    if world_size not in (None, layout.world_size):
        raise InputError(f"tp*cp*dp*pp is {layout.world_size}, but there are {world_size} ranks")
    return layout


def parse_layout(text: str, world_size: int | None = None) -> Layout:
    """From text such as `tp=8,pp=4,dp=16`. Without dp and `world_size`, dp is the least that ep allows."""
    return _parse(text, world_size)[1]


def parse_hint(text: str) -> LayoutHint:
    """The same text, checked as far as it can be before the number of ranks is known."""
    return _parse(text, None)[0]


def _parse(text: str, world_size: int | None) -> tuple[LayoutHint, Layout]:
    more = _settings(text)
    mindspeed_keys = sorted(_MINDSPEED_KEYS.intersection(more))
    if mindspeed_keys or "moe_tp" in more:
        more.setdefault("order", (Algorithm.MINDSPEED if mindspeed_keys else Algorithm.MINDIE).value)
    hint = LayoutHint(**{key: more.pop(key) for key in LayoutHint.__struct_fields__ if key in more})
    algorithm = algorithm_named(hint.order or Algorithm.MEGATRON)
    if mindspeed_keys and algorithm is not Algorithm.MINDSPEED:
        raise InputError(f"{mindspeed_keys[0]} applies only with order=mindspeed")
    if hint.dp is None and world_size is None:
        world_size = hint.tp * hint.cp * hint.pp * _least_dp(hint, algorithm, more.get("moe_tp", 1))
    layout = layout_from_hint(hint, algorithm, world_size, **more)
    # MindStudio Insight lets these two pass, although neither describes a job.
    if algorithm is Algorithm.VLLM and layout.cp > 1:
        raise InputError("vLLM has no context parallelism, so cp must be 1")
    if layout.tp2d:
        require_divides("nd1", layout.nd1, "tp", layout.tp)
        require_divides("nd2", layout.nd2, "tp", layout.tp)
    return hint, layout


def _least_dp(hint: LayoutHint, algorithm: Algorithm, moe_tp: int) -> int:
    """Experts are spread over dp and, in some frameworks, over one more axis."""
    shared = hint.tp if algorithm.for_inference else hint.cp if algorithm is Algorithm.MINDSPEED else 1
    return math.lcm(hint.ep * moe_tp, shared) // shared


def _settings(text: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for piece in filter(None, re.split("[,，\\s]+", re.sub(r"\s*=\s*", "=", " ".join(text.split())))):
        key, _, value = piece.partition("=")
        key = key.lower()
        if key not in _KEYS:
            raise InputError(f"`{clipped(piece)}`: expected KEY=VALUE, with a key from {', '.join(_KEYS)}")
        if key in settings:
            raise InputError(f"{key} is given twice")
        settings[key] = _value(key, value)
    if not settings:
        raise InputError("expected sizes, such as tp=8,pp=4,dp=16")
    return settings


def _value(key: str, value: str) -> int | str | bool:
    if key in _NUMBERS:
        if not re.fullmatch("[1-9][0-9]{0,8}", value):
            raise InputError(f"{key} must be a whole number above 0, not `{clipped(value)}`")
        return int(value)
    if key == "tp2d":
        if value.lower() not in ("", "true", "false"):
            raise InputError(f"tp2d must be true or false, not `{clipped(value)}`")
        return value.lower() != "false"
    return value.replace("hybrid", "hybird")
