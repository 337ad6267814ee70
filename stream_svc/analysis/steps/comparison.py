"""Each rank's steps beside its like peers': what can be seen of them, and who is slower at like work."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stream_svc.analysis import thresholds
from stream_svc.analysis.robust import (
    by_label,
    mean,
    median,
    median_of_others,
    over_peers,
    quantile,
    right_justified,
)
from stream_svc.analysis.steps.history import StepGrid
from stream_svc.analysis.steps.operators import Operators
from stream_svc.analysis.steps.peers import SEND_MIX, Peers, is_usual
from stream_svc.analysis.steps.series import Series
from stream_svc.analysis.steps.workload import Compare, WorkModel
from stream_svc.model.columns import Floats, Mask
from stream_svc.model.summary import StepFlag

# What the report shows of a rank is the median of this many steps.
RECENT = 5


@dataclass(frozen=True)
class Comparison:
    """Matrices shaped like the grid's. A step that cannot be trusted is NaN.

    Own time is `busy` plus `host`. With kernels, those are the kernels and the gaps between them. Without,
    `host` is only what the producer put down to its loader and its garbage collector.
    Either way, `host` also holds a late start.
    """

    grid: StepGrid
    peers: Peers
    hides_waits: bool  # a producer has said so

    @cached_property
    def has_kernels(self) -> bool:
        """On nearly all ranks. Where only a few are profiled, own time is all that compares."""
        return bool(np.isfinite(self.grid.device).any(axis=1).sum() > 0.75 * len(self.grid.ranks))

    @cached_property
    def has_no_calls(self) -> bool:
        """A profiler's own totals have no count of calls, and do hold their time."""
        return bool(2 * np.count_nonzero(self.grid.calls == 0) > np.isfinite(self.grid.own).sum())

    @cached_property
    def lacks_sends(self) -> bool:
        return self.peers.is_pipeline and bool(self.grid.mix.any()) and not is_usual(self.grid, SEND_MIX)

    @cached_property
    def has_only_arrivals(self) -> bool:
        with_calls = self.grid.calls > 0
        return bool(2 * np.isnan(self.grid.gap_before_calls[with_calls]).sum() > with_calls.sum())

    @property
    def sees_waits(self) -> bool:
        return not (self.has_no_calls or self.lacks_sends or self.has_only_arrivals or self.hides_waits)

    @cached_property
    def device(self) -> Floats:
        # Lost kernels shorten device time, and would make the other ranks look slow.
        whole = self._usable & self._has_usual(self.grid.tasks) & (self.grid.device > 0)
        return np.where(whole, self.grid.device, np.nan)

    @cached_property
    def own(self) -> Floats:
        # A lost call turns its wait into a gap. With no calls or sends at all, most gaps are waits.
        whole = self._usable & self._has_usual(self.grid.calls) & ~self.interrupted
        return np.where(whole & (not self.has_no_calls) & (not self.lacks_sends), self.grid.own, np.nan)

    @cached_property
    def busy(self) -> Floats:
        if self.has_kernels:
            return self.device
        return np.maximum(self.own - np.nan_to_num(self.grid.loader) - np.nan_to_num(self.grid.gc), 1)

    @cached_property
    def host(self) -> Floats:
        return np.maximum(self.own - self.busy, 0) + self._late

    @cached_property
    def _late(self) -> Floats | int:
        """How much later than its peers a rank began a step, as far as they then waited for it.

        Step marks may leave out the loading of the batch, or anything else.
        """
        grid, like = self.grid, self.peers.like
        pauses = np.diff(grid.end_ns, axis=1, prepend=0) - grid.span
        pauses[:, :1] = np.nan
        if not (pauses > thresholds.MIN_EXCESS * grid.span).any():
            return 0
        follows = (np.roll(grid.end_ns, 1, axis=1) > 0) & (np.diff(grid.steps, prepend=0) == 1)
        pauses[~follows | ((grid.flags & StepFlag.AFTER_PHASE != 0) & ~self.keeps_saving)] = np.nan
        waits = grid.span - self.own
        late = np.minimum(pauses - median_of_others(pauses, like), median_of_others(waits, like) - waits)
        return np.fmax(late, 0)

    @cached_property
    def transfer(self) -> Floats:
        """In each step, the exposed time in calls of the rank that waited least, apart from its pipeline."""
        waits = np.where(
            np.isfinite(self.own), self.grid.span - self.own - np.nan_to_num(self.grid.bubble), np.nan
        )
        least: Floats = np.fmin.reduce(np.maximum(waits, 0), axis=0, initial=np.nan)
        return least

    @cached_property
    def peers_own(self) -> Floats:
        return median_of_others(self.own, self.peers.same_work)

    @cached_property
    def work(self) -> list[Floats]:
        """The stated measures of work that differ between peers, as logarithms."""
        grid, like, measures = self.grid, self.peers.like, []
        for stated, is_whole in ((grid.work, True), (grid.received_bytes, self._has_usual(grid.calls))):
            if not (stated > 0).any():
                continue
            measure = np.log(np.where((stated > 0) & is_whole, stated, np.nan))
            if (np.abs(self._over_peers(measure)) > 1e-3).any():
                # Where it is not known, the rank had its usual work, or else its peers'.
                usual = median(measure)
                usual = np.where(np.isnan(usual), by_label(usual, like + 1, median)[like + 1], usual)
                measures.append(np.where(np.isnan(measure), np.nan_to_num(usual)[:, None], measure))
        return measures

    @cached_property
    def operators(self) -> Operators | None:
        if not self.has_kernels or not self.grid.operator_keys[..., 1].any():
            return None
        return Operators(self.grid, np.isfinite(self.device), self.peers.same_work, self.work)

    @cached_property
    def reference(self) -> Floats:
        """The part of `busy` on which sound peers agree; all of it where operators cannot tell."""
        return self._time_in(self.operators.is_reference) if self.operators else self.busy

    @cached_property
    def outside_experts(self) -> Floats:
        """The part of `busy` that routing to experts does not change."""
        return (
            self._time_in(self.operators.is_dense)
            if self.operators and self.peers.experts > 1
            else self.reference
        )

    def _time_in(self, operators: Mask) -> Floats:
        times = self.operators.time_in(operators) if self.operators else self.busy
        return times if 2 * np.isfinite(times).sum() > np.isfinite(self.busy).sum() else self.busy

    @cached_property
    def reference_share(self) -> Floats:
        """Of each rank's busy time."""
        return np.nan_to_num(mean(self.reference) / mean(self.busy), nan=1)

    @cached_property
    def signals(self) -> dict[str, Series]:
        """The ways in which a rank can stand out, the most telling first."""
        peers, signals = self.peers, {}
        least = thresholds.MIN_EXCESS if self.has_kernels else thresholds.MIN_OWN_EXCESS
        times = self.reference
        widest = signals["references"] = self._series(
            self._beyond_work(times, self._over_peers), least, lingers=not self.operators
        )
        if np.median(self.reference_share) < thresholds.AMPLE_REFERENCES:
            times = self.busy
            widest = signals["kernels"] = self._series(self._beyond_work(times, self._over_peers), least)
        if widest.noise > least / 2:
            # A long batch slows a whole replica, so its other ranks cancel that noise.
            series = self._series(self._beyond_work(times, self._over_mates), 1.4 * least)
            if series.steps.any() and 1.5 * series.noise < widest.noise:
                signals["replica"] = series
        if (self.host > 0).any():
            gaps = self.host - median_of_others(self.host, peers.same_work)
            signals["host"] = self._series(
                np.log(np.maximum(1 + gaps / self.peers_own, 0.1)),
                least,
                lingers=False,
            )
        return signals

    @property
    def has_uneven_work(self) -> bool:
        """Whether load may move the references too."""
        varies = self.signals["references"].noise > thresholds.MIN_OWN_EXCESS
        is_unsorted = not self.operators and (varies or self.peers.experts > 1)
        return bool(self.work) or "kernels" in self.signals or is_unsorted

    def _over_peers(self, logarithms: Floats) -> Floats:
        return logarithms - median_of_others(logarithms, self.peers.same_work)

    def _over_mates(self, logarithms: Floats) -> Floats:
        """Mates first, so that the batch cancels exactly. Peers then cancel what stages differ by."""
        return self._over_peers(logarithms - median_of_others(logarithms, self.peers.mates))

    def _beyond_work(self, times: Floats, compare: Compare) -> Floats:
        lessons = np.log(times), self.work, compare
        return WorkModel(*lessons).unexplained(*lessons)

    def _series(self, values: Floats, least: float, *, lingers: bool = True) -> Series:
        sets = self.peers.same_work + 1
        others = np.bincount(sets)[sets] - 1
        least += thresholds.FEW_PEERS_EXCESS * 0.75 ** (max(np.median(others), 1) - 1)
        series = Series(values, float(least), self.peers.independent_share, lingers=lingers)
        series.allow_for_spread(others >= 3)
        return series

    @cached_property
    def load_free(self) -> Floats:
        """Own time as the references tell it, for a rank to be held to its own past."""
        return self.reference / self.reference_share[:, None] + np.nan_to_num(self.host)

    @cached_property
    def past(self) -> tuple[Floats, Floats, Series]:
        """Each rank's early `load_free`, what all have grown by in each step, and its further growth."""
        # Enqueueing slows on every rank once any device's queue is full.
        known = np.isfinite(self.load_free) & (self.grid.flags & StepFlag.HOST_CLOCK == 0)
        early = known & (np.cumsum(known, axis=1) <= np.clip(known.sum(axis=1, keepdims=True) // 4, 3, 16))
        usual = median(np.where(early, self.load_free, np.nan))
        growth = np.log(np.where(known & ~early, self.load_free, np.nan) / usual[:, None])
        common = np.where(
            np.isfinite(growth).sum(axis=0) > 1, np.maximum(quantile(growth, 0.1, 0), 0), np.nan
        )
        return (
            usual,
            common,
            Series(growth - common, thresholds.MIN_EXCESS_OVER_PAST, self.peers.independent_share),
        )

    @cached_property
    def stages(self) -> dict[str, tuple[Floats, Floats]]:
        """For `busy` and `own`: each pipeline stage's time in each step, and its excess over the others'."""
        if not self.peers.is_pipeline:
            return {}
        # Steps that were inferred may be whole steps in one stage and micro-batches in another.
        spans = median(self.by_stage(self.grid.span))
        if (self.grid.flags & StepFlag.INFERRED).any() and np.fmax.reduce(spans) > 1.15 * np.fmin.reduce(
            spans
        ):
            return {}
        times = {"busy": self.by_stage(self.busy)}
        if self.sees_waits and (self.grid.mix & SEND_MIX).any():
            times["own"] = times["busy"] + by_label(
                self.host, self.peers.like, lambda each: quantile(each, 0)
            )
        return {
            name: (each, np.expm1(over_peers(each, np.zeros(len(each), np.int64))))
            for name, each in times.items()
        }

    def by_stage(self, times: Floats) -> Floats:
        """A row for each set of like peers: the time of its ordinary ranks in each step."""
        return by_label(times, self.peers.like, lambda each: quantile(each, 0.4))

    @cached_property
    def slowdown(self) -> Floats:
        return recent(self.own / median_of_others(self.own, self.peers.like))

    @cached_property
    def _usable(self) -> Mask:
        return ~self.in_phase & (self.grid.own > 0) & (self.grid.span > 0)

    @cached_property
    def keeps_saving(self) -> Mask:
        """A checkpoint in step after step is no pause in training, but a part of the step."""
        saves: Mask = self.grid.flags & StepFlag.CHECKPOINT != 0
        for _ in range(thresholds.MIN_STEPS - 1 if saves.any() else 0):
            saves = saves & np.pad(saves, ((0, 0), (1, 0)))[:, :-1]
        return saves

    @cached_property
    def in_phase(self) -> Mask:
        declared: Mask = self.grid.flags & StepFlag.PHASE != 0
        return declared & ~self.keeps_saving

    @cached_property
    def interrupted(self) -> Mask:
        """Steps that hold something else, such as a checkpoint or an evaluation that nobody declared."""
        spans = np.pad(self.grid.span, ((0, 0), (1, 1)), constant_values=np.nan)
        is_long = self.grid.span > thresholds.INTERRUPTED * np.fmin(spans[:, :-2], spans[:, 2:])
        has_more = self.grid.calls > quantile(self.grid.calls, 0.6)[:, None]
        # Some ranks may have lost the record of a call.
        found: Mask = is_long & (has_more | (3 * (is_long & has_more).sum(axis=0) > is_long.sum(axis=0)))
        return found

    @cached_property
    def ordinary_span(self) -> Floats:
        """Each step's length, or the usual one where it holds something else."""
        span, is_odd = self.grid.span, self.interrupted | self.in_phase
        usual = median(np.where(is_odd, np.nan, span))[:, None] if is_odd.any() else span
        return np.where(is_odd, np.fmin(usual, span), span) + self._late

    def _has_usual(self, counts: Floats) -> Mask:
        """Whether a step has about as many kernels or calls as it should."""
        theirs = median_of_others(counts, self.peers.like)
        its_own = quantile(counts, 0.6)[:, None]
        expected = np.where(np.isfinite(theirs), theirs, its_own)
        # A rank that always has somewhat fewer than its peers has lost none: they do something more.
        is_steady = (counts == its_own) & (self.grid.flags & StepFlag.DAMAGED == 0)
        enough = counts >= expected * np.where(is_steady, 0.6, 1 - thresholds.MAX_LOST_RECORDS)
        # Where the call that ends a step was lost, two steps have become one.
        merged = (self.grid.flags & StepFlag.INFERRED != 0) & (counts > 1.45 * expected + 2)
        fits: Mask = np.isnan(counts) | (enough & ~merged)
        return fits


def recent(values: Floats, steps: int = RECENT) -> Floats:
    """Each row's median over its last known values."""
    return median(right_justified(values)[0][:, -steps:])
