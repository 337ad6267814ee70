"""A full history of incidents: `python -m benchmarks.history`.

100,000 incidents of 5,000 jobs on 4,096 cards, each a real slow rank's finding with its evidence, are stored
in a state folder over 80 days. A real `run` then serves them, and each request is timed from the client, as
the median of five. Then 2,000 idle jobs, each with an open incident, are recorded for a window.
"""

import contextlib
import json
import random
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import msgspec

from stream_svc.model.findings import Culprit, timestamp
from stream_svc.model.options import AnalysisOptions
from stream_svc.service.analyze import analyze
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job
from stream_svc.state.history.incidents import DAY_S, IncidentHistory
from stream_svc.state.store import Store
from tests.support.services import Service

JOBS, EPISODES, IDLE_JOBS = 5000, 20, 2000
JOBS_AT_ONCE = 250
TARGET_S = 0.2
ROUTES = (
    "incidents",
    "incidents?job=job77",
    "incidents?node=node7",
    "incidents?node=node7&device=3&since=30d",
    "incidents?since=7d&limit=100",
    "cards",
)


def renamed(result, job, findings, closed=()):
    report = msgspec.structs.replace(result.report, job=job, findings=findings)
    return replace(result, report=report, closed=list(closed))


def fill(folder, result):
    draw, history = random.Random(0), IncidentHistory(AnalysisOptions(), on_disk=True)
    results = []
    with contextlib.closing(Store(folder, "run")) as store:
        for job in range(JOBS):
            now_s = time.time() - 80 * DAY_S * (1 - job / JOBS)
            closed = [
                msgspec.structs.replace(
                    result.report.findings[0],
                    culprits=[Culprit(5, f"node{draw.randrange(512)}", draw.randrange(8))],
                    since=timestamp((now_s - 60 * (age + 1)) * 1e9),
                    until=timestamp((now_s - 60 * age) * 1e9),
                    lost_seconds=draw.uniform(1, 30),
                )
                for age in range(EPISODES)
            ]
            results.append(renamed(result, f"job{job}", [], closed))
            if len(results) == JOBS_AT_ONCE:
                history.record(results, now_s)
                store.commit(history.take_changes())
                results.clear()
    return history


def seconds(action):
    started_s = time.perf_counter()
    action()
    return time.perf_counter() - started_s


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_job(
            Job(dp=8, steps=20, faults=(Fault("device", rank=5, factor=1.3),)), folder / "job", EventFormat()
        )
        result = analyze([folder / "job"])
        history = fill(folder / "state", result)
        disk = sum(file.stat().st_size for file in (folder / "state").iterdir())
        with Service("run", folder / "nothing", "--state-dir", folder / "state") as run:
            started_s = run.ready().cpu_seconds()
            total = json.loads(run.get("/api/v1/incidents"))["total"]
            print(f"{total:,} incidents: {history.bytes >> 20} MiB of JSON, {disk >> 20} MiB on disk")
            print(f"start: {started_s:.1f} s of CPU, {run.peak_mib():.0f} MiB of memory")
            times = {}
            for route in (*ROUTES, f"incidents?limit={total}"):
                times[route] = statistics.median(
                    seconds(lambda r=route: run.get(f"/api/v1/{r}")) for _ in range(5)
                )
                print(f"{route}: {times[route]:.3f} s" + f" (target: under {TARGET_S} s)" * (route in ROUTES))
    idle = [renamed(result, f"idle{job}", result.report.findings) for job in range(IDLE_JOBS)]
    now_s = time.time()
    history.record(idle, now_s)
    history.take_changes()
    window_s = seconds(lambda: history.record(idle, now_s + 5))
    print(f"{IDLE_JOBS:,} idle jobs: {window_s:.3f} s a window, {len(history.take_changes())} values written")
    if total != JOBS * EPISODES or max(times[route] for route in ROUTES) > TARGET_S:
        raise SystemExit("a target is missed")


if __name__ == "__main__":
    main()
