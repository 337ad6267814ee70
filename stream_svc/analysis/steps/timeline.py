"""A job's step time from its first step to its latest, over restarts too, in bounded room.

The latest steps are taken from the grid anew in each window, since ranks deliver late and inferred steps
may be cut anew. Older ones are settled, and merged as they grow in number.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stream_svc.analysis.robust import median
from stream_svc.analysis.steps.history import StepGrid
from stream_svc.model.columns import UNKNOWN, Rows, Table

# Of each series: about one for every other pixel of a chart, and 24 KiB.
MAX_POINTS = 512
# A step takes all ranks about as long, so its median needs few of them.
SAMPLED_RANKS = 16
# A step's end moves by up to this as more nodes' clocks are heard. A restart repeats its number much later.
SAME_STEP_S = 5

# A point stands for `steps` steps in a row. `step` is the number of the last, and `end_s` its Unix time.
_POINTS = Table(step="i8", steps="i8", start_s="f8", end_s="f8", total_s="f8", longest_s="f8")


@dataclass(frozen=True)
class StepTimeline:
    """It is read on the event loop, so it never changes: `extended` gives another."""

    settled: Rows = field(default_factory=_POINTS.rows)
    latest: Rows = field(default_factory=_POINTS.rows)  # a point for each step after those

    def extended(self, grid: StepGrid) -> "StepTimeline":
        new = _points(grid)
        if len(self.settled):
            last = self.settled[-1]
            later_s = new["end_s"] - last["end_s"]
            new = new.compress(later_s > np.where(new["step"] > last["step"], -SAME_STEP_S, SAME_STEP_S))
        if not len(new):
            return self
        old, first = self.latest, new[0]
        is_replaced = (old["step"] >= first["step"]) & (old["end_s"] >= first["end_s"] - SAME_STEP_S)
        points = _POINTS.join([old.compress(~is_replaced), new])
        if len(points) <= MAX_POINTS:
            return StepTimeline(self.settled, points)
        return StepTimeline(_merged(self.settled, points[:-MAX_POINTS]), points[-MAX_POINTS:].copy())

    def as_json(self) -> dict[str, Any]:
        return {"latest": _series(self.latest), "whole": _series(_merged(self.settled, self.latest))}


def _points(grid: StepGrid) -> Rows:
    if not grid.span.size:
        return _POINTS.rows()
    ranks = slice(None, None, max(len(grid.ranks) // SAMPLED_RANKS, 1))
    ends = grid.end_ns[ranks]
    end_s = median(np.where(ends == UNKNOWN, np.nan, ends / 1e9), axis=0)
    span_s = median(grid.span[ranks], axis=0) / 1e9
    times = {"start_s": end_s - span_s, "end_s": end_s, "total_s": span_s, "longest_s": span_s}
    points = _POINTS.rows(len(grid.steps), step=grid.steps, steps=1, **times)
    return points.compress(np.isfinite(points["start_s"]))


def _merged(earlier: Rows, later: Rows) -> Rows:
    """Each point gets the same power of two of steps, so that points merged before stay whole."""
    points, stride = _POINTS.join([earlier, later]), 1
    while points["steps"].sum() > stride * MAX_POINTS:
        stride *= 2
    if stride == 1:
        return points
    steps_before = np.cumsum(points["steps"]) - points["steps"]
    firsts = np.flatnonzero(steps_before % stride == 0)
    merged: Rows = points[np.append(firsts[1:], len(points)) - 1]
    merged["start_s"] = points["start_s"][firsts]
    for name, combine in (("steps", np.add), ("total_s", np.add), ("longest_s", np.maximum)):
        merged[name] = combine.reduceat(points[name], firsts)
    return merged


def _series(points: Rows) -> dict[str, list[Any]]:
    columns = {
        "step": points["step"],
        "steps": points["steps"],
        "start_timestamp": points["start_s"].round(3),
        "end_timestamp": points["end_s"].round(3),
        "mean_seconds": (points["total_s"] / points["steps"]).round(6),
        "longest_seconds": points["longest_s"].round(6),
    }
    return {name: column.tolist() for name, column in columns.items()}
