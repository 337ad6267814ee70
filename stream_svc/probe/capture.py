"""Keeps the probe away from the device while the script captures a graph.

Reading the recorder queries device events, and such a query from any thread invalidates a capture.
Calls that are captured also leave entries in the ring whose events are freed, so it stays unsafe to read.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

_GRAPH_CLASSES = (("torch.cuda", "CUDAGraph"), ("torch_npu.npu", "NPUGraph"))
# Seconds that a capture waits for a read to end. A read takes milliseconds, unless the driver hangs.
MAX_WAIT_S = 5.0


class CaptureWatch:
    def __init__(self) -> None:
        self.on_begin: Callable[[], None] = lambda: None
        self.reset()

    def reset(self) -> None:
        self.reading = threading.Lock()  # held from the test of `active` to the end of the read
        self.active = False
        self.has_captured = False

    def watch(self) -> None:
        for module, name in _GRAPH_CLASSES:
            graph = getattr(sys.modules.get(module), name, None)
            if graph is not None:
                self._wrap(graph)

    def _wrap(self, graph: Any) -> None:
        begin, end = graph.capture_begin, graph.capture_end

        @functools.wraps(begin)
        def capture_begin(*args: Any, **kwargs: Any) -> Any:
            self.active = self.has_captured = True
            self.on_begin()
            if self.reading.acquire(timeout=MAX_WAIT_S):
                self.reading.release()
            try:
                return begin(*args, **kwargs)
            except BaseException:
                self.active = False
                raise

        @functools.wraps(end)
        def capture_end(*args: Any, **kwargs: Any) -> Any:
            try:
                return end(*args, **kwargs)
            finally:
                self.active = False

        graph.capture_begin, graph.capture_end = capture_begin, capture_end
