"""Varied jobs for scoring a detector."""

import math
import random
from dataclasses import replace

from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.spec import Fault, Job, Noise, Recording

# How often each case is drawn. "node" slows all cards of a node; "several" two or three unrelated ranks.
CASES = {
    "healthy": 25,
    "device": 20,
    "host": 10,
    "loader": 8,
    "node": 6,
    "several": 8,
    "link": 6,
    "stage": 5,
    "uneven_load": 5,
    "stall": 7,
}
FACTORS = (1.08, 1.1, 1.12, 1.16, 1.2, 1.3, 1.5, 2.0)


def random_job(seed: int, *, steps: int = 10, max_ranks: int = 512, case: str | None = None) -> Job:
    """A job of 2 to `max_ranks` ranks with one of `CASES`, which is also its name."""
    draw = random.Random(seed)
    case = case or draw.choices(list(CASES), list(CASES.values()))[0]
    for _ in range(10_000):
        job = healthy_job(draw, seed, steps, max_ranks)
        if job is not None and _can_show(job, case):
            return _with_case(draw, replace(job, name=case), case)
    raise ValueError(f"no job of up to {max_ranks} ranks can show the case {case!r}")


def healthy_job(draw: random.Random, seed: int, steps: int, max_ranks: int) -> Job | None:
    tp, cp, pp = draw.choice((1, 1, 2, 4, 8)), draw.choice((1, 1, 1, 2)), draw.choice((1, 1, 2, 4, 8))
    dp = draw.choice((1, 2, 2, 3, 4, 4, 6, 8, 8, 16, 32, 64))
    if tp * cp * dp < 2 or tp * cp * dp * pp > max_ranks:
        return None
    compute_ms = draw.choice((150, 300, 600, 1500))
    return Job(
        seed=seed,
        steps=steps,
        tp=tp,
        cp=cp,
        dp=dp,
        pp=pp,
        ep=math.gcd(dp, draw.choice((1, 1, 1, 2, 4))),
        order="tp-cp-pp-ep-dp" if draw.random() < 0.15 else "tp-cp-ep-dp-pp",
        microbatches=draw.choice((1, 2, 4) if pp == 1 else (4, 6, 8)),
        layers=draw.choice((1, 2)) if pp == 1 else 1,
        kernels=draw.choice((2, 3)),
        compute_ms=compute_ms,
        activation_bytes=draw.choice((4, 16, 32)) << 20,
        gradient_bytes=draw.choice((64, 256, 512)) << 20,
        buckets=draw.choice((1, 2, 4)),
        overlap=draw.random() < 0.5,
        sharded=draw.random() < 0.3,
        checkpoint_every=draw.choice((0, 0, 0, 4, 7)),
        checkpoint_s=compute_ms / 1000 * draw.uniform(2, 10),
        noise=Noise(
            kernel=draw.uniform(0.005, 0.05),
            card=draw.uniform(0.003, 0.012),
            imbalance=draw.choice((0, 0.005, 0.01, 0.02)),
            last_stage=draw.uniform(0, 0.1),
            pause_chance=draw.choice((0, 0.01, 0.03)),
            pause=draw.uniform(0.05, 0.3),
        ),
        recording=Recording(lost=draw.choice((0, 0, 0, 0.001, 0.005)), staggered=draw.random() < 0.25),
    )


def _can_show(job: Job, case: str) -> bool:
    """Slow ranks are half of their stage at most: otherwise it is the stage that is slow."""
    if case == "node":
        cluster = Cluster(job)
        return all(
            2 * (cluster.node[ranks] == node).sum() <= len(ranks)
            for ranks in cluster.stage_ranks
            for node in set(cluster.node[ranks].tolist())
        )
    needs = {"several": job.world_size // job.pp >= 8, "stage": job.pp > 1, "uneven_load": job.dp > 1}
    return needs.get(case, True)


def _with_case(draw: random.Random, job: Job, case: str) -> Job:
    cluster, steps = Cluster(job), job.steps or 1
    rank, factor = draw.randrange(job.world_size), draw.choice(FACTORS)
    onset = draw.choice((0, 0, draw.randint(0, steps * 2 // 5)))
    slow = Fault("device", rank=rank, factor=factor, onset=onset)
    node = int(cluster.node[rank])
    faults: list[Fault] = []
    match case:
        case "device" | "host" | "loader":
            faults = [replace(slow, kind=case)]
        case "node":
            faults = [replace(slow, kind=draw.choice(("device", "host")), rank=None, node=node)]
        case "several":
            faults = [
                replace(
                    slow,
                    kind=draw.choice(("device", "host", "loader")),
                    rank=other,
                    factor=draw.choice(FACTORS),
                )
                for other in draw.sample(range(job.world_size), draw.choice((2, 3)))
            ]
        case "link":
            link = Fault("link", node=node, factor=draw.uniform(2, 6), onset=min(steps - 1, steps * 2 // 5))
            role = draw.choice([role for role in cluster.groups if role != "world"])
            faults = [draw.choice((link, replace(link, node=None, rank=rank, role=role)))]
        case "stage":
            faults = [Fault("stage", stage=draw.randrange(job.pp), factor=draw.uniform(1.2, 1.8))]
        case "stall":
            faults = [Fault("stall", rank=rank, onset=draw.randrange(steps // 2, steps))]
        case "uneven_load":
            return replace(job, noise=replace(job.noise, imbalance=draw.uniform(0.1, 0.25)))
    return replace(job, faults=tuple(faults))
