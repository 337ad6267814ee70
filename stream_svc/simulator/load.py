"""How much work the data gives each rank in a step."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from stream_svc.simulator.cluster import Cluster, Floats
from stream_svc.simulator.program import Growth, Program
from stream_svc.simulator.spec import Job

Unevenness = Literal["batches", "experts", "context", "pauses"]

TOKENS_PER_MICROBATCH = 8192
MICROBATCH_SPREAD = 0.5  # between a replica's microbatches, as a share of the spread between replicas
ROUTING_SPREAD = 0.03  # of the tokens that a rank's experts draw, from one microbatch to the next
UNEVEN_BATCHES_FROM = 0.1  # of `Noise.imbalance`
UNEVEN_PAUSES_FROM = 0.02  # of compute time, that a rank pauses on average


def unevenness(job: Job) -> list[Unevenness]:
    """The ways in which the job's load is uneven, beyond a healthy job's noise."""
    present: dict[Unevenness, object] = {
        "batches": job.dp > 1 and (job.load.batches != "even" or job.noise.imbalance >= UNEVEN_BATCHES_FROM),
        "experts": job.load.hot_expert,
        "context": job.load.causal,
        "pauses": job.noise.pause_chance * job.noise.pause >= UNEVEN_PAUSES_FROM,
    }
    return [name for name, value in present.items() if value]


@dataclass(frozen=True)
class Batch:
    """One step's data. All figures are relative to an average batch."""

    size: Floats  # by [replica]: scales every kernel
    length: Floats  # of its sequences, by [microbatch, replica]
    popularity: Floats  # of a replica's experts, by [stage, microbatch, replica]


@dataclass(frozen=True)
class Demand:
    """What a batch asks of one stage, by [operation, column], relative to an average batch."""

    size: Floats  # by [column]
    work: Floats | None = None  # None where all are 1
    sent: Floats | None = None
    received: Floats | None = None


class Dataset:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._job, self._load = cluster, cluster.job, cluster.job.load
        self._sizes, self._lengths, self._routing = map(cluster.random, ("batches", "lengths", "routing"))
        self._log_length = self._lengths.standard_normal(self._job.dp)
        self._favourites = np.array([self._routing.permutation(self._job.ep) for _ in range(self._job.pp)])

    def draw(self, step: int) -> Batch:
        job = self._job
        size = np.exp(job.noise.imbalance * self._sizes.standard_normal(job.dp))
        shape = (job.most_microbatches, job.dp)
        length = np.ones(shape) if self._load.batches == "even" else self._length(shape)
        return Batch(size, length, self._popularity(step, shape) if self._load.hot_expert else np.ones(0))

    def _length(self, shape: tuple[int, int]) -> Floats:
        kept = math.exp(-1 / self._load.linger) if self._load.linger else 0.0
        fresh = self._lengths.standard_normal(shape[1])
        self._log_length = kept * self._log_length + math.sqrt(1 - kept**2) * fresh
        deviations = self._log_length + MICROBATCH_SPREAD * self._lengths.standard_normal(shape)
        length: Floats = np.exp(self._load.length_spread * deviations.clip(-3, 3))
        return length

    def _popularity(self, step: int, shape: tuple[int, int]) -> Floats:
        """Each stage has its own favourite, which fades as the next one rises."""
        job, stages = self._job, np.arange(self._job.pp)
        turn, progress = divmod(step / self._load.drift, 1) if self._load.drift else (0.0, 0.0)
        heat = np.zeros((job.pp, job.ep))
        heat[stages, self._favourites[:, int(turn) % job.ep]] = 1 - progress
        heat[stages, self._favourites[:, int(turn + 1) % job.ep]] = progress
        by_replica = np.tile(1 + self._load.hot_expert * heat, job.dp // job.ep)[:, None, :]
        return by_replica * np.exp(ROUTING_SPREAD * self._routing.standard_normal((job.pp, *shape)))

    def tokens(self, batch: Batch, microbatches: int) -> Floats:
        """By replica: what a training loop would count, padding included."""
        held = batch.length[:microbatches].sum(axis=0) if self._load.batches == "padded" else microbatches
        tokens: Floats = TOKENS_PER_MICROBATCH * batch.size * held
        return tokens

    def demand(self, batch: Batch, stage: int, program: Program, evened: Collection[object]) -> Demand:
        """`evened` names the kinds of unevenness to take out: the same work is then shared equally."""
        job, load, ranks = self._job, self._load, self._cluster.stage_ranks[stage]
        replica = self._cluster.replica[ranks]
        size, attention = batch.size, batch.length ** (2 if load.batches == "padded" else 1)
        tokens = batch.length if load.batches == "padded" else np.ones_like(batch.length)
        if "batches" in evened:
            size, attention, tokens = (np.full_like(each, each.mean()) for each in (size, attention, tokens))
        if load.batches == "even" and not load.hot_expert and not load.causal:
            return Demand(size[replica])

        routed = tokens
        if load.hot_expert:
            popularity = np.ones_like(tokens) if "experts" in evened else batch.popularity[stage]
            routed = popularity * self._group_mean(tokens) / self._group_mean(popularity)
        attention, tokens, routed = attention[:, replica], tokens[:, replica], routed[:, replica]
        if load.causal and "context" not in evened:
            place = self._cluster.column[ranks] // job.tp % job.cp
            attention = attention * (2 * place + 1) / job.cp  # its strip of the triangular mask

        def by_row(tables: dict[Growth, Floats]) -> Floats:
            scale = np.ones((len(program.ops), len(ranks)))
            for growth, table in tables.items():
                rows = program.growth == growth
                scale[rows] = table[program.microbatch[rows] % len(table)]
            return scale

        return Demand(
            size[replica],
            work=by_row({"attention": attention, "tokens": tokens, "routed": routed}),
            sent=by_row({"tokens": tokens, "dispatch": tokens, "combine": routed}),
            received=by_row({"tokens": tokens, "dispatch": routed, "combine": tokens}),
        )

    def _group_mean(self, by_replica: Floats) -> Floats:
        """Over the replicas that share a set of experts."""
        means: Floats = by_replica.reshape(len(by_replica), -1, self._job.ep).mean(axis=2)
        return means.repeat(self._job.ep, axis=1)
