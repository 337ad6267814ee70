"""The records in which an AICPU kernel describes the communication tasks that it submits."""

import struct
from collections.abc import Iterator

import numpy as np

from stream_svc.simulator.capture.device import Ids, id_words
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.capture.records import ADDITIONAL_BYTES, AICPU, DescribedCall, HostRecords
from stream_svc.simulator.capture.script import Script
from stream_svc.simulator.capture.transfers import Transfer

OP, FLIP, BOUND, TASKS = 10, 11, 12, 13


class AicpuRecords:
    """Describes one step's collectives, given the ids of their tasks."""

    def __init__(self, form: CaptureFormat, host: HostRecords, script: Script, ids: Ids) -> None:
        self._form, self._host, self._script, self._ids = form, host, script, ids
        self._stream, self._task = (
            words.tolist() for words in id_words(form.ids, script.tasks.stream, ids.task)
        )
        self._flips = set(ids.flips.tolist())

    def describe(self, op: int, start_tick: int) -> Iterator[bytes]:
        plan = self._script.launches[self._script.order[op]].plan
        assert plan is not None
        kernel = int(np.searchsorted(self._script.tasks.op, op))  # the operation's first task
        tasks = range(kernel + 1, kernel + 1 + len(plan.transfers))
        stamps = {task: start_tick + 2 * i + 2 for i, task in enumerate(tasks)}  # a flip fits between two
        where = struct.pack("<IHI", plan.call.size, self._stream[kernel], self._task[kernel])
        yield self._record(OP, start_tick + 1, self._host.op_payload(plan.call) + where)
        for task in sorted(self._flips.intersection(tasks)):
            words = id_words(self._form.ids, self._script.tasks.stream[task], np.array(0))
            yield self._record(FLIP, stamps[task] - 1, struct.pack("<HHI", *words, self._ids.batch[task]))
        yield self._bound(stamps[tasks[0]], kernel, tasks[0], last=False)
        if self._form.level:
            described = zip(tasks, plan.transfers, strict=True)
            entries = [self._entry(stamps[task], task, plan.call, transfer) for task, transfer in described]
            for first in range(0, len(entries), 2):
                yield self._record(TASKS, stamps[tasks[first]], b"".join(entries[first : first + 2]))
        yield self._bound(stamps[tasks[-1]], kernel, tasks[-1], last=True)

    def _record(self, kind: int, stamp: int, payload: bytes) -> bytes:
        return self._host.framed(ADDITIONAL_BYTES, AICPU, kind, stamp, payload)

    def _bound(self, stamp: int, kernel: int, task: int, *, last: bool) -> bytes:
        pairs = self._stream[kernel], self._task[kernel], self._stream[task], self._task[task]
        return self._record(BOUND, stamp, struct.pack("<5H", *pairs, last))

    def _entry(self, stamp: int, task: int, call: DescribedCall, transfer: Transfer) -> bytes:
        link = transfer.link
        codes = 0, call.data_type, link.kind & 0xFF, link.transport, link.rdma_type & 0xFF, 0, 1
        return (
            self._host.task_identity(transfer.name, call, link)
            + struct.pack("<IQQd3Q", 0, 0, stamp, 0.0, 0, 0, link.bytes)
            + struct.pack("<IIHH7B9x", self._task[task], 0, self._stream[task], link.plane, *codes)
        )
