from typing import Any, ClassVar

from stream_svc.model.columns import Columns
from stream_svc.model.state import State


class Saved:
    """Saves the attributes named in `SAVED`. Their names are keys of stored state: add, but rename none."""

    SAVED: ClassVar[tuple[str, ...]]

    def save(self) -> State:
        return {name.lstrip("_"): _saved(getattr(self, name)) for name in self.SAVED}

    def load(self, state: State) -> None:
        for name in self.SAVED:
            if (key := name.lstrip("_")) in state:
                setattr(self, name, _restored(getattr(self, name), state[key]))


def _saved(value: Any) -> Any:
    if hasattr(value, "save"):
        return value.save()
    if isinstance(value, dict):
        return {key: _saved(item) for key, item in value.items()}
    return value


def _restored(fresh: Any, saved: Any) -> Any:
    """`saved`, in the type of the value that a new object starts with."""
    if hasattr(fresh, "load"):
        fresh.load(saved)
        return fresh
    if isinstance(fresh, dict):
        restored = fresh | {key: _restored(fresh.get(key), item) for key, item in saved.items()}
        return Columns(restored) if isinstance(fresh, Columns) else restored
    return set(saved) if isinstance(fresh, set) else saved
