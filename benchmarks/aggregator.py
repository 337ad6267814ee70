"""What one aggregator costs: `python -m benchmarks.aggregator [--nodes 2048] [--baseline PATH] [PART ...]`.

The aggregator is a real process, pinned to one core, behind a real Mosquitto. This process plays the sidecars
of `benchmarks/large_job.py`. Their messages are encoded beforehand, and published at QoS 1, evenly over each
window. A baseline gets the same job from sidecars that settle no calls. The CPU figure holds only for a run
that kept up, which needs a core that nothing else uses.

large    One job. Its CPU time is taken over whole windows, after the snapshots that introduce it and one more
         window. It must drop nothing, and reach the exact total. /metrics is read every second.
largest  The same with four times the nodes, and no baseline: the first release would need four cores.
idle     Jobs of one node whose sidecars send only heartbeats. Half have finished, and half have fallen
         silent. The state is stored, and /metrics is read every 15 s.
traffic  Simulated raw captures of a node, read by the real pipeline: the bytes of a summary and a snapshot,
         scaled to 50 collectives a second for each rank. Such calls have no numbers, and are not settled.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.baseline import add_baseline_option, stream_svc_of
from benchmarks.flood import Flood
from benchmarks.large_job import CALLS_PER_S, CARDS, SLOW_RANK, WINDOW_S, LargeJob
from stream_svc.model.report import ENDED_STATUSES
from stream_svc.service.node import Node, NodeSettings
from stream_svc.service.sidecar.publisher import MAX_HEARTBEAT_S
from stream_svc.service.sidecar.worker import SNAPSHOT_S
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Job
from stream_svc.transport.codec import encode_summary
from tests.support.mosquitto import Mosquitto
from tests.support.needs import eventually
from tests.support.services import Service

PARTS = ("traffic", "large", "largest", "idle")
# Cores and MiB, by the number of ranks.
TARGETS = {16_384: ("0.4", "1,024"), 65_536: ("1", "1,536")}
TIMEOUT_S = 900
# As deploy/mosquitto/mosquitto.conf has them.
BROKER_SETTINGS = "allow_anonymous true\nset_tcp_nodelay true\nmax_queued_messages 100000"


class LargeRun(NamedTuple):
    """Each as it is printed."""

    cpu: str
    sending: str
    judged: str
    lag: str
    memory: str
    scrape: str
    lost: str
    culprits: str
    traffic: str


def show(what, value, target, baseline=""):
    print(f"{what:<34}{value:>16}   target: {target:<18}{baseline and 'baseline: ' + baseline}", flush=True)


@contextlib.contextmanager
def aggregating(checkout, *, scrape_s, window_s=WINDOW_S, keeps_state=False):
    """Gives the aggregator, a connection to its broker, and the scrapes so far."""
    with tempfile.TemporaryDirectory() as folder, Mosquitto(folder, BROKER_SETTINGS) as broker:
        options = ["--broker", broker.url, "--window", window_s, "--expire", 10 * TIMEOUT_S]
        options += ["--state-dir", Path(folder, "state")] * keeps_state
        with (
            Service("aggregate", *options, program=stream_svc_of(checkout)) as aggregator,
            contextlib.closing(Flood(broker)) as flood,
        ):
            aggregator.ready()
            for thread in Path(f"/proc/{aggregator.process.pid}/task").iterdir():
                os.sched_setaffinity(int(thread.name), {max(os.sched_getaffinity(0))})
            scrapes = []
            with repeating(lambda: scrapes.append(scrape(aggregator)), scrape_s):
                yield aggregator, flood, scrapes


@contextlib.contextmanager
def repeating(work, pause_s):
    def repeat():
        while not done.wait(pause_s):
            work()

    done, thread = threading.Event(), threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def timed(work, *arguments):
    started_s = time.monotonic()
    work(*arguments)
    return time.monotonic() - started_s


class Scrape(NamedTuple):
    seconds: float
    evaluation: str  # its duration, which tells one window from the next


def scrape(aggregator):
    started_s, text = time.monotonic(), aggregator.get("/metrics")
    evaluation = re.search(r"^stream_svc_evaluation_duration_seconds (\S+)", text, re.MULTILINE)[1]
    return Scrape(time.monotonic() - started_s, evaluation)


def total_of(aggregator, name):
    values = re.findall(rf"^stream_svc_{name}(?:\{{.*\}})? (\S+)", aggregator.get("/metrics"), re.MULTILINE)
    return sum(map(float, values))


def await_slowly(condition, what):
    """Asking often would be much of the aggregator's work."""
    eventually(lambda: condition() or time.sleep(0.5), what, TIMEOUT_S)


