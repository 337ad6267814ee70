"""False alarms while raw captures are still being written.

Jobs of up to 8 ranks and 14 steps, half of them without a fault, go through the pipeline of `run`. Each
rank's files grow at moments of their own, and a verdict is taken four times a step. So ranks are seen at
different places, and steps must be inferred before the first has ended. Every verdict is scored.
"""

import random
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.scoring import (
    BLAMING,
    Mark,
    Marked,
    as_json,
    chosen_seeds,
    describe,
    findings,
    named,
    options,
    score,
    sure,
)
from stream_svc.service.address import Address
from stream_svc.service.node import NodeSettings
from stream_svc.service.run import Pipeline, RunSettings
from stream_svc.simulator.algorithms import Algorithms
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.capture.writer import CaptureWriter
from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.engine import play
from stream_svc.simulator.spec import Recording
from stream_svc.state.store import Store
from tests.support.random_jobs import random_job

STEPS, LOOKS_A_STEP = 14, 4
TARGETS = {"no innocent rank at high confidence, ever": 1.0, "no fault: no finding of high confidence": 1.0}


def drawn(seed):
    draw = random.Random(f"captures {seed}")
    case = "healthy" if seed % 2 else draw.choice(("device", "host", "loader"))
    job = random_job(seed, steps=STEPS, max_ranks=8, case=case)
    sizes = {"layers": draw.choice((1, 4, 16)), "compute_ms": job.compute_ms * draw.choice((1, 4, 16))}
    form = CaptureFormat(burst_bytes=4096, rank_id=True, metadata=draw.random() < 0.5)
    return replace(job, recording=Recording(), **sizes), form


def reports_of(job, form, folder):
    draw, cluster = random.Random(job.seed), Cluster(job)
    settings = RunSettings(node=NodeSettings(paths=(folder,), node="node0"), listen=Address("127.0.0.1", 0))
    pipeline, algorithms = Pipeline(settings, Store(None, "run")), Algorithms(cluster)
    writers, begun_ns = [], 0
    for step in play(cluster):
        writers = writers or [
            CaptureWriter(folder, algorithms, rank, form, step.attempt) for rank in range(job.world_size)
        ]
        ended_ns = max(writer.queue(step) for writer in writers)
        for now_ns in np.linspace(begun_ns, ended_ns, LOOKS_A_STEP + 1)[1:]:
            for writer in writers:
                if draw.random() < 0.6:
                    writer.flush(now_ns)
            pipeline.finish()
            yield from map(as_json, pipeline.reports)
        begun_ns = ended_ns


def mark(seed):
    job, form = drawn(seed)
    with tempfile.TemporaryDirectory() as folder:
        reports = list(reports_of(job, form, Path(folder)))
    culprits = {fault.rank for fault in job.faults}
    alarms = [(look, each) for look, report in enumerate(reports) for each in sure(report["findings"])]

    def never(row, found):
        return Mark(row, not found, f"look {found[0][0]}: {found[0][1]['summary']}" if found else "")

    blames = [(look, each) for look, each in alarms if each["kind"] in BLAMING and named([each]) - culprits]
    marks = [never("no innocent rank at high confidence, ever", blames)]
    if culprits:
        found = named(findings(reports[-1], "slow_rank"))
        marks.append(
            Mark("the culprit is named by the end", culprits <= found, f"x{job.faults[0].factor}: {found}")
        )
    else:
        # HCCL's choice of algorithm is a true finding about the layout.
        false = [(look, each) for look, each in alarms if each["kind"] != "algorithm"]
        marks.append(never("no fault: no finding of high confidence", false))
    return Marked(seed, job.name, describe(job, "captures"), marks)


def main():
    arguments = options(__doc__, 100).parse_args()
    score(mark, chosen_seeds(arguments), TARGETS, arguments.workers)


if __name__ == "__main__":
    main()
