"""Opens the files of an export without changing them or their folder."""

import contextlib
import functools
import os
import re
import shutil
import sqlite3
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stream_svc.formats.exports.database import Database
from stream_svc.formats.exports.recognise import (
    HEAD_BYTES,
    SQLITE_MAGIC,
    TIMELINE,
    Format,
    database_format,
    format_by_name,
    text_format,
)
from stream_svc.model.errors import InputError

# Bytes of a text file, which is held whole. Ten steps of a large model give a tenth of this.
MAX_TEXT_BYTES = 1 << 30

# Where SQLite keeps what a writer has not yet put into the database.
_JOURNALS = ("-wal", "-journal")
# Copying tools write under such names and rename at the end; spreadsheets lock with them.
_TEMPORARY = re.compile(r"^\.|^~\$|\.(tmp|part|partial|filepart|crdownload)$|-(wal|shm|journal)$", re.I)


@dataclass(frozen=True)
class Stamp:
    version: tuple[int, ...]  # differs once the content has changed
    changed_s: float  # Unix time. Unlike the time of modification, a copy does not inherit it


def stamp_of(path: Path, *, with_journals: bool = False) -> Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    stamp = Stamp((status.st_size, status.st_mtime_ns), status.st_ctime)
    for suffix in _JOURNALS if with_journals else ():
        if (journal := stamp_of(Path(f"{path}{suffix}"))) and journal.version[0]:
            stamp = Stamp(stamp.version + journal.version, max(stamp.changed_s, journal.changed_s))
    return stamp


def is_temporary(name: str) -> bool:
    return _TEMPORARY.search(name) is not None


def journals_of(name: str) -> list[str]:
    return [name + suffix for suffix in (*_JOURNALS, "-shm")]


def recognise(path: Path) -> Format | None:
    """By content; failing that by name, so that a damaged file is reported as what it should have been."""
    return _recognise(path, stamp_of(path))


@functools.lru_cache(maxsize=4096)
def _recognise(path: Path, _stamp: Stamp | None) -> Format | None:
    by_name = format_by_name(path.name)
    if by_name is TIMELINE:
        return by_name
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
        if not head.startswith(SQLITE_MAGIC):
            return text_format(head) or by_name
        with open_database(path, with_journals=False) as database:
            return database_format(database) or by_name
    except (OSError, InputError):
        return by_name


def read_text_file(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise InputError(f"it is larger than the limit of {limit >> 20} MiB")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from None
    if not data:
        raise InputError("it is empty")
    return data


@contextlib.contextmanager
def open_database(path: Path, *, with_journals: bool = True) -> Iterator[Database]:
    """Even a read-only connection writes files beside a database in WAL mode, unless it is immutable.

    An immutable one ignores the journals, so a database that has any is read from a copy.
    """
    try:
        with contextlib.ExitStack() as stack:
            stamps = {suffix: stamp_of(Path(f"{path}{suffix}")) for suffix in _JOURNALS if with_journals}
            journals = [suffix for suffix, stamp in stamps.items() if stamp and stamp.version[0]]
            uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
            if journals:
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
        raise InputError(f"it cannot be read: {error.strerror or error}") from None
