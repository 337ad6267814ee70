"""Cuts one recording into steps: by the profiler's totals, else by marks, else by the pattern of calls."""

from typing import Annotated

import numpy as np

from stream_svc.analysis.node.held_rows import HeldRows, HeldRowsState, last_known
from stream_svc.analysis.node.step_pattern import PATTERN_CALLS, StepPattern, StepPatternState
from stream_svc.model.activity import STEP_MARKS, STEP_TOTALS, Activity
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.columns import UNKNOWN, Floats, Rows
from stream_svc.model.state import Shape
from stream_svc.model.summary import STEPS, StepFlag

MAX_HELD_MARKS = 65_536
MAX_LOSSES = 64
# The operator profile is of the latest steps, so that it shows a fault that has just begun.
PROFILED_STEPS = 4
# So many cycles are steps, however little of the recording they cover.
FEW_CYCLES = 8


class StepCutterState(Shape, kw_only=True):
    held: HeldRowsState
    pattern: StepPatternState
    marks: Annotated[Rows, STEP_MARKS]
    totals: Annotated[Rows, STEP_TOTALS]
    losses: list[tuple[int, int]]
    method: str
    complete_ns: int
    patterned_ns: int
    patterned_calls: int
    has_steps: bool
    marks_are_late: bool
    ended: bool


