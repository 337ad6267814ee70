"""Turns the records of a device's log into tasks, and notices where records were lost."""

import numpy as np

from stream_svc.formats.capture import task_log
from stream_svc.formats.capture.control import Control
from stream_svc.formats.capture.records import Records
from stream_svc.formats.capture.streams import TASK_LOG
from stream_svc.matching.pairing.pairs import PairMatcher
from stream_svc.matching.saved import Saved
from stream_svc.matching.stats import CaptureStats
from stream_svc.model.columns import Columns, Mask

_COUNTER_MASK = 0xF


class DeviceLog(Saved):
    SAVED = ("pairs", "_last_tick", "_last_counter", "_passed_over", "_after_gap")

    def __init__(self, control: Control, journal: CaptureStats) -> None:
        self._control = control
        self._journal = journal
        self.pairs = PairMatcher(control.device_clock)
        self._last_tick = control.device_clock.tick
        self._last_counter: int | None = None
        self._passed_over = 0  # records since the last start or end
        self._after_gap = False

    def add(self, records: Records, valid: Mask) -> Columns:
        """Tasks in the order of their ends, timed in ticks."""
        decoded, is_task = task_log.decode(records, v6=self._control.v6, expanded=self._control.expanded)
        is_task &= valid
        self._journal.count("skipped", np.count_nonzero(valid) - np.count_nonzero(is_task))
        timely = self._journal.timely(TASK_LOG, decoded["tick"], self._control.device_clock, among=is_task)
        self._notice_losses(decoded, timely, damaged=~valid | (is_task ^ timely))
        del decoded["counter"]
        decoded = decoded.where(timely)
        ends = np.count_nonzero(decoded["code"] >= task_log.END)
        self._journal.count("task_start", decoded.size - ends)
        self._journal.count("task_end", ends)
        return self._counted(self.pairs.add(decoded))

    def gap(self) -> None:
        self._last_counter, self._after_gap = None, True

    def flush(self, *, last: bool) -> Columns:
        return self._counted(self.pairs.finish() if last else self.pairs.flush())

    def _counted(self, tasks: Columns) -> Columns:
        self._journal.give_up(self.pairs.unmatched_starts, self.pairs.unmatched_ends)
        self.pairs.unmatched_starts = self.pairs.unmatched_ends = 0
        return tasks

    def _notice_losses(self, decoded: Columns, used: Mask, damaged: Mask) -> None:
        if not used.any():
            self._passed_over += len(used)
            self._after_gap |= bool(damaged.any())
            return
        records = decoded.where(used)
        counters = records["counter"]
        before = (int(counters[0]) - 1 if self._last_counter is None else self._last_counter) & _COUNTER_MASK
        missed = (
            counters - np.concatenate([np.array([before], np.uint8), counters[:-1]]) - 1
        ) & _COUNTER_MASK
        if records.size == len(used) and not (self._passed_over or self._after_gap):
            lost = jumped = missed > 0
        else:
            # Whether records of other kinds advance the counter is not known, so either is accepted.
            positions = np.flatnonzero(used)
            jumped = missed >= np.diff(positions, prepend=-1 - self._passed_over)
            lost = jumped | (np.diff(np.cumsum(damaged)[positions], prepend=-self._after_gap) > 0)
            self._passed_over = len(used) - 1 - int(positions[-1])
            self._after_gap = bool(damaged[positions[-1] :].any())
        if jumped.any():
            message = "the rolling counter jumps, so the driver lost records; steps near there are not judged"
            self._journal.reject(TASK_LOG, "counter_jump", message, int(jumped.sum()))
        if lost.any():
            ticks = self._control.device_clock.to_ns(np.append(self._last_tick, records["tick"]))
            self._journal.lose(ticks[:-1][lost].tolist(), ticks[1:][lost].tolist())
        self._last_tick, self._last_counter = int(records["tick"][-1]), int(counters[-1])
