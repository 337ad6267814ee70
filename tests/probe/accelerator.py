"""A stand-in for accelerators whose devices run behind their hosts, played in simulated time."""

import json
import sys
from types import SimpleNamespace

from stream_svc.probe.collector import Collector
from stream_svc.probe.files import line
from stream_svc.probe.groups import Groups

MS = 1_000_000
START_NS = 1_780_000_000_000 * MS
WATCHDOG_NS = 100 * MS
RANKS = range(4)


def entry(record_id, created_ns, name="nccl:all_reduce", **fields):
    """An entry of Flight Recorder that has not ended."""
    return {
        "record_id": record_id,
        "pg_id": 0,
        "process_group": ["0", "default_pg"],
        "collective_seq_id": record_id + 1,
        "p2p_seq_id": 0,
        "profiling_name": name,
        "time_created_ns": created_ns,
        "input_sizes": [[4096, 1024]],
        "input_dtypes": ["Float"],
        "state": "scheduled",
        "retired": False,
        "timeout_ms": 600_000,
        **fields,
    }


def ended(noticed_ns, duration_ms=None):
    timing = {} if duration_ms is None else {"duration_ms": duration_ms}
    return {"state": "completed", "retired": True, "time_discovered_completed_ns": noticed_ns, **timing}


class Rank:
    """The probe's collector for one rank, over a ring that the test fills."""

    def __init__(self, monkeypatch, rank=0, *, timing=False, buffer=256, members=RANKS):
        self.ring, self.reads = [], 0
        backend = SimpleNamespace(_dump_nccl_trace_json=self._dump)
        monkeypatch.setitem(
            sys.modules, "torch", SimpleNamespace(_C=SimpleNamespace(_distributed_c10d=backend))
        )
        monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", str(buffer))
        monkeypatch.setenv("TORCH_NCCL_ENABLE_TIMING", str(int(timing)))
        world = SimpleNamespace(
            pg_names={"world": "0"},
            pg_group_ranks={"world": {member: place for place, member in enumerate(members)}},
            pg_backend_config={"world": "cuda:nccl"},
        )
        self.groups = Groups(SimpleNamespace(_world=world))
        self.collector = Collector(rank, self.groups, START_NS, START_NS)
        self._buffer = buffer

    def _dump(self):
        self.reads += 1
        return json.dumps({"entries": self.ring[-self._buffer :]})

    def read(self, now_ns, steps=()):
        lines = self.collector.lines(list(steps), now_ns, final=False, clean=False)
        return [json.loads(text) for text in lines]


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
            stepped = enqueued[rank] + MS
            host[rank] = max(stepped, ends[-1 if reads_loss else -3])
            noticed = ends[-1] + (rank * 29 * MS - ends[-1]) % WATCHDOG_NS
            played[rank].append(
                SimpleNamespace(
                    enqueued=enqueued[rank],
                    stepped=stepped,
                    arrived=arrived[rank],
                    end=ends[-1],
                    noticed=noticed,
                )
            )
    return played


def play(monkeypatch, folder, host_ms, device_ms, *, timing, reads_loss, steps=80):
    """Writes a job's event files, reading each ring every two seconds."""
    for rank, played in enumerate(schedule(host_ms, device_ms, reads_loss=reads_loss, steps=steps)):
        probe, events = Rank(monkeypatch, rank, timing=timing), []
        for now in range(START_NS, played[-1].noticed + 2000 * MS, 2000 * MS):
            probe.ring = [
                entry(number, step.enqueued, **_state(step, now, timing))
                for number, step in enumerate(played)
                if step.enqueued <= now
            ]
            ends = [
                (n, step.stepped) for n, step in enumerate(played) if now - 2000 * MS < step.stepped <= now
            ]
            events += probe.read(now, ends)
        head = {"kind": "rank", "rank": rank, "world_size": len(RANKS), "clock": probe.collector.clock}
        tail = {"kind": "exit", "rank": rank, "code": 0}
        text = "".join([line(head), *probe.groups.all_lines(), *map(line, events), line(tail)])
        (folder / f"events-1-rank{rank}.jsonl").write_text(text)


def _state(step, now, timing):
    if step.noticed > now:
        return {}
    return ended(step.noticed, (step.end - step.arrived) / MS if timing else None)
