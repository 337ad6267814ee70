"""The values of a state folder. Each holds one part's state with its version, and is lost alone."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import Notice
from stream_svc.model.state import Shape, as_shape, pack_state, shape_of, unpack_state
from stream_svc.model.text import clipped
from stream_svc.state.upgrades import upgraded, version_of

log = logging.getLogger(__name__)

# The reason of every error and notice about a state that cannot be loaded.
STATE_LOST = "state_lost"
# Stands in for a lost value, followed by the cause. Neither MessagePack nor UTF-8 begins with this byte.
LOST = b"\xc1"

_Loaded = TypeVar("_Loaded")


def pack_part(part: str, save: Callable[[], Shape], name: str) -> bytes:
    """If saving fails, the value says so when it is loaded. `name` tells the user whose it is."""
    try:
        return pack_state({"version": version_of(part), "state": save()})
    except Exception as error:  # the other parts must still be stored
        _log_unsaved(name, repr(error))
        return LOST + b"it could not be saved"


def unpack_part(part: str, value: bytes, shape: type[_Loaded]) -> _Loaded:
    with _as_lost():
        if value.startswith(LOST):
            raise InputError(value.removeprefix(LOST).decode())
        stored = unpack_state(value)
        return as_shape(upgraded(part, stored["state"], stored["version"]), shape)


def load_part(part: str, value: bytes, owner: Any) -> None:
    """After a failure `owner` may be half loaded, and must be made anew."""
    with _as_lost():
        owner.load(unpack_part(part, value, shape_of(owner)))


def loss_notice(name: str, error: Exception, consequence: str) -> Notice:
    return Notice(name, STATE_LOST, f"its saved state cannot be loaded ({_cause(error)}); {consequence}")


@contextlib.contextmanager
def _as_lost() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # an upgrade or a `load` can fail in any way
        log.debug("loading a state", exc_info=True)
        raise InputError(_cause(error), STATE_LOST) from error


def _cause(error: Exception) -> str:
    return clipped(str(error) if isinstance(error, InputError) else repr(error))


@functools.lru_cache(maxsize=1024)  # once, not in every window
def _log_unsaved(name: str, cause: str) -> None:
    log.error("%s: its state cannot be saved, so a restart would lose it: %s", name, cause)
