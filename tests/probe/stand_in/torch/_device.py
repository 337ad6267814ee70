"""A device that runs behind its host, and the Flight Recorder of its backend.

The ring follows Ascend/pytorch 9e73e708, torch_npu/csrc/distributed/TraceUtils.h (`record`, `dump_entries`,
`retire_id`, `getCollectiveTrace`), which is a copy of PyTorch's. Events follow
torch_npu/csrc/core/npu/NPUEvent.cpp there, and streams torch_npu/npu/streams.py.
"""

import os
import pickle
import time
from collections import deque
from types import SimpleNamespace

NEVER = 1 << 62
# `call_ends` says when a call is over on all ranks, given this rank's arrival.
state = SimpleNamespace(kind=None, stream=None, capturing=False, events=0, call_ends=lambda arrival: arrival)


class Crash(BaseException):
    """What the real thing would not survive, or would pay for with a synchronisation."""


class Tensor:
    def __init__(self, elements=1024):
        self.elements, self.nbytes, self.is_cpu = elements, 4 * elements, state.kind is None


class Stream:
    free_ns = 0

    def run(self, duration_ns=0):
        self.free_ns = max(self.free_ns, time.time_ns()) + duration_ns
        return self.free_ns

    def wait_event(self, event):
        self.free_ns = max(self.free_ns, event.reached_ns)


class Event:
    def __init__(self, enable_timing=False):
        self.timing = enable_timing
        state.events += 1

    def record(self, stream=None):
        _refuse_capture()
        self.reached_ns = (stream or state.stream).run()

    def query(self):
        _refuse_capture()
        return self.reached_ns <= time.time_ns()

    def elapsed_time(self, end_event):
        if not (self.timing and end_event.timing and self.query() and end_event.query()):
            raise Crash("the host would wait for the device")
        return (end_event.reached_ns - self.reached_ns) / 1e6


class Graph:
    def capture_begin(self):
        state.capturing = True

    def capture_end(self):
        state.capturing = False


def _refuse_capture():
    if state.capturing:
        raise Crash("the capture is spoiled")


def module_fields(kind):
    """Of `torch.cuda` or `torch.npu`."""
    return {
        "Event": Event,
        "Stream": type("Stream", (Stream,), {}),
        "is_initialized": lambda: state.kind == kind,
        "current_device": lambda: int(os.environ.get("LOCAL_RANK", 0)),
        "current_stream": lambda: state.stream,
    }


class Ring:
    def __init__(self, variable, watchdog_ns):
        self.variable, self.watchdog_ns = variable, watchdog_ns
        self.entries, self.reads = None, 0

    def record(self, group, seq, name, tensors, end_ns, *, watched=True, p2p_seq=0, is_p2p=False):
        """An entry without an end has no events. One that is not `watched` never reaches the watchdog."""
        if self.entries is None:
            self.entries = deque(maxlen=int(os.environ.get(self.variable, 0)))
        entry = {
            "record_id": self.entries[-1][0]["record_id"] + 1 if self.entries else 0,
            "pg_id": 0,
            "process_group": group,
            "collective_seq_id": seq,
            "p2p_seq_id": p2p_seq,
            "profiling_name": name,
            "time_created_ns": time.time_ns(),
            "input_sizes": [[tensor.elements] for tensor in tensors],
            "input_dtypes": ["Float" for _ in tensors],
            "timeout_ms": 600_000,
            "is_p2p": is_p2p,
        }
        self.entries.append((entry, end_ns, watched))

    def dump(self, includeCollectives=True, includeStackTraces=True, onlyActive=False):
        self.reads += 1
        return pickle.dumps({"entries": [self._now(*held) for held in self.entries or ()]})

    def _now(self, entry, end_ns, watched):
        now_ns = time.time_ns()
        if not self.watchdog_ns:  # gloo has no events
            return {**entry, "state": "scheduled", "retired": end_ns <= now_ns}
        if end_ns is None:
            return {**entry, "state": "scheduled", "retired": False}
        _refuse_capture()
        if not watched:
            raise Crash("the entry's event has been freed")
        noticed_ns = end_ns + -end_ns % self.watchdog_ns
        return {
            **entry,
            "state": "completed" if end_ns <= now_ns else "scheduled",
            "time_discovered_completed_ns": min(noticed_ns, now_ns) if end_ns <= now_ns else None,
            "retired": min(noticed_ns, entry["time_created_ns"] + entry["timeout_ms"] * 10**6) <= now_ns,
        }
