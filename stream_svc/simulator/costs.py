"""What each operation of a step costs each rank, before any waiting.

The noise is drawn first, and load and faults are laid over it, so a step can be priced again without one.
"""

from dataclasses import dataclass

import numpy as np

from stream_svc.simulator.cluster import Cluster, Floats
from stream_svc.simulator.load import Demand
from stream_svc.simulator.network import Route, bus_bytes
from stream_svc.simulator.program import Channel, Program
from stream_svc.simulator.spec import Fault

LAUNCH_GAP_NS = (2e3, 10e3)  # between two operations, when the host keeps ahead
STEP_GAP_NS = 300e3  # Python between two steps
LOADER_GAP_NS = 200e3
END_JITTER_NS = 30e3  # members see a collective end this far apart

Strike = tuple[Fault, float]  # a fault, and its factor in this step


@dataclass(frozen=True)
class Luck:
    """One step's noise, by [operation, column]."""

    gap: Floats
    pause: Floats  # for garbage collection
    kernel: Floats
    transfer: dict[Channel, Floats]  # by [call, communicator]
    jitter: dict[Channel, Floats]


@dataclass(frozen=True)
class Costs:
    """Nanoseconds by [operation, column]."""

    gap: Floats  # idle before it, for want of a launch; infinite where the rank stops for good
    work: Floats  # a kernel's run, or a transfer
    loader: Floats  # by [column]: the part of the gaps that is spent waiting for data


class StageCosts:
    def __init__(self, cluster: Cluster, stage: int) -> None:
        self._cluster, self._job = cluster, cluster.job
        self._ranks = cluster.stage_ranks[stage]
        self.routes = {channel: Route(cluster, stage, channel) for channel in Program(self._job, stage).rows}
        spread = cluster.random("cards", stage).standard_normal(len(self._ranks)).clip(-2, 2)
        self._card_speed = np.exp(self._job.noise.card * spread)
        self._random = cluster.random("costs", stage)

    def draw(self, program: Program) -> Luck:
        shape = (len(program.ops), len(self._ranks))
        luck = Luck(*self._gaps(program, shape), self._noise(shape), {}, {})
        for channel, rows in program.rows.items():
            route = self.routes[channel]
            calls = (len(rows), len(route.members))
            spans_stages = route.role in ("pp", "world")  # whose draws would not agree
            luck.transfer[channel] = np.ones(calls) if spans_stages else self._noise(calls)
            luck.jitter[channel] = self._random.uniform(0, END_JITTER_NS, (len(rows), shape[1]))
        return luck

    def price(
        self, program: Program, luck: Luck, demand: Demand, strikes: list[Strike], *, pauses: bool
    ) -> Costs:
        work = program.kernel_ns[:, None] * (self._card_speed * demand.size) * luck.kernel
        if demand.work is not None:
            work *= demand.work
        costs = Costs(luck.gap + luck.pause * pauses, work, np.full(len(self._ranks), LOADER_GAP_NS))
        for fault, factor in strikes:
            self._apply(fault, factor, program, costs)
        links = [(fault, factor) for fault, factor in strikes if fault.kind == "link"]
        for channel, rows in program.rows.items():
            transfer = self._transfers(program, channel, demand) * luck.transfer[channel]
            route = self.routes[channel]
            for fault, factor in links:
                transfer[:, route.slowed_by(fault)] *= factor
            work[rows] = transfer[:, route.of_column] + luck.jitter[channel]
        return costs

    def _noise(self, shape: tuple[int, int]) -> Floats:
        return np.exp(self._job.noise.kernel * self._random.standard_normal(shape))

    def _gaps(self, program: Program, shape: tuple[int, int]) -> tuple[Floats, Floats]:
        job, random, columns = self._job, self._random, shape[1]
        gap, pause = random.uniform(*LAUNCH_GAP_NS, shape), np.zeros(shape)
        gap[0] += STEP_GAP_NS
        gap[program.first_kernel] += LOADER_GAP_NS
        paused = np.flatnonzero(random.random(columns) < job.noise.pause_chance)
        rows = random.choice(np.flatnonzero(program.is_kernel), len(paused))
        pause[rows, paused] = job.compute_ms * 1e6 * job.noise.pause * random.uniform(0.5, 1.5, len(paused))
        for row in program.phases.get("checkpoint", ()):
            # The first replica writes the checkpoint; the others soon reach the barrier.
            share = np.where(self._cluster.replica[self._ranks] == 0, 1.0, 0.05)
            gap[row] += job.checkpoint_s * 1e9 * share * random.uniform(0.8, 1.0, columns)
        gap[program.is_batched] = 0
        return gap, pause

    def _apply(self, fault: Fault, factor: float, program: Program, costs: Costs) -> None:
        hit = self._cluster.targets(fault)[self._ranks]
        if fault.kind in ("device", "stage"):
            costs.work[:, hit] *= factor
        elif fault.kind == "throttle":
            costs.work[:, hit] *= 1 + (factor - 1) * program.clock_bound[:, None]
        elif fault.kind == "host":
            costs.gap[:, hit] += (factor - 1) * program.kernel_ns[:, None]
        elif fault.kind == "loader":
            delay = (factor - 1) * program.kernel_ns[: program.step_length].sum()
            costs.gap[program.first_kernel, hit] += delay
            costs.loader[hit] += delay
        elif fault.phase == "startup":
            costs.gap[0] = np.inf  # nobody gets past the rendezvous
        elif fault.kind not in ("link", "preempt", "requeue") and hit.any():
            costs.gap[stop_row(program, fault), hit] += (
                np.inf if fault.seconds is None else fault.seconds * 1e9
            )

    def _transfers(self, program: Program, channel: Channel, demand: Demand) -> Floats:
        route, rows = self.routes[channel], program.rows[channel]
        volume = np.array([bus_bytes(program.ops[row], route.size) for row in rows])[:, None]
        if demand.sent is not None and demand.received is not None:
            moved = np.maximum(demand.sent[rows], demand.received[rows])
            volume = volume * moved[:, route.columns].max(axis=2)  # the busiest member sets the pace
        transfer: Floats = route.latency_ns + volume / route.rate
        return transfer


def stop_row(program: Program, fault: Fault) -> int:
    """The operation that a rank which stops never launches: as a rule, the middle one of those that fit."""
    if fault.kind == "exit":
        return 0
    if fault.kind == "lone_work":
        return len(program.ops) - 1
    if fault.phase == "checkpoint":
        return program.phases["checkpoint"][0]
    if fault.kind == "deadlock":
        return int(program.rows["pp", "receive", -1][0])
    rows = [
        row
        for row, op in enumerate(program.ops[: program.step_length])
        if op.role is not None and not op.batched and fault.role in (None, op.role)
        if not (op.peer and fault.kind in ("other_op", "other_size"))
    ]
    return rows[(len(rows) - 1) // 2]
