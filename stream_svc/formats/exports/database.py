"""Tables of an SQLite file whose schema varies. Names are compared without case or underscores."""

import contextlib
import functools
import sqlite3
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from stream_svc.formats.exports.parts import ParseContext
from stream_svc.formats.exports.sheets import column_name
from stream_svc.model.columns import UNKNOWN, Columns, Ints
from stream_svc.model.errors import InputError
from stream_svc.model.text import MAX_NAME_CHARS

# Rows of one table. A rank runs under a million tasks a step, and each takes about 300 bytes to load.
MAX_TABLE_ROWS = 20_000_000

_key = functools.lru_cache(maxsize=1024)(column_name)


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        connection.text_factory = functools.partial(str, encoding="utf-8", errors="replace")
        self._execute = connection.execute
        # Views and virtual tables are left out: reading one runs whatever the file's author wrote.
        listed = self._execute("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0")
        self._tables = {_key(str(name)): _quoted(str(name)) for (name,) in listed}
        self._columns: dict[str, dict[str, str]] = {}  # of the tables that have been asked for

    def has(self, table: str, *columns: str) -> bool:
        return _key(table) in self._tables and len(self._stored(table, columns)) == len(columns)

    def tables_with(self, *columns: str) -> list[str]:
        """The names of those that have rows, and these columns."""
        names = (name[1:-1] for name in self._tables.values())
        return [name for name in names if self.has(name, *columns) and self._select(name, "1").fetchone()]

    def integers(self, table: str, *names: str, where: tuple[str, Collection[int]] | None = None) -> Columns:
        """Whole columns. A missing table has no rows; a missing column or value reads as `UNKNOWN`.

        With `where`, only the rows in which that column reads as one of those numbers.
        """
        if not (stored := self._stored(table, names)):
            return Columns({name: np.empty(0, np.int64) for name in names})
        condition = self._condition(table, *where) if where else "1"
        matrix = self._as_stored(table, stored.values(), condition)
        if matrix is None:
            matrix = self._converted(table, stored.values(), condition)
        found = dict(zip(stored, matrix, strict=True))
        return Columns(
            {name: found[name] if name in found else np.full(matrix.shape[1], UNKNOWN) for name in names}
        )

    def _condition(self, table: str, name: str, numbers: Collection[int]) -> str:
        value = _as_integer(self._stored(table, [name]).get(name, "NULL"))
        if isinstance(numbers, range):
            return f"{value} BETWEEN {numbers.start} AND {numbers.stop - 1}"
        return f"{value} IN ({','.join(map(str, numbers))})"

    def _as_stored(self, table: str, columns: Collection[str], condition: str) -> Ints | None:
        """None unless every value is an integer or missing. It takes half as long as converting them."""
        # One string for all costs less than a Python object for each value.
        rows = f"CAST(json_group_array(json_array({', '.join(columns)})) AS BLOB)"
        try:
            count, nested = self._select(table, "count(*)", rows, where=condition).fetchone()
        except (sqlite3.OperationalError, sqlite3.DataError):  # a blob, too long a text, or no JSON built in
            return None
        text = nested.translate(None, b"[]")
        other = text.translate(None, b"-0123456789,")
        # Newer SQLite may take a blob for an array, which shows in further brackets.
        if other.replace(b"null", b"") or len(nested) - len(text) != 2 * count + 2:
            return None
        values = np.fromstring(text.replace(b"null", b"%d" % UNKNOWN) if other else text, np.int64, sep=",")
        return np.ascontiguousarray(values.reshape(count, len(columns)).T)

    def _converted(self, table: str, columns: Collection[str], condition: str) -> Ints:
        joined = (f"group_concat({_as_integer(column)})" for column in columns)
        texts = self._select(table, *joined, where=condition).fetchone()
        return np.stack([np.fromstring(text or "", np.int64, sep=",") for text in texts])

    def rows(self, table: str, *names: str) -> Iterable[tuple[Any, ...]]:
        """Rows as they are stored. A missing column reads as None."""
        stored = self._stored(table, names)
        return self._select(table, *(stored.get(name, "NULL") for name in names)) if self.has(table) else ()

    def texts(self, table: str, name: str) -> Iterable[str]:
        """A column in the order of `integers`, each value cut to the length of a name."""
        if not (stored := self._stored(table, [name])):
            return ()
        text = f"IFNULL(substr(CAST({stored[name]} AS TEXT), 1, {MAX_NAME_CHARS}), '')"
        with contextlib.suppress(sqlite3.DataError):  # too long for SQLite
            count, joined = self._select(table, "count(*)", f"group_concat({text}, char(31))").fetchone()
            values: list[str] = (joined or "").split("\x1f")
            if len(values) == count:
                return values
        return (value for (value,) in self._select(table, text))

    def each_row(
        self, table: str, names: Collection[str], context: ParseContext, use: Callable[[dict[str, Any]], None]
    ) -> None:
        """A row that `use` refuses is reported, and costs only itself."""
        for number, values in enumerate(self.rows(table, *names), 1):
            try:
                use(dict(zip(names, values, strict=True)))
            except InputError as error:
                context.reject_row(f"row {number} of {table}", error)

    def _stored(self, table: str, names: Collection[str]) -> dict[str, str]:
        """For those of the columns that the table has: their names in SQL."""
        if _key(table) not in self._tables or not names:
            return {}
        if _key(table) not in self._columns:
            described = self._execute(f"PRAGMA table_xinfo({self._tables[_key(table)]})").fetchall()
            if any(column[-1] for column in described):
                raise InputError(f"{table} has a computed column, which no profiler writes")
            self._columns[_key(table)] = {_key(column[1]): _quoted(column[1]) for column in described}
        columns = self._columns[_key(table)]
        return {name: columns[_key(name)] for name in names if _key(name) in columns}

    def _select(self, table: str, *expressions: str, where: str = "1") -> sqlite3.Cursor:
        stored = f"{self._tables[_key(table)]} NOT INDEXED"  # so that every query has the same order
        if self._execute(f"SELECT 1 FROM {stored} LIMIT 1 OFFSET {MAX_TABLE_ROWS}").fetchone():
            raise InputError(f"{table} has more than the limit of {MAX_TABLE_ROWS} rows; profile fewer steps")
        return self._execute(f"SELECT {', '.join(expressions)} FROM {stored} WHERE {where}")


def _as_integer(column: str) -> str:
    return f"IFNULL(CAST({column} AS INTEGER), {UNKNOWN})"


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
