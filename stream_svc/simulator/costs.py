"""Draws what each operation of a step costs each rank, noise and faults included, before any waiting."""

from dataclasses import dataclass

import numpy as np

from stream_svc.simulator.cluster import Cluster, Floats
from stream_svc.simulator.network import Route, bus_bytes
from stream_svc.simulator.program import Channel, Program
from stream_svc.simulator.spec import Fault

LAUNCH_GAP_NS = (2e3, 10e3)  # between two operations, when the host keeps ahead
STEP_GAP_NS = 300e3  # Python between two steps
LOADER_GAP_NS = 200e3
END_JITTER_NS = 30e3  # members see a collective end this far apart


@dataclass(frozen=True)
class Costs:
    """Nanoseconds by [operation, column]."""

    gap: Floats  # idle before it, for want of a launch; infinite where the rank stops for good
    work: Floats  # a kernel's run, or a transfer


class StageCosts:
    def __init__(self, cluster: Cluster, stage: int, program: Program) -> None:
        self._cluster, self._job, self._stage = cluster, cluster.job, stage
        self._ranks = cluster.stage_ranks[stage]
        self.routes = {channel: Route(cluster, stage, channel) for channel in program.rows}
        spread = cluster.random("cards", stage).standard_normal(len(self._ranks)).clip(-2, 2)
        self._card_speed = np.exp(self._job.noise.card * spread)
        self._random = cluster.random("costs", stage)

    def draw(self, program: Program, step: int, load: Floats) -> Costs:
        """`load` is the size of each replica's batch in this step."""
        shape = (len(program.ops), len(self._ranks))
        speed = self._card_speed * load[self._cluster.replica[self._ranks]]
        costs = Costs(self._gaps(program, shape), program.kernel_ns[:, None] * speed * self._noise(shape))
        faults = [fault for fault in self._job.faults if fault.active(step)]
        for fault in faults:
            self._apply(fault, program, costs)
        links = [fault for fault in faults if fault.kind == "link"]
        for channel, rows in program.rows.items():
            costs.work[rows] = self._transfers(program, channel, links)
        return costs

    def _noise(self, shape: tuple[int, int]) -> Floats:
        return np.exp(self._job.noise.kernel * self._random.standard_normal(shape))

    def _gaps(self, program: Program, shape: tuple[int, int]) -> Floats:
        job, random, columns = self._job, self._random, shape[1]
        gap = random.uniform(*LAUNCH_GAP_NS, shape)
        gap[0] += STEP_GAP_NS
        gap[program.first_kernel] += LOADER_GAP_NS
        paused = np.flatnonzero(random.random(columns) < job.noise.pause_chance)
        rows = random.choice(np.flatnonzero(program.is_kernel), len(paused))
        gap[rows, paused] += job.compute_ms * 1e6 * job.noise.pause * random.uniform(0.5, 1.5, len(paused))
        if len(program.ops) > program.step_length:
            # The first replica writes the checkpoint; the others soon reach the barrier.
            share = np.where(self._cluster.replica[self._ranks] == 0, 1.0, 0.05)
            gap[-1] += job.checkpoint_s * 1e9 * share * random.uniform(0.8, 1.0, columns)
        gap[[op.batched for op in program.ops]] = 0
        return gap

    def _apply(self, fault: Fault, program: Program, costs: Costs) -> None:
        hit = self._cluster.targets(fault)[self._ranks]
        if fault.kind in ("device", "stage"):
            costs.work[:, hit] *= fault.factor
        elif fault.kind == "host":
            costs.gap[:, hit] += (fault.factor - 1) * program.kernel_ns[:, None]
        elif fault.kind == "loader":
            costs.gap[program.first_kernel, hit] += (fault.factor - 1) * program.kernel_ns.sum()
        elif fault.kind == "stall":
            costs.gap[stall_row(program, fault), hit] += (
                np.inf if fault.seconds is None else fault.seconds * 1e9
            )

    def _transfers(self, program: Program, channel: Channel, links: list[Fault]) -> Floats:
        route, rows = self.routes[channel], program.rows[channel]
        volume = np.array([bus_bytes(program.ops[row], route.size) for row in rows])
        transfer = route.latency_ns + volume[:, None] / route.rate
        if route.role not in ("pp", "world"):  # these span stages, whose draws would not agree
            transfer *= self._noise((len(rows), len(route.members)))
        for fault in links:
            transfer[:, route.slowed_by(fault)] *= fault.factor
        jitter = self._random.uniform(0, END_JITTER_NS, (len(rows), len(self._ranks)))
        seen: Floats = transfer[:, route.of_column] + jitter
        return seen


def stall_row(program: Program, fault: Fault) -> int:
    """The operation that a stalled rank never launches: the middle one of those that fit."""
    rows = [
        row
        for row, op in enumerate(program.ops[: program.step_length])
        if op.role is not None and not op.batched and fault.role in (None, op.role)
    ]
    return rows[(len(rows) - 1) // 2]