def run_large(checkout, nodes, count, window_s):
    job = LargeJob(nodes, window_s=window_s, settles=checkout is None)
    introductions = job.introductions()
    first, *windows = (job.window(job.first_window + number) for number in range(count + 1))
    with aggregating(checkout, scrape_s=1, window_s=window_s) as (aggregator, flood, scrapes):

        def await_total(window):
            total = job.calls_until(window)
            await_slowly(lambda: total_of(aggregator, "collectives_total") == total, "the total")

        flood.publish(introductions, window_s / 2)
        beats = [job.heartbeat(node, job.first_window - 1) for node in range(nodes)]
        with repeating(lambda: flood.publish(beats, MAX_HEARTBEAT_S), 0):
            await_total(job.first_window - 1)
        flood.publish(first, window_s)
        scrapes.clear()
        cpu_s = aggregator.cpu_seconds()
        sending_s = timed(flood.publish, list(itertools.chain(*windows)), count * window_s)
        cpu_s, unread = aggregator.cpu_seconds() - cpu_s, total_of(aggregator, "inbox_bytes")
        judged = len({each.evaluation for each in scrapes}) - 1
        lag_s = timed(await_total, job.first_window + count)
        report, sent = aggregator.report(job.name), sum(len(each) for _, each in itertools.chain(*windows))
        lost = total_of(aggregator, "messages_dropped_total") + total_of(aggregator, "messages_lost_total")
        return LargeRun(
            cpu=f"{cpu_s / sending_s:.2f} cores",
            sending=f"{sending_s:.0f} s, {unread / sent:.0%} unread",
            judged=str(judged),
            lag=f"{lag_s:.1f} s",
            memory=f"{aggregator.peak_mib():,.0f} MiB",
            scrape=f"{max(scrapes).seconds:.2f} s",
            lost=f"{lost:.0f}",
            culprits=str(
                [each["rank"] for finding in report["findings"] for each in finding["culprits"]][:5]
            ),
            traffic=f"{sent / nodes / count / window_s / 1000:.1f} kB/s",
        )


def measure_large(nodes, options, baseline=None):
    windows, window_s = options.windows, options.window
    ours = run_large(None, nodes, windows, window_s)
    theirs = baseline and run_large(baseline, nodes, windows, window_s)
    cores, mib = TARGETS.get(nodes * CARDS, TARGETS[65_536])
    print(f"{nodes * CARDS:,} ranks on {nodes:,} nodes")
    rows = {
        "cpu": ("CPU", f"under {cores}"),
        "sending": ("sent in, and then", f"{windows * window_s} s, next to none"),
        "judged": ("windows judged meanwhile", f"{windows}, or one less"),
        "lag": ("from the last message to /metrics", f"about {window_s} s"),
        "memory": ("peak memory", f"under {mib} MiB"),
        "scrape": ("slowest scrape", "under 1 s"),
        "lost": ("messages lost", "0"),
        "culprits": ("culprits", str([SLOW_RANK])),
        "traffic": ("a node sends", "under 20 kB/s"),
    }
    for name, (what, target) in rows.items():
        show(what, getattr(ours, name), target, getattr(theirs, name, ""))


def run_idle(checkout, count, windows):
    jobs = [LargeJob(1, f"job{number}", has_finished=number % 2) for number in range(count)]
    introductions = [each for job in jobs for each in job.introductions()]
    beats = [job.heartbeat(0, job.first_window - 1) for job in jobs]
    with aggregating(checkout, scrape_s=15, keeps_state=True) as (aggregator, flood, _):

        def have_ended():
            listed = json.loads(aggregator.get("/api/v1/jobs"))["jobs"]
            return sum(each["status"] in ENDED_STATUSES for each in listed) == count

        def await_window():
            before = total_of(aggregator, "evaluation_duration_seconds")
            await_slowly(lambda: total_of(aggregator, "evaluation_duration_seconds") != before, "a window")

        flood.publish(introductions, WINDOW_S / 2)
        with repeating(lambda: flood.publish(beats, MAX_HEARTBEAT_S), 0):
            await_slowly(have_ended, "the jobs to end")
            for _ in range(3):
                await_window()
            cpu_s = aggregator.cpu_seconds()
            time.sleep(windows * WINDOW_S)
            share = (aggregator.cpu_seconds() - cpu_s) / (windows * WINDOW_S)
            return f"{share:.1%} of a core", f"{total_of(aggregator, 'evaluation_duration_seconds'):.2f} s"


def measure_idle(options):
    ours = run_idle(None, options.jobs, options.windows)
    theirs = run_idle(options.baseline, options.jobs, options.windows) if options.baseline else ("", "")
    show(f"{options.jobs:,} idle jobs", ours[0], "5% for 2,000", theirs[0])
    show("their last window took, elapsed", ours[1], f"under {WINDOW_S} s", theirs[1])


def measure_traffic(folder):
    write_job(Job(steps=WINDOW_S, tp=CARDS, dp=1, microbatches=6), folder, CaptureFormat(rank_id=True))
    node = Node(NodeSettings(paths=(folder,), node="node0"), None)
    while node.busy:
        node.read(time.time())
    [summary], [job] = node.summaries(), node.jobs.values()
    per_second = CARDS * CALLS_PER_S / len(summary.calls)
    rate = (
        len(encode_summary(summary)) * per_second
        + len(encode_summary(job.summariser.snapshot())) / SNAPSHOT_S
    )
    plain = summary.calls.nbytes * per_second
    show(
        "a node with raw captures sends",
        f"{rate / 1000:.1f} kB/s",
        "under 20 kB/s",
        f"{plain / 1000:.1f} as plain rows",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--nodes", type=int, default=2048, help="of the large job")
    parser.add_argument("--window", type=int, default=WINDOW_S, help="its seconds")
    parser.add_argument("--jobs", type=int, default=2000, help="that are idle")
    parser.add_argument("--windows", type=int, default=6, help="that are measured")
    add_baseline_option(parser)
    options = parser.parse_args()
    if not (parts := set(options.parts or PARTS)) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if "traffic" in parts:
        with tempfile.TemporaryDirectory() as folder:
            measure_traffic(Path(folder, "job"))
    if "large" in parts:
        measure_large(options.nodes, options, options.baseline)
    if "largest" in parts:
        measure_large(4 * options.nodes, options)
    if "idle" in parts:
        measure_idle(options)


if __name__ == "__main__":
    main()
