"""Follows a fault through the steps: where it began, how far it has lasted, and what it has cost."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from stream_svc.analysis.detectors.tracker import Course
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.robust import median
from stream_svc.analysis.thresholds import HIDDEN_COST, MIN_STEPS, QUIET_STEPS, RECENT_STEPS
from stream_svc.model.columns import Floats, Ints, run_lengths, run_starts
from stream_svc.model.findings import Finding, timestamp


@dataclass(frozen=True)
class Outcome:
    """An open episode is described by its recent steps, and a closed one by all of them."""

    course: Course
    excess: float  # in the steps that show the fault
    high_share: float  # of those among its steps
    lost_ratio: float
    lost_seconds: float
    alone: dict[str, float]  # as evidence; empty if it is about the same
    since: str | None
    until: str | None

    def stamp(self, finding: Finding) -> Finding:
        """The finding with its start, end and cost."""
        return replace(
            finding,
            since=self.since,
            until=self.until,
            lost_ratio=self.lost_ratio,
            lost_seconds=self.lost_seconds,
            evidence=finding.evidence | self.alone,
        )


@dataclass(frozen=True)
class Spell:
    course: Course  # as booked before this window
    values: Floats  # the measure of the fault, for each column
    columns: Ints  # its steps that are in hand, up to the last that showed it
    height: float  # of a step that shows it
    is_over: bool = False

    @classmethod
    def begin(cls, view: JobView, key: str, signal: str, values: Floats, steps: int) -> "Spell":
        """For a fault that was found in the last `steps` known values. It may have begun earlier or later."""
        known = view.known_columns(key, values)
        found = values[known[-steps:]]
        height = float(np.median(found[found >= min(np.mean(found), np.median(found[-MIN_STEPS:]))]))
        gains = _gains(values[known], float(np.mean(np.clip(found, 0, height))), height)
        last = len(known) - np.argmax(gains[::-1] > 0)
        first = last - 1 - np.argmax(np.cumsum(gains[:last][::-1]))
        return cls.since(view, signal, values, known[first:last], height)

    @classmethod
    def since(
        cls, view: JobView, signal: str, values: Floats, columns: Ints, height: float = -np.inf
    ) -> "Spell":
        first_step = int(view.comparison.grid.steps[columns[0]])
        return cls(
            Course(signal=signal, first_step=first_step, last_step=first_step - 1), values, columns, height
        )

    @classmethod
    def follow(cls, view: JobView, course: Course, values: Floats, noise: float) -> "Spell":
        numbers = view.comparison.grid.steps[: view.end]
        known = np.flatnonzero(np.isfinite(values[: view.end]) & (numbers >= course.first_step))
        later = values[known[numbers[known] > course.last_step]]
        level, height = (
            max(course.level / max(steps, 1), 1e-3) for steps in (course.steps, course.high_steps)
        )
        # It lasts for as long as that explains the steps best, or up to a plain return.
        lasted = int(np.argmax(np.append(0, np.cumsum(_gains(later, level, height)))))
        is_back = later > max(0.7 * height, 3 * noise)
        if course.steps >= 2 * MIN_STEPS:
            is_back[1:] &= is_back[:-1].copy()
        lasted = max(lasted, int(np.flatnonzero(is_back).max(initial=-1)) + 1)
        # A short spell may be the first of several bursts, and noise can hide a small fault for a while.
        patience = max(
            QUIET_STEPS,
            3 * QUIET_STEPS - 2 * course.steps,
            2.5 * course.longest_lull,
            (4 * noise / level) ** 2,
        )
        quiet = len(later) - lasted
        return cls(course, values, known[: len(known) - quiet], height, quiet >= min(patience, RECENT_STEPS))

    @property
    def recent(self) -> Ints:
        return self.columns[-RECENT_STEPS:]

    @property
    def high(self) -> Ints:
        """The recent steps that show the fault, or all of them if it never lets up for long."""
        is_high = self.values[self.recent] > self.height / 2
        return self.recent[is_high] if 0 < is_high.mean() < 0.7 else self.recent

    def has_news(self, view: JobView) -> bool:
        return bool(len(self.columns)) and (
            self.is_over or view.comparison.grid.steps[self.columns[-1]] > self.course.last_step
        )

    def settle(
        self, view: JobView, excess: Floats, lost_ns: Floats, rows: Ints, alone_ns: Floats | None = None
    ) -> Outcome:
        """The arrays of values are for each of `columns`. Times are read off the clock of `rows`."""
        grid, course, columns = view.comparison.grid, self.course, self.columns
        span_ns = np.maximum(
            np.nan_to_num(median(view.comparison.ordinary_span[np.ix_(rows, columns)], axis=0)), 1
        )
        lost_ns, excess = np.minimum(np.nan_to_num(lost_ns), span_ns), np.nan_to_num(excess)
        alone_ns = lost_ns if alone_ns is None else np.minimum(np.nan_to_num(alone_ns), span_ns)
        new, is_high = grid.steps[columns] > course.last_step, self.values[columns] > self.height / 2
        starts = run_starts(is_high)
        # Its cost is booked anew while all of its steps are in hand, as other findings may have come since.
        is_whole = grid.steps[columns[0]] == course.first_step and len(columns) >= course.steps
        if is_whole:
            course = replace(course, lost_ns=0.0, alone_ns=0.0, span_ns=0.0)
        # Steps that could not be judged, such as those with a checkpoint, lost as much as the next.
        passed = np.cumsum(view.stretch.replay.is_step)[columns]
        before = passed[0] - 1 - _cut_off_share(view, int(rows[0]), columns[0])
        counts = np.diff(passed, prepend=before) * (new | is_whole)
        course = replace(
            course,
            last_step=int(grid.steps[columns[-1]]),
            steps=course.steps + int(new.sum()),
            high_steps=course.high_steps + int(is_high[new].sum()),
            longest_lull=int(
                run_lengths(starts, len(columns))[~is_high[starts]].max(initial=course.longest_lull)
            ),
            level=course.level + float(self.values[columns[new]].sum()),
            excess=course.excess + float(excess[new].sum()),
            lost_ns=course.lost_ns + float(lost_ns @ counts),
            alone_ns=course.alone_ns + float(alone_ns @ counts),
            span_ns=course.span_ns + float(span_ns @ counts),
        )
        mean_excess, high_share = course.excess / course.steps, course.high_steps / course.steps
        lost_ratio = course.lost_ns / course.span_ns
        if not self.is_over:
            recent = slice(-RECENT_STEPS, None)
            mean_excess, high_share = excess[recent].mean(), is_high[recent].mean()
            lost_ratio = lost_ns[recent].sum() / span_ns[recent].sum()
        high_share = high_share if 0 < high_share < 0.7 else 1.0
        first_ns, last_ns = grid.end_ns[np.ix_(rows, columns[[0, -1]])].max(axis=0).tolist()
        return Outcome(
            course=course,
            excess=round(float(mean_excess / high_share), 4),
            high_share=round(float(high_share), 4),
            lost_ratio=round(max(float(lost_ratio), 0), 4),
            lost_seconds=round(max(course.lost_ns, 0) / 1e9, 6),
            alone=_alone(course),
            since=timestamp(first_ns - span_ns[0]),
            until=timestamp(max(last_ns, 1)) if self.is_over else None,
        )


def _cut_off_share(view: JobView, row: int, column: int) -> float:
    """How much of a step was recorded before this one, if it is the first whole step."""
    grid = view.comparison.grid
    member = view.members.get(int(grid.ranks[row]))
    if column or not member or not member.progress.started_ns:
        return 0
    steps = (grid.end_ns[row, 0] - member.progress.started_ns) / max(grid.span[row, 0], 1) - 1
    return float(min(steps, 1)) if 0 < steps < 2 else 0


def _alone(course: Course) -> dict[str, float]:
    if course.alone_ns - course.lost_ns < HIDDEN_COST * course.span_ns:
        return {}
    return {
        "lost_ratio_alone": round(course.alone_ns / course.span_ns, 4),
        "lost_seconds_alone": round(course.alone_ns / 1e9, 6),
    }


def _gains(values: Floats, level: float, height: float) -> Floats:
    """Positive for a step that speaks for the fault. Between rare bursts, a quiet step says little."""
    return np.clip(values, -level, height) - level / 2 * min(level / height, 1)
