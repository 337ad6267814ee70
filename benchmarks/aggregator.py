"""One aggregator against a large job: `python -m benchmarks.aggregator [--nodes 2048] [--windows 5]`.

The aggregator is a real process, pinned to one core, behind a real Mosquitto. This process plays the
sidecars: nodes of 8 ranks (tp=8, one replica a node), each rank with 50 collectives and one step a second,
and one slow rank. Their summaries are encoded beforehand and published, retained and at QoS 1, evenly
over each 5 s window. Keeping up means using less than the one core, dropping nothing, and reaching the
exact total. The baseline is the CPU time of decoding the same messages and no more.

A node's traffic is measured apart, on simulated raw captures read by the real pipeline: the bytes of a
summary and a snapshot, scaled to 50 collectives a second for each rank.
"""

import argparse
import os
import re
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from stream_svc.model.job import Group, LayoutHint, RankInfo, group_key
from stream_svc.model.ops import Op
from stream_svc.model.summary import (
    CALLS,
    POSITIONS,
    STEPS,
    CollectiveTotal,
    RankProgress,
    Summary,
    Totals,
)
from stream_svc.service.node import Node, NodeSettings
from stream_svc.service.sidecar.worker import SNAPSHOT_S
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Job
from stream_svc.transport.codec import decode_summary, encode_summary
from stream_svc.transport.topics import MessageKind, NodeTopic, Topics
from tests.support.mosquitto import Client, Mosquitto
from tests.support.needs import eventually
from tests.support.services import Service

CARDS, CALLS_PER_S, DP_CALLS_PER_S, WINDOW_S = 8, 50, 4, 5
CALLS_PER_WINDOW = CALLS_PER_S * WINDOW_S
SLOW_RANK, SLOWDOWN = 13, 1.4
SECOND, MS = 10**9, 10**6
COMPUTE_NS = 12 * MS
JOB = "large"


def node_summary(node, nodes, window, started_ns, chance):
    """Every call ends on all its members at once, after the slow rank's arrival if that is one of them."""
    ranks = np.arange(node * CARDS, (node + 1) * CARDS)
    names = [f"tp{node}", *(f"dp{card}" for card in range(CARDS))]
    keys = np.array([group_key(name) for name in names], np.uint64)
    number = np.arange(CALLS_PER_WINDOW) + window * CALLS_PER_WINDOW
    step, place = np.divmod(number, CALLS_PER_S)
    tp_calls = CALLS_PER_S - DP_CALLS_PER_S
    is_dp = place >= tp_calls
    seq = np.where(is_dp, step * DP_CALLS_PER_S + place - tp_calls, step * tp_calls + place)
    shape = (CARDS, CALLS_PER_WINDOW)
    compute = COMPUTE_NS * np.where(ranks == SLOW_RANK, SLOWDOWN, 1)[:, None] * chance.normal(1, 0.02, shape)
    period_ns = SECOND // CALLS_PER_S
    calls = CALLS.rows(
        compute.size,
        rank=np.repeat(ranks, CALLS_PER_WINDOW),
        group=np.where(is_dp, keys[1:, None], keys[0]).ravel(),
        seq=np.tile(seq, CARDS),
        end_ns=(started_ns + (number + 1) * period_ns + chance.integers(0, 20_000, shape)).ravel(),
        duration_ns=(period_ns - compute).ravel(),
        bytes=np.tile(np.where(is_dp, 1 << 28, 1 << 24), CARDS),
        algorithm=0,
        op=Op.ALL_REDUCE,
    )
    own = compute.reshape(CARDS, WINDOW_S, CALLS_PER_S).sum(axis=2).ravel()
    serial = np.tile(step[::CALLS_PER_S], CARDS)
    steps = STEPS.rows(
        len(own),
        rank=np.repeat(ranks, WINDOW_S),
        serial=serial,
        step=serial,
        end_ns=started_ns + (serial + 1) * SECOND,
        span_ns=SECOND,
        own_ns=own,
        device_ns=own * 0.95,
        overlapped_ns=0,
        gap_before_calls_ns=0,
        tasks=2000,
        calls=CALLS_PER_S,
        mix=1 << Op.ALL_REDUCE,
    )
    total = (window + 1) * len(calls)
    buckets = [0, 0, 0, total, 0, 0, 0, 0, 0, 0]
    collectives = CollectiveTotal(
        "all_reduce", "MESH-RING-NHR", "tp", total, total << 24, total * 8 * MS, buckets
    )
    end_ns = int(calls["end_ns"].max())
    last_dp, last_tp = seq[is_dp].max(), seq[~is_dp].max()
    summary = Summary(
        job=JOB,
        node=f"node{node}",
        epoch=1,
        sequence=window + 1,
        totals=Totals(records={"task_start": 40 * total, "task_end": 40 * total}, collectives=[collectives]),
        last_data_s=end_ns / SECOND,
        progress=[RankProgress(rank=rank, progress_ns=end_ns) for rank in ranks.tolist()],
        strings=["MESH-RING-NHR"],
        steps=steps,
        calls=calls,
        positions=POSITIONS.rows(
            2 * CARDS,
            rank=np.tile(ranks, 2),
            group=np.concatenate([keys[1:], keys[:1].repeat(CARDS)]),
            seq=np.repeat([last_dp, last_tp], CARDS),
        ),
    )
    if window == 0:
        world, layout = nodes * CARDS, LayoutHint(tp=CARDS, dp=nodes)
        summary.ranks = [
            RankInfo(rank=rank, world_size=world, node=summary.node, device=rank % CARDS, layout=layout)
            for rank in ranks.tolist()
        ]
        members = [ranks.tolist(), *(range(card, world, CARDS) for card in range(CARDS))]
        summary.groups = [
            Group(key=group_key(name), name=name, role=name[:2], ranks=tuple(each), size=len(each))
            for name, each in zip(names, members, strict=True)
        ]
    return summary


