"""Tables of an SQLite file whose schema varies. Names are compared without case or underscores."""

import contextlib
import functools
import itertools
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from stream_svc.formats.exports.parts import Source, distinct
from stream_svc.formats.exports.sheets import column_name
from stream_svc.formats.exports.sqlite_pages import UnusualTableError, integer_batches
from stream_svc.model.columns import UNKNOWN, Ints
from stream_svc.model.errors import InputError
from stream_svc.model.text import MAX_NAME_CHARS

# Rows of one table. A rank runs under a million tasks a step, and each takes about 300 bytes to load.
MAX_TABLE_ROWS = 20_000_000
# Rows fetched at a time.
BATCH_ROWS = 16_384

Columns = dict[str, Ints]

_key = functools.lru_cache(maxsize=1024)(column_name)


class _Column(NamedTuple):
    quoted: str
    number: int
    is_rowid: bool


class Database:
    def __init__(self, connection: sqlite3.Connection, file: BinaryIO | None = None) -> None:
        """`file` is the connection's file, where that holds all of the database."""
        connection.text_factory = functools.partial(str, encoding="utf-8", errors="replace")
        self._connection, self._file = connection, file
        # Views and virtual tables are left out: reading one runs whatever the file's author wrote.
        listed = connection.execute(
            "SELECT name, rootpage FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
        )
        self._tables = {_key(str(name)): (_quoted(str(name)), root_page) for name, root_page in listed}
        self._described: dict[str, dict[str, _Column]] = {}

    def has(self, table: str, *columns: str) -> bool:
        return _key(table) in self._tables and set(map(_key, columns)) <= self._columns(table).keys()

    def integers(self, table: str, *names: str) -> Columns:
        """Whole columns. A missing table has no rows; a missing column or value reads as `UNKNOWN`."""
        stored = self._columns(table)
        present = {name: stored[_key(name)] for name in names if _key(name) in stored}
        if not present:
            return {name: np.empty(0, np.int64) for name in names}
        columns = self._integer_columns(table, list(present.values()))
        found = dict(zip(present, columns, strict=True))
        return {name: found[name] if name in found else np.full(len(columns[0]), UNKNOWN) for name in names}

    def rows(self, table: str, *names: str) -> Iterator[tuple[Any, ...]]:
        """Rows as they are stored. A missing column reads as None."""
        stored = self._columns(table)
        selected = [stored[_key(name)].quoted if _key(name) in stored else "NULL" for name in names]
        return itertools.chain.from_iterable(self._batches(table, selected) if stored else ())

    def texts(self, table: str, name: str) -> Iterable[str]:
        """A column in the order of `integers`, each value cut to the length of a name."""
        column = self._columns(table).get(_key(name))
        if column is None:
            return ()
        text = f"IFNULL(substr(CAST({column.quoted} AS TEXT), 1, {MAX_NAME_CHARS}), '')"
        # One string that is split here costs a fraction of a row for each.
        query = (
            f"SELECT count(*), group_concat({text}, char(31)) FROM {self._tables[_key(table)][0]} NOT INDEXED"
        )
        with contextlib.suppress(sqlite3.DataError):  # too long for SQLite
            count, joined = self._connection.execute(query).fetchone()
            values: list[str] = (joined or "").split("\x1f")
            if len(values) == count:
                return values
        return (value for batch in self._batches(table, [text]) for (value,) in batch)

    def each_row(
        self, table: str, names: Collection[str], source: Source, use: Callable[[dict[str, Any]], None]
    ) -> None:
        """A row that `use` refuses is reported, and costs only itself."""
        for number, values in enumerate(self.rows(table, *names), 1):
            try:
                use(dict(zip(names, values, strict=True)))
            except InputError as error:
                source.reject_row(f"row {number} of {table}", error)

    def _columns(self, table: str) -> dict[str, _Column]:
        if _key(table) not in self._tables:
            return {}
        if table not in self._described:
            self._described[table] = self._describe(table)
        return self._described[table]

    def _describe(self, table: str) -> dict[str, _Column]:
        described = self._connection.execute(f"PRAGMA table_xinfo({self._tables[_key(table)][0]})").fetchall()
        if any(hidden for *_, hidden in described):
            raise InputError(f"{table} has a computed column, which no profiler writes")
        has_one_key = sum(bool(row[5]) for row in described) == 1
        return {
            _key(name): _Column(
                _quoted(name), number, has_one_key and bool(key) and kind.upper() == "INTEGER"
            )
            for number, name, kind, _, _, key, _ in described
        }

    def _integer_columns(self, table: str, columns: list[_Column]) -> list[Ints]:
        if self._file is not None:
            with contextlib.suppress(UnusualTableError):
                numbers = [column.number for column in columns]
                rowid = next((column.number for column in columns if column.is_rowid), None)
                root_page = self._tables[_key(table)][1]
                return _joined(table, integer_batches(self._file, root_page, numbers, rowid), len(columns))
        selected = [f"IFNULL(CAST({column.quoted} AS INTEGER), {UNKNOWN})" for column in columns]
        batches = (list(np.array(batch, np.int64).T) for batch in self._batches(table, selected))
        return _joined(table, batches, len(columns))

    def _batches(self, table: str, selected: list[str]) -> Iterator[list[Any]]:
        quoted = self._tables[_key(table)][0]
        cursor = self._connection.execute(f"SELECT {', '.join(selected)} FROM {quoted} NOT INDEXED")
        fetched = 0
        while batch := cursor.fetchmany(BATCH_ROWS):
            fetched += len(batch)
            _check_length(table, fetched)
            yield batch


def look_up(keys: Ints, table_keys: Ints, values: Ints) -> Ints:
    """For each key the value in the first row that has it, or `UNKNOWN`."""
    if not len(table_keys):
        return np.full(len(keys), UNKNOWN)
    lowest, highest = int(table_keys.min()), int(table_keys.max())
    if lowest >= 0 and highest - lowest < 4 * (len(keys) + len(table_keys)):  # ids are mostly counted up
        direct = np.full(highest - lowest + 2, UNKNOWN)
        direct[table_keys[::-1] - lowest] = values[::-1]
        return direct.take(np.where((keys >= lowest) & (keys <= highest), keys - lowest, -1))
    order = np.argsort(table_keys, kind="stable")
    rows = order[np.minimum(np.searchsorted(table_keys[order], keys), len(order) - 1)]
    return np.where((table_keys[rows] == keys) & (keys != UNKNOWN), values[rows], UNKNOWN)


def mapped(column: Ints, convert: Callable[[int], int], dtype: type[np.integer[Any]] = np.int64) -> Any:
    """`convert` of each item, called once for each distinct one."""
    if not len(column):
        return np.empty(0, dtype)
    values = distinct(column)
    return np.array(list(map(convert, values.tolist())), dtype)[np.searchsorted(values, column)]


def selected_rows(columns: Columns, rows: Any) -> Columns:
    if rows.dtype == bool and rows.all():
        return dict(columns)
    return {name: column[rows] for name, column in columns.items()}


def _joined(table: str, batches: Iterable[list[Ints]], width: int) -> list[Ints]:
    kept, length = [[np.empty(0, np.int64)] * width], 0
    for batch in batches:
        length += len(batch[0])
        _check_length(table, length)
        kept.append(batch)
    return [np.concatenate(pieces) for pieces in zip(*kept, strict=True)]


def _check_length(table: str, rows: int) -> None:
    if rows > MAX_TABLE_ROWS:
        raise InputError(f"{table} has more than the limit of {MAX_TABLE_ROWS} rows; profile fewer steps")


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
