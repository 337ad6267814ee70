"""What the probe knows that it misses. Each goes into the event lines, and once to standard error."""

from __future__ import annotations

from typing import NamedTuple

from stream_svc.probe.files import line
from stream_svc.probe.guard import warn_once


class ProbeBlindSpot(NamedTuple):
    what: str
    remedy: str
    hides_waits: bool = True


NATIVE_CALLS = ProbeBlindSpot(
    "Waits for collectives that C++ code launches by itself are not measured.",
    "Use a profiler's trace, or --mspti on Ascend.",
)
OTHER_WAITS = ProbeBlindSpot(
    "The script waits for communication whose launch the probe does not see.",
    "Use a profiler's trace, or --mspti on Ascend.",
)
CAPTURED_CALLS = ProbeBlindSpot(
    "Waits for collectives inside a captured graph are not measured.",
    "Run without graph capture, or use a profiler's trace.",
)
NO_TAPS = ProbeBlindSpot(
    "Waits are not measured, because this PyTorch differs from those that the probe knows.",
    "Upgrade stream-svc.",
)


def no_recorder(reason: str) -> ProbeBlindSpot:
    return ProbeBlindSpot(
        f"Flight Recorder is not read, because {reason}. A hang on the device shows in stacks alone.",
        "Compare the ranks' stacks when the job stops.",
        hides_waits=False,
    )


class BlindSpots:
    def __init__(self) -> None:
        self._known: dict[ProbeBlindSpot, bool] = {}  # whether it has been written

    def add(self, spot: ProbeBlindSpot) -> None:
        self._known.setdefault(spot, False)

    def new_lines(self, rank: int) -> list[str]:
        new = [spot for spot, written in list(self._known.items()) if not written]
        for spot in new:
            self._known[spot] = True
            if rank == 0:
                warn_once(spot.what.rstrip("."), spot.remedy)
        return [_line(spot, rank) for spot in new]

    def all_lines(self, rank: int) -> list[str]:
        return [_line(spot, rank) for spot in list(self._known)]


def _line(spot: ProbeBlindSpot, rank: int) -> str:
    return line({"kind": "blind_spot", "rank": rank, **spot._asdict()})
