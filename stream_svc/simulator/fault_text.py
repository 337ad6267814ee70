"""Faults as they are written on the command line: `device:rank=5,factor=1.25,onset=4`."""

from collections.abc import Callable
from typing import Any, cast, get_args

from stream_svc.model.errors import InputError
from stream_svc.simulator.spec import Fault, FaultKind, require_choice

_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    **dict.fromkeys(
        ("rank", "node", "stage", "onset", "end", "every", "lasts", "ramp"), (int, "a whole number")
    ),
    **dict.fromkeys(("factor", "seconds", "chance"), (float, "a number")),
    **dict.fromkeys(("role", "hccl_algo", "phase"), (str, "text")),
}
_SLOWDOWN = ("factor", "onset", "end", "every", "lasts", "chance", "ramp")
KEYS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("device", "host", "loader", "throttle"), ("rank", "node", "all", *_SLOWDOWN)),
    "link": ("rank", "node", "all", "role", *_SLOWDOWN),
    "stage": ("stage", *_SLOWDOWN),
    "stall": ("rank", "node", "role", "onset", "seconds", "phase"),
    **dict.fromkeys(("exception", "kill"), ("rank", "node", "role", "onset")),
    **dict.fromkeys(("other_op", "other_size", "extra_call"), ("rank", "role", "onset")),
    **dict.fromkeys(("exit", "deadlock", "lone_work"), ("rank", "onset")),
    **dict.fromkeys(("preempt", "requeue"), ("onset",)),
    "algorithm": ("rank", "node", "hccl_algo"),
}


def parse_fault(text: str) -> Fault:
    kind, _, settings = (part.strip() for part in text.partition(":"))
    try:
        require_choice("its kind", kind, get_args(FaultKind))
        return Fault(cast(FaultKind, kind), **_values(settings, KEYS[kind]))
    except InputError as error:
        raise InputError(f"fault `{text}`: {error}") from error


def _values(settings: str, keys: tuple[str, ...]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for setting in filter(str.strip, settings.split(",")):
        key, _, value = (part.strip() for part in setting.partition("="))
        require_choice("a key", key, keys)
        if key in values:
            raise InputError(f"{key} is given twice")
        if key == "all":
            if value:
                raise InputError("all takes no value")
            values["whole_job"] = True
            continue
        parse, meaning = _PARSERS[key]
        try:
            values[key] = parse(value)
        except ValueError:
            raise InputError(f"{key} must be {meaning}, not {value!r}") from None
    return values
