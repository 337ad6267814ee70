"""Layouts and the vendor's view, against the answers of the vendor's own code."""

import json

import numpy as np
import pytest

from stream_svc.model.errors import InputError
from stream_svc.model.job import group_key
from stream_svc.topology.parallel.dimensions import Dimension, dimensions_of, elements
from stream_svc.topology.parallel.drill_down import Times, drill_down, fold_times
from stream_svc.topology.parallel.groups import communication_groups
from stream_svc.topology.parallel.layout import Algorithm, Layout
from stream_svc.topology.parallel.step_statistics import StepTimes, step_statistics, text_advice

STAT_FIELDS = [
    "computing",
    "communication_not_overlapped",
    "overlapped",
    "communication",
    "free",
    "stage",
    "bubble",
    "excluding_receive",
    "preparing",
]


@pytest.fixture(scope="module")
def layouts(shared):
    return json.loads((shared / "vectors/layout.json").read_text())


@pytest.fixture(scope="module")
def slow_rank(shared):
    return json.loads((shared / "vectors/slow_rank.json").read_text())


def layout_of(config):
    known = {str(algorithm): algorithm for algorithm in Algorithm}
    return Layout(**{**config, "algorithm": known.get(config["algorithm"], config["algorithm"])})


def close(expected):
    return pytest.approx(expected, abs=0.003, rel=0)


def times_by_role(entries):
    return {
        role: Times(
            np.array([rank for rank, name, _ in entries if name == role]),
            np.array([time for _, name, time in entries if name == role], dtype=float),
        )
        for role in {name for _, name, _ in entries}
    }


def test_elements_and_groups(layouts):
    for case in layouts["layouts"]:
        layout = layout_of(case["config"])
        assert set(dimensions_of(layout)) == set(case["dimensions"])
        for name, expected in case["dimensions"].items():
            where = case["id"], name
            assert [list(each) for each in elements(layout, Dimension(name))] == expected["elements"], where
            groups = communication_groups(layout, Dimension(name))
            wanted = expected.get("corrected_groups", expected["groups"])
            assert {kind: rows.tolist() for kind, rows in groups.items()} == wanted, where


def test_validation(layouts):
    for case in layouts["validation"]:
        if case["valid"]:
            assert layout_of(case["config"]).world_size >= 1
        else:
            with pytest.raises(InputError):
                layout_of(case["config"])


def test_drill_down(slow_rank):
    for case in slow_rank["advice"]:
        for name, expected in case["advice"].items():
            advice = drill_down(layout_of(case["config"]), Dimension(name), times_by_role(case["comm"]))
            assert advice.matched == expected["match"], (case["id"], name)
            assert advice.top == [
                (each["index"], each["name"], close(each["sync"]), close(each["max"]))
                for each in expected["top"]
            ], (case["id"], name)


def test_folded_communication_times(slow_rank):
    for case in slow_rank["advice"]:
        for name, expected in case["folded_comm"].items():
            folded = fold_times(layout_of(case["config"]), Dimension(name), times_by_role(case["comm"]))
            found = {}
            for role, times in folded.items():
                for index, time in zip(*times, strict=True):
                    found.setdefault(str(index), {})[role] = time
            assert found == {index: close(row) for index, row in expected.items()}, (case["id"], name)


def test_step_statistics_and_text_advice(slow_rank):
    for case in slow_rank["step_stats"]:
        table = np.array(list(case["stats"].values()), dtype=float).reshape(-1, len(STAT_FIELDS))
        ranks = np.array([int(rank) for rank in case["stats"]], dtype=np.int64)
        times = StepTimes(ranks=ranks, **dict(zip(STAT_FIELDS, table.T, strict=True)))
        for name, expected in case["indicators"].items():
            indexes, columns = step_statistics(layout_of(case["config"]), Dimension(name), times)
            found = {
                str(index): {key.vendor_key: column[row] for key, column in columns.items()}
                for row, index in enumerate(indexes)
            }
            assert found == {
                index: close(dict(zip(expected["keys"], row, strict=True)))
                for index, row in expected["rows"].items()
            }, (case["id"], name)
        assert list(text_advice(times).items()) == [(kind, close(us)) for kind, us in case["text_advice"]]


def test_group_hash(slow_rank):
    assert {name: str(group_key(name)) for name in slow_rank["group_hash"]} == slow_rank["group_hash"]
