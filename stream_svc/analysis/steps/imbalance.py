"""What each step would gain with the work of like peers shared out equally, and with no pauses."""

from functools import cached_property

import numpy as np

from stream_svc.analysis.robust import by_label, mean, median, quantile
from stream_svc.analysis.steps.replay import HOST, Replay, total
from stream_svc.analysis.thresholds import MIN_PAUSE
from stream_svc.model.columns import Floats


class Imbalance:
    def __init__(self, replay: Replay, slow_rows: list[int]) -> None:
        """Slow ranks have findings of their own, and stay as slow as they are."""
        self._replay, self.slow_rows = replay, slow_rows
        times = replay.times.copy()
        slowed, stalled = np.ones((*times.shape[:2], 1)), np.zeros(times.shape[:2])
        signals = replay.comparison.signals
        signal = signals.get("replica") or signals.get("kernels") or signals["references"]
        # Where batches make the signal noisy, only its level is the rank's fault.
        fault = (
            signal.values[slow_rows]
            if signal.noise < 2 * signal.least
            else median(signal.values[slow_rows])[:, None]
        )
        slowed[slow_rows, :, 0] = np.exp(np.maximum(np.nan_to_num(fault), 0))
        times[..., :HOST] /= slowed
        even = by_label(times, replay.like, mean)[replay.like]
        even[..., HOST] = by_label(times[..., HOST], replay.like, lambda each: quantile(each, 0.25))[
            replay.like
        ]
        pauses = times[..., HOST] - even[..., HOST]
        pauses[pauses < MIN_PAUSE * total(even)] = 0
        # A slow card pauses like any other. The gaps of a slow host are its own finding's.
        hosts = np.array(slow_rows, np.int64)[~(mean(fault) >= signal.least)]
        stalled[hosts], pauses[hosts] = pauses[hosts], 0
        # Gaps that keep to one rank are its fault, or its wait for the others.
        often = (pauses > 0).mean(axis=1)
        pauses[often > 2 * quantile(often, 0.25) + 0.25] = 0
        times[..., HOST] = even[..., HOST]
        self.load: Floats = total(times - even)  # by rank and step
        self.pauses: Floats = pauses
        self._sound = even.copy()
        for each in (times, even):
            each[..., :HOST] *= slowed
            each[..., HOST] += stalled
        actual = self._step_ns(times, pauses)
        known = np.isfinite(replay.comparison.busy).sum(axis=0)
        # By step; NaN where too few ranks are known.
        self.lost_ns: dict[str, Floats] = {
            name: np.where(2 * known > len(times), np.maximum(actual - better, 0), np.nan)
            for name, better in (
                ("load", self._step_ns(even, pauses)),
                ("pauses", self._step_ns(times, 0 * pauses)),
            )
        }

    @cached_property
    def pauses_alone_ns(self) -> Floats:
        """What they would cost a job with even work and no slow rank."""
        return self._step_ns(self._sound, self.pauses) - self._step_ns(self._sound, 0 * self.pauses)

    def _step_ns(self, times: Floats, pauses: Floats) -> Floats:
        # Ranks in lockstep pause at different moments, so their pauses add up. Stages hide half.
        paused = self._replay.schedule.stages(pauses, np.add)
        replicas = self._replay.schedule.replicas(times) + (paused.max(axis=1) + paused.sum(axis=1)) / 2
        steps: Floats = replicas.max(axis=0)
        return steps
