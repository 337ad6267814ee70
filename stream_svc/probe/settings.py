"""The probe's options, and the variables that make PyTorch record what it reads."""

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

_BUFFER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_HCCL_TRACE_BUFFER_SIZE")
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

    def recorder_variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """A ring size that the user has set stands, unless `buffer` is given."""
        size = str(self.buffer or buffer_size(environment) or DEFAULT_BUFFER)
        variables = {"TORCH_FR_BUFFER_SIZE": size, "TORCH_HCCL_TRACE_BUFFER_SIZE": size}
        if self.timing:
            variables.update(dict.fromkeys(_TIMING_VARIABLES, "1"))
        return variables


def buffer_size(environment: Mapping[str, str]) -> int | None:
    values = (environment.get(name, "").strip() for name in _BUFFER_VARIABLES)
    return next((int(value) for value in values if value.isdecimal() and int(value) > 0), None)


def timing_is_on(environment: Mapping[str, str]) -> bool:
    return any(environment.get(name, "").lower() in ("1", "y", "yes", "true") for name in _TIMING_VARIABLES)
