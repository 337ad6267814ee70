"""The one place where what an earlier release saved is brought to today's shapes.

Each part has its own version: 1, and one more for each of its steps. A step takes plain values and arrays,
and names the old keys and columns itself, since the code that wrote them is gone.
"""

from collections.abc import Callable

from stream_svc.model.errors import InputError
from stream_svc.model.state import State
from stream_svc.state.upgrades import files

# A reader's part has the name of its kind of input. tests/compat/shapes.py lists the others.
UPGRADES: dict[str, tuple[Callable[[State], State], ...]] = {
    "documents": (files.rename_done,),
    "kernels": (files.nest_log_tail,),
    "lines": (files.nest_line_tails,),
}


def version_of(part: str) -> int:
    return 1 + len(UPGRADES.get(part, ()))


def upgraded(part: str, state: State, version: int) -> State:
    if not 1 <= version <= version_of(part):
        raise InputError(f"saved state of version {version}, from a later stream-svc")
    for step in UPGRADES.get(part, ())[version - 1 :]:
        state = step(state)
    return state
