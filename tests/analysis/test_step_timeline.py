from types import SimpleNamespace

import numpy as np
import pytest

from stream_svc.analysis.steps.timeline import MAX_POINTS, StepTimeline


def grid(first_step, spans_s, start_s=0.0):
    """Of three ranks, of which one has not delivered and one has a clock that is ahead."""
    span = np.array([spans_s] * 3) * 1e9
    end_ns = ((start_s + np.cumsum(span / 1e9, axis=1) + [[0], [0.2], [0]]) * 1e9).astype(np.int64)
    span[2], end_ns[2] = np.nan, -1
    return SimpleNamespace(
        ranks=np.arange(3), steps=first_step + np.arange(len(spans_s)), span=span, end_ns=end_ns
    )


@pytest.mark.parametrize("window", [37, 5000])
def test_a_long_job_fits_and_keeps_its_time_and_its_longest_step(window):
    spans_s, timeline = np.where(np.arange(5000) == 1234, 9.0, 1.0), StepTimeline()
    for end in range(window, 5000 + window, window):
        first = max(end - window - 20, 0)  # the grid still holds steps that were seen before
        timeline = timeline.extended(grid(first, spans_s[first:end], spans_s[:first].sum()))
    latest, whole = timeline.as_json().values()
    assert latest["step"] == list(range(5000 - MAX_POINTS, 5000))
    assert MAX_POINTS / 2 < len(whole["step"]) <= MAX_POINTS
    assert np.dot(whole["steps"], whole["mean_seconds"]) == pytest.approx(spans_s.sum())
    assert max(whole["longest_seconds"]) == 9


def test_it_goes_on_after_a_restart_from_a_checkpoint():
    timeline = StepTimeline().extended(grid(0, [1.0] * 6))
    for steps in (1, 2, 2):
        timeline = timeline.extended(grid(2, [2.0] * steps, start_s=60))
    assert timeline.as_json()["whole"]["step"] == [0, 1, 2, 3, 4, 5, 2, 3]


def test_steps_that_are_cut_anew_replace_the_first_cut():
    timeline = StepTimeline().extended(grid(0, [0.1] * 20)).extended(grid(0, [1.0] * 3))
    assert timeline.as_json()["whole"]["mean_seconds"] == [1, 1, 1]
