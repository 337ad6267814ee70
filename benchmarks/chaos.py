"""Totals and verdict after faults: `python -m benchmarks.chaos [--rounds 100] [--at-once 3]`.

Two sidecars, Mosquitto and an aggregator run as real processes. In each round a new simulated job, as event
lines or as raw captures, is written in pieces while one fault of `tests/support/rounds.py` strikes at a
seeded moment. A round passes when the counts and the findings equal those of `analyze` on the undisturbed
files. Meanwhile a real Prometheus scrapes the aggregator, and no counter may dip. Last, the time that a
restarted aggregator needs is taken, its own start included.

Each cluster plays a few rounds in turn, and several clusters run at once. Rounds wait for conditions, so
a crowded machine only makes them slower.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.support.cluster import Cluster, await_outcome, dips, simulate
from tests.support.needs import eventually
from tests.support.rounds import FAULTS, Round
from tests.support.services import Prometheus

ROUNDS_A_CLUSTER = 5
LOG_CHARS = 3000
# Only a round that fails waits this long.
TIMEOUT_S = 180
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


def play(rounds):
    """On one cluster, until one fails. Gives whether each passed, and the counters that dipped."""
    passed = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder) as cluster,
        Prometheus(cluster.folder / "prometheus", cluster.aggregator, interval="500ms") as prometheus,
    ):
        for seed, fault in rounds:
            started_s = time.monotonic()
            try:
                Round(cluster, seed, TIMEOUT_S).play(fault)
            except (Exception, pytest.fail.Exception) as failure:
                logs = (each.log[-LOG_CHARS:] for each in (cluster.aggregator, *cluster.sidecars))
                notes = (*getattr(failure, "__notes__", ()), *logs)
                print(f"seed {seed}, {fault}: FAILED", repr(failure), *notes, sep="\n", flush=True)
                passed.append(False)
                break
            passed.append(True)
            print(f"seed {seed}, {fault}: {time.monotonic() - started_s:.1f} s", file=sys.stderr)
        dipped = eventually(lambda: [dips(prometheus)], "Prometheus to answer", TIMEOUT_S)[0]
    # A failed round may have left a service down.
    later, later_dips = play(rest) if (rest := rounds[len(passed) :]) else ([], [])
    return passed + later, dipped + later_dips


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=len(FAULTS))
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS), help="taken in turn")
    parser.add_argument("--at-once", type=int, default=2, help="clusters")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.rounds)
    rounds = [(seed, options.faults[seed % len(options.faults)]) for seed in seeds]
    random.Random(options.first_seed).shuffle(rounds)  # so that any fault may follow any other
    batches = [rounds[first : first + ROUNDS_A_CLUSTER] for first in range(0, len(rounds), ROUNDS_A_CLUSTER)]
    with ProcessPoolExecutor(options.at_once) as pool:
        results = list(pool.map(play, batches))
    outcomes = [each for batch, _ in results for each in batch]
    dipped = [each for _, batch in results for each in batch]
    played = Counter(fault for _, fault in rounds)
    passed = Counter(fault for (_, fault), has_passed in zip(rounds, outcomes, strict=True) if has_passed)
    with tempfile.TemporaryDirectory() as folder:
        print(f"results are back {recovery_windows(Path(folder)):.1f} windows after a restart (target: 3)")
    for fault in filter(played.get, FAULTS):
        print(f"{fault:<15} {passed[fault]} of {played[fault]} rounds equal `analyze` (target: all)")
    print(f"counters that dipped: {len(dipped)} (target: 0)", *dipped[:5], sep="\n")
    sys.exit(played != passed or bool(dipped))


if __name__ == "__main__":
    main()
