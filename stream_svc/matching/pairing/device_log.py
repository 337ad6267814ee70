"""Turns the records of a device's log into tasks, and notices where records were lost."""

import msgspec
import numpy as np

from stream_svc.formats.capture import task_log
from stream_svc.formats.capture.control import Control
from stream_svc.formats.capture.records import Records
from stream_svc.formats.capture.streams import TASK_LOG
from stream_svc.matching.pairing.pairs import PairMatcher, PairMatcherState
from stream_svc.matching.stats import CaptureStats
from stream_svc.model.columns import Columns, Mask
from stream_svc.model.state import Shape

_COUNTER_MASK = 0xF


class DeviceLogState(Shape):
    pairs: PairMatcherState = msgspec.field(default_factory=PairMatcherState)
    last_tick: int | None = None  # of the latest start or end
    last_counter: int | None = None  # its rolling counter
    passed_over: int = 0  # records of other kinds since then
    after_gap: bool = False  # bytes were lost or damaged since then


class DeviceLog:
    def __init__(self, control: Control, stats: CaptureStats, state: DeviceLogState | None = None) -> None:
        self._control, self._stats, self.state = control, stats, state or DeviceLogState()
        self.pairs = PairMatcher(control.device_clock, self.state.pairs)

    def add(self, records: Records, valid: Mask) -> Columns:
        """Tasks in the order of their ends, timed in ticks."""
        decoded, is_task = task_log.decode(records, v6=self._control.v6, expanded=self._control.expanded)
        is_task &= valid
        self._stats.count("skipped", np.count_nonzero(valid) - np.count_nonzero(is_task))
        timely = self._stats.timely(TASK_LOG, decoded["tick"], self._control.device_clock, among=is_task)
        self._notice_losses(decoded, timely, damaged=~valid | (is_task ^ timely))
        del decoded["counter"]
        decoded = decoded.where(timely)
        ends = np.count_nonzero(decoded["code"] >= task_log.END)
        self._stats.count("task_start", decoded.size - ends)
        self._stats.count("task_end", ends)
        return self._counted(self.pairs.add(decoded))

    def gap(self) -> None:
        self.state.last_counter, self.state.after_gap = None, True

    def flush(self, *, last: bool) -> Columns:
        return self._counted(self.pairs.finish() if last else self.pairs.flush())

    def _counted(self, tasks: Columns) -> Columns:
        self._stats.count_unmatched(self.pairs.unmatched_starts, self.pairs.unmatched_ends)
        self.pairs.unmatched_starts = self.pairs.unmatched_ends = 0
        return tasks

    def _notice_losses(self, decoded: Columns, used: Mask, damaged: Mask) -> None:
        """Each record has a 4-bit counter, so a jump shows that the driver dropped some."""
        state, clock = self.state, self._control.device_clock
        if not used.any():
            state.passed_over += len(used)
            state.after_gap |= bool(damaged.any())
            return
        records = decoded.where(used)
        counters = records["counter"]
        before = (int(counters[0]) - 1 if state.last_counter is None else state.last_counter) & _COUNTER_MASK
        missed = (
            counters - np.concatenate([np.array([before], np.uint8), counters[:-1]]) - 1
        ) & _COUNTER_MASK
        if records.size == len(used) and not (state.passed_over or state.after_gap):
            lost = jumped = missed > 0
        else:
            # Whether records of other kinds advance the counter is not known, so either is accepted.
            positions = np.flatnonzero(used)
            jumped = missed >= np.diff(positions, prepend=-1 - state.passed_over)
            lost = jumped | (np.diff(np.cumsum(damaged)[positions], prepend=-state.after_gap) > 0)
            state.passed_over = len(used) - 1 - int(positions[-1])
            state.after_gap = bool(damaged[positions[-1] :].any())
        if jumped.any():
            message = "the rolling counter jumps, so the driver lost records; steps near there are not judged"
            self._stats.reject(TASK_LOG, "counter_jump", message, int(jumped.sum()))
        if lost.any():
            first = clock.tick if state.last_tick is None else state.last_tick
            times_ns = clock.to_ns(np.append(first, records["tick"]))
            self._stats.lose(times_ns[:-1][lost].tolist(), times_ns[1:][lost].tolist())
        state.last_tick, state.last_counter = int(records["tick"][-1]), int(counters[-1])
