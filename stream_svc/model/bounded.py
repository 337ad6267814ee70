"""A dict that cannot outgrow its limit."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class BoundedDict(OrderedDict[_Key, _Value]):
    """A new key past `limit` displaces the oldest, which is handed to `on_evict`."""

    def __init__(
        self,
        limit: int,
        items: Mapping[_Key, _Value] | Iterable[tuple[_Key, _Value]] = (),
        *,
        on_evict: Callable[[_Key, _Value], object] | None = None,
    ) -> None:
        self.limit, self._on_evict = limit, on_evict
        super().__init__(items)

    def __setitem__(self, key: _Key, value: _Value) -> None:
        super().__setitem__(key, value)
        if len(self) > self.limit:
            oldest = self.popitem(last=False)
            if self._on_evict is not None:
                self._on_evict(*oldest)

    def __reduce__(self) -> tuple[Any, ...]:
        """For `copy`, which would otherwise leave out the limit."""
        return type(self), (self.limit, list(self.items())), vars(self)

    def renew(self, key: _Key, value: _Value) -> None:
        """Store it as the newest. Unlike `move_to_end`, this order is also the one that is saved."""
        self.pop(key, None)
        self[key] = value

    def remember(self, items: Iterable[tuple[_Key, _Value]]) -> list[_Value]:
        """Store the items, and return those that changed something."""
        changed = []
        for key, value in items:
            if self.get(key) != value:
                self[key] = value
                changed.append(value)
        return changed
