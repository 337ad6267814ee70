from typing import Annotated

import numpy as np
import pytest

from stream_svc.model.columns import UNKNOWN, Columns, Rows, Table
from stream_svc.model.errors import InputError
from stream_svc.model.state import Shape, as_shape, pack_state, unpack_state

TASKS = Table(start="i8", stream="i4", kind="u1")


class Part(Shape):
    rows: Annotated[Rows, TASKS]
    held: Annotated[dict[int, Columns], TASKS]
    count: int = 0


def reloaded(state):
    return as_shape(unpack_state(pack_state(state)), Part)


def test_a_shape_comes_back_with_its_types():
    part = reloaded(Part(TASKS.rows(2, start=[5, 6]), {3: TASKS.columns(1)}, 7))
    assert (part.rows["start"].tolist(), part.held[3].size, part.count) == ([5, 6], 1, 7)


def test_columns_that_were_reordered_widened_or_added_load_by_name():
    older = Table(stream="i2", start="i8").rows(1, stream=4, start=9)
    part = reloaded({"rows": older, "held": {0: {"start": np.array([8], "i4")}}})
    assert part.rows.tolist() == [(9, 4, 0)]
    assert {name: column.tolist() for name, column in part.held[0].items()} == {
        "start": [8],
        "stream": [UNKNOWN],
        "kind": [0],
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"total": 1}, "unknown field `total`"),
        ({"rows": Table(begin="i8").rows(1)}, "unknown columns .*begin"),
        ({"rows": Table(stream="i8").rows(1, stream=1 << 40)}, "stream does not fit"),
        ({"rows": np.zeros(3)}, "no columns"),
        ({"held": {0: {"start": np.zeros(1), "kind": np.zeros(2)}}}, "differ in length"),
    ],
)
def test_what_would_lose_data_is_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        reloaded({"rows": TASKS.rows(), "held": {}} | change)
