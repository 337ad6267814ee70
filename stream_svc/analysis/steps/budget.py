"""Where the step goes, now and in the job's own past."""

from typing import Annotated

import numpy as np

from stream_svc.analysis.robust import mean, median, quantile, sampled
from stream_svc.analysis.steps.comparison import Comparison
from stream_svc.analysis.thresholds import LIKE_WORK, RECENT_STEPS, SLOWDOWN_EXCESS
from stream_svc.model.columns import UNKNOWN, Floats, Rows, Table
from stream_svc.model.state import Shape
from stream_svc.model.summary import STEP_OPERATORS, StepFlag

# A step of the whole job, in ns. The parts are those of its quickest ranks, which no single fault changes.
JOB_STEPS = Table(
    span="f8",
    busy="f8",
    host="f8",
    loader="f8",
    gc="f8",
    wait="f8",
    work="f8",
    size="f8",  # kernels and calls
    ranks="f8",
    operator_keys=f"{STEP_OPERATORS}u2",  # of its first rank
    operator_ns=f"{STEP_OPERATORS}f4",
)
# Steps that stand for the job's past. When there are more, every other one goes.
MAX_PAST_STEPS = 128
_RANKS_SAMPLED = 512


def time_budget(comparison: Comparison) -> dict[str, float] | None:
    """Mean shares of recent steps."""
    grid = comparison.grid
    columns = np.flatnonzero(np.isfinite(grid.own).any(axis=0) & ~comparison.in_phase.any(axis=0))
    if not len(columns) or not comparison.sees_waits or (grid.flags & StepFlag.HOST_CLOCK).any():
        return None
    cells = np.ix_(sampled(len(grid.ranks), _RANKS_SAMPLED), columns[-RECENT_STEPS // 2 :])
    span = grid.span[cells]
    own = np.minimum(grid.own[cells], span)
    transfer = np.minimum(np.nan_to_num(comparison.transfer[cells[1]]), span - own)
    parts = {"own": own}
    if comparison.has_kernels:
        compute = np.minimum(np.nan_to_num(grid.device[cells]), own)
        parts = {"compute": compute, "host": own - compute}
    parts |= {"communication": transfer, "waiting": span - own - transfer}
    totals = {name: float(np.nansum(times)) for name, times in parts.items()}
    whole = sum(totals.values())
    return {name: round(total / whole, 6) for name, total in totals.items()} if whole > 0 else None


def job_steps(comparison: Comparison) -> Rows:
    """A row for each column. Its `span` is NaN unless it is an ordinary step, heard from most ranks."""
    grid = comparison.grid
    rows = sampled(len(grid.ranks), _RANKS_SAMPLED)
    is_ordinary = ~comparison.in_phase.any(axis=0) & ~comparison.interrupted.any(axis=0)
    is_ordinary &= (grid.span > 0).sum(axis=0) >= 0.8 * len(grid.ranks)
    times = {"busy": comparison.busy, "host": comparison.host, "loader": grid.loader, "gc": grid.gc}
    if not comparison.has_kernels and not np.isfinite(comparison.busy).any():
        times["busy"] = grid.span
    parts = {name: quantile(values[rows], 0.1, axis=0) for name, values in times.items()}
    span = median(grid.span[rows], axis=0)
    wait = np.fmin.reduce(grid.span - np.where(np.isfinite(comparison.own), grid.own, np.nan), axis=0)
    if comparison.peers.is_pipeline:
        # The rank that waits least is the busiest, and its pipeline fills the more slowly for it.
        wait *= np.fmin((parts["busy"] + parts["host"]) / np.maximum(span - wait, 1), 1)
    return JOB_STEPS.rows(
        len(grid.steps),
        span=np.where(is_ordinary, span, np.nan),
        wait=wait,
        work=mean(grid.work[rows], axis=0),
        size=mean(np.nan_to_num(grid.tasks[rows]) + grid.calls[rows], axis=0),
        ranks=len(grid.ranks),
        operator_keys=grid.operator_keys[0],
        operator_ns=grid.operator_ns[0],
        **parts,
    )


class JobPastState(Shape):
    steps: Annotated[Rows, JOB_STEPS]
    stride: int
    seen: int
    last_step: int


class JobPast:
    """A sample of the job's ordinary steps, spread evenly over all of its attempts."""

    def __init__(self) -> None:
        self._steps = JOB_STEPS.rows()
        self._stride, self._seen, self._last_step = 1, 0, UNKNOWN

    def add(self, steps: Rows, numbers: Rows, *, keep: bool) -> None:
        """Steps that were offered before are skipped."""
        new = np.flatnonzero((numbers > self._last_step) & np.isfinite(steps["span"]))
        if not len(new):
            return
        self._last_step = int(numbers[new[-1]])
        if keep:
            taken = new[(self._seen + np.arange(len(new))) % self._stride == 0]
            self._steps, self._seen = JOB_STEPS.join([self._steps, steps[taken]]), self._seen + len(new)
        while len(self._steps) > MAX_PAST_STEPS:
            self._steps, self._stride = self._steps[::2].copy(), 2 * self._stride

    def end_attempt(self) -> None:
        self._last_step = UNKNOWN

    def has_faster(self, span_ns: float) -> bool:
        return bool((self._steps["span"] * (1 + SLOWDOWN_EXCESS) < span_ns).any())

    def like(self, present: Rows) -> Rows:
        """The steps that had the same ranks and about the same work as these."""
        steps = self._steps
        fits = steps["ranks"] == present["ranks"][-1]
        for name in ("work", "size"):
            usual: Floats = median(present[name])
            fits &= ~(np.abs(steps[name] - usual) > LIKE_WORK * usual)
        return steps.compress(fits)

    def save(self) -> JobPastState:
        return JobPastState(self._steps, self._stride, self._seen, self._last_step)

    def load(self, state: JobPastState) -> None:
        self._steps, self._stride = state.steps, max(state.stride, 1)
        self._seen, self._last_step = state.seen, state.last_step
