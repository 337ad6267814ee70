from pathlib import PurePath

import pytest

from stream_svc.model.ranks import mapped_rank, rank_in_name


def test_the_most_specific_key_wins():
    rank_map = {"node3:0": 24, "card": 5, "worker-a": 7, "0": 8, "None": 1, "node3:None": 2}
    path = PurePath("/logs/worker-a/card")
    for key in ("node3:0", "card", "worker-a", "0"):
        assert mapped_rank(rank_map, path, 0, None, "node3") == rank_map.pop(key)
    assert mapped_rank(rank_map, path, None, "node3") is None


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("rank3.json", 3),
        ("RANK 3.json", 3),
        ("node1rank_03.pt.trace.json", 3),
        ("globalrank-3", 3),
        ("profiler_info_3.json", 3),
        ("ascend_pytorch_profiler_3.db", 3),
        ("msmonitor_4711_20250101_3.db", 3),
        ("msmonitor_4711_20250101_-1.db", None),
        ("msprof_20250101.db", None),
        ("torch_profiler_4711.json", None),
        ("crank7.json", None),
        ("rank999999999.json", None),
    ],
)
def test_the_rank_in_a_name(name, rank):
    assert rank_in_name(name) == rank
