"""Plays a job operation by operation, all ranks of a stage at once.

Times are true nanoseconds since the job's start, as floats. What never happens is at infinity, so a
stall spreads from group to group by the same arithmetic as any other wait.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import count

import numpy as np

from stream_svc.simulator.cluster import Cluster, Floats, Ints
from stream_svc.simulator.costs import Costs, Luck, StageCosts
from stream_svc.simulator.endings import ending_of
from stream_svc.simulator.load import Batch, Dataset
from stream_svc.simulator.program import Agenda, Channel, Instruction, Program
from stream_svc.simulator.spec import Fault, Job
from stream_svc.simulator.steps import FIRST_ATTEMPT, OpTimes, PlayedAttempt, Step


class _Meetings:
    """Arrival times that stages leave for each other during one step."""

    def __init__(self) -> None:
        self.posted: defaultdict[tuple[int, Channel | None], deque[Floats]] = defaultdict(deque)
        self.world: defaultdict[int, list[float]] = defaultdict(list)


class _StageRun:
    def __init__(self, stage: int, costs: Costs, line: OpTimes, drawer: StageCosts, job: Job) -> None:
        self._stage, self._costs, self._line, self._stages = stage, costs, line, job.pp
        self._hidden_wait_row = line.program.first_update if job.hidden_wait and stage == 0 else None
        self._routes = drawer.routes

    def run(self, now: Floats, meetings: _Meetings) -> Iterator[None]:
        """Fill in the timeline, yielding whenever another stage has to move first."""
        line, gap, work = self._line, self._line.gap, self._costs.work
        ops = line.program.ops
        background_end = now
        for row, op in enumerate(ops):
            if op.batched:
                continue
            if op.joins:
                now = np.maximum(now, background_end)
            if row == self._hidden_wait_row:
                replicas = now[self._routes["dp", "", 0].columns[0]]
                gap[row, 0] += replicas.max() - now[0] if np.isfinite(now[0]) else 0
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

    def _collective(self, row: int, op: Instruction, start: Floats) -> Floats:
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


@dataclass(frozen=True)
class _Draw:
    """All that chance and the job's past decide about one step. Lists are by stage."""

    start: Floats  # by rank
    batch: Batch
    factors: dict[int, float]
    programs: list[Program]
    seq: list[Ints]
    luck: list[Luck]


