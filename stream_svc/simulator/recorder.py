"""What the two formats' writers share."""

from typing import Protocol

import numpy as np

from stream_svc.simulator.cluster import Cluster, Flags
from stream_svc.simulator.steps import Step


class RankWriter(Protocol):
    """One rank's files. Times are true nanoseconds since the job's start."""

    def queue(self, step: Step) -> float:
        """Take a step, and return when the last of its records is due."""

    def flush(self, until: float) -> None:
        """Write what is due by then."""

    def finish(self, now: float) -> None:
        """The process ends in good order. A stalled one never does."""


class Losses:
    """Decides which of a rank's operations and records reach its files."""

    def __init__(self, cluster: Cluster, rank: int) -> None:
        self._recording = cluster.job.recording
        self._random = cluster.random("losses", rank)

    def first_row(self, step: Step, rows: int) -> int:
        if step.number == 0 and self._recording.staggered:
            return int(self._random.integers(rows))
        return 0

    def kept(self, count: int) -> Flags:
        if not self._recording.lost:
            return np.ones(count, bool)
        return self._random.random(count) >= self._recording.lost
