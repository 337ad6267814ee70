"""Reads a state folder that a service may be using.

The service holds its database alone, so a reader opens a copy. Changes go to a log, from which SQLite now
and then brings the database up to date. Only after that does it begin the log anew, under a new header.
So the database and then the log make a sound copy, if the header has stayed the same meanwhile.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

from stream_svc.model.errors import InputError
from stream_svc.state.store import DATABASE, Store

MAX_TRIES = 20

_LOG = DATABASE + "-wal"
_LOG_HEADER_BYTES = 32


def read_copy(folder: Path, prefix: str) -> dict[str, bytes]:
    """As `Store.read`. It writes nothing to the folder."""
    with tempfile.TemporaryDirectory(prefix="stream-svc-") as scratch:
        try:
            if not any(_copy(folder, Path(scratch)) for _ in range(MAX_TRIES)):
                raise InputError(f"{folder}: changes too fast to be read; give the service's address instead")
            with contextlib.closing(Store(Path(scratch), None)) as store:
                if store.load_failures:
                    raise InputError(f"{folder}: its state is damaged")
                return store.read(prefix)
        except InputError as error:
            raise InputError(str(error).replace(scratch, str(folder))) from error
        except (FileNotFoundError, NotADirectoryError) as error:
            raise InputError(f"{folder}: is no state folder, since it has no {DATABASE}") from error
        except OSError as error:
            raise InputError(f"{folder}: cannot be copied for reading: {error.strerror}") from error


def _copy(folder: Path, scratch: Path) -> bool:
    header = _log_header(folder)
    shutil.copyfile(folder / DATABASE, scratch / DATABASE)
    try:
        shutil.copyfile(folder / _LOG, scratch / _LOG)
    except FileNotFoundError:
        (scratch / _LOG).unlink(missing_ok=True)
    return _log_header(folder) == header


def _log_header(folder: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError), (folder / _LOG).open("rb") as log:
        return log.read(_LOG_HEADER_BYTES)
    return b""
