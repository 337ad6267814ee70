"""Offsets between ranks' clocks, learnt from calls that their members leave at the same moment.

They only serve to tell which steps and calls belong together. No duration is ever taken across clocks.
"""

from stream_svc.model.columns import Ints


class Clocks:
    def __init__(self) -> None:
        self._parent: dict[int, tuple[int, int]] = {}

    @classmethod
    def of(cls, ranks: Ints, others: Ints, offsets_ns: Ints) -> "Clocks":
        clocks = cls()
        for link in zip(ranks.tolist(), others.tolist(), offsets_ns.tolist(), strict=True):
            clocks.link(*link)
        return clocks

    def link(self, rank: int, other: int, offset_ns: int) -> None:
        """`rank`'s time plus the offset is `other`'s time. The first link between two clocks stands."""
        (root, to_root), (other_root, to_other_root) = self.locate(rank), self.locate(other)
        if root != other_root:
            self._parent[root] = (other_root, offset_ns + to_other_root - to_root)

    def between(self, rank: int, other: int) -> int | None:
        (root, to_root), (other_root, to_other_root) = self.locate(rank), self.locate(other)
        return to_root - to_other_root if root == other_root else None

    def locate(self, rank: int) -> tuple[int, int]:
        """The rank whose clock stands for all that are linked to this one, and the offset to it."""
        path = []
        while rank in self._parent:
            path.append(rank)
            rank = self._parent[rank][0]
        offset = 0
        for passed in reversed(path):
            offset += self._parent[passed][1]
            self._parent[passed] = (rank, offset)
        return rank, offset
