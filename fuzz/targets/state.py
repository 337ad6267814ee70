"""A damaged state folder, and the decoder of the values in it."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path

from fuzz.case import Case, folder_of, refusing, written_by
from stream_svc.model.state import pack_state, unpack_state
from stream_svc.model.summary import CALLS
from stream_svc.state.copy import read_copy
from stream_svc.state.parts import LOST
from stream_svc.state.store import DATABASE, Store

_VALUE = pack_state({"sequence": 3, "names": ["a"], "calls": CALLS.rows(2), "seq": CALLS.rows(2)["seq"]})
_LOG = f"{DATABASE}-wal"
_VERSION_1 = zipfile.Path(
    Path(__file__).parents[2] / "tests/compat/state-v1.zip", "events/run/state.db"
).read_bytes()


def cases() -> Iterator[Case]:
    yield Case("value", _VALUE, refusing(unpack_state))
    yield Case("database", written_by(_use)[DATABASE], refusing(_resume))
    yield Case("version_1", _VERSION_1, refusing(_upgrade))
    files = _in_use()
    yield Case("log", files[_LOG], refusing(lambda data: _copy(files | {_LOG: data})))


def _upgrade(data: bytes) -> None:
    with folder_of({DATABASE: data}) as folder, contextlib.closing(Store(folder, "run")) as store:
        store.read("")


def _in_use() -> dict[str, bytes]:
    with folder_of({}) as folder, contextlib.closing(Store(folder, "run")) as store:
        store.commit({"job/0": _VALUE})
        return {name: (folder / name).read_bytes() for name in (DATABASE, _LOG)}


def _copy(files: dict[str, bytes]) -> None:
    """As `stream-svc history` reads the folder of a running service."""
    with folder_of(files) as folder:
        _check(read_copy(folder, "job/"))


def _check(saved: dict[str, bytes]) -> None:
    sound = {value for value in saved.values() if not value.startswith(LOST)}
    assert sound <= {_VALUE}, "a damaged value was taken for sound"


def _resume(data: bytes) -> None:
    with folder_of({DATABASE: data}) as folder:
        _use(folder)


def _use(folder: Path) -> None:
    with contextlib.closing(Store(folder, "sidecar")) as store:
        _check(store.read("job/"))
        store.commit({f"job/{number}": _VALUE for number in range(5)})
