"""What each step would gain with the work of like peers shared out equally, and with no pauses."""

from functools import cached_property

import numpy as np

from stream_svc.analysis.robust import by_label, mean, median, quantile
from stream_svc.analysis.steps.replay import HOST, Replay, total
from stream_svc.analysis.steps.series import Series
from stream_svc.analysis.thresholds import MIN_PAUSE
from stream_svc.model.columns import Floats


class Imbalance:
    def __init__(self, replay: Replay, slow_rows: list[int]) -> None:
        """Slow ranks have findings of their own, and stay as slow as they are."""
        self._replay, self.slow_rows = replay, slow_rows
        times = replay.times.copy()
        fault, least = _faults(replay.comparison.signals, slow_rows)
        slowed = np.exp(np.maximum(np.nan_to_num(fault), 0))[..., None]
        times[slow_rows, :, :HOST] /= slowed
        even = by_label(times, replay.like, mean)  # for each set of like peers
        even[..., HOST] = by_label(times[..., HOST], replay.like, lambda each: quantile(each, 0.25))
        gaps = even[replay.like, :, HOST]
        pauses = times[..., HOST] - gaps
        pauses[pauses < MIN_PAUSE * total(even)[replay.like]] = 0
        # A slow card pauses like any other. The gaps of a slow host are its own finding's.
        hosts = np.array(slow_rows, np.int64)[~(mean(fault) >= least)]
        stalled, pauses[hosts] = pauses[hosts], 0
        # Gaps that keep to one rank are its fault, or its wait for the others.
        often = (pauses > 0).mean(axis=1)
        pauses[often > 2 * quantile(often, 0.25) + 0.25] = 0
        times[..., HOST] = gaps
        self.load: Floats = total(times) - total(even)[replay.like]  # by rank and step
        self.pauses: Floats = pauses
        # Ranks in lockstep pause at different moments, so their pauses add up. Stages hide half.
        paused = replay.schedule.stages(pauses, np.add)
        self._paused = (paused.max(axis=1) + paused.sum(axis=1)) / 2
        self._work, self._even, self._slowed, self._stalled = times, even, slowed, stalled
        self._hosts = hosts
        self._is_known = 2 * np.isfinite(replay.comparison.busy).sum(axis=0) > len(times)

    @cached_property
    def lost_ns(self) -> dict[str, Floats]:
        """By step, what each sort costs with all else as it is. NaN where too few ranks are known."""
        actual, even = self._as_found
        without_pauses = actual.max(axis=0)
        actual, even = self._with_pauses(actual), self._with_pauses(even)
        return self._known(load=actual - even, pauses=actual - without_pauses)

    @cached_property
    def mended_lost_ns(self) -> dict[str, Floats]:
        """Likewise with no slow rank, and the pauses as with even work, so that the sorts add up."""
        replicas, like = self._replay.schedule.replicas, self._replay.like
        actual, even = map(replicas, (self._work, self._even[like])) if self.slow_rows else self._as_found
        paused = self._with_pauses(even)
        return self._known(load=self._with_pauses(actual) - paused, pauses=paused - even.max(axis=0))

    @cached_property
    def _as_found(self) -> list[Floats]:
        """Each replica's time, with its work and with even work."""
        return [
            self._with_slow_ranks(self._work.copy()),
            self._with_slow_ranks(self._even[self._replay.like]),
        ]

    def _with_slow_ranks(self, times: Floats) -> Floats:
        """By replica. It changes `times`."""
        times[self.slow_rows, :, :HOST] *= self._slowed
        times[self._hosts, :, HOST] += self._stalled
        return self._replay.schedule.replicas(times)

    def _known(self, **lost_ns: Floats) -> dict[str, Floats]:
        return {sort: np.where(self._is_known, np.maximum(ns, 0), np.nan) for sort, ns in lost_ns.items()}

    def _with_pauses(self, replicas: Floats) -> Floats:
        steps: Floats = (replicas + self._paused).max(axis=0)
        return steps


def _faults(signals: dict[str, Series], rows: list[int]) -> tuple[Floats, float]:
    """By row and step, the logarithm of what its fault makes of its work; and the least that is a fault."""

    def shown_by(signal: Series) -> Floats:
        # Where batches make the signal noisy, only its level is the fault. Bursts leave most steps calm.
        values = signal.values[rows]
        level = median(values)[:, None]
        noise = np.fmin(signal.noise, 1.48 * median(np.abs(values - level)))
        return np.where(noise[:, None] < 2 * signal.least, values, level)

    widest = signals.get("kernels", signals["references"])
    if not (mates := signals.get("replica")):
        return shown_by(widest), widest.least
    # A rank's mates tell its fault from its batch, unless it stands far above its peers and they do too.
    beside_mates, beside_peers = shown_by(mates), shown_by(widest)
    is_shared = mean(beside_peers - beside_mates) > widest.least + 3 * widest.noise
    return np.where(is_shared[:, None], beside_peers, beside_mates), mates.least
