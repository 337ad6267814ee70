"""Varied jobs whose load is uneven, whose faults come and go, or that end badly. Each has its case's name."""

import random
from dataclasses import replace

from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.spec import Fault, Lifecycle, Recording
from tests.support.random_jobs import healthy_job

LOADS = ("experts", "context", "packed", "padded", "lingering", "pauses", "hidden_wait")
DECOYS = ("evaluation", "checkpoints", "resize")
# How often each case is drawn. "among_load" is a slow card or host in a job with one or two of `LOADS`.
WORKLOAD_CASES = {
    **dict.fromkeys(LOADS, 5),
    **dict.fromkeys(DECOYS, 3),
    "among_load": 16,
    "throttle": 8,
    "bursts": 6,
    "stutter": 5,
    "fade": 5,
    "episodes": 5,
    "job_slowdown": 7,
    "slower_restart": 4,
}
ENDING_CASES = (
    "hang",
    "startup_hang",
    "checkpoint_hang",
    "exception",
    "kill",
    "preempt",
    "exit",
    "other_op",
    "other_size",
    "extra_call",
    "deadlock",
    "lone_work",
)
LONG_CASES = ("bursts", "stutter", "fade", "episodes", "job_slowdown", "slower_restart", *DECOYS)


def random_workload(seed, *, max_ranks=32, case=None):
    """A job with one of `WORKLOAD_CASES`: of 60 steps where the case unfolds in time, and else of 24."""
    draw = random.Random(f"workload {seed}")
    case = case or draw.choices(list(WORKLOAD_CASES), list(WORKLOAD_CASES.values()))[0]
    loads = draw.sample(LOADS, draw.choice((1, 1, 2))) if case == "among_load" else [case] * (case in LOADS)
    job = _base(draw, seed, 60 if case in LONG_CASES else 24, max_ranks, loads)
    for load in loads:
        job = with_load(draw, job, load)
    if case in DECOYS:
        job = with_decoy(draw, job, case)
    if case == "slower_restart":
        job = replace(job, lifecycle=_restarting(draw))
    return replace(job, name=case, faults=tuple(_faults(draw, job, case)))


def _base(draw, seed, steps, max_ranks, loads=(), fits=lambda job: True):
    """A healthy job with room for `loads`. Its batches differ only as those say."""
    for _ in range(100_000):
        job = healthy_job(draw, seed, steps, max_ranks)
        if job is None or not fits(job):
            continue
        room = {"experts": job.ep > 1, "context": job.cp > 1}
        if all(room.get(load, job.dp > 1) for load in loads):
            return replace(job, noise=replace(job.noise, imbalance=0), microbatches=min(job.microbatches, 4))
    raise ValueError(f"no job of up to {max_ranks} ranks can show this case")


def with_load(draw, job, kind):
    def loaded(**fields):
        return replace(job, load=replace(job.load, **fields))

    match kind:
        case "experts":
            return loaded(hot_expert=draw.uniform(0.3, 1.5), drift=draw.choice((0, 15, 40, 200)))
        case "context":
            return loaded(causal=True)
        case "packed":
            return loaded(batches="packed", length_spread=draw.uniform(0.3, 0.6))
        case "padded":
            return loaded(batches="padded", length_spread=draw.uniform(0.08, 0.25))
        case "lingering":
            batches, spread = draw.choice((("packed", 0.4), ("padded", 0.15), ("padded", 0.2)))
            return loaded(batches=batches, length_spread=spread, linger=draw.choice((10, 30, 100)))
        case "pauses":
            noise = replace(job.noise, pause_chance=draw.uniform(0.06, 0.15), pause=draw.uniform(0.4, 0.8))
            return replace(job, noise=noise)
        case "hidden_wait":
            # With overlap, the rank would wait in its last reduction, which is recorded.
            return replace(with_load(draw, job, "padded"), hidden_wait=True, overlap=False)


