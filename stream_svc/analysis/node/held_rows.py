"""The kernels and calls of steps that are still open. A very long step is added up in parts."""

from typing import Annotated

import numpy as np

from stream_svc.analysis.node.own_time import KERNELS, OWN_CALLS, measure_steps, note_operators
from stream_svc.model.activity import UNTIMED
from stream_svc.model.columns import UNKNOWN, Floats, Ints, Mask, Rows
from stream_svc.model.state import Shape
from stream_svc.model.summary import STEPS

# Rows held for one open step: 5 MiB of kernels. Past that, the older half is added up and let go.
MAX_HELD_KERNELS = 262_144
MAX_HELD_CALLS = 65_536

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


class HeldRowsState(Shape, kw_only=True):
    kernels: Annotated[Rows, KERNELS]
    calls: Annotated[Rows, OWN_CALLS]
    released_kernels: int
    step_end_ns: int
    folded: Annotated[Rows, STEPS]
    closed_ns: int


class HeldRows:
    def __init__(self) -> None:
        self.released_kernels = 0
        self._kernels: list[Rows] = []
        self._calls: list[Rows] = []
        self._step_end_ns = 0  # of the last step
        self._folded = STEPS.rows()  # the part of the open step that was added up early
        self._closed_ns = 0  # nothing before it is held

    @property
    def is_full(self) -> bool:
        return sum(map(len, self._kernels)) > MAX_HELD_KERNELS or sum(map(len, self._calls)) > MAX_HELD_CALLS

    def add(self, kernels: Rows, calls: Rows) -> None:
        self._kernels.append(kernels)
        self._calls.append(OWN_CALLS.rows(len(calls), **{name: calls[name] for name in OWN_CALLS.names}))

    def gather(self) -> tuple[Rows, Rows]:
        """The kernels, in order of start, and the calls. The methods below work on what it gathered."""
        kernels, calls = KERNELS.join(self._kernels), OWN_CALLS.join(self._calls)
        if np.count_nonzero(kernels["start_ns"][1:] < kernels["start_ns"][:-1]):
            kernels = kernels.take(kernels["start_ns"].argsort(kind="stable"))
        self._kernels, self._calls = [kernels], [calls]
        return kernels, calls

    def clear(self) -> None:
        self._kernels, self._calls = [], []

    def first_ns(self) -> int:
        """When the first row since the last step began."""
        if len(self._folded):
            return self._closed_ns - int(self._folded["span_ns"][0])
        held = [rows for rows in (*self._kernels, *self._calls) if len(rows)]
        return max(min((int(rows["start_ns"].min()) for rows in held), default=0), self._closed_ns)

    def is_open(self, spans: Rows) -> Mask:
        still_open: Mask = spans["end_ns"] > self._closed_ns
        return still_open

    def can_measure(self, spans: Rows) -> Mask:
        """Whether all the rows of each span are held or, with no others, added up."""
        starts, slack = spans["start_ns"], (spans["end_ns"] - spans["start_ns"]) // 100
        # A mark may overlap the one before it a little; more than that, and its kernels are gone.
        whole: Mask = self.is_open(spans) & (starts + 10 * slack >= self._step_end_ns)
        if len(self._folded):
            whole &= (starts <= self.first_ns() + slack) | (starts >= self._closed_ns)
        return whole

    def measure(self, starts: Ints, ends: Ints) -> Rows:
        steps = measure_steps(self._kernels[0], self._calls[0], np.maximum(starts, self._closed_ns), ends)
        self.note_operators(steps, starts, ends)
        if len(self._folded) and starts[0] < self._closed_ns:
            _add_part(steps[:1], self._folded)
            idle_ns = max(self.first_ns() - max(int(starts[0]), self._step_end_ns), 0)
            steps["span_ns"][0] += idle_ns
            steps["own_ns"][0] += idle_ns
        return steps

    def note_operators(self, steps: Rows, starts: Ints, ends: Ints) -> None:
        note_operators(steps, self._kernels[0], starts, ends)

    def operator_times(self, start_ns: int, end_ns: int) -> Floats | None:
        """Indexed by name. Unnamed kernels are left out."""
        first, last = np.searchsorted(self._kernels[0]["start_ns"], (start_ns, end_ns))
        kernels = self._kernels[0][first:last]
        times = np.bincount(kernels["name"] + 1, kernels["end_ns"] - kernels["start_ns"])
        return times[1:].astype(float) if len(kernels) else None

    def end_step(self, end_ns: int) -> None:
        if end_ns > self._closed_ns:
            self._folded, self._step_end_ns = STEPS.rows(), end_ns
            self._release(end_ns)

    def fold(self) -> None:
        (kernels,), (calls,) = self._kernels, self._calls
        if len(kernels) > MAX_HELD_KERNELS:
            until = int(kernels["start_ns"][-MAX_HELD_KERNELS // 2])
        else:
            until = int(np.sort(calls["start_ns"])[-MAX_HELD_CALLS // 2])
        since = self._closed_ns if len(self._folded) else self.first_ns()
        if until > since:
            part = measure_steps(kernels, calls, np.array([since]), np.array([until]))
            if len(self._folded):
                _add_part(part, self._folded)
            self._folded = part
            self._release(until)
        # Rows that all run past `until` are no real work, and must not defeat the limit.
        self._kernels = [self._kernels[0][-MAX_HELD_KERNELS:]]
        self._calls = [self._calls[0][-MAX_HELD_CALLS:]]

    def _release(self, until_ns: int) -> None:
        (kernels,), (calls,) = self._kernels, self._calls
        self._closed_ns = until_ns
        self._kernels = [kernels.compress(kernels["end_ns"] > until_ns)]
        self._calls = [calls.compress(last_known(calls) > until_ns)]
        self.released_kernels += len(kernels) - len(self._kernels[0])

    def save(self) -> HeldRowsState:
        return HeldRowsState(
            kernels=KERNELS.join(self._kernels),
            calls=OWN_CALLS.join(self._calls),
            released_kernels=self.released_kernels,
            step_end_ns=self._step_end_ns,
            folded=self._folded,
            closed_ns=self._closed_ns,
        )

    def load(self, state: HeldRowsState) -> None:
        self._kernels, self._calls, self._folded = [state.kernels], [state.calls], state.folded
        self.released_kernels, self._closed_ns = state.released_kernels, state.closed_ns
        self._step_end_ns = state.step_end_ns


def last_known(calls: Rows) -> Ints:
    return np.where(calls["end_ns"] == UNTIMED, calls["start_ns"], calls["end_ns"])


def _add_part(step: Rows, part: Rows) -> None:
    for name in _SUMMED:
        step[name] = np.maximum(step[name], 0) + np.maximum(part[name], 0)
    step["device_ns"] = np.where(step["device_ns"] > 0, step["device_ns"], UNKNOWN)
    step["mix"] |= part["mix"]
    # These are not kept of a part, and half of them would mislead.
    step["operator_keys"], step["operator_ns"], step["work"], step["received_bytes"] = 0, 0, UNKNOWN, UNKNOWN
