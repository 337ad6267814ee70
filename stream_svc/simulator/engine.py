"""Plays a job operation by operation, all ranks of a stage at once.

Times are true nanoseconds since the job's start, as floats. What never happens is at infinity, so a
stall spreads from group to group by the same arithmetic as any other wait.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count

import numpy as np

from stream_svc.simulator.cluster import Cluster, Floats, Ints
from stream_svc.simulator.costs import Costs, StageCosts
from stream_svc.simulator.program import Channel, Op, Program


@dataclass(frozen=True)
class Timeline:
    """One step of a stage, by [operation, column], or of one rank, by [operation]."""

    program: Program
    seq: Ints  # by [operation]
    gap: Floats  # the host's delay before it
    ready: Floats  # when the rank reached it; only a background collective starts later
    start: Floats
    met: Floats  # when its last member arrived
    end: Floats


@dataclass(frozen=True)
class Step:
    number: int
    cluster: Cluster
    stages: list[Timeline]
    start: Floats  # by rank
    own_ns: Floats  # by rank: kernels and host gaps, without a checkpoint
    stalled: bool  # it never ends, and is the job's last

    def timeline(self, rank: int) -> Timeline:
        stage, column = self.stages[self.cluster.stage[rank]], self.cluster.column[rank]
        times = (stage.gap, stage.ready, stage.start, stage.met, stage.end)
        return Timeline(stage.program, stage.seq, *(matrix[:, column] for matrix in times))

    def arrivals(self, rank: int, channel: Channel) -> Floats:
        """When the rank began each of its operations on a channel."""
        stage = self.stages[self.cluster.stage[rank]]
        starts: Floats = stage.start[stage.program.rows[channel], self.cluster.column[rank]]
        return starts


class _Meetings:
    """Arrival times that stages leave for each other during one step."""

    def __init__(self) -> None:
        self.posted: defaultdict[tuple[int, Channel | None], deque[Floats]] = defaultdict(deque)
        self.world: defaultdict[int, list[float]] = defaultdict(list)


class _StageRun:
    def __init__(self, stage: int, costs: Costs, line: Timeline, drawer: StageCosts, stages: int) -> None:
        self._stage, self._costs, self._line, self._stages = stage, costs, line, stages
        self._routes = drawer.routes

    def run(self, now: Floats, meetings: _Meetings) -> Iterator[None]:
        """Fill in the timeline, yielding whenever another stage has to move first."""
        line, gap, work = self._line, self._costs.gap, self._costs.work
        ops = line.program.ops
        background_end = now
        for row, op in enumerate(ops):
            if op.batched:
                continue
            if op.joins:
                now = np.maximum(now, background_end)
            now = np.add(now, gap[row], out=line.ready[row])
            if op.role is None:
                now = np.add(now, work[row], out=line.end[row])
            elif op.peer:
                rows = [row, row + 1] if ops[row + 1].batched else [row]
                yield from self._exchange(rows, now, meetings)
                now = line.end[rows].max(axis=0)
            elif op.role == "world":
                arrived = meetings.world[int(line.seq[row])]
                arrived.append(now.max())
                while len(arrived) < self._stages:
                    yield
                now = self._finish(row, now, np.full_like(now, max(arrived)))
            elif op.background:
                background_end = self._collective(row, op, np.maximum(now, background_end))
            else:
                now = self._collective(row, op, now)
        kernels = line.program.is_kernel
        line.start[kernels] = line.met[kernels] = line.ready[kernels]

    def _collective(self, row: int, op: Op, start: Floats) -> Floats:
        assert op.channel is not None
        route = self._routes[op.channel]
        return self._finish(row, start, start[route.columns].max(axis=1)[route.of_column])

    def _exchange(self, rows: list[int], now: Floats, meetings: _Meetings) -> Iterator[None]:
        ops = self._line.program.ops
        for row in rows:
            self._line.ready[row] = now
            meetings.posted[self._stage, ops[row].channel].append(now)
        for row in rows:
            op = ops[row]
            other = "receive" if op.name == "send" else "send"
            posted = meetings.posted[self._stage + op.peer, ("pp", other, -op.peer)]
            while not posted:
                yield
            self._finish(row, now, np.maximum(now, posted.popleft()))

    def _finish(self, row: int, start: Floats, met: Floats) -> Floats:
        line = self._line
        line.start[row], line.met[row] = start, met
        end: Floats = np.add(met, self._costs.work[row], out=line.end[row])
        return end


def play(cluster: Cluster) -> Iterator[Step]:
    """The job's steps, one at a time, until its last or a stall that never ends."""
    job = cluster.job
    program = cache(lambda stage, checkpoint: Program(job, stage, checkpoint))
    drawers = [StageCosts(cluster, stage, program(stage, False)) for stage in range(job.pp)]
    counts: list[Counter[Channel]] = [Counter() for _ in drawers]
    batches = cluster.random("batches")
    now = np.zeros(job.world_size)
    for number in count() if job.steps is None else range(job.steps):
        checkpoint = job.checkpoint_every > 0 and (number + 1) % job.checkpoint_every == 0
        load = np.exp(job.noise.imbalance * batches.standard_normal(job.dp))
        meetings, lines, runs = _Meetings(), [], []
        own_ns = np.empty(job.world_size)
        for stage, ranks in enumerate(cluster.stage_ranks):
            ops: Program = program(stage, checkpoint)
            costs = drawers[stage].draw(ops, number, load)
            own_ns[ranks] = costs.work[ops.is_kernel].sum(axis=0) + costs.gap[: ops.step_length].sum(axis=0)
            times = (np.empty_like(costs.gap) for _ in range(4))
            lines.append(Timeline(ops, ops.number(counts[stage]), costs.gap, *times))
            runs.append(_StageRun(stage, costs, lines[-1], drawers[stage], job.pp).run(now[ranks], meetings))
        while runs:
            runs = [run for run in runs if next(run, "finished") is None]

        start, now = now, np.empty_like(now)
        now[cluster.stage_ranks] = [line.end[-1] for line in lines]
        stalled = not np.isfinite(now).all()
        yield Step(number, cluster, lines, start, own_ns, stalled)
        if stalled:
            return
