"""Finds the checkpoints that nobody declared, as in raw captures.

Such a step is much longer than its neighbours and has further calls. So has one with an evaluation, which
counts as training. The kernels tell them apart: while a checkpoint is written, the cards are idle.
"""

import numpy as np

from stream_svc.analysis.robust import median
from stream_svc.analysis.steps.comparison import Comparison
from stream_svc.analysis.thresholds import INTERRUPTED
from stream_svc.model.summary import StepFlag

# The steps on either side that tell how long one would have been. A job's speed can change.
_NEIGHBOURS = 3


def undeclared_checkpoints(comparison: Comparison) -> list[tuple[float, float, float]]:
    """The start, end and idle time of each step that holds one, in seconds and in order."""
    grid = comparison.grid
    if not comparison.has_kernels:
        return []
    # Lost kernels would pass for idle time.
    is_longer = comparison.interrupted & np.isfinite(comparison.device)
    # Where steps were cut at a call like the checkpoint's barrier, the checkpoint is a step of its own.
    is_apart = (grid.tasks == 0) & (grid.calls == 1) & (grid.flags & StepFlag.INFERRED != 0)
    is_apart &= grid.flags & StepFlag.DAMAGED == 0
    holds_one = (is_longer | is_apart) & (grid.end_ns > 0)
    holds_one[:, :1] = False  # a recording's first step is long with warming up
    is_declared = (grid.flags & StepFlag.PHASE).any(axis=0)
    columns = np.flatnonzero((2 * holds_one.sum(axis=0) >= len(grid.ranks)) & ~is_declared)
    if not len(columns):
        return []
    ordinary = np.where(comparison.interrupted | is_apart, np.nan, grid.span)
    # A step with more kernel time, such as an evaluation's, is expected to be longer in proportion.
    near = np.clip(columns[:, None] + np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1), 0, len(grid.steps) - 1)
    expected = np.nan_to_num(grid.device[:, columns]) * median((ordinary / grid.device.clip(1))[:, near])
    span = np.where(holds_one[:, columns], grid.span[:, columns], np.nan)
    end = np.where(holds_one[:, columns], grid.end_ns[:, columns], np.nan)
    span_s, end_s, idle_s = (median(each, axis=0) / 1e9 for each in (span, end, span - expected))
    is_long = idle_s > (INTERRUPTED - 1) * median(median(ordinary[:, near]), axis=0) / 1e9
    return list(zip(*(each[is_long].tolist() for each in (end_s - span_s, end_s, idle_s)), strict=True))
