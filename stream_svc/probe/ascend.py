"""Kernels and collectives, with the device's own times, from Ascend's mspti.

Its records have no sequence numbers. They are written without, and the analysis lines them up by their ends.
"""

from __future__ import annotations

import importlib
import os
import re
from collections import deque
from typing import Any

from stream_svc.probe.calls import parse_op, quoted
from stream_svc.probe.files import line
from stream_svc.probe.groups import HCCL_PREFIX, Groups, RankGroup
from stream_svc.probe.guard import warn_once
from stream_svc.probe.marks import drain

# Records that may wait for the probe's thread: two seconds of a busy card, some tens of MB.
MAX_KERNELS = 131_072
MAX_COLLECTIVES = 32_768

_ONE_SLOT = (
    "Ascend has one profiler slot, and {} holds it. Stop the other collector "
    "(torch_npu.profiler, msprof or msMonitor), or run without --mspti"
)
_REFUSALS = {
    2: _ONE_SLOT.format("another subscriber"),
    6: "start the job with LD_PRELOAD=$ASCEND_HOME_PATH/lib64/libmspti.so",
}
# Collectors that would not make mspti refuse, but lose their data to it.
_RIVAL_VARIABLES = {
    "MSMONITOR_USE_DAEMON": "msMonitor",
    "KINETO_USE_DAEMON": "msMonitor",
    "PROFILER_SAMPLECONFIG": "msprof",
    "PROFILING_MODE": "CANN's profiler",
    "PROF_CONFIG_PATH": "torch_npu's dynamic profiler",
}
# Bytes of an element, by the number of mspti's data type.
_ELEMENT_BYTES = dict(enumerate((1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2, 16))) | dict.fromkeys(range(14, 18), 1)
# For these HCCL counts one rank's share of the full buffer.
_COUNTS_ONE_SHARE = ("all_gather", "reduce_scatter", "scatter", "all_to_all")


class Mspti:
    def __init__(self, rank: int, groups: Groups) -> None:
        self.reached_ns = 0  # the device has finished work that began this late
        self._rank, self._groups = rank, groups
        self._monitors: list[Any] = []
        self._kernels: deque[Any] = deque(maxlen=MAX_KERNELS)
        self._collectives: deque[Any] = deque(maxlen=MAX_COLLECTIVES)

    def start(self) -> None:
        for variable, collector in _RIVAL_VARIABLES.items():
            if os.environ.get(variable, "0").lower() not in ("", "0", "false"):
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

    def lines(self) -> list[str]:
        self._monitors[0].flush_all()
        if len(self._kernels) == MAX_KERNELS or len(self._collectives) == MAX_COLLECTIVES:
            warn_once("some of mspti's records are dropped", "too many came between two readings")
        rank = self._rank
        lines = [
            (
                kernel.start,
                f'{{"kind":"task","rank":{rank},"name":{quoted(kernel.name)},"start_ns":{kernel.start},'
                f'"end_ns":{kernel.end},"stream":{kernel.stream_id}}}\n',
            )
            for kernel in drain(self._kernels)
        ]
        lines += [(record.start, self._collective_line(record)) for record in drain(self._collectives)]
        lines.sort()
        self.reached_ns = max(self.reached_ns, lines[-1][0] if lines else 0)
        return [text for _, text in lines]

    def _collective_line(self, record: Any) -> str:
        group, op = self._group(record.comm_name), parse_op(record.name)
        size = None
        # The older monitor gives no size, and the count of an op with unequal parts does not tell it.
        element = _ELEMENT_BYTES.get(record.data_type.value) if hasattr(record, "data_type") else None
        if (
            element
            and op != "batch_send_recv"
            and not re.search("(all|gather|scatter)v", record.name.lower())
        ):
            shares = 1 if op not in _COUNTS_ONE_SHARE else len(group.ranks) if group else 0
            size = record.count * element * shares or None
        return line(
            {
                "kind": "collective",
                "rank": self._rank,
                "group": group.name if group else record.comm_name,
                "op": op,
                "start_ns": record.start,
                "end_ns": record.end,
                "bytes": size,
                "algorithm": getattr(record, "alg_type", None) or None,
            }
        )

    def _group(self, name: str) -> RankGroup | None:
        if name.startswith(HCCL_PREFIX):
            return self._groups.find(name.removeprefix(HCCL_PREFIX))
        # Older stacks name a communicator by its address, which tells the members only if there is one group.
        groups = self._groups.accelerated()
        return groups[0] if len(groups) == 1 else None
