"""A damaged state folder, and the decoder of the values in it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from fuzz.case import Case, folder_of, refusing, written_by
from stream_svc.model.state import pack_state, unpack_state
from stream_svc.model.summary import CALLS
from stream_svc.state.parts import LOST
from stream_svc.state.store import DATABASE, Store

_VALUE = pack_state({"sequence": 3, "names": ["a"], "calls": CALLS.rows(2), "seq": CALLS.rows(2)["seq"]})


def cases() -> Iterator[Case]:
    yield Case("value", _VALUE, refusing(unpack_state))
    yield Case("database", written_by(_use)[DATABASE], refusing(_resume))


def _resume(data: bytes) -> None:
    with folder_of({DATABASE: data}) as folder:
        _use(folder)


def _use(folder: Path) -> None:
    with contextlib.closing(Store(folder, "sidecar")) as store:
        saved = store.read("job/")
        sound = {value for value in saved.values() if not value.startswith(LOST)}
        assert sound <= {_VALUE}, "a damaged value was taken for sound"
        store.commit({f"job/{number}": _VALUE for number in range(5)})
