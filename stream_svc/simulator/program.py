"""The operations that each rank of a pipeline stage runs in one step, in launch order."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from stream_svc.simulator.cluster import Ints
from stream_svc.simulator.spec import Job, Role

# What an operation's time grows with: the square of a sequence's length, the rank's own tokens, those routed
# to its experts, or nothing. An all-to-all either takes tokens to the experts or brings them back.
Growth = Literal["attention", "tokens", "routed", "dispatch", "combine", "fixed"]


class Operator(NamedTuple):
    name: str
    share: float  # of its block's time
    growth: Growth
    clock_bound: float  # the part of its time that follows the core clock; the rest waits for memory


MATMUL, FUSED, VECTOR = 1.0, 0.9, 0.25  # how clock-bound each sort is

# A block's kernels, taken in turn.
ATTENTION = (
    Operator("FlashAttentionScore", 4.0, "attention", FUSED),
    Operator("MatMulV2", 5.0, "tokens", MATMUL),
    Operator("RmsNorm", 1.0, "tokens", VECTOR),
    Operator("RotaryMul", 0.5, "tokens", VECTOR),
)
FEED_FORWARD = (
    Operator("MatMulV3", 8.0, "tokens", MATMUL),
    Operator("SwiGlu", 1.5, "tokens", VECTOR),
    Operator("Add", 0.5, "tokens", VECTOR),
    Operator("Cast", 0.5, "tokens", VECTOR),
)
EXPERTS = (
    Operator("GroupedMatmul", 8.0, "routed", MATMUL),
    Operator("SwiGlu", 1.5, "routed", VECTOR),
    Operator("MoeTokenUnpermute", 0.5, "routed", VECTOR),
    Operator("Cast", 0.5, "routed", VECTOR),
)
COMPUTE_STREAM = 2
OPTIMIZER_SHARE = 0.04
BACKWARD_COST = 2.0  # relative to the forward pass

Channel = tuple[Role, str, int]


@dataclass(frozen=True)
class Instruction:
    name: str  # a kernel's name, or a collective's op in snake case
    role: Role | None = None  # None for a kernel
    kernel_ns: float = 0.0
    bytes: int = 0  # the full buffer
    peer: int = 0  # of a send or receive: the next stage (1) or the previous one (-1)
    background: bool = False  # runs beside the kernels that follow it
    joins: bool = False  # first waits for the background operations
    batched: bool = False  # posted together with the operation before it
    # These change its cost, but not its records.
    growth: Growth = field(default="fixed", compare=False)
    clock_bound: float = field(default=VECTOR, compare=False)
    microbatch: int = field(default=0, compare=False)

    @property
    def channel(self) -> Channel | None:
        """What its sequence number counts."""
        if self.role is None:
            return None
        return (self.role, self.name if self.peer else "", self.peer)


BARRIER = Instruction("all_reduce", "world", bytes=32)


class Agenda(NamedTuple):
    """What one step holds, and what follows it before the next."""

    microbatches: int
    evaluation_batches: int = 0
    checkpoint: bool = False
    barrier: bool = False  # one more, in no phase


class Program:
    """A stage's step, and the phases after it. A checkpoint is written in the gap before its barrier."""

    def __init__(self, job: Job, stage: int, agenda: Agenda | None = None) -> None:
        agenda = agenda or Agenda(job.microbatches)
        self.ops = list(_pipeline(job, stage, agenda.microbatches))
        self.first_update = len(self.ops)
        self.ops += _update(job)
        self.step_length = len(self.ops)
        self.phases: dict[str, range] = {}  # their rows
        if agenda.evaluation_batches:
            self._add_phase("evaluation", list(_evaluation(job, stage, agenda.evaluation_batches)))
        if agenda.checkpoint:
            self._add_phase("checkpoint", [BARRIER])
        if agenda.barrier:
            self.ops.append(BARRIER)
        self.kernel_ns = np.array([op.kernel_ns for op in self.ops])
        self.is_kernel = np.array([op.role is None for op in self.ops])
        self.is_batched = np.array([op.batched for op in self.ops])
        self.bytes = np.array([op.bytes for op in self.ops])
        self.growth = np.array([op.growth for op in self.ops])
        self.clock_bound = np.array([op.clock_bound for op in self.ops])
        self.microbatch = np.array([op.microbatch for op in self.ops])
        self.first_kernel = int(self.is_kernel.argmax())

        rows: dict[Channel, list[int]] = {}
        for row, op in enumerate(self.ops):
            if op.channel is not None:
                rows.setdefault(op.channel, []).append(row)
        self.rows: dict[Channel, Ints] = {channel: np.array(found) for channel, found in rows.items()}
        for (_, _, peer), found in self.rows.items():
            if peer:
                self.microbatch[found] = np.arange(len(found))  # activations travel in order

    def _add_phase(self, name: str, ops: list[Instruction]) -> None:
        self.phases[name] = range(len(self.ops), len(self.ops) + len(ops))
        self.ops += ops

    def number(self, counts: Counter[Channel]) -> Ints:
        """Each operation's sequence number, going on from `counts`, which is advanced."""
        seq = np.zeros(len(self.ops), np.int64)
        for channel, rows in self.rows.items():
            seq[rows] = counts[channel] + np.arange(len(rows))
            counts[channel] += len(rows)
        return seq


