"""The sidecar's work on raw captures: `python -m benchmarks.capture [--steps 4] [--live-seconds 15]`.

A fresh process finds and reads simulated level 1 captures, host records included, summarises them and
encodes the summaries. A tenth of the operations are collectives, whose members are 30% of the device
tasks, and one thread launches all. CPU time is counted from after the imports; memory is the peak resident
size.

Finished captures are read at two lengths, the second ten times the first; the baseline only reads the same
files. Then this process plays 8 devices by the wall clock, with device data in bursts of 2 MiB, while the
other follows them and summarises every 5 s. No state is stored.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.matching import best_seconds, read_files
from stream_svc.analysis.node.summariser import Summariser
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Job
from stream_svc.sources.kinds import KINDS
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.watcher import TICK_S, Watcher
from stream_svc.transport.codec import encode_summary

JOB = Job(tp=2, dp=2, layers=32, microbatches=8, kernels=9, compute_ms=650)
WINDOW_S = 5
TARGET_MILLIONS, TARGET_MIB, TARGET_SHARE = 3, 150, 0.1


class Run(NamedTuple):
    records: int
    collectives: int
    cpu_s: float
    peak_mib: float


def sidecar(folder, captures, live):
    watcher, summariser = Watcher([folder], KINDS, ReadOptions(), live=live), Summariser("job", "node", 1)
    records = collectives = finished = 0
    cpu_s, summarised_s = time.process_time(), time.monotonic()
    while finished < captures:
        for update in watcher.round():
            summariser.add(update.result, time.time())
            records += update.result.stats.records["task_start"] + update.result.stats.records["task_end"]
            collectives += sum(len(activity.collectives) for activity in update.result.activities)
            finished += update.result.finished
        if not live or time.monotonic() - summarised_s >= WINDOW_S:
            encode_summary(summariser.summary())
            summarised_s = time.monotonic()
        if live and not watcher.busy:
            time.sleep(TICK_S)
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return Run(records, collectives, time.process_time() - cpu_s, int(peak_kib) / 1024)


def fresh_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def finished(steps):
    job, runs = replace(JOB, steps=steps), []
    with tempfile.TemporaryDirectory() as scratch:
        write_job(job, Path(scratch), CaptureFormat())
        reading_s, _ = best_seconds(2, read_files, list(Path(scratch).rglob("*.slice_*[0-9]")))
        for _ in range(2):
            with fresh_process() as process:
                runs.append(process.submit(sidecar, Path(scratch), job.world_size, live=False).result())
    run = min(runs, key=lambda run: run.cpu_s)
    print(
        f"finished captures: {run.records / 1e6:.1f} million device records, {run.collectives:,} collectives"
    )
    print(f"  {run.records / run.cpu_s / 1e6:.2f} million records a second (target {TARGET_MILLIONS})")
    print(f"  {run.records / reading_s / 1e6:.2f} million for only reading the cached files")
    print(f"  peak memory {run.peak_mib:.0f} MiB (target {TARGET_MIB}, at any length)")


def live(seconds):
    job = replace(JOB, dp=4, steps=max(2, round(seconds / 1.7)))
    with tempfile.TemporaryDirectory() as scratch, fresh_process() as process:
        process.submit(int).result()
        following = process.submit(sidecar, Path(scratch), job.world_size, live=True)
        truth = write_job(job, Path(scratch), CaptureFormat(), live=True)
        run = following.result()
    played_s = truth.step_seconds * truth.steps_played
    rate = run.records / 2 / job.world_size / played_s
    print(f"live: {job.world_size} devices at {rate:,.0f} tasks a second each, for {played_s:.0f} s")
    print(f"  {run.cpu_s / played_s:.1%} of a core (target {TARGET_SHARE:.0%} at 10,000)")
    print(f"  peak memory {run.peak_mib:.0f} MiB (target {TARGET_MIB})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6, help="of the shorter finished captures; 0 skips both")
    parser.add_argument("--live-seconds", type=float, default=15, help="0 skips it")
    arguments = parser.parse_args()
    if arguments.steps:
        finished(arguments.steps)
        finished(10 * arguments.steps)
    if arguments.live_seconds:
        live(arguments.live_seconds)


if __name__ == "__main__":
    main()
