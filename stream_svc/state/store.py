"""A service's state folder: one SQLite table of named values, changed in atomic batches."""

import fcntl
import logging
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from stream_svc.model.errors import InputError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
DATABASE = "state.db"
# Damaged states that are kept for inspection.
MAX_SET_ASIDE = 3

Changes = dict[str, bytes | None]  # None deletes
Restored = TypeVar("Restored")

_SCHEMA = "CREATE TABLE state (key TEXT PRIMARY KEY, crc INTEGER NOT NULL, value BLOB NOT NULL)"
_OWNER = "owner"
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class DamagedState(Exception):
    pass


class Store:
    """Without a folder it lives in memory. It may be used from several threads."""

    def __init__(self, folder: Path | None, owner: str) -> None:
        self.folder = folder
        self.failures = 0
        self._owner = owner
        self._unstored: Changes = {}
        self._mutex = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._lock_file = _lock(folder) if folder else None

    @property
    def failing(self) -> bool:
        """The last commit was not stored."""
        return bool(self._unstored)

    def restore(self, build: Callable[["Store"], Restored]) -> Restored:
        """Open the state and build from it. If it is damaged, set it aside and build from nothing."""
        try:
            self._open()
            return _built(build, self)
        except DamagedState as damage:
            self._set_aside(damage)
        self._open()
        return build(self)

    def read(self, *, but: str = "") -> dict[str, bytes]:
        """All values, but for those whose keys begin with `but`."""
        return dict(map(_checked, self._query("SELECT * FROM state WHERE key NOT GLOB ?", but and but + "*")))

    def sizes(self, prefix: str) -> dict[str, int]:
        """In the order of their keys."""
        return dict(
            self._query("SELECT key, length(value) FROM state WHERE key GLOB ? ORDER BY key", prefix + "*")
        )

    def get(self, key: str) -> bytes | None:
        rows = self._query("SELECT * FROM state WHERE key = ?", key)
        return _checked(rows[0])[1] if rows else None

    def commit(self, changes: Changes) -> bool:
        """Store all or nothing. Changes that fail, as on a full disk, are part of the next commit."""
        with self._mutex:
            was_failing = self.failing
            batch = self._unstored | changes
            try:
                self._write(batch)
            except sqlite3.Error as error:
                self._unstored = batch
                self.failures += 1
                if not was_failing:
                    log.error("%s: cannot store the state, and will keep trying: %s", self.folder, error)
                return False
            self._unstored = {}
            if was_failing:
                log.info("%s: the state is being stored again", self.folder)
            return True

    def close(self) -> None:
        with self._mutex:
            if self._db is not None:
                self._db.close()
            if self._lock_file is not None:
                os.close(self._lock_file)

    def _query(self, query: str, *values: str) -> list[Any]:
        assert self._db is not None
        with self._mutex:
            return self._db.execute(query, values).fetchall()

    def _write(self, batch: Changes) -> None:
        assert self._db is not None
        with self._db:
            gone = [(key,) for key, value in batch.items() if value is None]
            self._db.executemany("DELETE FROM state WHERE key = ?", gone)
            rows = ((key, _crc(key, value), value) for key, value in batch.items() if value is not None)
            self._db.executemany("INSERT OR REPLACE INTO state VALUES (?, ?, ?)", rows)

    def _open(self) -> None:
        try:
            self._db = sqlite3.connect(
                self.folder / DATABASE if self.folder else ":memory:", check_same_thread=False
            )
            self._prepare(self._db)
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in _DAMAGE_CODES:
                raise DamagedState(error) from error
            raise InputError(f"{self.folder}: cannot be used for state: {error}") from error
        except (UnicodeDecodeError, MemoryError) as error:  # the latter for a record of absurd length
            raise DamagedState(repr(error)) from error

    def _prepare(self, db: sqlite3.Connection) -> None:
        # With an exclusive lock the log needs no shared memory, so the folder may be on a network disk.
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        [version] = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise InputError(f"{self.folder}: holds state of version {version}, from a later stream-svc")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA secure_delete = OFF")
        if version == 0:
            db.executescript(f"BEGIN; {_SCHEMA}; PRAGMA user_version = {FORMAT_VERSION};")
            self._write({_OWNER: self._owner.encode()})
        if (problem := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise DamagedState(problem)
        owner = self.get(_OWNER)
        if owner is None:
            raise DamagedState("it names no owner")
        if owner.decode() != self._owner:
            raise InputError(
                f"{self.folder}: holds the state of `{owner.decode()}`, not of `{self._owner}`; "
                "give each service its own --state-dir"
            )

    def _set_aside(self, damage: DamagedState) -> None:
        assert self.folder is not None
        if self._db is not None:
            self._db.close()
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
            "%s: damaged state (%s) was set aside in %s; starting anew", self.folder, damage, aside.name
        )


def section(values: Mapping[str, bytes], prefix: str) -> dict[str, bytes]:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def _built(build: Callable[[Store], Restored], store: Store) -> Restored:
    try:
        return build(store)
    except Exception as error:  # whatever cannot be loaded would fail again at every start
        if store.folder is None:
            raise
        raise DamagedState(repr(error)) from error


def _crc(key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key.encode()))


def _checked(row: tuple[str, int, bytes]) -> tuple[str, bytes]:
    """SQLite checks its own structure, but not the bytes of a value."""
    key, crc, value = row
    if not isinstance(key, str) or not isinstance(value, bytes) or _crc(key, value) != crc:
        raise DamagedState(f"wrong checksum of {key!r}")
    return key, value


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