def _exchange(job: Job, stage: int, peer: int, *names: str) -> list[Instruction]:
    if not 0 <= stage + peer < job.pp:
        return []
    size = _whole(job.activation_bytes, 1)
    return [
        Instruction(name, "pp", bytes=size, peer=peer, batched=bool(i), growth="tokens")
        for i, name in enumerate(names)
    ]


def _pipeline(job: Job, stage: int, microbatches: int) -> Iterator[Instruction]:
    """One forward, one backward (1F1B), with the steady state's sends and receives batched in pairs."""
    exchange = partial(_exchange, job, stage)
    forwards = [_pass(job, stage, i, backward=False) for i in range(microbatches)]
    backwards = [_pass(job, stage, i, backward=True) for i in range(microbatches)]
    backwards[-1] = _with_gradients(job, backwards[-1])
    warm_up = min(job.pp - stage - 1, microbatches)
    steady = microbatches - warm_up
    for i in range(warm_up):
        yield from exchange(-1, "receive") + forwards[i] + exchange(1, "send")
    if steady:
        yield from exchange(-1, "receive")
    for i in range(steady):
        yield from forwards[warm_up + i] + exchange(1, "send", "receive") + backwards[i]
        yield from exchange(-1, "send", "receive") if i + 1 < steady else exchange(-1, "send")
    for i in range(steady, microbatches):
        yield from exchange(1, "receive") + backwards[i] + exchange(-1, "send")


def _evaluation(job: Job, stage: int, batches: int) -> Iterator[Instruction]:
    """Forward passes only, and then the metrics are summed."""
    for i in range(batches):
        yield from _exchange(job, stage, -1, "receive")
        yield from _pass(job, stage, i, backward=False)
        yield from _exchange(job, stage, 1, "send")
    yield Instruction("all_reduce", "world", bytes=8)


def _pass(job: Job, stage: int, microbatch: int, *, backward: bool) -> list[Instruction]:
    """One microbatch through the stage's layers."""
    pass_ns = job.compute_ms * 1e6 * (1 - OPTIMIZER_SHARE) / job.microbatches / (1 + BACKWARD_COST)
    pass_ns *= BACKWARD_COST if backward else 1
    suffix = "Grad" if backward else ""

    def collective(name: str, role: Role, size: int, growth: Growth = "tokens") -> list[Instruction]:
        size_bytes = _whole(job.activation_bytes, size)
        return (
            [Instruction(name, role, bytes=size_bytes, growth=growth, microbatch=microbatch)]
            if size > 1
            else []
        )

    def kernel(operator: Operator, unit_ns: float) -> Instruction:
        name, share, growth, bound = operator
        return Instruction(
            name + suffix, kernel_ns=share * unit_ns, growth=growth, clock_bound=bound, microbatch=microbatch
        )

    def block(operators: tuple[Operator, ...], role: Role, size: int) -> list[Instruction]:
        chosen = [operators[i % len(operators)] for i in range(job.kernels)]
        unit_ns = pass_ns / (2 * job.layers) / sum(each.share for each in chosen)
        ops = [kernel(each, unit_ns) for each in chosen]
        if role == "ep":
            all_to_all = partial(collective, "all_to_all", role, size)
            ops = all_to_all("dispatch") + ops + all_to_all("combine")
        elif backward:
            ops = ops + collective("reduce_scatter", role, size)
        else:
            ops = collective("all_gather", role, size) + ops
        if job.sharded:
            return collective("all_gather", "tp", job.tp) + ops + collective("reduce_scatter", "tp", job.tp)
        return ops + collective("all_reduce", "tp", job.tp)

    attention = block(ATTENTION, "cp", job.cp)
    feed_forward = block(EXPERTS if job.load.hot_expert else FEED_FORWARD, "ep", job.ep)
    head = []
    if stage == job.pp - 1 and stage > 0 and job.noise.last_stage:
        head = [kernel(Operator("CrossEntropyLoss", job.noise.last_stage, "tokens", VECTOR), pass_ns)]
    if backward:
        return head + (feed_forward + attention) * job.layers
    return (attention + feed_forward) * job.layers + head


def _buckets(job: Job, name: str) -> list[Instruction]:
    size = job.dp * job.cp
    bucket = Instruction(name, "dp", bytes=_whole(job.gradient_bytes // job.buckets, size))
    return [bucket] * job.buckets if size > 1 else []


def _gradient_buckets(job: Job) -> list[Instruction]:
    return _buckets(job, "reduce_scatter" if job.sharded else "all_reduce")


def _with_gradients(job: Job, backward: list[Instruction]) -> list[Instruction]:
    """The last backward pass; with overlap, each bucket leaves as soon as its share of it is done."""
    ops = list(backward)
    if job.overlap:
        for i, bucket in reversed(list(enumerate(_gradient_buckets(job), 1))):
            ops.insert(len(backward) * i // job.buckets, replace(bucket, background=True))
    return ops


def _update(job: Job) -> Iterator[Instruction]:
    if not job.overlap:
        yield from _gradient_buckets(job)
    yield Instruction("ApplyAdamW", kernel_ns=job.compute_ms * 1e6 * OPTIMIZER_SHARE, joins=True)
    if job.sharded:
        yield from _buckets(job, "all_gather")
    yield Instruction("all_reduce", "world", bytes=4)  # the loss


def _whole(size: int, members: int) -> int:
    """The size rounded up, so that each member's share is a whole number of elements."""
    unit = 4 * members
    return max(1, -(-size // unit)) * unit
