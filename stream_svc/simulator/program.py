"""The operations that each rank of a pipeline stage runs in one step, in launch order."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from stream_svc.simulator.cluster import Ints
from stream_svc.simulator.spec import Job, Role

# A block's kernels, taken in turn, with their shares of its time.
ATTENTION = (("FlashAttentionScore", 4.0), ("MatMulV2", 5.0), ("RmsNorm", 1.0), ("RotaryMul", 0.5))
FEED_FORWARD = (("MatMulV3", 8.0), ("SwiGlu", 1.5), ("Add", 0.5), ("Cast", 0.5))
COMPUTE_STREAM = 2
OPTIMIZER_SHARE = 0.04
BACKWARD_COST = 2.0  # relative to the forward pass

Channel = tuple[Role, str, int]


@dataclass(frozen=True)
class Op:
    name: str  # a kernel's name, or a collective's op in snake case
    role: Role | None = None  # None for a kernel
    kernel_ns: float = 0.0
    bytes: int = 0  # the full buffer
    peer: int = 0  # of a send or receive: the next stage (1) or the previous one (-1)
    background: bool = False  # runs beside the kernels that follow it
    joins: bool = False  # first waits for the background operations
    batched: bool = False  # posted together with the operation before it

    @property
    def channel(self) -> Channel | None:
        """What its sequence number counts."""
        if self.role is None:
            return None
        return (self.role, self.name if self.peer else "", self.peer)


class Program:
    """A stage's step. With `checkpoint`, a barrier follows it, before which the checkpoint is written."""

    def __init__(self, job: Job, stage: int, checkpoint: bool = False) -> None:
        self.ops = [*_pipeline(job, stage), *_update(job)]
        self.step_length = len(self.ops)
        if checkpoint:
            self.ops.append(Op("all_reduce", "world", bytes=32))
        self.kernel_ns = np.array([op.kernel_ns for op in self.ops])
        self.is_kernel = np.array([op.role is None for op in self.ops])
        self.bytes = np.array([op.bytes for op in self.ops])
        self.first_kernel = int(self.is_kernel.argmax())

        rows: dict[Channel, list[int]] = {}
        for row, op in enumerate(self.ops):
            if op.channel is not None:
                rows.setdefault(op.channel, []).append(row)
        self.rows: dict[Channel, Ints] = {channel: np.array(found) for channel, found in rows.items()}

    def number(self, counts: Counter[Channel]) -> Ints:
        """Each operation's sequence number, going on from `counts`, which is advanced."""
        seq = np.zeros(len(self.ops), np.int64)
        for channel, rows in self.rows.items():
            seq[rows] = counts[channel] + np.arange(len(rows))
            counts[channel] += len(rows)
        return seq


def _pipeline(job: Job, stage: int) -> Iterator[Op]:
    """One forward, one backward (1F1B), with the steady state's sends and receives batched in pairs."""

    def exchange(peer: int, *names: str) -> list[Op]:
        if not 0 <= stage + peer < job.pp:
            return []
        size = _whole(job.activation_bytes, 1)
        return [Op(name, "pp", bytes=size, peer=peer, batched=bool(i)) for i, name in enumerate(names)]

    forward, backward = _pass(job, stage, backward=False), _pass(job, stage, backward=True)
    backwards = [backward] * (job.microbatches - 1) + [_with_gradients(job, backward)]
    warm_up = min(job.pp - stage - 1, job.microbatches)
    steady = job.microbatches - warm_up
    for _ in range(warm_up):
        yield from exchange(-1, "receive") + forward + exchange(1, "send")
    if steady:
        yield from exchange(-1, "receive")
    for i in range(steady):
        yield from forward + exchange(1, "send", "receive") + backwards[i]
        yield from exchange(-1, "send", "receive") if i + 1 < steady else exchange(-1, "send")
    for i in range(steady, job.microbatches):
        yield from exchange(1, "receive") + backwards[i] + exchange(-1, "send")


def _pass(job: Job, stage: int, *, backward: bool) -> list[Op]:
    """One microbatch through the stage's layers."""
    pass_ns = job.compute_ms * 1e6 * (1 - OPTIMIZER_SHARE) / job.microbatches / (1 + BACKWARD_COST)
    pass_ns *= BACKWARD_COST if backward else 1
    suffix = "Grad" if backward else ""

    def collective(name: str, role: Role, size: int) -> list[Op]:
        return [Op(name, role, bytes=_whole(job.activation_bytes, size))] if size > 1 else []

    def block(kinds: tuple[tuple[str, float], ...], role: Role, size: int) -> list[Op]:
        chosen = [kinds[i % len(kinds)] for i in range(job.kernels)]
        unit_ns = pass_ns / (2 * job.layers) / sum(share for _, share in chosen)
        ops = [Op(name + suffix, kernel_ns=share * unit_ns) for name, share in chosen]
        if role == "ep":
            ops = collective("all_to_all", role, size) + ops + collective("all_to_all", role, size)
        elif backward:
            ops = ops + collective("reduce_scatter", role, size)
        else:
            ops = collective("all_gather", role, size) + ops
        if job.sharded:
            return collective("all_gather", "tp", job.tp) + ops + collective("reduce_scatter", "tp", job.tp)
        return ops + collective("all_reduce", "tp", job.tp)

    attention, feed_forward = block(ATTENTION, "cp", job.cp), block(FEED_FORWARD, "ep", job.ep)
    head = []
    if stage == job.pp - 1 and stage > 0 and job.noise.last_stage:
        head = [Op("CrossEntropyLoss" + suffix, kernel_ns=pass_ns * job.noise.last_stage)]
    if backward:
        return head + (feed_forward + attention) * job.layers
    return (attention + feed_forward) * job.layers + head


def _buckets(job: Job, name: str) -> list[Op]:
    size = job.dp * job.cp
    bucket = Op(name, "dp", bytes=_whole(job.gradient_bytes // job.buckets, size))
    return [bucket] * job.buckets if size > 1 else []


def _gradient_buckets(job: Job) -> list[Op]:
    return _buckets(job, "reduce_scatter" if job.sharded else "all_reduce")


def _with_gradients(job: Job, backward: list[Op]) -> list[Op]:
    """The last backward pass; with overlap, each bucket leaves as soon as its share of it is done."""
    ops = list(backward)
    if job.overlap:
        for i, bucket in reversed(list(enumerate(_gradient_buckets(job), 1))):
            ops.insert(len(backward) * i // job.buckets, replace(bucket, background=True))
    return ops


def _update(job: Job) -> Iterator[Op]:
    if not job.overlap:
        yield from _gradient_buckets(job)
    yield Op("ApplyAdamW", kernel_ns=job.compute_ms * 1e6 * OPTIMIZER_SHARE, joins=True)
    if job.sharded:
        yield from _buckets(job, "all_gather")
    yield Op("all_reduce", "world", bytes=4)  # the loss


def _whole(size: int, members: int) -> int:
    """The size rounded up, so that each member's share is a whole number of elements."""
    unit = 4 * members
    return max(1, -(-size // unit)) * unit
