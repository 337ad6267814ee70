"""What the order of the tasks on a V4 stream shows: where their ids wrap, and which are FFTS+ parents."""

import numpy as np

from stream_svc.formats.ascend.columns import Columns
from stream_svc.matching.saved import Saved
from stream_svc.model.columns import Ints, Mask, Rows, run_lengths, run_starts

# Flips of the device that are kept: those of a week, at one wrap in ten seconds.
MAX_FLIPS = 1 << 16
# Ids that fall by more than half their range have wrapped. A task from just before may end just after.
_WRAP_FALL = 1 << 15
_LAST_IDS = 65_000


class Sequence(Saved):
    """A batch id is the wraps that the log shows, plus the other flips, which only other records show."""

    SAVED = ("_last", "_other_flips", "_flips")

    def __init__(self) -> None:
        self._last: dict[int, list[int]] = {}  # by stream: task id, wraps, and whether it was a sub-task
        self._other_flips: dict[int, int] = {}
        self._flips = Columns.empty(ns="i8", stream="u2")

    def add_flips(self, flips: Columns) -> None:
        self._flips = self._flips.plus(flips).sorted_by("ns").newest(MAX_FLIPS)

    def follow(self, task_streams: Ints, task_ids: Ints, is_sub_task: Mask) -> tuple[Rows, Mask]:
        """For tasks in the order of their ends: the wraps before each, and which have sub-tasks."""
        order = np.argsort(task_streams, kind="stable")
        ids, subs = task_ids[order].astype(np.int32), is_sub_task[order]
        starts = run_starts(task_streams[order])
        lengths = run_lengths(starts, len(order))
        present = task_streams[order[starts]].tolist()
        firsts = zip(present, ids[starts].tolist(), strict=True)
        last = np.array([self._last.get(stream, (first, 0, 0)) for stream, first in firsts], np.int32)

        steps = np.diff(ids, prepend=ids[:1])
        steps[starts] = ids[starts] - last[:, 0]
        turns = (steps < -_WRAP_FALL).astype(np.int32) - (steps > _LAST_IDS)
        wraps = np.cumsum(turns, dtype=np.int32)
        wraps += np.repeat(last[:, 1] - (wraps - turns)[starts], lengths)
        follows_sub = np.roll(subs, 1)
        follows_sub[starts] = last[:, 2]
        encloses = follows_sub & (steps == 0) & ~subs

        ends = starts + lengths - 1
        self._last.update(zip(present, np.c_[ids[ends], wraps[ends], subs[ends]].tolist(), strict=True))
        all_wraps, is_parent = np.empty_like(wraps), np.empty_like(encloses)
        all_wraps[order], is_parent[order] = wraps, encloses
        return all_wraps, is_parent

    def batches(self, tasks: Columns, host_batches: Ints) -> Ints:
        """`host_batches` has -1 for a task that the host did not describe."""
        task_streams, wraps = tasks["stream"], tasks["wraps"]
        known = np.zeros(int(task_streams.max()) + 1, np.int32)
        for stream, flips in self._other_flips.items():
            known[stream : stream + 1] = flips
        others = known[task_streams]
        # The last ids before a wrap may be launched after its flip, by another thread.
        shown = np.where((host_batches >= 0) & (tasks["id"] & 0xFFFF < _LAST_IDS), host_batches - wraps, 0)
        for stream in np.unique(task_streams[shown > others]).tolist():
            rows = np.flatnonzero(task_streams == stream)
            others[rows] = np.maximum(others[rows], np.maximum.accumulate(shown[rows]))
            self._other_flips[stream] = int(others[rows[-1]])
        batches: Ints = np.maximum(wraps + others, 0)
        if self._flips.size and (host_batches < 0).any():
            for stream in np.intersect1d(task_streams[host_batches < 0], self._flips["stream"]):
                rows = np.flatnonzero((task_streams == stream) & (host_batches < 0))
                flips_ns = self._flips["ns"][self._flips["stream"] == stream]
                batches[rows] = np.maximum(batches[rows], np.searchsorted(flips_ns, tasks["start"][rows]))
        return batches
