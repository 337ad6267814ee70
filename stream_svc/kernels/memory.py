"""Which bytes of an access lie outside the memory that a kernel may use."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Literal

from stream_svc.kernels.instructions import Access
from stream_svc.model.state import Shape

ChipFamily = Literal["910A", "910B", "310P", "950"]
Span = tuple[int, int]  # start, and the address after the end

KIB = 1024
_LARGEST = {"UB": 256 * KIB, "L1": 1024 * KIB, "L0A": 64 * KIB, "L0B": 64 * KIB, "L0C": 256 * KIB}
CAPACITY: dict[ChipFamily, dict[str, int]] = {
    "910A": _LARGEST,
    "310P": _LARGEST,
    "910B": _LARGEST | {"UB": 192 * KIB, "L1": 512 * KIB, "L0C": 128 * KIB},
    "950": _LARGEST | {"L1": 512 * KIB},
}
# Live allocations. Frameworks pool device memory, so a real program has a few thousand.
MAX_ALLOCATIONS = 50_000
# Reports of one address by one layer that are alive at once: a tensor passed as several arguments.
MAX_ALIASES = 256


class Allocations(Shape, dict=True):
    """The program's live allocations in device memory.

    Several layers of the runtime report each one. A byte counts as allocated while any of them holds it,
    so an overrun inside a pooled block is missed, and a valid access is never blamed.
    """

    sizes: dict[str, list[int]] = {}  # by "<address> <layer>"
    seen_any: bool = False
    missed_any: bool = False

    def __post_init__(self) -> None:
        self._spans: list[Span] | None = None

    def allocate(self, layer: str, address: int, size: int) -> None:
        self.seen_any, self._spans = True, None
        if len(self.sizes) >= MAX_ALLOCATIONS:
            raise ValueError(f"more than {MAX_ALLOCATIONS} allocations are alive")
        sizes = self.sizes.setdefault(f"{address} {layer}", [])
        # A free does not say which of several at one address it ends, so the largest size stays in front.
        sizes.insert(0, max([size, *sizes[:1]]))
        del sizes[MAX_ALIASES:]

    def free(self, layer: str, address: int) -> None:
        key = f"{address} {layer}"
        if key in self.sizes:
            self._spans = None
            self.sizes[key].pop()  # the smallest
            if not self.sizes[key]:
                del self.sizes[key]

    def spans(self) -> list[Span] | None:
        """None when the allocations are not all known."""
        if self.missed_any or not self.seen_any:
            return None
        if self._spans is None:
            self._spans = merged((int(key.split()[0]), sizes[0]) for key, sizes in self.sizes.items())
        return self._spans


def merged(regions: Iterable[tuple[int, int]]) -> list[Span]:
    """Sorted, disjoint spans that cover the given (address, size) regions."""
    spans: list[Span] = []
    for address, size in sorted(regions):
        if spans and address <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(spans[-1][1], address + size))
        elif size:
            spans.append((address, address + size))
    return spans


def bytes_outside(access: Access, spans: list[Span]) -> int:
    total = access.length * access.bursts
    if not total:
        return 0
    end = access.address + (access.bursts - 1) * access.pitch + access.length
    index = bisect_right(spans, access.address, key=lambda span: span[1])
    while index < len(spans) and spans[index][0] < end:
        total -= _bytes_below(access, spans[index][1]) - _bytes_below(access, spans[index][0])
        index += 1
    return total


def fits_some_chip(access: Access) -> bool:
    return not bytes_outside(access, [(0, _LARGEST[access.space])])


def _bytes_below(access: Access, address: int) -> int:
    bursts, rest = divmod(max(address - access.address, 0), access.pitch or access.length)
    return min(bursts * access.length + min(rest, access.length), access.bursts * access.length)
