"""Where a job's ranks sit, which groups they form, and what their nodes' clocks say."""

from dataclasses import dataclass
from itertools import chain, repeat

import numpy as np
from numpy.typing import NDArray

from stream_svc.model.errors import InputError
from stream_svc.simulator.spec import Fault, Job, Role, require_range

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

DEFAULT_EPOCH_NS = 1_790_000_000 * 10**9  # fixed, so that a seed gives the same bytes every time


@dataclass(frozen=True)
class RoleGroups:
    """All communicators of one role."""

    label: str  # the role as a framework would state it
    members: Ints  # [group, place] -> rank
    index: Ints  # rank -> group
    first_number: int

    @property
    def size(self) -> int:
        return int(self.members.shape[1])

    def name(self, rank: int) -> str:
        return f"group_name_{self.first_number + self.index[rank]}"

    def ranks(self, rank: int) -> Ints:
        ranks: Ints = self.members[self.index[rank]]
        return ranks


class Cluster:
    def __init__(self, job: Job, epoch_ns: int = DEFAULT_EPOCH_NS) -> None:
        self.job = job
        self.epoch_ns = epoch_ns
        self.node, self.device = _place(job)
        self.node_count = int(self.node[-1]) + 1

        grid = _rank_grid(job)
        self.stage_ranks = grid.reshape(job.pp, -1)  # [stage, column]; a column is one pipeline
        self.stage, self.column = np.divmod(np.argsort(grid, axis=None), self.stage_ranks.shape[1])
        self.replica = self.column // (job.cp * job.tp)
        self.groups = _groups(job, grid)

        random = self.random("clocks")
        self._skew_ns = random.uniform(-1e9, 1e9, self.node_count) * job.noise.clock_skew_s
        self._drift = random.uniform(-1e-6, 1e-6, self.node_count) * job.noise.clock_drift_ppm
        for fault in job.faults:
            self._check(fault)

    def random(self, purpose: str, number: int = 0) -> np.random.Generator:
        """A stream of its own for each purpose, so that adding a fault leaves the noise as it was."""
        return np.random.default_rng([self.job.seed, number, *purpose.encode()])

    def node_name(self, rank: int) -> str:
        return f"node{self.node[rank]}"

    def clock_origin_ns(self, rank: int) -> int:
        """What the rank's node takes the Unix time to be when the job starts, in whole microseconds."""
        return (self.epoch_ns + int(self._skew_ns[self.node[rank]])) // 1000 * 1000

    def drifted(self, rank: int, times: Floats) -> Ints:
        """True times since the job's start as the rank's device counts them; 0 for those that never come."""
        finite = np.where(np.isfinite(times), times, 0)
        return (finite * (1 + float(self._drift[self.node[rank]]))).astype(np.int64)

    def targets(self, fault: Fault) -> Flags:
        """For each rank, whether the fault is aimed at it."""
        if fault.stage is not None:
            return np.equal(self.stage, fault.stage)
        if fault.node is not None:
            return np.equal(self.node, fault.node)
        if fault.rank is not None:
            return np.equal(np.arange(self.job.world_size), fault.rank)
        return np.ones(self.job.world_size, bool)

    def target_ranks(self, fault: Fault) -> list[int]:
        return [int(rank) for rank in np.flatnonzero(self.targets(fault))]

    def neighbour(self, rank: int, stages: int) -> int:
        """The rank of the same pipeline, that many stages on."""
        return int(self.stage_ranks[self.stage[rank] + stages, self.column[rank]])

    def factors(self, step: int) -> dict[int, float]:
        """The faults that strike in this step, by their index, each with its factor there."""
        factors = {}
        for index, fault in enumerate(self.job.faults):
            age = step - fault.onset
            if fault.kind == "algorithm" or not fault.spans(step) or age % fault.every >= fault.lasts:
                continue
            if fault.chance == 1 or self.random(f"fault {index}", step).random() < fault.chance:
                factors[index] = min(fault.factor, 1 + (fault.factor - 1) * (age + 1) / fault.ramp)
        return factors

    def _check(self, fault: Fault) -> None:
        counts = {"rank": self.job.world_size, "node": self.node_count, "stage": self.job.pp}
        for name, count in counts.items():
            if getattr(fault, name) is not None:
                require_range(f"the {fault.kind} fault's {name}", getattr(fault, name), 0, count - 1)
        if fault.role is not None and fault.role not in self.groups:
            raise InputError(f"the {fault.kind} fault names role {fault.role}, but the job has no such group")
        if fault.kind == "deadlock" and not self.stage[self.targets(fault)].all():
            raise InputError("a deadlock needs a rank of a later pipeline stage than the first")
        if fault.kind in ("other_op", "other_size") and (fault.role == "pp" or self.job.world_size == 1):
            raise InputError(f"an {fault.kind} fault needs a collective of several ranks")
        if self.job.steps is not None:
            require_range(f"the {fault.kind} fault's onset", fault.onset, 0, self.job.steps - 1)


def _place(job: Job) -> tuple[Ints, Ints]:
    nodes: list[int] = []
    devices: list[int] = []
    for node, cards in enumerate(chain(job.cards, repeat(job.cards[-1]))):
        nodes += [node] * cards
        devices += range(cards)
        if len(nodes) >= job.world_size:
            break
    return np.array(nodes[: job.world_size]), np.array(devices[: job.world_size])


def _rank_grid(job: Job) -> Ints:
    """Ranks by [pp, dp / ep, ep, cp, tp]."""
    ranks = np.arange(job.world_size)
    if job.order == "tp-cp-ep-dp-pp":
        return ranks.reshape(job.pp, -1, job.ep, job.cp, job.tp)
    return ranks.reshape(-1, job.ep, job.pp, job.cp, job.tp).transpose(2, 0, 1, 3, 4)


def _groups(job: Job, grid: Ints) -> dict[Role, RoleGroups]:
    varying: dict[Role, tuple[int, ...]] = {
        "world": (0, 1, 2, 3, 4),
        "dp": (1, 2, 3),  # gradients are also summed over the context-parallel ranks
        "cp": (3,),
        "tp": (4,),
        "pp": (0,),
        "ep": (2,),
    }
    groups: dict[Role, RoleGroups] = {}
    number = 0
    for role, axes in varying.items():
        size = int(np.prod([grid.shape[axis] for axis in axes]))
        if size == 1 and role != "world":
            continue
        members = np.sort(np.moveaxis(grid, axes, range(-len(axes), 0)).reshape(-1, size))
        label = "dp_cp" if role == "dp" and job.cp > 1 else role
        groups[role] = RoleGroups(label, members, np.argsort(members, axis=None) // size, number)
        number += len(members)
    return groups
