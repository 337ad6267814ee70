"""Holds one recording's kernels and calls until the step that they belong to can be closed."""

import numpy as np

from stream_svc.analysis.node.own_time import KERNELS, OWN_CALLS, measure_steps
from stream_svc.analysis.node.step_pattern import PATTERN_CALLS, StepPattern
from stream_svc.model.activity import STEP_MARKS, STEP_TOTALS, UNTIMED, Activity
from stream_svc.model.columns import UNKNOWN, Floats, Ints, Rows
from stream_svc.model.state import State
from stream_svc.model.summary import STEPS, StepFlag

# Rows held for one open step: 5 MiB of kernels. Past that, the older half is added up and let go.
MAX_HELD_KERNELS = 262_144
MAX_HELD_CALLS = 65_536
MAX_HELD_MARKS = 65_536
MAX_LOSSES = 64
# The operator profile is of the latest steps, so that it shows a fault that has just begun.
PROFILED_STEPS = 4

_SUMMED = (
    "span_ns",
    "own_ns",
    "device_ns",
    "overlapped_ns",
    "bubble_ns",
    "gap_before_calls_ns",
    "tasks",
    "calls",
)


class Recording:
    def __init__(self) -> None:
        self.recut = False  # steps are now cut in another way than before; the owner resets this
        self.profile: Floats | None = None  # mean time in a step, by operator name; the owner takes it
        self.ended = False
        self._kernels: list[Rows] = []
        self._calls: list[Rows] = []
        self._marks = STEP_MARKS.rows()
        self._totals = STEP_TOTALS.rows()
        self._losses: list[tuple[int, int]] = []
        self._pattern = StepPattern()
        self._folded = STEPS.rows()  # the part of the open step that was added up early
        self._method = ""  # `pattern`, `marks` or `totals`
        self._complete_ns = 0
        self._patterned_ns = 0  # calls that ended by then are in the pattern
        self._closed_ns = 0  # nothing before it is held
        self._patterned_calls = 0
        self._released_kernels = 0
        self._has_steps = False

    @property
    def is_full(self) -> bool:
        return sum(map(len, self._kernels)) > MAX_HELD_KERNELS or sum(map(len, self._calls)) > MAX_HELD_CALLS

    def add(self, activity: Activity, kernels: Rows, calls: Rows, latest_ns: int) -> None:
        self._kernels.append(kernels)
        self._calls.append(OWN_CALLS.rows(len(calls), **{name: calls[name] for name in OWN_CALLS.names}))
        self._marks = STEP_MARKS.join([self._marks, activity.step_marks])[-MAX_HELD_MARKS:]
        self._totals = STEP_TOTALS.join([self._totals, activity.step_totals])
        self._losses = [*self._losses, *activity.losses][-MAX_LOSSES:]
        complete_ns = latest_ns if activity.complete_ns is None else activity.complete_ns
        self._complete_ns = max(self._complete_ns, complete_ns)
        self.ended = activity.ended

    def close_steps(self, *, final: bool) -> Rows:
        final = final or self.ended
        kernels, calls = KERNELS.join(self._kernels), OWN_CALLS.join(self._calls)
        if np.any(kernels["start_ns"][1:] < kernels["start_ns"][:-1]):
            kernels = kernels.take(np.argsort(kernels["start_ns"], kind="stable"))
        if len(self._totals) or self._method == "totals":
            return self._steps_from_totals(kernels)
        spans = self._marked_spans(final) if len(self._marks) or self._method == "marks" else None
        flags = StepFlag(0)
        if spans is None:
            spans, flags = self._inferred_spans(kernels, calls, final), StepFlag.INFERRED
        if final and not len(spans) and not self._has_steps and len(kernels):
            spans, flags = self._whole_span(kernels, calls), StepFlag.WHOLE_CAPTURE
        steps = self._measure(kernels, calls, spans, flags) if len(spans) else STEPS.rows()
        self._release(kernels, calls)
        if self.is_full:
            self._fold()
        return steps

    def _use(self, method: str) -> None:
        self.recut |= self._has_steps and method != self._method
        self._method = method

    def _steps_from_totals(self, kernels: Rows) -> Rows:
        self._use("totals")
        totals, self._totals = self._totals, STEP_TOTALS.rows()
        self._kernels, self._calls, self._marks = [], [], STEP_MARKS.rows()
        if len(totals) and len(kernels):
            self.profile = _operator_times(kernels) / len(totals)
        self._has_steps = True
        own_ns = totals["compute_ns"] + totals["free_ns"]
        span_ns = own_ns + totals["exposed_ns"]
        return STEPS.rows(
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

    def _marked_spans(self, final: bool) -> Rows | None:
        """None while marks only describe the past: a live capture's arrive when it stops."""
        marks = np.sort(self._marks, order="end_ns")
        marks = marks[self._still_held(marks) & (marks["end_ns"] > marks["start_ns"])]
        due = np.ones(len(marks), bool) if final else marks["end_ns"] <= self._complete_ns
        self._marks = marks[~due]
        if self._method == "pattern" and (final or not len(marks)) and self._has_steps:
            return None
        self._use("marks")
        return marks.compress(due)

    def _inferred_spans(self, kernels: Rows, calls: Rows, final: bool) -> Rows:
        times = _last_known(calls)
        new = np.flatnonzero((times > self._patterned_ns) & (final | (times <= self._complete_ns)))
        new = new[np.argsort(times[new], kind="stable")]
        work = np.searchsorted(kernels["start_ns"], times[new]) + self._released_kernels
        work += self._patterned_calls + np.arange(len(new))
        columns = {name: calls[name][new] for name in ("group", "bytes", "op")}
        before = self._pattern.anchor
        ends = self._pattern.extend(
            PATTERN_CALLS.rows(len(new), end_ns=times[new], work=work, **columns), final=final
        )
        self._patterned_calls += len(new)
        self._patterned_ns = int(times[new[-1]]) if len(new) else self._patterned_ns
        self.recut |= self._has_steps and before != self._pattern.anchor
        spans = STEP_MARKS.rows(max(len(ends) - 1, 0), start_ns=ends[:-1], end_ns=ends[1:])
        # An inferred end can fall inside a kernel or call, which is only reported once it is over.
        settled = spans["end_ns"] + (spans["end_ns"] - spans["start_ns"]) // 8 <= self._complete_ns
        spans = spans.compress(self._still_held(spans) & (final | settled))
        if len(spans):
            self._method = "pattern"
        return spans

    def _whole_span(self, kernels: Rows, calls: Rows) -> Rows:
        start = self._open_since() if len(self._folded) else kernels["start_ns"][0]
        end = max(kernels["end_ns"].max(), _last_known(calls).max(initial=0))
        return STEP_MARKS.rows(int(end > start), start_ns=start, end_ns=end)

    def _open_since(self) -> int:
        return self._closed_ns - int(self._folded["span_ns"].sum())

    def _still_held(self, spans: Rows) -> Rows:
        slack = (spans["end_ns"] - spans["start_ns"]) // 100
        if len(self._folded):
            reaches_back = np.abs(spans["start_ns"] - self._open_since()) <= slack
        else:
            # A mark may overlap the one before it a little; more than that, and its kernels are gone.
            reaches_back = spans["start_ns"] + 10 * slack >= self._closed_ns
        held: Rows = (spans["end_ns"] > self._closed_ns) & (
            reaches_back | (spans["start_ns"] >= self._closed_ns)
        )
        return held

    def _measure(self, kernels: Rows, calls: Rows, spans: Rows, flags: StepFlag) -> Rows:
        starts, ends = spans["start_ns"], spans["end_ns"]
        steps = measure_steps(kernels, calls, np.maximum(starts, self._closed_ns), ends)
        if len(self._folded) and starts[0] < self._closed_ns:
            _add_part(steps[:1], self._folded)
        steps["step"], steps["flags"] = spans["step"], flags
        for lost_from, lost_until in self._losses:
            steps["flags"][(starts <= lost_until) & (ends >= lost_from)] |= np.uint8(StepFlag.DAMAGED)
        recent = min(len(spans), PROFILED_STEPS)
        first, last = np.searchsorted(kernels["start_ns"], (starts[-recent], ends[-1]))
        if last > first:
            times = _operator_times(kernels[first:last])
            self.profile = times / recent
        self._folded, self._closed_ns, self._has_steps = STEPS.rows(), int(ends[-1]), True
        return steps

    def _release(self, kernels: Rows, calls: Rows) -> None:
        running = kernels["end_ns"] > self._closed_ns
        self._released_kernels += len(kernels) - int(np.count_nonzero(running))
        self._kernels = [kernels if running.all() else kernels.compress(running)]
        self._calls = [calls.compress(_last_known(calls) > self._closed_ns)]

    def _fold(self) -> None:
        (kernels,), (calls,) = self._kernels, self._calls
        if len(kernels) > MAX_HELD_KERNELS:
            until = int(kernels["start_ns"][-MAX_HELD_KERNELS // 2])
        else:
            until = int(np.sort(calls["start_ns"])[-MAX_HELD_CALLS // 2])
        earliest = min(rows["start_ns"].min() for rows in (kernels, calls) if len(rows))
        since = self._closed_ns or int(earliest)
        if until > since:
            part = measure_steps(kernels, calls, np.array([since]), np.array([until]))
            if len(self._folded):
                _add_part(part, self._folded)
            self._folded, self._closed_ns = part, until
        self._release(kernels, calls)
        # Rows that all run past `until` are no real work, and must not defeat the limit.
        self._kernels = [self._kernels[0][-MAX_HELD_KERNELS:]]
        self._calls = [self._calls[0][-MAX_HELD_CALLS:]]

    def save(self) -> State:
        return {
            "kernels": KERNELS.join(self._kernels),
            "calls": OWN_CALLS.join(self._calls),
            "pattern": self._pattern.save(),
            "losses": self._losses,
            "ended": self.ended,
            **{name: getattr(self, "_" + name) for name in _SAVED_AS_THEY_ARE},
        }

    def load(self, state: State) -> None:
        self._kernels, self._calls, self.ended = [state["kernels"]], [state["calls"]], state["ended"]
        self._pattern.load(state["pattern"])
        self._losses = [(start, end) for start, end in state["losses"]]
        for name in _SAVED_AS_THEY_ARE:
            setattr(self, "_" + name, state[name])


_SAVED_AS_THEY_ARE = (
    "marks",
    "totals",
    "folded",
    "method",
    "complete_ns",
    "patterned_ns",
    "closed_ns",
    "patterned_calls",
    "released_kernels",
    "has_steps",
)


def _last_known(calls: Rows) -> Ints:
    return np.where(calls["end_ns"] == UNTIMED, calls["start_ns"], calls["end_ns"])


def _operator_times(kernels: Rows) -> Floats:
    """Indexed by name. Unnamed kernels are left out."""
    return np.bincount(kernels["name"] + 1, kernels["end_ns"] - kernels["start_ns"])[1:].astype(float)


def _add_part(step: Rows, part: Rows) -> None:
    for name in _SUMMED:
        step[name] = np.maximum(step[name], 0) + np.maximum(part[name], 0)
    step["device_ns"] = np.where(step["device_ns"] > 0, step["device_ns"], UNKNOWN)
    step["mix"] |= part["mix"]
