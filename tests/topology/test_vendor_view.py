import json

import numpy as np

from stream_svc.topology.parallel.drill_down import Times
from stream_svc.topology.parallel.layout import Layout
from stream_svc.topology.parallel.step_statistics import StepTimes
from stream_svc.topology.parallel.view import vendor_view

RANKS = np.arange(4)
BY_ROLE = {
    "dp": Times(RANKS, np.array([28e3, 28e3, 20e3, 20e3])),
    "tp": Times(RANKS, np.array([20e3, 20010, 28e3, 20e3])),
}


def steps(computing):
    computing = np.array(computing, dtype=float)
    some = np.full(len(computing), 10.0)
    return StepTimes(
        ranks=np.arange(len(computing)),
        computing=computing,
        communication_not_overlapped=some,
        overlapped=some * 0,
        communication=some,
        free=some,
    )


def test_the_view_is_plain_json_that_names_the_late_rank():
    view = json.loads(json.dumps(vendor_view(Layout(tp=2, dp=2), steps([100, 100, 100, 150]), BY_ROLE)))
    first = view["levels"]["tp"]["drill_down"]["top"][0]
    assert (first["element"], first["name"], first["synchronize_us"]) == (
        3,
        "dp1-tp1",
        {"dp": 8000, "tp": 8000},
    )
    assert view["levels"]["dp"]["statistics"]["columns"]["computing_sum_of_max"] == [100, 150]
    assert view["levels"]["pp"]["communication"]["dp"] == {"elements": [0, 1], "time_us": [28e3, 20e3]}
    assert [(each["category"], each["spread_us"]) for each in view["advice"]] == [("computing", 50)]
    assert "bubble" not in view["levels"]["tp"]["statistics"]["columns"]


def test_a_level_too_large_keeps_only_its_drill_down():
    levels = vendor_view(Layout(tp=2, dp=2), steps([1, 1, 1, 1]), BY_ROLE, max_rows=2)["levels"]
    assert "statistics" not in levels["tp"]
    assert levels["tp"]["drill_down"]["top"]
    assert levels["pp"]["statistics"]["names"] == ["dp0", "dp1"]


def test_without_a_layout_there_are_only_the_first_ranks():
    levels = vendor_view(None, steps([1] * 100), {})["levels"]
    assert list(levels) == ["tp"]
    assert len(levels["tp"]["statistics"]["elements"]) == 64


def test_no_data_is_an_empty_view():
    view = vendor_view(Layout(tp=2, dp=2), steps([]), {"dp": Times(RANKS[:0], np.array([]))})
    assert view["advice"] == []
    assert not view["levels"]["tp"]["drill_down"]["matched"]
