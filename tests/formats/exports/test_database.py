import sqlite3

import numpy as np
import pytest

from stream_svc.formats.exports import database
from stream_svc.formats.exports.database import Database
from stream_svc.formats.exports.parts import look_up
from stream_svc.model.errors import InputError


def holding(*values):
    connection = sqlite3.connect(":memory:")
    connection.execute("CREATE TABLE t (start_ns)")
    connection.executemany("INSERT INTO t VALUES (?)", [(value,) for value in values])
    return Database(connection)


def test_integers_keep_all_64_bits_and_what_is_missing_is_unknown():
    columns = holding(2**63 - 1, -(2**63), None, 2.5, "12").integers("T", "startNs", "absent")
    assert columns["startNs"].tolist() == [2**63 - 1, -(2**63), -1, 2, 12]
    assert columns["absent"].tolist() == [-1] * 5
    assert holding().integers("t", "startNs").size == holding(1).integers("absent", "startNs").size == 0


@pytest.mark.parametrize(
    ("odd", "read"), [(None, -1), (7.0, 7), ("null", 0), ("3,4", 3), (b"5", 5), (1e999, 2**63 - 1)]
)
def test_one_odd_value_moves_no_other(odd, read):
    column = holding(2**63 - 1, odd, -(2**63)).integers("t", "startNs")["startNs"]
    assert column.tolist() == [2**63 - 1, read, -(2**63)]


@pytest.mark.parametrize("values", [(), ("",), ("a,b", "前向"), ("a\x1fb", "c")])
def test_texts_come_back_whatever_they_hold(values):
    assert tuple(holding(*values).texts("t", "startNs")) == values


def test_a_table_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(database, "MAX_TABLE_ROWS", 2)
    assert holding(1, 2).integers("t", "startNs").size == 2
    with pytest.raises(InputError, match="limit of 2 rows"):
        holding(1, 2, 3).integers("t", "startNs")


@pytest.mark.parametrize("odd", [7, "7", 7.5, b"7"])
def test_rows_are_chosen_by_the_number_that_they_read_as(odd):
    table = holding(9, None, odd, 0, -1, 8)
    assert table.integers("t", "startNs", where=("startNs", range(9)))["startNs"].tolist() == [7, 0, 8]
    assert table.integers("t", "startNs", where=("absent", range(9))).size == 0


@pytest.mark.parametrize("spread", [1, 2**58])
def test_a_key_finds_its_first_row(spread):
    table = np.array([5 * spread, -1, 3 * spread, 5 * spread])
    keys = np.array([*table, 4 * spread, 0, 2**63 - 1, -(2**63)])
    assert look_up(keys, table, np.arange(4)).tolist() == [0, -1, 2, 0, -1, -1, -1, -1]
