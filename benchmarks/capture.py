"""The sidecar's work on raw captures: `python -m benchmarks.capture [--baseline PATH] [--long]`.

The captures are simulated, of level 1, host records included. A tenth of the operations are collectives,
whose members are 30% of the device tasks, and one thread launches all. CPU time is counted from after the
imports; memory is the peak resident size.

Finished captures: a fresh process finds and reads them, summarises them and encodes the summaries. The best
of three counts. `--long` adds ten times the records, which take 14 GB of disk.

Live: this process plays 8 devices by the wall clock, with device data in bursts of 2 MiB. The real `sidecar`
follows them, with a state folder and its default window, and sends to Mosquitto.

The checkout of `--baseline` takes turns on the same finished files, and follows the same live ones at the
same time.
"""

import argparse
import contextlib
import json
import re
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.baseline import add_baseline_option, python_of, stream_svc_of
from benchmarks.matching import best_seconds, read_files
from stream_svc.analysis.node.summariser import Summariser
from stream_svc.model.read_stats import DEVICE_RECORD_KINDS
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Job
from stream_svc.sources.kinds import KINDS
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.watcher import Watcher
from stream_svc.transport.codec import decode_summary, encode_summary
from stream_svc.transport.topics import MessageKind, NodeTopic, Topics
from tests.support.mosquitto import Client, Mosquitto
from tests.support.needs import ROOT, eventually
from tests.support.services import Service

JOB = Job(tp=2, dp=2, layers=32, microbatches=8, kernels=9, compute_ms=650)
JOB_NAME, STEP_S = "job", 1.7
TARGET_SPEED_UP, TARGET_GROWTH = 1.5, 1.05
TARGET_SHARE, TARGET_RATIO, TARGET_MIB = 0.1, 0.5, 100

# Each checkout has this function, written for its own modules.
_READ = (
    "import json, pathlib, sys; from benchmarks.capture import sidecar;"
    "print(json.dumps(sidecar(pathlib.Path(sys.argv[1]), int(sys.argv[2]), False)))"
)


class Run(NamedTuple):
    records: int
    collectives: int
    cpu_s: float
    peak_mib: float


def sidecar(folder, captures, live):
    watcher, summariser = Watcher([folder], KINDS, ReadOptions(), live=live), Summariser("job", "node", 1)
    records = collectives = finished = 0
    cpu_s = time.process_time()
    while finished < captures:
        for update in watcher.round():
            summariser.add(update.result, time.time())
            records += sum(update.result.stats.records[kind] for kind in DEVICE_RECORD_KINDS)
            collectives += sum(len(activity.collectives) for activity in update.result.activities)
            finished += update.result.finished
        encode_summary(summariser.summary())
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return Run(records, collectives, time.process_time() - cpu_s, int(peak_kib) / 1024)


def read_in(checkout, folder):
    command = [python_of(checkout), "-c", _READ, folder, str(JOB.world_size)]
    return Run(*json.loads(subprocess.check_output(command, cwd=checkout or ROOT)))


def finished(steps, checkouts, repeats):
    """Returns this checkout's peak memory."""
    with tempfile.TemporaryDirectory() as scratch:
        write_job(replace(JOB, steps=steps), Path(scratch), CaptureFormat())
        reading_s, _ = best_seconds(2, read_files, list(Path(scratch).rglob("*.slice_*[0-9]")))
        turns = [[read_in(checkout, scratch) for checkout in checkouts] for _ in range(repeats)]
    run, *others = (min(runs, key=lambda run: run.cpu_s) for runs in zip(*turns, strict=True))
    print(f"finished captures: {run.records / 1e6:.1f} million records, {run.collectives:,} collectives")
    print(f"  {run.records / run.cpu_s / 1e6:.2f} million records a second, {run.peak_mib:.0f} MiB")
    print(f"  only reading the cached files: {run.records / reading_s / 1e6:.2f} million")
    for other in others:
        assert other.records == run.records
        print(f"  the baseline: {other.records / other.cpu_s / 1e6:.2f} million, {other.peak_mib:.0f} MiB")
        print(f"  {other.cpu_s / run.cpu_s:.2f} times the baseline's speed (target {TARGET_SPEED_UP})")
    return run.peak_mib


def records_sent(listener, node):
    topic = NodeTopic(MessageKind.SUMMARY, node, JOB_NAME)
    name = Topics().of_job(topic.kind, node, JOB_NAME)
    payloads = [each.payload for each in listener.messages if each.topic == name]
    records = decode_summary(topic, payloads[-1]).totals.records if payloads else {}
    return sum(records.get(kind, 0) for kind in DEVICE_RECORD_KINDS)


def live(seconds, checkouts):
    job = replace(JOB, dp=4, steps=max(2, round(seconds / STEP_S)))
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = stack.enter_context(Mosquitto(scratch / "broker"))
        listener = stack.enter_context(Client(broker))
        listener.subscribe("#")
        sidecars = {}
        for node, checkout in zip(("this", "baseline"), checkouts, strict=False):
            options = (
                "--broker",
                broker.url,
                "--job",
                JOB_NAME,
                "--node",
                node,
                "--state-dir",
                scratch / node,
            )
            service = Service("sidecar", scratch / "job", *options, program=stream_svc_of(checkout))
            sidecars[node] = stack.enter_context(service).ready()
        before_s = [each.cpu_seconds() for each in sidecars.values()]
        truth = write_job(job, scratch / "job", CaptureFormat(), live=True)
        records = sum(path.stat().st_size for path in scratch.rglob("stars_soc.*[0-9]")) // 64
        eventually(lambda: all(records_sent(listener, node) == records for node in sidecars), "all records")
        played_s = truth.step_seconds * truth.steps_played
        (share, mib), *others = (
            ((each.cpu_seconds() - start_s) / played_s, each.peak_mib())
            for each, start_s in zip(sidecars.values(), before_s, strict=True)
        )
    rate = records / 2 / job.world_size / played_s
    print(f"live: {job.world_size} devices at {rate:,.0f} tasks a second each, for {played_s:.0f} s")
    print(f"  {share:.1%} of a core (target {TARGET_SHARE:.0%}), {mib:.0f} MiB (target {TARGET_MIB})")
    for other_share, other_mib in others:
        print(f"  the baseline: {other_share:.1%}, {other_mib:.0f} MiB")
        print(f"  {share / other_share:.2f} of the baseline's CPU (target {TARGET_RATIO})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60, help="of the finished captures; 0 skips them")
    parser.add_argument("--long", action="store_true", help="also read ten times as many, for the memory")
    parser.add_argument("--live-seconds", type=float, default=60, help="0 skips it")
    add_baseline_option(parser)
    arguments = parser.parse_args()
    checkouts = [None, arguments.baseline] if arguments.baseline else [None]
    if arguments.steps:
        peak_mib = finished(arguments.steps, checkouts, repeats=3)
        if arguments.long:
            growth = finished(10 * arguments.steps, [None], repeats=1) / peak_mib
            print(f"  {growth:.2f} times the memory for ten times the records (target {TARGET_GROWTH})")
    if arguments.live_seconds:
        live(arguments.live_seconds, checkouts)


if __name__ == "__main__":
    main()
