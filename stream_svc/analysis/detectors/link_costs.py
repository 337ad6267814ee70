"""What slow transfers cost: the steps of their time are played with and without them.

Calls within a replica hold up each of its micro-batches. Calls between replicas reduce the gradients, which
kernels can overlap, and for which a later stage has time to spare.
"""

import numpy as np

from stream_svc.analysis.calls.transfer_history import RECENT_PERIODS, RecentTransfers
from stream_svc.analysis.detectors.link_places import Places
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.robust import median, quantile
from stream_svc.analysis.steps.peers import ALL_TO_ALL_MIX, SEND_MIX
from stream_svc.analysis.steps.replay import HOST, without_hidden_waits
from stream_svc.analysis.thresholds import MIN_STEPS
from stream_svc.model.arrays import find
from stream_svc.model.columns import Floats, Ints, Mask, Rows


class LinkCosts:
    def __init__(self, view: JobView, transfers: RecentTransfers, places: Places, kinds: Ints) -> None:
        """`kinds` are the rows of `transfers` that are slow. All other arguments are for each of them."""
        self._view, self._ops = view, transfers.op[kinds]
        owners, ranks = places.members(transfers.lane[kinds])
        rows = find(view.comparison.grid.ranks, ranks)
        self._kind, self._row = owners[rows >= 0], rows[rows >= 0]  # of each member
        self._columns = _steps_until(view, int(transfers.end_ns[kinds, -1].max()))
        spans = np.array([transfers.period_ns], float)
        if len(self._columns):
            spans = view.stretch.replay.span[self._columns]
        self.step_ns = float(spans[-MIN_STEPS:].mean())
        self.calls_per_step = _calls_per_step(transfers, kinds, float(spans.mean()))

    def delays_ns(self, call_ns: Floats, ratios: Floats, choices: list[Mask]) -> Floats:
        """For each choice of kinds: what a step loses where only those are slow."""
        view, comparison = self._view, self._view.comparison
        usual_ns = call_ns * self.calls_per_step / ratios
        # A send's two directions have a lane each, and travel at the same time.
        is_send = 1 << self._ops & SEND_MIX != 0
        added_ns = usual_ns * (ratios - 1) / (1 + is_send)
        if not len(self._columns) or not len(self._row):
            return np.array([added_ns[each].max() for each in choices])
        replicas = comparison.peers.pipelines
        is_last = self._least(replicas) < -self._least(-replicas)
        is_last &= 1 << self._ops & (SEND_MIX | ALL_TO_ALL_MIX) == 0
        grid, columns = comparison.grid, self._columns[-MIN_STEPS:]
        if comparison.sees_waits:
            # A call costs no more than its least idle member is seen to stand in calls.
            exposed = self._least(quantile(grid.span[:, self._columns] - grid.own[:, self._columns], 0.9))
            hidden = np.fmax(self._least(median(grid.overlapped[:, columns])) - usual_ns, 0)
            added_ns = np.fmin(added_ns - is_last * hidden, exposed).clip(0)

        times = without_hidden_waits(view.stretch.replay.times[:, columns])
        schedule = view.stretch.replay.schedule_of(self._slowed(times, added_ns * is_send), columns)
        sound_ns, spare_ns = schedule.replicas(times).max(axis=0), schedule.spare(times)
        delays = []
        for chosen in choices:
            slowed_ns = schedule.replicas(self._slowed(times, added_ns * (chosen & ~is_last))).max(axis=0)
            last_ns = np.max(self._by_row(added_ns * (chosen & is_last)) - spare_ns, initial=0)
            delays.append(np.mean(slowed_ns - sound_ns) + last_ns)
        return np.array(delays)

    def _slowed(self, times: Floats, added_ns: Floats) -> Floats:
        slowed = times.copy()
        slowed[..., HOST] += self._by_row(added_ns)[:, None]
        return slowed

    def _least(self, by_row: Rows) -> Floats:
        """Over each kind's members; NaN where none is known."""
        least = np.full(len(self._ops), np.nan)
        np.fmin.at(least, self._kind, by_row[self._row].astype(float))
        return least

    def _by_row(self, by_kind: Floats) -> Floats:
        rows = len(self._view.comparison.grid.ranks)
        return np.bincount(self._row, by_kind[self._kind], rows).astype(float)


def _steps_until(view: JobView, until_ns: int) -> Ints:
    """The columns of the last steps before that time, or else of the first in hand."""
    if not view.end:
        return np.zeros(0, np.int64)
    replay = view.stretch.replay
    columns = np.flatnonzero((replay.span > 0) & replay.is_step)
    ends_ns = view.comparison.grid.end_ns[np.ix_(view.usual_rows, columns)].max(axis=0)
    return columns[: max(int(np.count_nonzero(ends_ns <= until_ns)), MIN_STEPS)][-RECENT_PERIODS:]


def _calls_per_step(transfers: RecentTransfers, kinds: Ints, step_ns: float) -> Floats:
    """The first and last periods may be parts of one, and a long gap holds a checkpoint or the like."""
    calls = transfers.calls[kinds]
    is_inner = np.isfinite(calls[:, :-2])
    longest_ns = np.ceil(step_ns / transfers.period_ns) * transfers.period_ns
    passed_ns = np.minimum(np.diff(transfers.end_ns[kinds, :-1], axis=1), longest_ns) * is_inner
    rate = np.nansum(calls[:, 1:-1] * is_inner, axis=1) / np.maximum(passed_ns.sum(axis=1), 1)
    counts: Floats = np.maximum(np.round(rate * step_ns), 1)
    return counts
