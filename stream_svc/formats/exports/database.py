"""Tables of an SQLite file whose schema varies. Names are compared without case or underscores."""

import itertools
import sqlite3
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from stream_svc.formats.exports.parts import Source
from stream_svc.formats.exports.sheets import column_name
from stream_svc.model.columns import UNKNOWN, Ints
from stream_svc.model.errors import InputError

# Rows of one table. A rank runs under a million tasks a step, and each takes about 300 bytes to load.
MAX_TABLE_ROWS = 20_000_000
# Rows fetched at a time.
BATCH_ROWS = 16_384

Columns = dict[str, Ints]


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        connection.text_factory = lambda data: data.decode("utf-8", "replace")
        self._connection = connection
        # Views and virtual tables are left out: reading one runs whatever the file's author wrote.
        listed = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0")
        self._tables = {column_name(str(name)): _quoted(str(name)) for (name,) in listed}

    def has(self, table: str, *columns: str) -> bool:
        return (
            column_name(table) in self._tables
            and set(map(column_name, columns)) <= self._columns(table).keys()
        )

    def integers(self, table: str, *names: str) -> Columns:
        """Whole columns. A missing table has no rows; a missing column or value reads as `UNKNOWN`."""
        stored = self._columns(table)
        present = [name for name in names if column_name(name) in stored]
        selected = [f"IFNULL(CAST({stored[column_name(name)]} AS INTEGER), {UNKNOWN})" for name in present]
        batches = [
            np.fromiter(itertools.chain.from_iterable(batch), np.int64, len(batch) * len(present))
            for batch in self._batches(table, selected)
        ]
        matrix = np.concatenate([np.empty(0, np.int64), *batches]).reshape(-1, len(present) or 1)
        found = dict(zip(present, matrix.T, strict=False))
        return {name: found[name] if name in found else np.full(len(matrix), UNKNOWN) for name in names}

    def rows(self, table: str, *names: str) -> Iterator[tuple[Any, ...]]:
        """Rows as they are stored. A missing column reads as None."""
        stored = self._columns(table)
        selected = [stored.get(column_name(name), "NULL") for name in names] if stored else []
        return itertools.chain.from_iterable(self._batches(table, selected))

    def each_row(
        self, table: str, names: Collection[str], source: Source, use: Callable[[dict[str, Any]], None]
    ) -> None:
        """A row that `use` refuses is reported, and costs only itself."""
        for number, values in enumerate(self.rows(table, *names), 1):
            try:
                use(dict(zip(names, values, strict=True)))
            except InputError as error:
                source.reject_row(f"row {number} of {table}", error)

    def _columns(self, table: str) -> dict[str, str]:
        quoted = self._tables.get(column_name(table))
        described = self._connection.execute(f"PRAGMA table_info({quoted})") if quoted else ()
        return {column_name(row[1]): _quoted(row[1]) for row in described}

    def _batches(self, table: str, selected: list[str]) -> Iterator[list[Any]]:
        if not selected:
            return
        cursor = self._connection.execute(
            f"SELECT {', '.join(selected)} FROM {self._tables[column_name(table)]}"
        )
        fetched = 0
        while batch := cursor.fetchmany(BATCH_ROWS):
            fetched += len(batch)
            if fetched > MAX_TABLE_ROWS:
                raise InputError(
                    f"{table} has more than the limit of {MAX_TABLE_ROWS} rows; profile fewer steps"
                )
            yield batch


def look_up(keys: Ints, table_keys: Ints, values: Ints) -> Ints:
    """For each key the value in the first row that has it, or `UNKNOWN`."""
    if not len(table_keys):
        return np.full(len(keys), UNKNOWN)
    order = np.argsort(table_keys, kind="stable")
    rows = order[np.minimum(np.searchsorted(table_keys[order], keys), len(order) - 1)]
    return np.where((table_keys[rows] == keys) & (keys != UNKNOWN), values[rows], UNKNOWN)


def mapped(column: Ints, convert: Callable[[int], int], dtype: type[np.integer[Any]] = np.int64) -> Any:
    """`convert` of each item, called once for each distinct one."""
    distinct, places = np.unique(column, return_inverse=True)
    return np.array([convert(value) for value in distinct.tolist()], dtype)[places]


def selected_rows(columns: Columns, rows: Any) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
