"""A service's state folder: one SQLite table of named values, changed in atomic batches."""

import contextlib
import fcntl
import logging
import os
import sqlite3
import threading
import time
import zlib
from pathlib import Path
from typing import Any

from stream_svc.model.errors import InputError
from stream_svc.state.parts import LOST
from stream_svc.state.upgrades.folder import from_version_1

log = logging.getLogger(__name__)

# Raise it in each release that saves anything differently, so that earlier ones refuse the folder.
FORMAT_VERSION = 2
DATABASE = "state.db"
OUTBOX = "outbox/"  # begins the keys of unsent messages
INCIDENTS = "incident/"
# Damaged states that are kept for inspection.
MAX_SET_ASIDE = 3

Changes = dict[str, bytes | None]  # None deletes

_SCHEMA = "CREATE TABLE state (key TEXT PRIMARY KEY, crc INTEGER NOT NULL, value BLOB NOT NULL)"
_SELECT = "SELECT key, crc, value FROM state WHERE"
_INSERT = "INSERT OR REPLACE INTO state VALUES"
# Such a value is written in place, since SQLite would hold two more copies of a parameter.
_LARGE_VALUE_BYTES = 1 << 20
# Each page costs system calls. At this size, large values take half the time that SQLite's default does.
_PAGE_BYTES = 16384
_OWNER = "owner"
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class Store:
    """Without a folder it lives in memory. It may be used from several threads.

    Without an `owner` it opens any service's folder.
    """

    def __init__(self, folder: Path | None, owner: str | None) -> None:
        self.folder = folder
        self.write_failures = 0
        self.load_failures = 0  # those who cannot load a value add to it
        self._owner = None if owner is None else owner.encode()
        self._unstored: Changes = {}
        self._mutex = threading.Lock()
        with contextlib.ExitStack() as self._resources:
            if folder is not None:
                self._resources.callback(os.close, _lock(folder))
            if damage := self._open():
                rescued = self._rescue(OUTBOX) | self._rescue(INCIDENTS)
                self._set_aside(damage)
                self._open()
                self.commit(rescued)
            self._resources = self._resources.pop_all()

    @property
    def failing(self) -> bool:
        """The last commit was not stored."""
        return bool(self._unstored)

    def read(self, prefix: str) -> dict[str, bytes]:
        """The values whose keys begin so, by the rest of their keys. A damaged one begins with `LOST`."""
        rows = map(self._checked, self._query(f"{_SELECT} key GLOB ?", prefix + "*"))
        return {key.removeprefix(prefix): value for key, value in rows}

    def sizes(self, prefix: str) -> dict[str, int]:
        """In the order of their keys."""
        return dict(
            self._query("SELECT key, length(value) FROM state WHERE key GLOB ? ORDER BY key", prefix + "*")
        )

    def get(self, key: str) -> bytes | None:
        rows = self._query(f"{_SELECT} key = ?", key)
        return self._checked(rows[0])[1] if rows else None

    def commit(self, changes: Changes) -> bool:
        """Store all or nothing. Changes that fail, as on a full disk, are part of the next commit."""
        with self._mutex:
            was_failing = self.failing
            batch = self._unstored | changes
            self.write_failures += any(value and value.startswith(LOST) for value in changes.values())
            try:
                self._write(batch)
            except sqlite3.Error as error:
                self._unstored = batch
                self.write_failures += 1
                if not was_failing:
                    log.error("%s: cannot store the state, and will keep trying: %s", self.folder, error)
                return False
            self._unstored = {}
            if was_failing:
                log.info("%s: the state is being stored again", self.folder)
            return True

    def close(self) -> None:
        with self._mutex:
            self._resources.close()

    def _query(self, query: str, *values: str) -> list[Any]:
        with self._mutex:
            return self._db.execute(query, values).fetchall()

    def _write(self, batch: Changes) -> None:
        with self._db:
            gone = [(key,) for key, value in batch.items() if value is None]
            self._db.executemany("DELETE FROM state WHERE key = ?", gone)
            for key, value in batch.items():
                if value is not None:
                    self._put(key, value)

    def _put(self, key: str, value: bytes) -> None:
        if len(value) < _LARGE_VALUE_BYTES:
            self._db.execute(f"{_INSERT} (?, ?, ?)", (key, _crc(key, value), value))
            return
        row = self._db.execute(f"{_INSERT} (?, ?, zeroblob(?))", (key, _crc(key, value), len(value)))
        with self._db.blobopen("state", "value", row.lastrowid or 0) as blob:
            blob.write(value)

    def _checked(self, row: tuple[str, int, bytes]) -> tuple[str, bytes]:
        """SQLite checks its own structure, but not the bytes of a value."""
        key, crc, value = row
        if isinstance(key, str) and isinstance(value, bytes) and _crc(key, value) == crc:
            return key, value
        log.error("%s: the stored value of %r is damaged", self.folder, key)
        return str(key), LOST + b"its checksum is wrong"

    def _open(self) -> str | None:
        """Gives the damage, if the database as a whole cannot be used."""
        try:
            self._db = sqlite3.connect(
                self.folder / DATABASE if self.folder else ":memory:", check_same_thread=False
            )
            self._resources.callback(self._db.close)
            self._db.text_factory = lambda text: text.decode(errors="replace")  # a key may be damaged too
            return self._prepare(self._db)
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in _DAMAGE_CODES:
                return str(error)
            raise InputError(f"{self.folder}: cannot be used for state: {error}") from error
        except (UnicodeDecodeError, MemoryError) as error:  # the latter for a record of absurd length
            return repr(error)

    def _prepare(self, db: sqlite3.Connection) -> str | None:
        # With an exclusive lock the log needs no shared memory, so the folder may be on a network disk.
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        [version] = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise InputError(f"{self.folder}: holds state of version {version}, from a later stream-svc")
        db.execute(f"PRAGMA page_size = {_PAGE_BYTES}")  # of a new database
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA secure_delete = OFF")
        if (problem := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            return " ".join(problem.split())
        if db.execute("PRAGMA integrity_check(1)").fetchone()[0] != "ok":
            db.execute("REINDEX")  # a damaged key, which would hide others from the index
        # An upgrade and its version are stored together, or not at all.
        db.execute("BEGIN")
        if version == 0:
            db.execute(_SCHEMA)
        owner = self.get(_OWNER)
        if (
            owner is not None
            and self._owner is not None
            and owner != self._owner
            and not owner.startswith(LOST)
        ):
            raise InputError(
                f"{self.folder}: holds the state of `{owner.decode()}`, not of `{self._owner.decode()}`; "
                "give each service its own --state-dir"
            )
        changes = from_version_1(self.read("")) if version == 1 else {}
        if version != FORMAT_VERSION:
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self._write(changes if self._owner in (None, owner) else changes | {_OWNER: self._owner})
        return None

    def _rescue(self, prefix: str) -> Changes:
        """For values that cannot be made again. The index or the table may still lead to them."""
        rescued: Changes = {}
        unreadable = contextlib.suppress(sqlite3.Error, UnicodeDecodeError, MemoryError)
        for way in ("", "NOT INDEXED"):
            with unreadable:
                for row in self._db.execute(f"SELECT rowid FROM state {way} WHERE key GLOB '{prefix}*'"):
                    with unreadable:
                        rescued.update(map(self._checked, self._query(f"{_SELECT} rowid = ?", *row)))
        return {key: value for key, value in rescued.items() if value and not value.startswith(LOST)}

    def _set_aside(self, damage: str) -> None:
        assert self.folder is not None
        self._db.close()
        self.load_failures += 1
        aside = self.folder / f"damaged-{time.time_ns()}"
        try:
            aside.mkdir()
            for file in self.folder.glob(DATABASE + "*"):
                file.rename(aside / file.name)
            for old in sorted(self.folder.glob("damaged-" + "[0-9]" * 19))[:-MAX_SET_ASIDE]:
                for file in old.glob(DATABASE + "*"):
                    file.unlink()
                old.rmdir()
        except OSError as error:
            raise InputError(f"{self.folder}: is damaged and cannot be set aside: {error}") from error
        log.error(
            "%s: damaged state (%s) was set aside in %s; files are read again, and may count twice",
            self.folder,
            damage,
            aside.name,
        )


def _crc(key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key.encode()))


def _lock(folder: Path) -> int:
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise InputError(f"{folder}: cannot be used for state: {error.strerror}") from error
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        cause = "another stream-svc is using it" if isinstance(error, BlockingIOError) else error.strerror
        raise InputError(f"{folder}: cannot be locked: {cause}") from error
    return descriptor
