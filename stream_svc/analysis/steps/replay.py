"""Plays steps again with other times, to tell what a finding costs.

A step lasts as long as its slowest replica, a replica as its pipeline, and a stage as its slowest mate.
A pipeline is taken to run one forward, one backward (1F1B), as nearly all do.
The ranks of an expert group meet before and after their experts, so there the experts and the other
kernels each take as long as on the slowest. Transfers are left out: only differences count.
"""

from functools import cached_property, reduce

import numpy as np

from stream_svc.analysis.robust import by_label, mean, median, quantile, sampled
from stream_svc.analysis.steps.comparison import Comparison
from stream_svc.analysis.thresholds import MIN_PAUSE
from stream_svc.model.columns import Floats, Ints, Mask, run_lengths, run_starts

# Times are by rank, step and part. The parts are the kernels outside experts, the others, and this one.
HOST = 2
# Of a micro-batch's time in a stage. The backward pass has the rest.
_FORWARD_SHARE = 1 / 3


def total(times: Floats) -> Floats:
    """Over the parts. On so short an axis, this is several times faster than `sum`."""
    return times[..., 0].copy() if times.shape[-1] == 1 else times @ np.ones(times.shape[-1])


class Schedule:
    """Who waits for whom."""

    def __init__(self, replicas: Ints, stages: Ints, fill: float = 0, *, has_experts: bool = False) -> None:
        """`fill` is the share of their time that a stage spends in one micro-batch."""
        self._replica, self._stage, self._fill = np.unique(replicas, return_inverse=True)[1], stages, fill
        self._has_experts = has_experts
        self._shape = (int(self._replica.max()) + 1, int(stages.max()) + 1)
        slots = self._replica * self._shape[1] + stages
        self._order = np.argsort(slots, kind="stable")
        self._starts = run_starts(slots[self._order])
        self._slots = slots[self._order[self._starts]]
        # Where all stages have the same few ranks: the first of each, the second of each, and so on.
        sizes = run_lengths(self._starts, len(slots))
        is_even = sizes.min() == sizes.max() <= len(sizes)
        self._mates = self._order.reshape(len(sizes), -1).T if is_even else None

    def stages(self, times: Floats, combine: np.ufunc = np.maximum) -> Floats:
        """By replica and stage, in place of rank."""
        stages = np.zeros((self._shape[0] * self._shape[1], *times.shape[1:]))
        if self._mates is None:
            stages[self._slots] = combine.reduceat(times[self._order], self._starts)
        else:  # several times faster
            stages[self._slots] = reduce(combine, (times.take(rows, axis=0) for rows in self._mates))
        return stages.reshape(*self._shape, *times.shape[1:])

    def replicas(self, times: Floats) -> Floats:
        """By replica and step."""
        return self.pipelines(total(self.stages(self._phases(times))))

    def with_mates_pauses(self, times: Floats) -> Floats:
        """A copy in which ranks in lockstep sit out each other's pauses, which come at different moments."""
        pauses = times[..., HOST] - median(times[..., HOST])[:, None]
        pauses[pauses < MIN_PAUSE * total(times)] = 0
        times = times.copy()
        times[..., HOST] += self.stages(pauses, np.add)[self._replica, self._stage] - pauses
        return times

    def with_each(self, base: Floats, rows: Ints, extra: Floats) -> tuple[Floats, Floats, Floats]:
        """By row and step: its replica with only that row's `extra`, its replica without, and the job."""
        parts = self.stages(self._phases(base))
        stages, replica, stage = total(parts), self._replica[rows], self._stage[rows]
        changed, replicas = stages[replica], self.pipelines(stages)
        changed[np.arange(len(rows)), stage] = np.maximum(
            parts[replica, stage], self._phases(base[rows] + extra)
        ).sum(axis=-1)
        return self.pipelines(changed), replicas[replica], replicas.max(axis=0)

    def spare(self, times: Floats) -> Floats:
        """By rank: how long before the first stage its own has finished its last backward pass."""
        passes = total(self.stages(times)).max(axis=0).mean(axis=1) * self._fill * (1 - _FORWARD_SHARE)
        spare: Floats = (np.cumsum(passes) - passes)[self._stage]
        return spare

    def leads(self, finish: Floats, rows: Ints) -> Floats:
        """By row and step: how long after all others its replica's last stage finishes. 0 where unknown."""
        last = self.stages(np.nan_to_num(finish))[:, -1]
        if len(last) < 2:
            return np.zeros((len(rows), last.shape[1]))
        runner_up = np.partition(last, -2, axis=0)[-2]
        leads: Floats = np.maximum(last[self._replica[rows]] - runner_up, 0) * (runner_up > 0)
        return leads

    def _phases(self, times: Floats) -> Floats:
        """The stretches of work between which ranks in lockstep meet. Gaps lie among all the kernels."""
        whole: Floats = total(times)[..., None]
        if not self._has_experts:
            return whole
        kernels = times[..., :HOST] + 1e-9
        phases: Floats = whole * kernels / total(kernels)[..., None]
        return phases

    def pipelines(self, stages: Floats) -> Floats:
        """By replica and step, from the times of its stages."""
        times: Floats = (stages + self._fill * _idle(stages)).max(axis=1)
        return times


