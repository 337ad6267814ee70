"""Kernels, and the device's own times and algorithms of collectives, from Ascend's mspti."""

from __future__ import annotations

import importlib
import os
from collections import defaultdict, deque
from typing import Any

from stream_svc.probe.calls import Call, parse_name, quoted
from stream_svc.probe.guard import warn_once
from stream_svc.probe.marks import drain

# Records that may wait for the probe's thread: two seconds of a busy card, some tens of MB.
MAX_KERNELS = 131_072
MAX_COLLECTIVES = 8192

_ONE_SLOT = (
    "Ascend has one profiler slot, and {} holds it. Stop the other collector "
    "(torch_npu.profiler, msprof or msMonitor), or run without --mspti"
)
_REFUSALS = {
    2: _ONE_SLOT.format("another subscriber"),
    6: "start the job with LD_PRELOAD=$ASCEND_HOME_PATH/lib64/libmspti.so",
}
# Collectors that would not make mspti refuse, but lose their data to it.
_RIVAL_VARIABLES = {"MSMONITOR_USE_DAEMON": "msMonitor", "PROFILER_SAMPLECONFIG": "msprof"}


class Mspti:
    def __init__(self) -> None:
        self._monitors: list[Any] = []
        self._kernels: deque[Any] = deque(maxlen=MAX_KERNELS)
        self._collectives: deque[Any] = deque(maxlen=MAX_COLLECTIVES)
        self._unmatched: list[Any] = []

    def start(self) -> None:
        for variable, collector in _RIVAL_VARIABLES.items():
            if os.environ.get(variable, "0") not in ("", "0"):
                raise RuntimeError(_ONE_SLOT.format(f"{collector} ({variable} is set)"))
        mspti = importlib.import_module("mspti")
        # A refusal is final: after one, a second start reports success and delivers nothing.
        self._subscribe(mspti.KernelMonitor(), self._kernels)
        try:
            monitor = getattr(mspti, "CommunicationMonitor", None) or mspti.HcclMonitor
            self._subscribe(monitor(), self._collectives)
        except BaseException:
            self.stop()
            raise

    def _subscribe(self, monitor: Any, queue: deque[Any]) -> None:
        # Callbacks come on any thread and compete with training for the GIL, so they only enqueue.
        result = monitor.start(queue.append)
        if result.value != 0:
            raise RuntimeError(_REFUSALS.get(result.value, result.name))
        self._monitors.append(monitor)

    def stop(self) -> None:
        while self._monitors:
            self._monitors.pop().stop()

    def collect(self, rank: int, calls: list[Call]) -> list[str]:
        """Gives the calls that have ended their times, and returns the lines of the kernels."""
        self._monitors[0].flush_all()
        self._match([call for call in calls if call.on_device and call.end_ns is None])
        if len(self._kernels) == MAX_KERNELS:
            warn_once("some kernels are dropped", f"more than {MAX_KERNELS} came between two readings")
        return [
            f'{{"kind":"task","rank":{rank},"name":{quoted(kernel.name)},"start_ns":{kernel.start},'
            f'"end_ns":{kernel.end},"stream":{kernel.stream_id}}}\n'
            for kernel in sorted(drain(self._kernels), key=lambda kernel: kernel.start)
        ]

    def _match(self, calls: list[Call]) -> None:
        """mspti has no sequence numbers, but the calls of one group and op run in the order of launch."""
        waiting: defaultdict[tuple[str, str], list[Call]] = defaultdict(list)
        for call in calls:
            waiting[f"group_name_{call.torch_group}", call.op].append(call)
        names = {name for name, _ in waiting}
        queues: defaultdict[tuple[str, str], deque[Any]] = defaultdict(deque)
        for record in sorted([*self._unmatched, *drain(self._collectives)], key=lambda record: record.start):
            name = record.comm_name
            # Older stacks name a communicator by its address, which tells nothing unless there is one.
            if len(names) == 1 and not name.startswith("group_name_"):
                (name,) = names
            queues[name, parse_name(record.name)[0]].append(record)
        for key, launched in waiting.items():
            _pair(launched, queues[key])
        self._unmatched = [record for queue in queues.values() for record in queue][-MAX_COLLECTIVES:]


def _pair(calls: list[Call], records: deque[Any]) -> None:
    ended = [call for call in calls if call.done_at_ns is not None]
    for index, call in enumerate(ended):
        # Spare records are of calls that left the ring unread. The device's clock drifts from the host's,
        # so times are asked only about those.
        while len(records) > len(ended) - index and records[0].end < call.created_ns:
            records.popleft()
        if not records:
            return
        record = records.popleft()
        call.start_ns, call.end_ns = int(record.start), int(record.end)
        call.algorithm = getattr(record, "alg_type", None)
