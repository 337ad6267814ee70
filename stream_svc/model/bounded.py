from collections.abc import Iterable
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def remember(memory: dict[_Key, _Value], items: Iterable[tuple[_Key, _Value]], limit: int) -> list[_Value]:
    """Store the items, dropping the oldest past `limit`, and return those that changed something."""
    changed = []
    for key, value in items:
        if memory.get(key) != value:
            memory[key] = value
            changed.append(value)
        if len(memory) > limit:
            del memory[next(iter(memory))]
    return changed
