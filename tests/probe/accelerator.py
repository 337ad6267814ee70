"""The whole probe on the stand-ins for CUDA and NPU, one rank at a time, in simulated time."""

import contextlib
import gc
import importlib
import os
import sys
import time
from types import SimpleNamespace

import pytest

from stream_svc.probe import guard, hooks, patching, waits
from stream_svc.probe.marks import Marks
from stream_svc.probe.session import TICK_S, Session
from stream_svc.probe.settings import Settings
from stream_svc.probe.taps import process_group, usual_call
from tests.probe.events import STAND_IN, read_events

MS = 1_000_000
START_NS = 1_780_000_000_000 * MS
TICK_NS = int(TICK_S * 1000 * MS)
RANKS = range(4)
_STAND_INS = ("torch", "torch_npu", "mspti")


class Rank:
    """A script's view: `torch`, its `group` and its `device`. Time passes only in `host` and `until`."""

    def __init__(self, folder, rank):
        self.folder, self.rank = folder, rank
        self.now_ns = START_NS
        self.session = self.group = self.torch = self.device = None

    def clock(self):
        self.now_ns += 1000
        return self.now_ns

    def host(self, ms):
        self.until(self.now_ns + int(ms * MS))

    def until(self, time_ns):
        while (tick_ns := (self.now_ns // TICK_NS + 1) * TICK_NS) <= time_ns:
            self.now_ns = tick_ns
            self.session.tick()
        self.now_ns = max(self.now_ns, time_ns)

    def compute(self, ms):
        self.device.stream.run(int(ms * MS))

    def calls_take(self, ms):
        self.device.call_ends = lambda arrival_ns: arrival_ns + int(ms * MS)

    def all_reduce(self):
        self.torch.distributed.all_reduce()

    def step(self):
        self.optimizer.step()

    def events(self, *kinds):
        return [event for event in read_events(self.folder, self.rank) if event["kind"] in kinds]


def _forget_stand_ins():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in _STAND_INS}


@contextlib.contextmanager
def probed(folder, backend, rank=0, variables=(), **options):
    """The test stands in for the probe's thread, and nothing of the probe outlasts it."""
    script, real, callbacks = Rank(folder, rank), _forget_stand_ins(), list(gc.callbacks)

    def start(session, _world_size):
        script.session = session

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STAND_IN)
        patch.setattr(os, "environ", dict(variables))
        for module in (time, waits, process_group, usual_call):
            patch.setattr(module, "time_ns", script.clock)
        patch.setattr(time, "sleep", lambda seconds: script.host(1000 * seconds))
        patch.setattr(Session, "start", start)
        patch.setattr(hooks, "marks", Marks())
        patch.setattr(hooks.Hooks, "_watch_exit", lambda _hooks: None)
        patch.setattr(guard, "_warned", set())
        patch.setattr(sys, "meta_path", list(sys.meta_path))
        patch.setattr(patching._imports, "callbacks", {})
        try:
            script.torch = torch = importlib.import_module("torch")
            if backend == "hccl":
                importlib.import_module("torch_npu")
            c10d = torch.distributed.distributed_c10d
            hooks.Hooks(Settings(str(folder), **options), c10d).wait_for_process_group()
            torch.distributed.init_process_group(backend, len(RANKS), rank, store=SharedAttempt())
            script.group, script.device = c10d._get_default_group(), torch._device.state
            script.optimizer = torch.optim.Optimizer()
            yield script
        finally:
            if script.session is not None:
                script.session._files.close()
            _forget_stand_ins()
            sys.modules.update(real)
            gc.callbacks[:] = callbacks


class SharedAttempt:
    def add(self, _key, amount):
        return amount

    def compare_set(self, _key, _expected, _proposal):
        return b"1"


def schedule(host_ms, device_ms, *, reads_loss, steps):
    """Each rank's steps. A host that does not read its loss gets two steps ahead of its device."""
    played = [[] for _ in RANKS]
    host, ends = [START_NS] * len(RANKS), [START_NS] * 3
    for _ in range(steps):
        enqueued = [host[rank] + host_ms[rank] * MS for rank in RANKS]
        began = [max(host[rank], ends[-1]) for rank in RANKS]
        arrived = [max(began[rank] + device_ms[rank] * MS, enqueued[rank]) for rank in RANKS]
        ends.append(max(arrived) + 5 * MS)
        for rank in RANKS:
            host[rank] = max(enqueued[rank] + MS, ends[-1 if reads_loss else -3])
            played[rank].append(SimpleNamespace(end_ns=ends[-1], next_ns=host[rank]))
    return played


def play(folder, backend, host_ms, device_ms, *, reads_loss, steps=80, **options):
    """Writes the event files of a data-parallel job."""
    for rank, played in enumerate(schedule(host_ms, device_ms, reads_loss=reads_loss, steps=steps)):
        with probed(folder, backend, rank, **options) as script:
            for step in played:
                script.compute(device_ms[rank])
                script.host(host_ms[rank])
                script.device.call_ends = lambda _arrival_ns, step=step: step.end_ns
                script.all_reduce()
                script.host(1)
                script.step()
                script.until(step.next_ns)
            script.host(3000)
        with max(folder.glob(f"*rank{rank}.jsonl")).open("a") as file:
            file.write(f'{{"kind":"exit","rank":{rank},"code":0}}\n')
