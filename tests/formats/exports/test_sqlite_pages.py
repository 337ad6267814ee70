import io
import random
import sqlite3

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_svc.formats.exports.database import Database
from stream_svc.formats.exports.sqlite_pages import UnusualTableError, integer_batches

EDGES = [
    None,
    0,
    1,
    *(sign * (1 << bits) - near for bits in range(63) for sign in (1, -1) for near in (0, 1)),
]


def table(rows, page_bytes=512, columns="a INTEGER, t TEXT, id INTEGER PRIMARY KEY, b INTEGER", then=""):
    connection = sqlite3.connect(":memory:")
    connection.executescript(f"PRAGMA page_size = {page_bytes}; CREATE TABLE t ({columns})")
    connection.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", rows)
    connection.executescript(then)
    return connection


def many_rows(count, seed=0):
    draw = random.Random(seed)
    ids = draw.sample(range(1 << 40), count)
    return [(draw.choice(EDGES), "x" * draw.randrange(40), number, draw.choice(EDGES)) for number in ids]


def by_sqlite(connection):
    return connection.execute("SELECT IFNULL(b, -1), id, IFNULL(a, -1) FROM t ORDER BY rowid").fetchall()


def by_pages(data):
    batches = integer_batches(io.BytesIO(data), 2, [3, 2, 0], 2)
    return [tuple(row) for batch in batches for row in np.transpose(batch).tolist()]


@pytest.mark.parametrize(("count", "page_bytes"), [(0, 4096), (3, 4096), (30_000, 512), (3000, 32768)])
def test_pages_give_what_sqlite_gives(count, page_bytes):
    connection = table(many_rows(count), page_bytes, then="DELETE FROM t WHERE id % 5 = 0")
    assert by_pages(connection.serialize()) == by_sqlite(connection)


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE t SET a = 2.5",
        "UPDATE t SET t = printf('%.*c', 900, 'x')",
        "UPDATE t SET id = -id",
        "ALTER TABLE t DROP COLUMN b; ALTER TABLE t ADD COLUMN b INTEGER DEFAULT 7",
    ],
)
def test_an_unusual_table_is_left_to_sqlite(change):
    connection = table(many_rows(50), then=change)
    with pytest.raises(UnusualTableError):
        by_pages(connection.serialize())
    columns = Database(connection, io.BytesIO(connection.serialize())).integers("T", "b", "ID", "a", "absent")
    assert np.transpose(list(columns.values())).tolist() == [
        [*map(int, row), -1] for row in by_sqlite(connection)
    ]


CLEAN = table(many_rows(300)).serialize()


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(CLEAN) // 512 - 1), st.integers(0, 511), st.integers(0, 255))))
def test_damaged_pages_give_rows_or_are_refused(changes):
    data = bytearray(CLEAN)
    for page, offset, byte in changes:
        data[page * 512 + offset] = byte
    try:
        assert len(by_pages(bytes(data))) < len(data) // 4
    except UnusualTableError:
        assert changes
