"""Switches Flight Recorder on, unless its entries would point at freed memory.

An entry holds a bare pointer to its call's device event. Only the backend's watchdog clears it, and each
dump follows those that are left. So a dump can crash a job whose calls bypass the watchdog.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, MutableMapping

from stream_svc.probe.settings import DEFAULT_BUFFER, is_set

_SHARED, _NCCL, _HCCL = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_HCCL_TRACE_BUFFER_SIZE"
# What the probe has set, so that it can take that back when the script changes the mode before it joins.
_OURS = "STREAM_SVC_PROBE_SWITCHED_ON"


def hazard(backend: str, environment: Mapping[str, str]) -> str | None:
    """Why the ring of `gloo`, `nccl` or `hccl` must not be read. gloo's entries have no events."""
    for name in (f"TORCH_{backend.upper()}_BLOCKING_WAIT", f"{backend.upper()}_BLOCKING_WAIT"):
        if is_set(environment, name):
            return f"{name} is set"
    if backend == "hccl":
        for name in ("TORCH_HCCL_ASYNC_ERROR_HANDLING", "HCCL_ASYNC_ERROR_HANDLING"):
            # torch_npu reads it with `strtol`, so all that is not a number is 0 too.
            if name in environment and not re.match(r"\s*\+?0*[1-9]", environment[name]):
                return f"{name} is 0"
    return None


def switch_on(environment: MutableMapping[str, str], buffer: int | None, *, old_name: bool = False) -> None:
    """A ring size that the user has set stands, unless `buffer` is given."""
    for name, _, value in (item.partition("=") for item in environment.pop(_OURS, "").split()):
        if environment.get(name) == value:
            del environment[name]
    size = str(buffer or buffer_size(environment) or DEFAULT_BUFFER)
    names = [] if hazard("nccl", environment) else [_SHARED, _NCCL] if old_name else [_SHARED]
    names += [] if hazard("hccl", environment) else [_HCCL]
    ours = [name for name in names if environment.get(name) != size]
    environment.update(dict.fromkeys(ours, size))
    environment[_OURS] = " ".join(f"{name}={size}" for name in ours)


def buffer_size(environment: Mapping[str, str]) -> int | None:
    values = (environment.get(name, "").strip() for name in (_SHARED, _NCCL, _HCCL))
    return next((int(value) for value in values if value.isdecimal() and int(value) > 0), None)
