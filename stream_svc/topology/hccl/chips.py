"""Chip names, as people and profiles write them."""

import re

from stream_svc.model.errors import InputError
from stream_svc.model.text import clipped
from stream_svc.topology.hccl.names import Device

# The chips whose selector is modelled. The 950 and 960 use another.
IN_SCOPE = (Device.A2, Device.A3, Device.A1, Device.P3)

_PATTERNS = {
    Device.A3: r"910_?93\d*|910c|a3",
    Device.A2: r"910b(\d.*)?|a2",
    Device.A1: r"910(a|pro[ab]|premiuma)?",
    Device.P3: r"310p3?",
    Device.P1: r"310p1",
    Device.A5: r"950.*|910_95.*",
    Device.A6: r"960.*",
}


def parse_chip(text: str) -> tuple[Device, ...]:
    """The chips that the name may stand for. Alternatives are joined by `|`."""
    chips: list[Device] = []
    for name in text.lower().replace(" ", "").split("|"):
        if name == "ascend910b":  # profiles say this of both A2 and A3
            chips += Device.A2, Device.A3
            continue
        short = name.removeprefix("ascend").removeprefix("atlas")
        chip = next((chip for chip, pattern in _PATTERNS.items() if re.fullmatch(pattern, short)), None)
        if chip is None:
            raise InputError(
                f"unknown chip `{clipped(text)}`; use 910, 910B (A2), 910_93 (A3), 310P3, 950 or 960"
            )
        chips.append(chip)
    return tuple(dict.fromkeys(chips))