class StepCutter:
    def __init__(self) -> None:
        self.recut = False  # steps are now cut in another way than before; the owner resets this
        self.profile: Floats | None = None  # mean time in a step, by operator name; the owner takes it
        self.ended = False
        self.has_news = True
        self.held = HeldRows()
        self._marks = STEP_MARKS.rows()
        self._totals = STEP_TOTALS.rows()
        self._losses: list[tuple[int, int]] = []
        self._pattern = StepPattern()
        self._method = ""  # `pattern`, `marks` or `totals`
        self._complete_ns = 0
        self._patterned_ns = 0  # calls that ended by then are in the pattern
        self._patterned_calls = 0
        self._has_steps = False
        self._marks_are_late = False

    def add(self, activity: Activity, kernels: Rows, calls: Rows, latest_ns: int) -> None:
        self.held.add(kernels, calls)
        self._marks = STEP_MARKS.join([self._marks, activity.step_marks])[-MAX_HELD_MARKS:]
        self._totals = STEP_TOTALS.join([self._totals, activity.step_totals])
        self._losses = [*self._losses, *activity.losses][-MAX_LOSSES:]
        complete_ns = latest_ns if activity.complete_ns is None else activity.complete_ns
        self._complete_ns = max(self._complete_ns, complete_ns)
        self.ended, self.has_news = activity.ended, True

    def close_steps(self, *, final: bool) -> Rows:
        final, self.has_news = final or self.ended, False
        kernels, calls = self.held.gather()
        if len(self._totals) or self._method == "totals":
            return self._steps_from_totals()
        spans = self._marked_spans(final) if len(self._marks) or self._method == "marks" else None
        flags = StepFlag(0)
        if spans is None:
            spans, flags = self._inferred_spans(kernels, calls, final), StepFlag.INFERRED
        if not self._has_steps and len(kernels) and (flags or not len(spans)):
            start, end = self.held.first_ns(), max(kernels["end_ns"].max(), last_known(calls).max(initial=0))
            covered_ns = (spans["end_ns"] - spans["start_ns"]).sum()
            # A few calls in quick succession, within a long recording, are the buckets of one step.
            if len(spans) < FEW_CYCLES and covered_ns * 10 < end - start:
                spans, flags = STEP_MARKS.rows(int(final), start_ns=start, end_ns=end), StepFlag.WHOLE_CAPTURE
        steps = self._measure(spans.compress(self.held.can_measure(spans)), flags)
        if len(spans):
            # Also after a step that could not be measured, so that the next one can.
            self.held.end_step(int(spans["end_ns"][-1]))
        if self.held.is_full:
            self.held.fold()
        return steps

    def _use(self, method: str) -> None:
        self.recut |= self._has_steps and method != self._method
        self._method = method

    def _steps_from_totals(self) -> Rows:
        self._use("totals")
        totals, self._totals, self._marks = self._totals, STEP_TOTALS.rows(), STEP_MARKS.rows()
        if len(totals):
            self._note_profile(0, MAX_TIME, len(totals))
        self._has_steps = True
        own_ns = totals["compute_ns"] + totals["free_ns"]
        span_ns = own_ns + totals["exposed_ns"]
        steps = STEPS.rows(
            len(totals),
            step=totals["step"],
            end_ns=np.where(totals["start_ns"] > 0, totals["start_ns"] + span_ns, UNKNOWN),
            span_ns=span_ns,
            own_ns=own_ns,
            device_ns=totals["compute_ns"],
            overlapped_ns=totals["overlapped_ns"],
            bubble_ns=totals["bubble_ns"],
            preparing_ns=totals["preparing_ns"],
            flags=np.where(totals["step"] == UNKNOWN, StepFlag.WHOLE_CAPTURE, 0),
        )
        if len(totals) == 1:
            self.held.note_operators(steps, np.array([0]), np.array([MAX_TIME]))
        elif (totals["start_ns"] > 0).all():
            self.held.note_operators(steps, totals["start_ns"], steps["end_ns"])
        self.held.clear()
        return steps

    def _marked_spans(self, final: bool) -> Rows | None:
        """None while marks only describe the past: a live capture's arrive when it stops."""
        # A mark that was delivered twice counts once, or its repeated number would look like a restart.
        marks, ends = self._marks, self._marks["end_ns"]
        if np.count_nonzero(ends[1:] <= ends[:-1]):
            marks = marks.take(np.unique(ends, return_index=True)[1])
        is_open = self.held.is_open(marks)
        if self._method == "pattern" and self._has_steps:
            self._marks_are_late |= final or int(np.count_nonzero(~is_open)) > 1
            if self._marks_are_late or not is_open.any():
                self._marks = STEP_MARKS.rows()
                return None
        marks = marks.compress(is_open & (marks["end_ns"] > marks["start_ns"]))
        due = np.ones(len(marks), bool) if final else marks["end_ns"] <= self._complete_ns
        self._marks = marks.compress(~due)
        self._use("marks")
        return marks.compress(due)

    def _inferred_spans(self, kernels: Rows, calls: Rows, final: bool) -> Rows:
        times = last_known(calls)
        new = np.flatnonzero((times > self._patterned_ns) & (final | (times <= self._complete_ns)))
        new = new[np.argsort(times[new], kind="stable")]
        work = np.searchsorted(kernels["start_ns"], times[new]) + self.held.released_kernels
        work += self._patterned_calls + np.arange(len(new))
        columns = {name: calls[name][new] for name in ("group", "bytes", "op")}
        before = self._pattern.anchor
        ends = self._pattern.extend(
            PATTERN_CALLS.rows(len(new), end_ns=times[new], work=work, **columns), final=final
        )
        self._patterned_calls += len(new)
        self._patterned_ns = int(times[new[-1]]) if len(new) else self._patterned_ns
        self.recut |= self._has_steps and before != self._pattern.anchor
        is_first = self._method != "pattern" and not final
        if is_first and self._pattern.may_be_part_of_a_step(can_wait=not self.held.is_full):
            return STEP_MARKS.rows()
        spans = STEP_MARKS.rows(max(len(ends) - 1, 0), start_ns=ends[:-1], end_ns=ends[1:])
        # An inferred end can fall inside a kernel or call, which is only reported once it is over.
        settled = spans["end_ns"] + (spans["end_ns"] - spans["start_ns"]) // 8 <= self._complete_ns
        spans = spans.compress(self.held.is_open(spans) & (settled | final | self.held.is_full))
        if len(spans):
            self._method = "pattern"
        return spans

    def _measure(self, spans: Rows, flags: StepFlag) -> Rows:
        if not len(spans):
            return STEPS.rows()
        starts, ends = spans["start_ns"], spans["end_ns"]
        steps = self.held.measure(starts, ends)
        steps["step"], steps["flags"] = spans["step"], flags
        steps["loader_ns"], steps["gc_ns"] = spans["loader_ns"], spans["gc_ns"]
        steps["work"] = np.where(spans["work"] >= 0, spans["work"], steps["work"])
        for lost_from, lost_until in self._losses:
            steps["flags"][(starts <= lost_until) & (ends >= lost_from)] |= np.uint8(StepFlag.DAMAGED)
        recent = min(len(spans), PROFILED_STEPS)
        self._note_profile(starts[-recent], ends[-1], recent)
        self._has_steps = True
        return steps

    def _note_profile(self, start_ns: int, end_ns: int, steps: int) -> None:
        if (times := self.held.operator_times(start_ns, end_ns)) is not None:
            self.profile = times / steps

    def save(self) -> StepCutterState:
        return StepCutterState(
            held=self.held.save(),
            pattern=self._pattern.save(),
            marks=self._marks,
            totals=self._totals,
            losses=self._losses,
            method=self._method,
            complete_ns=self._complete_ns,
            patterned_ns=self._patterned_ns,
            patterned_calls=self._patterned_calls,
            has_steps=self._has_steps,
            marks_are_late=self._marks_are_late,
            ended=self.ended,
        )

    def load(self, state: StepCutterState) -> None:
        self.held.load(state.held)
        self._pattern.load(state.pattern)
        self._marks, self._totals, self._losses = state.marks, state.totals, state.losses
        self._method, self._complete_ns, self.ended = state.method, state.complete_ns, state.ended
        self._patterned_ns, self._patterned_calls = state.patterned_ns, state.patterned_calls
        self._has_steps, self._marks_are_late = state.has_steps, state.marks_are_late