def _idle(stages: Floats) -> Floats:
    """How long each stage would idle if it set the pace, times the micro-batches. Stages are on axis 1.

    It waits for one micro-batch to pass the earlier stages and return. It waits for the later ones after its
    first forward pass and before its last backward pass, but meanwhile runs one such pass for each of them.
    """
    through = np.cumsum(stages, axis=1)
    later, meanwhile = through[:, -1:] - through, stages * np.arange(stages.shape[1])[::-1, None]
    filling = np.maximum(later - _FORWARD_SHARE * meanwhile, 0)
    draining = np.maximum(later - (1 - _FORWARD_SHARE) * meanwhile, 0)
    idle: Floats = through - stages + filling + draining
    return idle


class Replay:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison, peers, busy = comparison, comparison.peers, comparison.busy
        self._stage = np.maximum(peers.like, 0) * peers.is_pipeline
        dense = comparison.outside_experts
        as_usual = busy * np.nan_to_num(mean(dense) / mean(busy), nan=1)[:, None]
        dense = np.where(np.isnan(dense), as_usual, np.fmin(dense, busy))
        times = np.stack((dense, busy - dense, comparison.host), axis=-1)
        self.like = np.maximum(peers.like, 0)
        self._usual = np.nan_to_num(by_label(times, self.like, median))
        rows, steps, parts = np.unravel_index(np.flatnonzero(np.isnan(times)), times.shape)
        times[rows, steps, parts] = self._usual[self.like[rows], steps, parts]
        self.times: Floats = times
        self.span: Floats = median(comparison.ordinary_span[sampled(len(times), 256)], axis=0)

    @cached_property
    def is_step(self) -> Mask:
        """By column. Where steps were cut at a call like a checkpoint's barrier, that has a column too."""
        tasks = self.comparison.grid.tasks[sampled(len(self.times), 256)]
        is_step: Mask = (median(tasks, axis=0) != 0) | (not self.comparison.has_kernels)
        return is_step

    @cached_property
    def usual(self) -> Floats:
        return self._usual[self.like]

    @cached_property
    def schedule(self) -> Schedule:
        return self._schedule(self.fill)

    def schedule_of(self, times: Floats, columns: Ints | slice) -> Schedule:
        """For those columns, where more is known of what held each rank up: `times` has it all."""
        return self._schedule(self._fitted_fill(times, columns))

    def _schedule(self, fill: float) -> Schedule:
        peers = self.comparison.peers
        return Schedule(peers.lockstep, self._stage, fill, has_experts=peers.experts > 1)

    @cached_property
    def arrivals(self) -> Schedule:
        """Without expert groups: when each replica comes to the end of the step."""
        return Schedule(self.comparison.peers.pipelines, self._stage, self.fill)

    @cached_property
    def fill(self) -> float:
        return self._fitted_fill(without_hidden_waits(self.times), slice(None)) if self._stage.any() else 0.0

    def _fitted_fill(self, times: Floats, columns: Ints | slice) -> float:
        """What fits the length of the steps. See `Schedule`."""
        if not self._stage.any():
            return 0.0
        schedule = Schedule(self.comparison.peers.lockstep, self._stage)
        stages = schedule.stages(total(times))
        rest = (self.span - np.nan_to_num(self.comparison.transfer))[columns] - stages
        fits = np.min(rest / np.maximum(_idle(stages), 1), axis=(0, 1))
        return float(np.clip(np.nan_to_num(median(fits)), 0, 1))


def without_hidden_waits(times: Floats) -> Floats:
    """A copy in which no rank's gaps are steadily longer than most. Such gaps would go with their cause."""
    gaps = median(times[..., HOST])
    times = times.copy()
    times[..., HOST] = np.maximum(times[..., HOST] - np.maximum(gaps - quantile(gaps, 0.25), 0)[:, None], 0)
    return times