def show(what, value, target, baseline=""):
    print(f"{what:<34}{value:>16}   target: {target:<16}{baseline and 'baseline: ' + baseline}", flush=True)


def scrape_until(done, aggregator, durations):
    while not done.wait(1):
        started_s = time.monotonic()
        aggregator.get("/metrics")
        durations.append(time.monotonic() - started_s)


def measure_aggregator(folder, nodes, windows):
    chance, topics, started_ns = np.random.default_rng(0), Topics(), time.time_ns()
    payloads = [
        encode_summary(node_summary(node, nodes, window, started_ns, chance))
        for window in range(windows)
        for node in range(nodes)
    ]
    started_s = time.process_time()
    for payload in payloads[-nodes:]:
        decode_summary(NodeTopic(MessageKind.SUMMARY, "node", JOB), payload)
    decoding = (time.process_time() - started_s) / WINDOW_S

    with (
        Mosquitto(folder, "allow_anonymous true\nset_tcp_nodelay true") as broker,
        Service("aggregate", "--broker", broker.url, "--window", WINDOW_S) as aggregator,
        Client(broker) as client,
    ):
        os.sched_setaffinity(aggregator.process.pid, {max(os.sched_getaffinity(0))})
        aggregator.ready()
        done, scrapes = threading.Event(), []
        threading.Thread(target=scrape_until, args=(done, aggregator, scrapes), daemon=True).start()
        cpu_s, started_s = aggregator.cpu_seconds(), time.monotonic()
        for index, payload in enumerate(payloads):
            time.sleep(max(0, started_s + index * WINDOW_S / nodes - time.monotonic()))
            client.publish(
                topics.of_job(MessageKind.SUMMARY, f"node{index % nodes}", JOB), payload, retain=True
            )
        sent_s, total = time.monotonic(), len(payloads) * CARDS * CALLS_PER_WINDOW
        pattern = re.compile(r"^stream_svc_collectives_total\{.*\} (\S+)", re.MULTILINE)
        eventually(lambda: sum(map(float, pattern.findall(aggregator.get("/metrics")))) == total, "the total")
        lag_s, cpu_s = time.monotonic() - sent_s, aggregator.cpu_seconds() - cpu_s
        done.set()
        metrics, report = aggregator.metrics(), aggregator.report(JOB)
        memory = aggregator.peak_mib()

    print(
        f"{nodes * CARDS:,} ranks on {nodes:,} nodes; {windows * WINDOW_S} s of data, "
        f"sent in {sent_s - started_s:.0f} s"
    )
    show("CPU", f"{cpu_s / (windows * WINDOW_S):.2f} cores", "under 1", f"{decoding:.2f} to decode alone")
    show("from the last message to /metrics", f"{lag_s:.1f} s", f"about {WINDOW_S} s")
    show("peak memory", f"{memory:.0f} MiB", "under 1,024 MiB")
    show(f"slowest scrape ({len(metrics.samples):,} series)", f"{max(scrapes):.2f} s", "under 1 s")
    lost = metrics.total("messages_dropped_total") + sum(node["lost_messages"] for node in report["nodes"])
    show("messages lost", f"{lost:.0f}", "0")
    culprits = [culprit["rank"] for finding in report["findings"] for culprit in finding["culprits"]]
    show("culprits", str(culprits[:5]), str([SLOW_RANK]))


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
        "a node of 8 ranks sends",
        f"{rate / 1000:.1f} kB/s",
        "under 20 kB/s",
        f"{plain / 1000:.1f} as plain rows",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2048)
    parser.add_argument("--windows", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure_traffic(Path(folder, "job"))
        measure_aggregator(Path(folder, "broker"), options.nodes, options.windows)


if __name__ == "__main__":
    main()
