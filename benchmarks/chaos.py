"""Totals and verdict after faults: `python -m benchmarks.chaos [--rounds 100]`.

Two sidecars, Mosquitto and an aggregator run as real processes. In each round a new simulated job, as event
lines or as raw captures, is written in pieces while one fault strikes at a seeded moment: `kill -9` of a
sidecar, the broker or the aggregator, an outage of the broker, or a state disk that takes no writes.
A round passes when the counts and the findings equal those of `analyze` on the same files, which is the
baseline. Meanwhile a real Prometheus scrapes the aggregator, and no counter may dip. A round takes a few
seconds; the default of 5 keeps the run short, and `--rounds 100` is the long run. Last, the time
that a restarted aggregator needs is taken, its own start included.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.support.cluster import FAULTS, NODES, Cluster, await_outcome, dips, simulate
from tests.support.services import Prometheus

RECOVERY_WINDOW_S = 3


def recovery_windows(folder):
    """From starting a new aggregator, with no state, until it has a job's totals and verdict."""
    with Cluster(folder, window_s=RECOVERY_WINDOW_S) as cluster:
        expected = simulate(folder / "staged")
        list(cluster.feed(folder / "staged", "job", 1, random.Random(0)))
        await_outcome(cluster.aggregator, "job", expected)
        cluster.aggregator.kill()
        shutil.rmtree(folder / "aggregator")
        started_s = time.monotonic()
        cluster.aggregator.start()
        await_outcome(cluster.aggregator, "job", expected)
        return (time.monotonic() - started_s) / RECOVERY_WINDOW_S


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    played, passed = Counter(), Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder, expire_s=20) as cluster,
        Prometheus(cluster.folder / "prometheus", cluster.aggregator, interval="500ms") as prometheus,
    ):
        for seed in range(options.first_seed, options.first_seed + options.rounds):
            fault, started_s = FAULTS[seed % len(FAULTS)], time.monotonic()
            played[fault] += 1
            try:
                cluster.play_round(seed, fault)
            except (AssertionError, pytest.fail.Exception) as failure:
                print(f"seed {seed}, {fault}: FAILED", failure, *getattr(failure, "__notes__", ()), sep="\n")
            else:
                passed[fault] += 1
                print(f"seed {seed}, {fault}: {time.monotonic() - started_s:.1f} s", file=sys.stderr)
            for node in NODES:
                shutil.rmtree(cluster.folder / "live" / node / f"round-{seed}", ignore_errors=True)
        dipped = dips(prometheus)
    with tempfile.TemporaryDirectory() as folder:
        print(f"results are back {recovery_windows(Path(folder)):.1f} windows after a restart (target: 3)")
    for fault in played:
        print(f"{fault:<11} {passed[fault]} of {played[fault]} rounds equal `analyze` (target: all)")
    print(f"counters that dipped: {len(dipped)} (target: 0)", *dipped[:5], sep="\n")
    sys.exit(played != passed or bool(dipped))


if __name__ == "__main__":
    main()
