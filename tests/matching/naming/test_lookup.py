import numpy as np
import pytest

from stream_svc.matching.naming.lookup import around


@pytest.mark.parametrize("rows", [0, 1, 5, 300])
@pytest.mark.parametrize("distinct", [3, 1000])
def test_it_equals_a_plain_search(rows, distinct):
    chance = np.random.default_rng(rows)
    pool = chance.integers(0, 1 << 32, distinct)
    row_ids, row_times = chance.choice(pool, rows), np.sort(chance.integers(0, 50, rows))
    ids, times = chance.choice(pool, 500), chance.integers(-1, 51, 500)
    expected = [
        (
            max(np.flatnonzero((row_ids == each) & (row_times <= time)), default=-1),
            min(np.flatnonzero((row_ids == each) & (row_times > time)), default=-1),
        )
        for each, time in zip(ids, times, strict=True)
    ]
    assert list(zip(*around(row_ids, row_times, ids, times), strict=True)) == expected
