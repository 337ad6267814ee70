"""Holds a job's steps, and has them judged window by window in data time.

Steps come a few at a time from a running job, and all at once from files or after an outage. Either way
each window is judged in turn, so that a fault which came and went among them has its own episode.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from stream_svc.analysis.detectors import STEP_DETECTORS, STEP_KINDS, detect
from stream_svc.analysis.detectors.tracker import FindingTracker
from stream_svc.analysis.detectors.view import JobView, Stretch
from stream_svc.analysis.steps.budget import JobPast, JobPastState
from stream_svc.analysis.steps.comparison import Comparison
from stream_svc.analysis.steps.history import StepGrid
from stream_svc.analysis.thresholds import BURST_EXCESS, MIN_STEPS, SLOWDOWN_STEPS
from stream_svc.model.columns import UNKNOWN
from stream_svc.model.state import Shape

# Inferred steps are counted along one rank, and another may be a few ahead of it.
_COUNTING_SLACK = 8


class StepJudgeState(Shape):
    past: JobPastState
    last_step: int


class StepJudge:
    def __init__(self, tracker: FindingTracker, window_s: float) -> None:
        self.past = JobPast()
        self._tracker, self._window_s = tracker, window_s
        self._last_step = UNKNOWN

    def catch_up(
        self,
        view: JobView,
        grid: StepGrid,
        stretch_of: Callable[[StepGrid], Stretch],
        on_stretch: Callable[[JobView], None],
    ) -> JobView:
        """Judges all new windows but the present one, and gives the view of that.

        `on_stretch` gets each stretch before the present one, once all of its windows are judged.
        """
        if len(grid.steps) and grid.steps[-1] < self._last_step - _COUNTING_SLACK:
            self.end_attempt(int(grid.end_ns.max()), STEP_KINDS)
        for part, ends in grid.windows(int(np.count_nonzero(grid.steps > self._last_step)), self._window_s):
            view = replace(view, stretch=stretch_of(part), end=len(part.steps))
            new = int(np.count_nonzero(part.steps <= self._last_step))
            self._last_step = int(part.steps.max(initial=self._last_step))
            for end in sorted({*ends, *_ends_of_spells(view.comparison, new)}):
                self.judge(replace(view, end=end, is_over=False))
            if view.end in ends:
                on_stretch(replace(view, is_over=False))
        return view

    def judge(self, view: JobView) -> None:
        """A window that has passed."""
        now_ns = int(view.comparison.grid.end_ns[:, view.end - 1].max())
        self._tracker.update(detect(STEP_DETECTORS, view), now_ns, STEP_KINDS)
        self.remember(view)

    def remember(self, view: JobView) -> None:
        """Steps become the job's past once it is clear that no slowdown began with them."""
        settled = view.end - SLOWDOWN_STEPS
        if settled > 0:
            is_usual = all(each.finding.kind != "job_slowdown" for each in view.episodes.values())
            self.past.add(
                view.stretch.job_steps[:settled], view.comparison.grid.steps[:settled], keep=is_usual
            )

    def end_attempt(self, now_ns: float, kinds: tuple[str, ...] | None = None) -> None:
        self._tracker.end_attempt(now_ns, kinds)
        self.past.end_attempt()
        self._last_step = UNKNOWN

    def save(self) -> StepJudgeState:
        return StepJudgeState(self.past.save(), self._last_step)

    def load(self, state: StepJudgeState) -> None:
        self.past.load(state.past)
        self._last_step = state.last_step


def _ends_of_spells(comparison: Comparison, judged: int) -> list[int]:
    """Columns at which a rank has just been far slower for some steps, and is no longer.

    A fault is found only while it lasts, so one that comes and goes between two windows needs a look too.
    """
    is_end = np.zeros(len(comparison.grid.steps), bool)
    for series in comparison.signals.values() if len(is_end) > judged + 1 else ():
        height = max(BURST_EXCESS, series.least, 3 * series.noise)
        values = series.values[(series.values >= height).sum(axis=1) >= MIN_STEPS]
        highs, is_low = np.cumsum(values >= height, axis=1), values < height
        in_a_row = highs - np.maximum.accumulate(highs * is_low, axis=1)
        is_end[1:] |= (is_low[:, 1:] & (in_a_row[:, :-1] >= MIN_STEPS)).any(axis=0)
    return [end for end in np.flatnonzero(is_end).tolist() if end > judged]