class _Player:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, job = cluster, cluster.job
        self._programs = cache(lambda agenda: [Program(job, stage, agenda) for stage in range(job.pp)])
        self._drawers = [StageCosts(cluster, stage) for stage in range(job.pp)]
        self._dataset = Dataset(cluster)
        self._counts: list[Counter[Channel]] = []
        self._stated = self._saved = 0  # the training loop's step, and that of its last checkpoint

    def steps(self) -> Iterator[Step]:
        job = self._cluster.job
        attempt = FIRST_ATTEMPT
        now = self._begin(attempt)
        for number in count() if job.steps is None else range(job.steps):
            step = self._step(number, attempt, now)
            yield step
            if step.ending is None:
                now = self._by_rank([line.end[-1] for line in step.stages])
            elif job.lifecycle.restart_s is None:
                return
            else:
                attempt = PlayedAttempt(
                    attempt.number + 1, step.ending.over + job.lifecycle.restart_s * 1e9, number + 1
                )
                now = self._begin(attempt)

    def _begin(self, attempt: PlayedAttempt) -> Floats:
        job = self._cluster.job
        self._counts, self._stated = [Counter() for _ in self._drawers], self._saved
        return np.full(job.world_size, attempt.began + job.lifecycle.startup_s * 1e9)

    def _by_rank(self, by_stage: list[Floats]) -> Floats:
        values = np.empty(self._cluster.job.world_size)
        values[self._cluster.stage_ranks] = by_stage
        return values

    def _step(self, number: int, attempt: PlayedAttempt, start: Floats) -> Step:
        cluster, job = self._cluster, self._cluster.job
        agenda = _agenda(job, number)
        programs = self._programs(agenda)
        draw = _Draw(
            start,
            self._dataset.draw(number),
            cluster.factors(number),
            programs,
            [program.number(counts) for program, counts in zip(programs, self._counts, strict=True)],
            [drawer.draw(program) for program, drawer in zip(programs, self._drawers, strict=True)],
        )
        lines, costs = self._run(draw, ())
        stops = [job.faults[index] for index in draw.factors if job.faults[index].ends_attempt]
        ending = ending_of(cluster, stops, lines, start, number) if stops else None
        stalled = not all(np.isfinite(line.end[-1]).all() for line in lines)
        stated, self._stated = self._stated, self._stated + 1
        if agenda.checkpoint and not stalled:
            self._saved = self._stated
        return Step(
            number=number,
            stated_number=stated,
            attempt=attempt,
            cluster=cluster,
            stages=lines,
            stalled=stalled,
            ending=ending,
            factors=draw.factors,
            start=start,
            own_ns=self._by_rank(list(map(_own_ns, programs, costs))),
            loader_ns=self._by_rank([each.loader for each in costs]),
            pause_ns=self._by_rank(
                [
                    luck.pause[: each.step_length].sum(axis=0)
                    for each, luck in zip(programs, draw.luck, strict=True)
                ]
            ),
            tokens=self._dataset.tokens(draw.batch, agenda.microbatches)[cluster.replica],
            replay=partial(self._replay, draw),
        )

    def _replay(self, draw: _Draw, without: Collection[object]) -> list[OpTimes]:
        return self._run(draw, without)[0]

    def _run(self, draw: _Draw, without: Collection[object]) -> tuple[list[OpTimes], list[Costs]]:
        job = self._cluster.job
        strikes = [
            (job.faults[index], factor) for index, factor in draw.factors.items() if index not in without
        ]
        # A heavy stage's work does not vanish: it is shared out among all stages.
        strikes += [
            (Fault("device", whole_job=True), 1 + (factor - 1) / job.pp)
            for index, factor in draw.factors.items()
            if index in without and job.faults[index].kind == "stage"
        ]
        meetings, lines, all_costs, runs = _Meetings(), [], [], []
        for stage, (program, drawer) in enumerate(zip(draw.programs, self._drawers, strict=True)):
            demand = self._dataset.demand(draw.batch, stage, program, without)
            costs = drawer.price(program, draw.luck[stage], demand, strikes, pauses="pauses" not in without)
            gap, (ready, start, met, end) = costs.gap.copy(), np.empty((4, *costs.gap.shape))
            line = OpTimes(
                program, draw.seq[stage], gap, ready, start, met, end, demand.sent, demand.received
            )
            now = draw.start[self._cluster.stage_ranks[stage]]
            runs.append(_StageRun(stage, costs, line, drawer, job).run(now, meetings))
            lines.append(line)
            all_costs.append(costs)
        while runs:
            runs = [run for run in runs if next(run, "finished") is None]
        return lines, all_costs


def _agenda(job: Job, step: int) -> Agenda:
    def due(every: int) -> bool:
        return every > 0 and (step + 1) % every == 0

    faults = [fault for fault in job.faults if fault.onset == step]
    lengths = job.evaluation_batches
    return Agenda(
        job.resized_microbatches if 0 < job.resize_at <= step else job.microbatches,
        lengths[min(step // job.evaluate_every, len(lengths) - 1)] if due(job.evaluate_every) else 0,
        due(job.checkpoint_every)
        or any(each.kind == "requeue" or each.phase == "checkpoint" for each in faults),
        any(each.kind == "lone_work" for each in faults),
    )


def _own_ns(program: Program, costs: Costs) -> Floats:
    rows = slice(program.step_length)
    own: Floats = costs.work[rows][program.is_kernel[rows]].sum(axis=0) + costs.gap[rows].sum(axis=0)
    return own


def play(cluster: Cluster) -> Iterator[Step]:
    """The job's steps, one at a time, until its last, or an ending that no restart follows."""
    return _Player(cluster).steps()