def with_decoy(draw, job, kind):
    match kind:
        case "evaluation":
            usual, every = draw.choice((2, 4)), job.steps // draw.choice((5, 6, 10))
            lengths = (usual, usual, usual, usual * draw.choice((4, 8)))
            return replace(job, evaluate_every=every, evaluation_batches=lengths)
        case "checkpoints":
            return replace(job, checkpoint_every=job.steps // draw.choice((3, 7, 12)))
        case "resize":
            at = draw.randrange(job.steps // 3, job.steps * 2 // 3)
            return replace(job, resize_at=at, resized_microbatches=job.microbatches * 2)


def _restarting(draw):
    return Lifecycle(startup_s=draw.uniform(5, 60), restart_s=draw.uniform(10, 120))


def _faults(draw, job, case):
    slow = Fault("throttle", rank=draw.randrange(job.world_size), factor=draw.uniform(1.15, 1.6))
    strong = replace(slow, factor=draw.uniform(1.3, 1.8))
    everywhere = Fault(draw.choice(("throttle", "device", "host", "loader", "link")), whole_job=True)
    factor = draw.uniform(8, 20) if everywhere.kind == "link" else draw.uniform(1.3, 3)
    everywhere = replace(everywhere, factor=factor, onset=draw.randrange(25, 40))
    match case:
        case "throttle":
            return [replace(slow, onset=draw.choice((0, 0, 8)))]
        case "among_load":
            return [replace(slow, kind=draw.choice(("throttle", "throttle", "device", "host")))]
        case "bursts":
            every, lasts = draw.choice(((3, 1), (6, 2), (8, 2), (10, 4)))
            return [replace(strong, every=every, lasts=lasts, onset=draw.randrange(every))]
        case "stutter":
            return [
                replace(slow, kind="loader", factor=draw.uniform(1.5, 2.5), chance=draw.uniform(0.2, 0.4))
            ]
        case "fade":
            return [
                replace(
                    slow, factor=draw.uniform(1.25, 1.6), onset=draw.randrange(15), ramp=draw.choice((25, 45))
                )
            ]
        case "episodes":
            return [
                replace(
                    strong, every=draw.choice((22, 26)), lasts=draw.randint(8, 10), onset=draw.randrange(3, 7)
                )
            ]
        case "job_slowdown":
            return [everywhere]
        case "slower_restart":
            return [Fault("requeue", onset=everywhere.onset - 1), everywhere]
    return []


def decoy_job(seed, *, steps=2000):
    """A small job with no fault and all of `DECOYS`. Half have every sort of load, the rest some."""
    draw = random.Random(f"decoys {seed}")
    loads = ["experts", "context", "pauses", "hidden_wait", "lingering"]
    if seed % 2:
        loads = draw.sample(LOADS, draw.randint(1, 3))
    job = _base(draw, seed, steps, 8, loads)
    # Few operations and short steps keep the lines and the windows of a long job affordable.
    job = replace(job, name="decoys", layers=1, microbatches=1, compute_ms=draw.choice((100, 200)))
    for load in loads:
        job = with_load(draw, job, load)
    for decoy in DECOYS:
        job = with_decoy(draw, job, decoy)
    return job


def turning_job(seed):
    """A healthy job, in which one rank turns 25% slow after 20 to 40 steps."""
    draw = random.Random(f"turning {seed}")
    onset = draw.randint(20, 40)
    job = _base(draw, seed, onset + 30, 16)
    kind = draw.choice(("device", "device", "host", "loader"))
    fault = Fault(kind, rank=draw.randrange(job.world_size), factor=1.25, onset=onset)
    return replace(job, name=kind, checkpoint_every=0, faults=(fault,))


def random_ending(seed, *, max_ranks=32, case=None):
    """A job with one of `ENDING_CASES`. Of three, one restarts; of two, one loses lines, or ranks' files."""
    draw = random.Random(f"ending {seed}")
    case = case or draw.choice(ENDING_CASES)
    job = _base(
        draw, seed, 12, max_ranks, fits=lambda job: job.world_size > 2 and (job.pp > 1 or case != "deadlock")
    )
    lifecycle = replace(
        _restarting(draw),
        timeout_s=draw.choice((120, 600, 600) if case.endswith("_hang") else (None, 120, 600, 600)),
        connection_errors=draw.random() < 0.3,
        launcher=draw.random() < 0.6,
    )
    if draw.random() < 2 / 3:
        lifecycle = replace(lifecycle, restart_s=None)
    job = replace(job, name=case, lifecycle=lifecycle)
    fault = _ending_fault(draw, job, case)
    missing = draw.sample(range(job.world_size), draw.choice((0, 0, 1, max(job.world_size // 8, 1))))
    recording = Recording(lost=draw.choice((0, 0, 0.005, 0.02)), missing_ranks=tuple(missing))
    return replace(job, faults=(fault,), recording=recording)


def _ending_fault(draw, job, case):
    rank, onset = draw.randrange(job.world_size), draw.randrange(3, 8)
    match case:
        case "hang":
            return Fault("stall", rank=rank, onset=onset)
        case "startup_hang":
            return Fault("stall", rank=rank, phase="startup")
        case "checkpoint_hang":
            return Fault("stall", rank=rank, onset=onset, phase="checkpoint")
        case "preempt":
            return Fault("preempt", onset=onset)
        case "deadlock":
            rank = draw.choice(Cluster(job).stage_ranks[1:].ravel().tolist())
        case "lone_work":
            rank = draw.choice((0, rank))
    return Fault(case, rank=rank, onset=onset)
