"""Plays a job into a folder, at full speed or paced by the wall clock."""

import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from stream_svc.simulator.algorithms import Algorithms
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.capture.writer import CaptureWriter
from stream_svc.simulator.cluster import DEFAULT_EPOCH_NS, Cluster
from stream_svc.simulator.engine import play
from stream_svc.simulator.events import EventFormat, EventWriter
from stream_svc.simulator.recorder import RankWriter
from stream_svc.simulator.spec import Job
from stream_svc.simulator.steps import Step
from stream_svc.simulator.truth import Truth, TruthKeeper

TRUTH_FILE = "truth.json"
TICK_S = 0.05  # between two appends of a live job


def write_job(
    job: Job,
    out: Path,
    form: CaptureFormat | EventFormat,
    *,
    live: bool = False,
    epoch_ns: int = DEFAULT_EPOCH_NS,
    stop: threading.Event | None = None,
    on_step: Callable[[Step], None] | None = None,
) -> Truth:
    """Write the job's files and its truth under `out`. `on_step` is called after each step is written.

    Returns after the last step, after the last record of an ending that no restart follows, or soon after
    `stop` is set, which ends the job in good order.
    """
    stop = stop or threading.Event()
    cluster = Cluster(job, time.time_ns() if live else epoch_ns)
    started = time.monotonic_ns()
    algorithms, keeper = Algorithms(cluster), TruthKeeper(cluster)
    out.mkdir(parents=True, exist_ok=True)
    ranks = sorted(set(range(job.world_size)) - set(job.recording.missing_ranks))
    writers: list[RankWriter] = []
    now, running = 0.0, False
    for step in play(cluster):
        if isinstance(form, EventFormat):
            writers = writers or [EventWriter(out, algorithms, rank, form) for rank in ranks]
        elif step.number == step.attempt.first_step:
            writers = [CaptureWriter(out, algorithms, rank, form, step.attempt) for rank in ranks]
        now = _write_paced(step, writers, started, stop) if live else _write_at_once(step, writers)
        running = step.ending is None
        if isinstance(form, CaptureFormat) and step.ending:
            for rank, writer in zip(ranks, writers, strict=True):
                if rank in step.ending.exits and step.ending.exits[rank].code == 0:
                    writer.finish(now)
        keeper.observe(step)
        if on_step:
            on_step(step)
        if stop.is_set():
            break
    for writer in writers if running else ():
        writer.finish(now)
    truth = keeper.truth()
    (out / TRUTH_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(truth)) + b"\n")
    return truth


def _write_at_once(step: Step, writers: list[RankWriter]) -> float:
    last = 0.0
    for writer in writers:
        last = max(last, writer.queue(step))
        writer.flush(math.inf)
    return last


def _write_paced(step: Step, writers: list[RankWriter], started: int, stop: threading.Event) -> float:
    last = max(writer.queue(step) for writer in writers)
    while True:
        now = min(time.monotonic_ns() - started, last)
        for writer in writers:
            writer.flush(now)
        if now >= last or stop.wait(min(TICK_S, (last - now) / 1e9)):
            return now
