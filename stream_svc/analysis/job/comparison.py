"""Each rank's steps beside those of its like peers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stream_svc.analysis.job.peers import Peers
from stream_svc.analysis.job.step_history import StepGrid
from stream_svc.analysis.robust import median, median_of_others, quantile, right_justified
from stream_svc.model.columns import Floats, Mask
from stream_svc.model.summary import StepFlag

# The present is the median of this many steps.
RECENT = 5


@dataclass(frozen=True)
class Comparison:
    """Matrices shaped like the grid's. A step that cannot be trusted is NaN."""

    grid: StepGrid
    peers: Peers

    @cached_property
    def device(self) -> Floats:
        # Lost kernels shorten device time, and would make the other ranks look slow.
        whole = self._usable & self._has_usual(self.grid.tasks, 0.97)
        return np.where(whole, self.grid.device, np.nan)

    @cached_property
    def own(self) -> Floats:
        # A lost call turns its wait into a gap.
        return np.where(self._usable & self._has_usual(self.grid.calls, 0.999), self.grid.own, np.nan)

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
        scale = np.where(np.isfinite(self.peers_own), self.peers_own, self.grid.own)
        return (self.device - self.peers_device) / np.maximum(scale, 1)

    @cached_property
    def work(self) -> Floats:
        """Device time where it is known: own time can hold waits that nothing recorded."""
        return self.device if np.isfinite(self.device).any() else self.own

    @cached_property
    def stage_work(self) -> Floats:
        """A row for each set of like peers: the work of its ordinary ranks in each step."""
        labels = self.peers.like
        rows = [
            quantile(self.work[labels == label], 0.4, axis=0) for label in range(labels.max(initial=-1) + 1)
        ]
        return np.array(rows).reshape(len(rows), len(self.grid.steps))

    @cached_property
    def slowdown(self) -> Floats:
        return 1 + recent(self.own_excess)

    @cached_property
    def _usable(self) -> Mask:
        outside_phases: Mask = self.grid.flags & StepFlag.PHASE == 0
        return outside_phases & (self.grid.own > 0)

    def _has_usual(self, counts: Floats, share: float) -> Mask:
        theirs = median_of_others(counts, self.peers.like)
        usual = quantile(counts, 0.75)[:, None]
        damaged = self.grid.flags & StepFlag.DAMAGED != 0
        # A rank that always has fewer than its peers has lost none: they do something more.
        steady = (counts == usual) & (
            np.mean(counts == usual, axis=1, keepdims=True) > 0.5 * _share_known(counts)
        )
        expected = np.where(np.isfinite(theirs), theirs, usual)
        enough = (counts >= expected * np.where(damaged, 1, share)) | (
            steady & ~damaged & (counts >= 0.7 * expected)
        )
        fits: Mask = np.isnan(counts) | (enough & (counts <= 1.45 * expected + 2))
        return fits


def recent(values: Floats, steps: int = RECENT) -> Floats:
    """Each row's median over its last known values."""
    return median(right_justified(values)[0][:, -steps:])


def _share_known(values: Floats) -> Floats:
    share: Floats = np.mean(np.isfinite(values), axis=1, keepdims=True)
    return share
