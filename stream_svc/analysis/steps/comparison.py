"""Each rank's steps beside those of its like peers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stream_svc.analysis.robust import median, median_of_others, quantile, right_justified
from stream_svc.analysis.steps.history import StepGrid
from stream_svc.analysis.steps.peers import Peers
from stream_svc.model.columns import Floats, Ints, Mask
from stream_svc.model.summary import StepFlag

# The present is the median of this many steps.
RECENT = 5
# The share of its kernels or calls that a step may lack. So few lost records only add noise.
MAX_LOST_KERNELS = 0.03
MAX_LOST_CALLS = 0.06
# A step this much longer than the one before and the one after holds something else, such as a checkpoint.
INTERRUPTED = 1.5


@dataclass(frozen=True)
class Comparison:
    """Matrices shaped like the grid's. A step that cannot be trusted is NaN."""

    grid: StepGrid
    peers: Peers

    @cached_property
    def device(self) -> Floats:
        # Lost kernels shorten device time, and would make the other ranks look slow.
        whole = self._usable & self._has_usual(self.grid.tasks, MAX_LOST_KERNELS)
        return np.where(whole, self.grid.device, np.nan)

    @cached_property
    def own(self) -> Floats:
        # A lost call turns its wait into a gap.
        whole = self._usable & self._has_usual(self.grid.calls, MAX_LOST_CALLS) & ~self._interrupted
        return np.where(whole, self.grid.own, np.nan)

    @cached_property
    def peers_device(self) -> Floats:
        return median_of_others(self.device, self.peers.like)

    @cached_property
    def peers_own(self) -> Floats:
        return median_of_others(self.own, self.peers.like)

    @cached_property
    def own_excess(self) -> Floats:
        """As a share of the peers' own time."""
        return self.own / np.maximum(self.peers_own, 1) - 1

    @cached_property
    def device_excess(self) -> Floats:
        """As a share of the peers' own time too, so that the two compare."""
        scale = np.where(np.isfinite(self.peers_own), self.peers_own, median(self.grid.own)[:, None])
        return (self.device - self.peers_device) / np.maximum(scale, 1)

    @cached_property
    def steps_compared(self) -> Ints:
        steps: Ints = np.isfinite(np.fmax(self.own_excess, self.device_excess)).sum(axis=1)
        return steps

    @cached_property
    def has_kernels(self) -> bool:
        return bool(np.isfinite(self.device).any())

    @cached_property
    def work(self) -> Floats:
        """Device time where it is known: own time can hold waits that nothing recorded."""
        return self.device if self.has_kernels else self.own

    @property
    def work_excess(self) -> Floats:
        return self.device_excess if self.has_kernels else self.own_excess

    @cached_property
    def stage_work(self) -> Floats:
        return self.by_stage(self.work)

    def by_stage(self, times: Floats) -> Floats:
        """A row for each set of like peers: the time of its ordinary ranks in each step."""
        labels = self.peers.like
        sizes = np.bincount(labels + 1)[1:]
        order = np.argsort(labels, kind="stable")[len(labels) - sizes.sum() :]
        firsts, result = np.cumsum(sizes) - sizes, np.full((len(sizes), times.shape[1]), np.nan)
        for size in np.unique(sizes).tolist():
            result[sizes == size] = quantile(
                times[order[firsts[sizes == size, None] + np.arange(size)]], 0.4, axis=1
            )
        return result

    @cached_property
    def slowdown(self) -> Floats:
        return 1 + recent(self.own_excess)

    @cached_property
    def _usable(self) -> Mask:
        outside_phases: Mask = self.grid.flags & StepFlag.PHASE == 0
        return outside_phases & (self.grid.own > 0)

    @cached_property
    def _interrupted(self) -> Mask:
        spans = self.grid.span
        found = np.zeros(spans.shape, bool)
        found[:, 1:-1] = spans[:, 1:-1] > INTERRUPTED * np.fmax(spans[:, :-2], spans[:, 2:])
        return found

    def _has_usual(self, counts: Floats, max_lost: float) -> Mask:
        """Whether a step has about as many kernels or calls as it should."""
        theirs = median_of_others(counts, self.peers.like)
        its_own = quantile(counts, 0.75)[:, None]
        expected = np.where(np.isfinite(theirs), theirs, its_own)
        # A rank that always has fewer than its peers has lost none: they do something more.
        steady = 2 * (counts == its_own).sum(axis=1, keepdims=True) > np.isfinite(counts).sum(
            axis=1, keepdims=True
        )
        steady = steady & (counts == its_own) & (self.grid.flags & StepFlag.DAMAGED == 0)
        enough = counts >= np.where(steady, 0.6 * expected, np.floor((1 - max_lost) * expected + 0.5))
        # Where the call that ends a step was lost, two steps have become one.
        merged = (self.grid.flags & StepFlag.INFERRED != 0) & (counts > 1.45 * expected + 2)
        fits: Mask = np.isnan(counts) | (enough & ~merged)
        return fits


def recent(values: Floats, steps: int = RECENT) -> Floats:
    """Each row's median over its last known values."""
    return median(right_justified(values)[0][:, -steps:])
