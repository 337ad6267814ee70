"""A rank whose own work takes too long, before the victims among such ranks are cleared."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Suspect:
    row: int
    baseline: Literal["peers", "past"]
    persistent: bool
    onset: int  # a column
    steps: int  # since then
    own_ns: float  # the baseline's own time
    excess_ns: float
    device_excess_ns: float  # NaN where device time is unknown

    @property
    def excess(self) -> float:
        return self.excess_ns / self.own_ns

    @property
    def cause(self) -> Literal["device", "host", "unknown"]:
        if math.isnan(self.device_excess_ns):
            return "unknown"
        return "device" if self.device_excess_ns >= 0.5 * self.excess_ns else "host"
