"""What becomes of each process once a fault has stopped the job."""

from dataclasses import replace
from signal import SIGKILL, SIGTERM

import numpy as np

from stream_svc.simulator.cluster import Cluster, Floats
from stream_svc.simulator.costs import stop_row
from stream_svc.simulator.program import Instruction
from stream_svc.simulator.spec import Fault
from stream_svc.simulator.steps import AttemptEnd, OpTimes, ProcessExit, StrayCall, rank_timeline

UNWATCHED_NS = 60e9  # for which a job is followed when no timeout ends it
REACTION_NS = (0.02e9, 0.5e9)  # for a process to die of an error, or for a peer or a launcher to notice

EXCEPTION = "RuntimeError: NPU out of memory. Tried to allocate 2.00 GiB (model.py:212)"
TIMED_OUT = "DistBackendError: Watchdog caught collective operation timeout (train.py:88)"
RENDEZVOUS_TIMED_OUT = "DistStoreError: Timed out waiting for clients (train.py:31)"
PEER_GONE = "RuntimeError: Connection closed by peer (train.py:88)"


def ending_of(
    cluster: Cluster, faults: list[Fault], stages: list[OpTimes], start: Floats, step: int
) -> AttemptEnd:
    """`faults` end the attempt in this step, which began at `start`. A preemption cuts `stages` short."""
    return _Aftermath(cluster, stages, start, step).follow(faults)


class _Aftermath:
    def __init__(self, cluster: Cluster, stages: list[OpTimes], start: Floats, step: int) -> None:
        self._cluster, self._stages, self._start = cluster, stages, start
        self._lifecycle, self._ranks = cluster.job.lifecycle, range(cluster.job.world_size)
        self._random = cluster.random("endings", step)
        self._ending = AttemptEnd()

    def follow(self, faults: list[Fault]) -> AttemptEnd:
        ending, kinds = self._ending, {fault.kind for fault in faults}
        if "preempt" in kinds:
            self._preempt()
        elif kinds == {"requeue"}:
            ending.exits = {rank: ProcessExit(self._last_busy(rank), 0) for rank in self._ranks}
        else:
            for fault in faults:
                for rank in self._cluster.target_ranks(fault) if fault.kind != "requeue" else ():
                    self._stop(fault, rank)
            self._fail_waiters()
            if self._lifecycle.launcher:
                self._end_node_mates()
        ending.over = max(
            [*map(self._last_busy, self._ranks), *(each.time for each in ending.exits.values())]
        )
        if self._lifecycle.timeout_s is None and len(ending.exits) < len(self._ranks):
            ending.over += UNWATCHED_NS
        return ending

    def _line(self, rank: int) -> OpTimes:
        return rank_timeline(self._cluster, self._stages, rank)

    def _reaction(self) -> float:
        return float(self._random.uniform(*REACTION_NS))

    def _last_busy(self, rank: int) -> float:
        line = self._line(rank)
        times = np.concatenate([line.start, line.end])
        return float(times.max(where=np.isfinite(times), initial=self._start[rank]))

    def _killed(self, time: float, signal: int, *, by_launcher: bool = False) -> ProcessExit:
        """A process cannot record the signal that it dies of."""
        return (
            ProcessExit(time, signal=int(signal), by_launcher=by_launcher)
            if self._lifecycle.launcher
            else ProcessExit(time)
        )

    def _preempt(self) -> None:
        cut = self._random.uniform(self._start.max(), max(map(self._last_busy, self._ranks)))
        for line in self._stages:
            for times in (line.ready, line.start, line.met, line.end):
                times[times > cut] = np.inf
        self._ending.exits = {
            rank: self._killed(cut + self._reaction(), SIGTERM, by_launcher=True) for rank in self._ranks
        }

    def _stop(self, fault: Fault, rank: int) -> None:
        ending, line, now = self._ending, self._line(rank), self._last_busy(rank)
        match fault.kind:
            case "exception":
                ending.exits[rank] = ProcessExit(now + REACTION_NS[0], 1, error=EXCEPTION)
            case "kill":
                ending.exits[rank] = self._killed(now, SIGKILL)
            case "exit":
                ending.exits[rank] = ProcessExit(now + REACTION_NS[0], 0)
            case "lone_work":
                ending.works_alone_from[rank] = now
            case "stall":
                if fault.phase == "startup":
                    ending.in_startup = True
                    ending.absent.add(rank)
            case _:
                row = stop_row(line.program, fault)
                op = _stray_op(fault, line.program.ops[row])
                assert op.channel is not None
                rows = line.program.rows[op.channel]
                ending.strays[rank] = StrayCall(op, int(line.seq[rows[rows >= row][0]]), now)

    def _waits_since(self, rank: int) -> float | None:
        ending, line = self._ending, self._line(rank)
        if ending.in_startup:
            return (
                None if rank in ending.absent else float(self._start[rank]) - self._lifecycle.startup_s * 1e9
            )
        starts = line.start[np.isfinite(line.start) & np.isinf(line.end)].tolist()
        return min(starts + ([ending.strays[rank].start] if rank in ending.strays else []), default=None)

    def _fail_waiters(self) -> None:
        exits, timeout_s = self._ending.exits, self._lifecycle.timeout_s
        since = {rank: self._waits_since(rank) for rank in self._ranks if rank not in exits}
        waiters = {rank: time for rank, time in since.items() if time is not None}
        if timeout_s is not None:
            error = RENDEZVOUS_TIMED_OUT if self._ending.in_startup else TIMED_OUT
            for rank, time in waiters.items():
                self._end(rank, ProcessExit(time + timeout_s * 1e9 + self._reaction(), 1, error=error))
        if self._lifecycle.connection_errors and exits:
            first_gone = min(each.time for each in exits.values())
            for rank, time in waiters.items():
                self._end(rank, ProcessExit(max(time, first_gone) + self._reaction(), 1, error=PEER_GONE))

    def _end_node_mates(self) -> None:
        node, failed_at = self._cluster.node, np.full(self._cluster.node_count, np.inf)
        for rank, each in self._ending.exits.items():
            if each.code or each.signal:
                failed_at[node[rank]] = min(failed_at[node[rank]], each.time)
        signalled = failed_at + self._random.uniform(*REACTION_NS, len(failed_at))
        for rank in np.flatnonzero(np.isfinite(signalled[node])).tolist():
            self._end(rank, self._killed(float(signalled[node[rank]]), SIGTERM, by_launcher=True))

    def _end(self, rank: int, how: ProcessExit) -> None:
        """The earliest end counts. It spares the work that peers have seen the rank do."""
        exits = self._ending.exits
        how = how._replace(time=max(how.time, self._last_busy(rank)))
        if rank not in exits or how.time < exits[rank].time:
            exits[rank] = how


def _stray_op(fault: Fault, due: Instruction) -> Instruction:
    if fault.kind == "other_op":
        return replace(due, name="broadcast")
    if fault.kind == "other_size":
        return replace(due, bytes=due.bytes * 2)
    if fault.kind == "deadlock":
        return replace(due, name="send")
    return Instruction("barrier", "world")
