"""Opens the files of an export without changing them or their folder."""

import contextlib
import functools
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stream_svc.formats.exports.database import Database
from stream_svc.formats.exports.recognise import (
    HEAD_BYTES,
    SQLITE_MAGIC,
    TIMELINE,
    ExportFormat,
    database_format,
    format_by_name,
    text_format,
)
from stream_svc.model.errors import InputError
from stream_svc.sources.files.content import cause_of, read_head, read_whole
from stream_svc.sources.files.listing import Stamp, stamp_of

# Bytes of a text file, which is held whole. Ten steps of a large model give a tenth of this.
MAX_TEXT_BYTES = 1 << 30

# Where SQLite keeps what a writer has not yet put into the database.
_JOURNALS = ("-wal", "-journal")


def journal_stamps(path: Path) -> dict[str, Stamp]:
    """By suffix, of those that hold anything."""
    stamps = {suffix: stamp_of(f"{path}{suffix}") for suffix in _JOURNALS}
    return {suffix: stamp for suffix, stamp in stamps.items() if stamp and stamp.size}


def journals_of(name: str) -> list[str]:
    return [name + suffix for suffix in (*_JOURNALS, "-shm")]


def recognise(path: Path) -> ExportFormat | None:
    """By content; failing that by name, so that a damaged file is reported as what it should have been."""
    return _recognise(path, stamp_of(path))


@functools.lru_cache(maxsize=4096)
def _recognise(path: Path, _stamp: Stamp | None) -> ExportFormat | None:
    by_name = format_by_name(path.name)
    if by_name is TIMELINE:
        return by_name
    try:
        head = read_head(path, HEAD_BYTES)
        if not head.startswith(SQLITE_MAGIC):
            return text_format(head) or by_name
        with open_database(path, with_journals=False) as database:
            return database_format(database) or by_name
    except (OSError, InputError):
        return by_name


def read_text_file(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    if not (data := read_whole(path, limit)):
        raise InputError("it is empty")
    return data


@contextlib.contextmanager
def open_database(path: Path, *, with_journals: bool = True) -> Iterator[Database]:
    """Even a read-only connection writes files beside a database in WAL mode, unless it is immutable.

    An immutable one ignores the journals, so a database that has any is read from a copy.
    """
    try:
        with contextlib.ExitStack() as stack:
            uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
            if journals := with_journals and journal_stamps(path):
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "copy.db"
                for suffix in ("", *journals):
                    shutil.copyfile(f"{path}{suffix}", f"{copy}{suffix}")
                uri = copy.as_uri()
            connection = stack.enter_context(contextlib.closing(sqlite3.connect(uri, uri=True)))
            yield Database(connection)
    except (sqlite3.Error, UnicodeError) as error:
        raise InputError(f"it is damaged or was cut short: {error}") from None
    except MemoryError as error:
        if error.args:  # NumPy's says how much it wanted, and is no sign of damage
            raise
        raise InputError("it is damaged, or too large: SQLite could not get the memory for it") from None
    except OSError as error:
        raise InputError(cause_of(error)) from None
