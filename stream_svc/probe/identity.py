"""Who this rank is: its attempt, its card and its chip."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Mapping
from typing import Any

# For each kind of accelerator: the variable that narrows a process's view, and the container's.
_VISIBLE = {
    "npu": ("ASCEND_RT_VISIBLE_DEVICES", "ASCEND_VISIBLE_DEVICES"),
    "cuda": ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
}
_CHIPS = (
    (r"Ascend910_93", "910_93"),
    (r"Ascend(910_95|950)", "950"),
    (r"Ascend910B\d", "910B"),
    (r"Ascend910(A|B|Pro[AB]|PremiumA)$", "910"),
    (r"Ascend310P3", "310P3"),
)


def agree_on_attempt(store: Any, rank: int) -> str:
    """The time at which the attempt's first rank came, taken from the job's store without waiting.

    A launcher's own restart count differs between nodes, and begins anew when the job is resubmitted.
    """
    proposal = str(time.time_ns() // 1_000_000)
    try:
        joins = store.add(f"stream_svc/joins/{rank}", 0)
        return str(store.compare_set(f"stream_svc/attempt/{joins}", "", proposal).decode())
    except Exception:
        return proposal


def count_join(store: Any, rank: int) -> None:
    """Only a start that succeeded counts: a rank that missed one that failed would be a number behind."""
    with contextlib.suppress(Exception):
        store.add(f"stream_svc/joins/{rank}", 1)


def expected_card(environment: Mapping[str, str], *, accelerated: bool) -> int | None:
    """The card that launchers mean a rank to take, for the time before it has touched one."""
    local_rank = environment.get("LOCAL_RANK", "")
    if not local_rank.isdecimal():
        return None
    for kind, (process, container) in _VISIBLE.items():
        if environment.get(process) or (accelerated and environment.get(container)):
            return physical_card(kind, int(local_rank), environment)
    return int(local_rank) if accelerated else None


def physical_card(kind: str, index: int, environment: Mapping[str, str]) -> int | None:
    process, container = (environment.get(name, "").strip() for name in _VISIBLE[kind])
    if process:
        listed = _cards(process)
        if index >= len(listed):
            return None
        index = listed[index]
    # A container runtime numbers the cards that it mounts from 0, in ascending order.
    mounted = sorted(_cards(container))
    if index < len(mounted):
        return mounted[index]
    return None if container.startswith(("GPU-", "MIG-")) else index


def _cards(text: str) -> list[int]:
    """The numbers in `4,5`, `0-3` or `Ascend910-4`. Empty for anything else, such as UUIDs."""
    cards: list[int] = []
    for item in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"(?:Ascend\w+-)?(\d{1,3})(?:-(\d{1,3}))?", item)
        if match is None:
            return []
        cards += range(int(match[1]), int(match[2] or match[1]) + 1)
    return cards


def accelerator_in_use() -> tuple[str, Any]:
    """Its kind and PyTorch's module for it; None for the module on a CPU."""
    for kind in _VISIBLE:
        module = getattr(sys.modules.get("torch"), kind, None)
        # Asking a module that is not initialised would make a device context.
        if module is not None and module.is_initialized():
            return kind, module
    return "cpu", None


def card_in_use() -> dict[str, Any]:
    """Fields of the `rank` line; empty on a CPU. The current device belongs to the calling thread."""
    kind, module = accelerator_in_use()
    if module is None:
        return {}
    index = module.current_device()
    fields: dict[str, Any] = {"device": physical_card(kind, index, os.environ)}
    if kind == "npu":
        with contextlib.suppress(Exception):
            fields["chip"] = _chip(module.get_device_name(index))
    return fields


def _chip(name: str) -> str | None:
    return next((chip for pattern, chip in _CHIPS if re.match(pattern, name)), None)
