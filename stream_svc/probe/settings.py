"""The probe's options."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

# Carries the options from `stream-svc exec` to every process of the job.
LAUNCHER_VARIABLE = "STREAM_SVC_PROBE_SETTINGS"

# MiB for each rank: hours of a data-parallel job, and half a GiB for a node of eight.
DEFAULT_MAX_DISK_MIB = 64

# Entries of Flight Recorder's ring. It can only be read whole, with the GIL held, so its size is the
# probe's cost. Above the maximum a read would be felt in a step, and is made only when steps have stopped.
DEFAULT_BUFFER = 256
MAX_POLLED_BUFFER = 4096

# A job that asks its backend for durations gets the probe's.
_TIMING_VARIABLES = ("TORCH_NCCL_ENABLE_TIMING", "TORCH_HCCL_ENABLE_TIMING")


class Settings(NamedTuple):
    out: str
    job: str | None = None
    node: str | None = None
    timing: bool = False
    mspti: bool = False
    buffer: int | None = None
    max_disk_mib: int = DEFAULT_MAX_DISK_MIB

    @classmethod
    def from_launcher(cls) -> Settings | None:
        text = os.environ.get(LAUNCHER_VARIABLE)
        return cls(**json.loads(text)) if text else None

    def for_launcher(self) -> dict[str, str]:
        return {LAUNCHER_VARIABLE: json.dumps(self._asdict())}

    def wants_timing(self) -> bool:
        return self.timing or is_set(os.environ, *_TIMING_VARIABLES)


def is_set(environment: Mapping[str, str], *names: str) -> bool:
    """Whether any of these variables is true, as PyTorch reads them."""
    return any(environment.get(name, "").lower() in ("1", "y", "yes", "t", "true") for name in names)
