"""What was really wrong with a job. Only tests and benchmarks read it."""

from dataclasses import dataclass

import numpy as np

from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.ledger import Cost, FaultEpisode, TimeLedger, TrueGoodput, finding_kind
from stream_svc.simulator.load import unevenness
from stream_svc.simulator.network import Route
from stream_svc.simulator.program import Program
from stream_svc.simulator.spec import Fault, Job
from stream_svc.simulator.steps import Step

CAUSES = {
    **dict.fromkeys(("device", "throttle"), "device"),
    **dict.fromkeys(("host", "loader"), "host"),
    **dict.fromkeys(("other_op", "other_size", "extra_call"), "mismatch"),
    "link": "network",
    "exception": "exception",
    "kill": "killed",
    "exit": "exited",
    "deadlock": "deadlock",
}


@dataclass(frozen=True)
class TrueCulprit:
    rank: int
    node: str
    device: int
    cause: str
    onset: int
    end: int | None
    # Own time in the faulty steps over the median of its healthy like peers, less 1; None without any.
    excess: float | None


@dataclass(frozen=True)
class Harm:
    """What one fault did, in the report's words."""

    kind: str | None  # of the finding that it deserves
    cause: str | None
    ranks: list[int]  # to blame
    cost: Cost | None  # None for a fault that ends the attempt
    episodes: list[FaultEpisode]


@dataclass(frozen=True)
class Truth:
    job: Job
    world_size: int
    steps_played: int
    step_seconds: float | None  # the mean
    slow_ranks: list[TrueCulprit]
    stalled_ranks: list[int]
    slow_stages: list[int]
    slow_groups: list[str]
    uneven_load: bool
    crashed_ranks: list[int]
    faults: list[Harm]  # in the order of the job's; those that never struck are left out
    load_costs: dict[str, Cost]  # by the `detail` of the uneven load
    goodput: TrueGoodput
    schema: int = 1


class TruthKeeper:
    """Measures the steps as they pass, in bounded memory."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._ledger = TimeLedger(cluster)
        self._own_ns = np.zeros((len(cluster.job.faults), cluster.job.world_size))  # in each fault's steps
        self._struck: set[int] = set()
        self._steps = 0

    def observe(self, step: Step) -> None:
        self._steps += 1
        self._struck.update(step.factors)
        self._ledger.book(step)
        if not step.stalled:
            self._own_ns[list(step.factors)] += step.own_ns

    def truth(self) -> Truth:
        cluster, job, ledger = self._cluster, self._cluster.job, self._ledger
        struck = {index: job.faults[index] for index in sorted(self._struck)}
        harms = [self._harm(index, fault) for index, fault in struck.items()]
        slow = [
            i for i, fault in struck.items() if finding_kind(fault) == "slow_rank" and self._own_ns[i].any()
        ]

        def blamed(kind: str) -> list[int]:
            return sorted({rank for harm in harms if harm.kind == kind for rank in harm.ranks})

        return Truth(
            job=job,
            world_size=job.world_size,
            steps_played=self._steps,
            step_seconds=ledger.step_seconds,
            slow_ranks=[culprit for index in slow for culprit in self._culprits(index, slow)],
            stalled_ranks=blamed("stall"),
            slow_stages=sorted({fault.stage for fault in struck.values() if fault.stage is not None}),
            slow_groups=_slow_groups(cluster, [fault for fault in struck.values() if fault.kind == "link"]),
            uneven_load=bool(unevenness(job)),
            crashed_ranks=blamed("crash"),
            faults=harms,
            load_costs={name: ledger.cost(name) for name in unevenness(job)},
            goodput=ledger.goodput(),
        )

    def _harm(self, index: int, fault: Fault) -> Harm:
        kind = finding_kind(fault)
        ranks = self._cluster.target_ranks(fault) if kind in ("slow_rank", "stall", "crash") else []
        if fault.kind == "deadlock":
            ranks = sorted({*ranks, *(self._cluster.neighbour(rank, -1) for rank in ranks)})
        cost = None if fault.ends_attempt else self._ledger.cost(index)
        return Harm(kind, CAUSES.get(fault.kind), ranks, cost, self._ledger.episodes(index))

    def _culprits(self, index: int, slow: list[int]) -> list[TrueCulprit]:
        cluster, faults, own_ns = self._cluster, self._cluster.job.faults, self._own_ns[index]
        healthy = ~np.any([cluster.targets(faults[other]) for other in slow], axis=0)
        fault, culprits = faults[index], []
        for rank in cluster.target_ranks(fault):
            peers = own_ns[healthy & (cluster.stage == cluster.stage[rank])]
            excess = float(own_ns[rank] / np.median(peers) - 1) if len(peers) else None
            node, device = cluster.node_name(rank), int(cluster.device[rank])
            culprits.append(
                TrueCulprit(rank, node, device, CAUSES[fault.kind], fault.onset, fault.end, excess)
            )
        return culprits


def _slow_groups(cluster: Cluster, links: list[Fault]) -> list[str]:
    names: set[str] = set()
    for fault in links:
        for stage in range(cluster.job.pp):
            for channel in Program(cluster.job, stage).rows:
                route = Route(cluster, stage, channel)
                names.update(map(cluster.groups[route.role].name, route.members[route.slowed_by(fault), 0]))
    return sorted(names)
