"""What was really wrong with a job. Only tests and benchmarks read it."""

from dataclasses import dataclass

import numpy as np

from stream_svc.simulator.cluster import Cluster, Floats
from stream_svc.simulator.engine import Step
from stream_svc.simulator.network import Route
from stream_svc.simulator.program import Program
from stream_svc.simulator.spec import Fault, Job

CAUSES = {"device": "device", "host": "host", "loader": "host"}
UNEVEN_LOAD_FROM = 0.1  # of `Noise.imbalance`


@dataclass(frozen=True)
class Culprit:
    rank: int
    node: str
    device: int
    cause: str
    onset: int
    end: int | None
    # Own time in the faulty steps over the median of its healthy like peers, less 1; None without any.
    excess: float | None


@dataclass(frozen=True)
class Truth:
    job: Job
    world_size: int
    steps_played: int
    step_seconds: float | None  # the mean
    slow_ranks: list[Culprit]
    stalled_ranks: list[int]
    slow_stages: list[int]
    slow_groups: list[str]
    uneven_load: bool
    schema: int = 1


class TruthKeeper:
    """Measures the steps as they pass, in constant memory."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._own_ns: dict[Fault, Floats] = {}  # summed over the fault's steps
        self._steps = self._whole_steps = 0
        self._whole_steps_ns = 0.0

    def observe(self, step: Step) -> None:
        self._steps += 1
        if step.stalled:
            return
        line = step.timeline(0)
        self._whole_steps += 1
        self._whole_steps_ns += float(line.end[line.program.step_length - 1] - step.start[0])
        for fault in set(self._cluster.job.faults):
            if fault.kind in CAUSES and fault.active(step.number):
                self._own_ns[fault] = self._own_ns.get(fault, 0.0) + step.own_ns

    def truth(self) -> Truth:
        cluster, job = self._cluster, self._cluster.job
        begun = [fault for fault in job.faults if fault.onset < self._steps]
        stalls = [fault for fault in begun if fault.kind == "stall"]
        return Truth(
            job=job,
            world_size=job.world_size,
            steps_played=self._steps,
            step_seconds=self._whole_steps_ns / self._whole_steps / 1e9 if self._whole_steps else None,
            slow_ranks=[
                culprit for fault in begun if fault in self._own_ns for culprit in self._culprits(fault)
            ],
            stalled_ranks=sorted({rank for fault in stalls for rank in self._ranks(fault)}),
            slow_stages=sorted({fault.stage for fault in begun if fault.stage is not None}),
            slow_groups=_slow_groups(cluster, [fault for fault in begun if fault.kind == "link"]),
            uneven_load=job.dp > 1 and job.noise.imbalance >= UNEVEN_LOAD_FROM,
        )

    def _ranks(self, fault: Fault) -> list[int]:
        return [int(rank) for rank in np.flatnonzero(self._cluster.targets(fault))]

    def _culprits(self, fault: Fault) -> list[Culprit]:
        cluster, own_ns = self._cluster, self._own_ns[fault]
        healthy = ~np.any([cluster.targets(other) for other in self._own_ns], axis=0)
        culprits = []
        for rank in self._ranks(fault):
            peers = own_ns[healthy & (cluster.stage == cluster.stage[rank])]
            excess = float(own_ns[rank] / np.median(peers) - 1) if len(peers) else None
            node, device = cluster.node_name(rank), int(cluster.device[rank])
            culprits.append(Culprit(rank, node, device, CAUSES[fault.kind], fault.onset, fault.end, excess))
        return culprits


def _slow_groups(cluster: Cluster, links: list[Fault]) -> list[str]:
    names: set[str] = set()
    for fault in links:
        for stage in range(cluster.job.pp):
            for channel in Program(cluster.job, stage).rows:
                route = Route(cluster, stage, channel)
                names.update(map(cluster.groups[route.role].name, route.members[route.slowed_by(fault), 0]))
    return sorted(names)
