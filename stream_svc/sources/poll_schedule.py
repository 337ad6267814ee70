"""Decides what to look at next, so that idle cost does not grow with the number of things watched."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)

# What has changed is likely to change again, so it is looked at in every turn for this long.
WARM_S = 10.0


class PollSchedule(Generic[Item]):
    """Items in order of `priority`, cut into tiers. Each tier is `(items in it, items in a turn)`."""

    def __init__(self, tiers: Sequence[tuple[int | None, int]], priority: Callable[[Item], Any]) -> None:
        self._tiers = tiers
        self._priority = priority
        self._items: dict[Item, None] = {}
        self._ordered: list[Item] | None = None
        self._warm_until: dict[Item, float] = {}
        self._cursors = [0] * len(tiers)

    def add(self, item: Item) -> None:
        self._items[item] = None
        self._ordered = None

    def discard(self, item: Item) -> None:
        self._items.pop(item, None)
        self._warm_until.pop(item, None)
        self._ordered = None

    def warm(self, item: Item, now_s: float) -> None:
        self._warm_until[item] = now_s + WARM_S

    def turn(self, now_s: float) -> list[Item]:
        if self._ordered is None:
            self._ordered = sorted(self._items, key=self._priority)
        self._warm_until = {item: until for item, until in self._warm_until.items() if until > now_s}
        due = list(self._warm_until)
        start = 0
        for tier, (size, share) in enumerate(self._tiers):
            end = len(self._ordered) if size is None else min(start + size, len(self._ordered))
            first = start + self._cursors[tier]
            if first >= end or end - start <= share:
                first = start
            due += self._ordered[first : min(first + share, end)]
            self._cursors[tier] = first + share - start
            start = end
        return list(dict.fromkeys(due))
