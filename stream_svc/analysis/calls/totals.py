"""What a job's calls add up to, over all of its attempts."""

import numpy as np

from stream_svc.analysis.node.totals import MAX_LABEL_CHARS
from stream_svc.model.bounded import BoundedDict
from stream_svc.model.columns import UNKNOWN, Floats, Ints, Rows, Strings
from stream_svc.model.state import Shape

MAX_ALGORITHMS = 63
# Each is two series. A job has a few dozen; the oldest go first.
MAX_BUS_KINDS = 1024

# The op, the reported algorithm, the group's role and the size class.
BusKey = tuple[str, str, str, str]


class CallTotalsState(Shape):
    waited_ns: Floats
    bus_totals: list[tuple[str, str, str, str, float, float]]  # a `BusKey`, then its bytes and seconds
    unaligned: int


class CallTotals:
    def __init__(self) -> None:
        # By rank. Waits in sends and receives are left out: a healthy pipeline is full of them.
        self.waited_ns: Floats = np.zeros(0)
        self.bus = BoundedDict[BusKey, tuple[float, float]](MAX_BUS_KINDS)  # bytes and seconds
        self.unaligned = 0
        self._algorithms = Strings()

    def add_waits(self, ranks: Ints, waits_ns: Ints) -> None:
        self.waited_ns = plus(self.waited_ns, np.bincount(ranks, waits_ns))

    def add_transfer(self, key: BusKey, bus_bytes: float, seconds: float) -> None:
        before = self.bus.get(key, (0.0, 0.0))
        self.bus[key] = before[0] + bus_bytes, before[1] + seconds

    def number_algorithm(self, name: str) -> int:
        name = name[:MAX_LABEL_CHARS]
        has_room = name in self._algorithms or len(self._algorithms.values) < MAX_ALGORITHMS
        return self._algorithms.number(name) if has_room and name != "unknown" else UNKNOWN

    def algorithm(self, number: int) -> str | None:
        return self._algorithms.values[number] if number >= 0 else None

    def save(self) -> CallTotalsState:
        bus = [(*key, *total) for key, total in self.bus.items()]
        return CallTotalsState(self.waited_ns, bus, self.unaligned)

    def load(self, state: CallTotalsState) -> None:
        self.waited_ns, self.unaligned = state.waited_ns, state.unaligned
        self.bus.update((row[:4], row[4:]) for row in state.bus_totals)


def plus(first: Floats, second: Rows) -> Floats:
    """The shorter counts as 0 where it ends."""
    shorter, longer = sorted((first, second), key=len)
    total = longer.astype(float)
    total[: len(shorter)] += shorter
    return total
