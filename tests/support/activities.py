"""Activities made by hand or from the simulator's engine, and both halves of the analysis without files."""

import dataclasses

import numpy as np

from stream_svc.analysis.aggregator import Aggregator
from stream_svc.analysis.node.summariser import Summariser
from stream_svc.model.activity import COLLECTIVES, STEP_MARKS, TASKS, Activity, TaskClass
from stream_svc.model.columns import UNKNOWN
from stream_svc.model.job import Group, RankInfo, group_key
from stream_svc.model.ops import Op, parse_op
from stream_svc.model.options import AnalysisOptions
from stream_svc.model.reading import Reading
from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.engine import play

MS, SECOND = 10**6, 10**9
NOW_S = 1_780_000_000
START_NS = NOW_S * SECOND


def group(name, ranks, role=None):
    return Group(key=group_key(name), name=name, role=role, ranks=tuple(ranks), size=len(ranks))


def kernels(starts, ends):
    return TASKS.rows(len(starts), start_ns=starts, end_ns=ends, name=0, task_class=TaskClass.COMPUTE)


def data_parallel(rank, world=4, steps=6, *, start_s=0, slow=1, origin="lines", name="dp", **info):
    """In each step of a second: a kernel of 0.4 s, or 0.6 s on the slow rank, then an all-reduce."""
    starts = START_NS + (start_s + np.arange(steps)) * SECOND
    arrivals, ends = starts + (600 if rank == slow else 400) * MS, starts + SECOND
    call = {"group": group_key(name), "bytes": 1 << 20, "op": Op.ALL_REDUCE}
    return Activity(
        info=RankInfo(rank=rank, world_size=world, **info),
        origin=origin,
        strings=["matmul"],
        groups=[group(name, range(world), "dp")],
        tasks=kernels(starts, arrivals),
        collectives=COLLECTIVES.rows(steps, start_ns=arrivals, end_ns=ends, seq=np.arange(steps), **call),
        step_marks=STEP_MARKS.rows(steps, step=np.arange(steps), start_ns=starts, end_ns=ends),
    )


def simulated(job, *, numbered=True, marked=False):
    """One activity for each rank, on its own clock."""
    cluster = Cluster(job)
    steps = list(play(cluster))
    return [_recorded(cluster, steps, rank, numbered, marked) for rank in range(job.world_size)]


def _recorded(cluster, steps, rank, numbered, marked):
    def clock(times):
        return cluster.clock_origin_ns(rank) + cluster.drifted(rank, np.asarray(times))

    lines = [step.timeline(rank) for step in steps]
    ops = [op for line in lines for op in line.program.ops]
    start, end, seq = (np.concatenate([getattr(x, name) for x in lines]) for name in ("start", "end", "seq"))
    is_call = np.array([op.role is not None for op in ops])
    calls = [op for op in ops if op.role is not None]
    stage, column = cluster.stage[rank], cluster.column[rank]
    collectives = COLLECTIVES.rows(
        len(calls),
        start_ns=clock(start[is_call]),
        end_ns=clock(end[is_call]),
        seq=seq[is_call] if numbered else UNKNOWN,
        group=[group_key(cluster.groups[op.role].name(rank)) for op in calls],
        op=[parse_op(op.name) for op in calls],
        bytes=[op.bytes for op in calls],
        peer=[cluster.stage_ranks[stage + op.peer, column] if op.peer else UNKNOWN for op in calls],
    )
    marks = [
        (step.number, clock(step.start[rank]), clock(line.end[line.program.step_length - 1]))
        for step, line in zip(steps, lines, strict=True)
    ]
    return Activity(
        info=RankInfo(rank=rank, world_size=cluster.job.world_size, node=cluster.node_name(rank)),
        origin="simulated",
        strings=["kernel"],
        groups=[group(g.name(rank), g.ranks(rank).tolist(), g.label) for g in cluster.groups.values()],
        tasks=kernels(clock(start[~is_call]), clock(end[~is_call])),
        collectives=collectives,
        step_marks=np.array([(*mark, -1, -1, -1) for mark in marks if marked], STEP_MARKS.dtype),
    )


def between(activity, after_ns, until_ns):
    """What a reader gives of the time after `after_ns`, once it has read up to `until_ns`."""
    tables = {name: getattr(activity, name) for name in ("tasks", "collectives", "step_marks")}
    parts = {name: t[(t["end_ns"] > after_ns) & (t["end_ns"] <= until_ns)] for name, t in tables.items()}
    return dataclasses.replace(activity, **parts)


def pieces(activity, count, seed=0):
    ends = activity.tasks["end_ns"]
    cuts = np.sort(np.random.default_rng(seed).integers(ends.min(), ends.max(), count - 1)).tolist()
    return [between(activity, *span) for span in zip([0, *cuts], [*cuts, 2**62], strict=True)]


def summarise(summariser, *activities, now_s=NOW_S, final=False):
    for activity in activities:
        summariser.add(Reading(activities=[activity]), now_s)
    return summariser.summary(final=final)


class Halves:
    """A sidecar for each node that is named, and their aggregator."""

    def __init__(self, live=True, **options):
        self.aggregator = Aggregator(AnalysisOptions(**options), live=live)
        self.sidecars = {}
        self.now_s = NOW_S

    def summary(self, node, *activities):
        sidecar = self.sidecars.setdefault(node, Summariser("job", node, 1))
        return summarise(sidecar, *activities, now_s=self.now_s)

    def ingest(self, *summaries):
        for summary in summaries:
            self.aggregator.ingest(summary, self.now_s)

    def send(self, node, *activities):
        self.ingest(self.summary(node, *activities))

    def result(self, after_s=0, final=False):
        """None once the job has expired."""
        self.now_s += after_s
        return next(iter(self.aggregator.evaluate(self.now_s, final=final)), None)


def waited(result):
    return {each.rank: round(each.seconds, 6) for each in result.report.waited_for}
