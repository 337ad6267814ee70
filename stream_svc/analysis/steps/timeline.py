"""A job's step time from its first step to its latest, over restarts too, in bounded room."""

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

# A point stands for `steps` steps in a row. `step` is the number of the last, and `end_s` its Unix time.
_POINTS = Table(step="i8", steps="i8", start_s="f8", end_s="f8", total_s="f8", longest_s="f8")


@dataclass(frozen=True)
class StepTimeline:
    """It is read on the event loop, so it never changes: `extended` gives another."""

    latest: Rows = field(default_factory=_POINTS.rows)  # a point for each step
    whole: Rows = field(default_factory=_POINTS.rows)  # a point for each `stride` steps
    stride: int = 1

    def extended(self, grid: StepGrid) -> "StepTimeline":
        new = self._new_points(grid)
        if not len(new):
            return self
        whole, stride = _POINTS.join([self.whole, new]), self.stride
        while whole["steps"].sum() > stride * MAX_POINTS:
            stride *= 2
        return StepTimeline(
            _POINTS.join([self.latest, new])[-MAX_POINTS:].copy(), _merged(whole, stride), stride
        )

    def as_json(self) -> dict[str, Any]:
        return {"latest": _series(self.latest), "whole": _series(self.whole)}

    def _new_points(self, grid: StepGrid) -> Rows:
        last_step, last_s = (
            self.latest[-1][name] if len(self.latest) else -np.inf for name in ("step", "end_s")
        )
        # After a restart the numbers fall back, and only the time tells which steps are new.
        has_restarted = len(grid.steps) > 0 and grid.steps[-1] < last_step
        columns = np.flatnonzero((grid.steps > last_step) | has_restarted)
        if not len(columns):
            return _POINTS.rows()
        ranks = slice(None, None, max(len(grid.ranks) // SAMPLED_RANKS, 1))
        ends = grid.end_ns[ranks, columns]
        end_s = median(np.where(ends == UNKNOWN, np.nan, ends / 1e9), axis=0)
        span_s = median(grid.span[ranks, columns], axis=0) / 1e9
        points = _POINTS.rows(
            len(columns),
            step=grid.steps[columns],
            steps=1,
            start_s=end_s - span_s,
            end_s=end_s,
            total_s=span_s,
            longest_s=span_s,
        )
        return points.compress(
            np.isfinite(span_s) & (end_s > last_s if has_restarted else np.isfinite(end_s))
        )


def _merged(points: Rows, stride: int) -> Rows:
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
