"""`analyze` against `msprof-analyze cluster -m slow_rank`, on level-0 databases of 64 ranks.

The simulator writes a job of 8 x 8 ranks with one slow card. Each rank's database has 2,000 collectives
and about three kernels for each; the vendor's recipe reads only the collectives, and `analyze` all of it.
Both commands run as a user would run them, start-up included, and both must name the slow rank. The target
is on elapsed time, the best of several runs. CPU time, of child processes too, is printed beside it,
because both work on all cores. pip has compiled the vendor's bytecode, so one run that is not
timed compiles ours.

The first run installs the vendor's tool from PyPI into build/msprof-analyze, which takes minutes.
"""

import argparse
import contextlib
import sqlite3
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.baseline import add_baseline_option
from benchmarks.commands import best_of, timed, timed_analyze
from stream_svc.service.machine import usable_cores
from stream_svc.simulator.spec import Fault, Job
from tests.support.databases import write_databases

OURS, OTHER, VENDORS = "this checkout", "the baseline checkout", "msprof-analyze==26.2.0"
ENVIRONMENT = Path(__file__).resolve().parents[1] / "build" / "msprof-analyze"
TARGETS = {VENDORS: 4, OTHER: 1}
SLOW_RANK = 21
COLLECTIVES = 2000
JOB = Job(tp=8, dp=8, steps=40, microbatches=6, buckets=1, faults=(Fault("device", rank=SLOW_RANK),))


def vendors_command():
    command = ENVIRONMENT / "bin" / "msprof-analyze"
    if not command.exists():
        print(f"installing {VENDORS}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        subprocess.run([ENVIRONMENT / "bin" / "pip", "install", "--quiet", VENDORS], check=True)
    return command


def run_ours(checkout, profiles, bytecode):
    timing, report = timed_analyze(checkout, profiles, bytecode)
    if report["counts"]["collectives"] != JOB.world_size * COLLECTIVES:
        sys.exit(f"analyze counted {report['counts']['collectives']} collectives")
    slow = [finding for finding in report["findings"] if finding["kind"] == "slow_rank"]
    return timing, [culprit["rank"] for finding in slow for culprit in finding["culprits"]]


def run_vendors(command, profiles):
    with tempfile.TemporaryDirectory() as out:
        timing, output = timed(command, "cluster", "-m", "slow_rank", "-d", profiles, "-o", out)
        results = list(Path(out).rglob("cluster_analysis.db"))
        if not results:
            sys.exit(f"msprof-analyze wrote no result:\n{output}")
        with contextlib.closing(sqlite3.connect(results[0])) as result:
            votes = result.execute("SELECT rankId FROM SlowRank ORDER BY slowAffectCount DESC LIMIT 1")
            return timing, [rank for (rank,) in votes]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3)
    add_baseline_option(parser)
    arguments = parser.parse_args()
    command = vendors_command()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as bytecode:
        write_databases(JOB, Path(folder))
        ours = {OURS: partial(run_ours, None, folder, bytecode)}
        if arguments.baseline:
            ours[OTHER] = partial(run_ours, arguments.baseline, folder, bytecode)
        best_of(1, ours)
        results = best_of(arguments.runs, ours | {VENDORS: partial(run_vendors, command, folder)})
    print(f"{JOB.world_size} databases, {usable_cores()} cores; rank {SLOW_RANK} is slow")
    for name, (timing, ranks) in results.items():
        print(f"  {name:24} {timing}   names {ranks}")
    for name, target in TARGETS.items():
        if name in results:
            print(f"beside {name}: {results[OURS][0].beside(results[name][0])} (target: {target})")
    if any(ranks != [SLOW_RANK] for _, ranks in results.values()):
        sys.exit("the answers differ from the truth")


if __name__ == "__main__":
    main()
