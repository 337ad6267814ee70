"""`analyze` against `msprof-analyze cluster -m slow_rank`, on level-0 databases of 64 ranks.

The simulator writes a job of 8 x 8 ranks with one slow card. Each rank's database has 2,000 collectives
and about three kernels for each; the vendor's recipe reads only the collectives, and `analyze` all of it.
Both commands run as a user would run them, start-up included, and both must name the slow rank. The target
is on elapsed time, the best of several runs. CPU time, of child processes too, is printed beside it,
because the vendor's tool works on all cores. pip has compiled that tool's bytecode, so one run that is not
timed compiles ours.

The first run installs the vendor's tool from PyPI into build/msprof-analyze, which takes minutes.
"""

import argparse
import contextlib
import json
import os
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stream_svc.simulator.spec import Fault, Job
from tests.support.databases import write_databases

BASELINE = "msprof-analyze==26.2.0"
ENVIRONMENT = Path(__file__).resolve().parents[1] / "build" / "msprof-analyze"
TARGET = 5.0
SLOW_RANK = 21
COLLECTIVES = 2000
JOB = Job(tp=8, dp=8, steps=40, microbatches=6, buckets=1, faults=(Fault("device", rank=SLOW_RANK),))


def baseline_command():
    command = ENVIRONMENT / "bin" / "msprof-analyze"
    if not command.exists():
        print(f"installing {BASELINE}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
        subprocess.run([ENVIRONMENT / "bin" / "pip", "install", "--quiet", BASELINE], check=True)
    return command


def timed(*command, env=None):
    """Elapsed seconds, CPU seconds and standard output."""

    def cpu_s():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    started, cpu_before = time.perf_counter(), cpu_s()
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return time.perf_counter() - started, cpu_s() - cpu_before, done.stdout


def run_ours(profiles, bytecode):
    env = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    elapsed_s, cpu_s, output = timed(
        sys.executable, "-m", "stream_svc", "analyze", profiles, "--json", env=env
    )
    report = json.loads(output)
    if report["counts"]["collectives"] != JOB.world_size * COLLECTIVES:
        sys.exit(f"analyze counted {report['counts']['collectives']} collectives")
    slow = [finding for finding in report["findings"] if finding["kind"] == "slow_rank"]
    return elapsed_s, cpu_s, [culprit["rank"] for finding in slow for culprit in finding["culprits"]]


def run_baseline(command, profiles):
    with tempfile.TemporaryDirectory() as out:
        elapsed_s, cpu_s, output = timed(command, "cluster", "-m", "slow_rank", "-d", profiles, "-o", out)
        results = list(Path(out).rglob("cluster_analysis.db"))
        if not results:
            sys.exit(f"msprof-analyze wrote no result:\n{output}")
        with contextlib.closing(sqlite3.connect(results[0])) as result:
            votes = result.execute("SELECT rankId FROM SlowRank ORDER BY slowAffectCount DESC LIMIT 1")
            return elapsed_s, cpu_s, [rank for (rank,) in votes]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=2)
    runs = parser.parse_args().runs
    command = baseline_command()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as bytecode:
        write_databases(JOB, Path(folder))
        run_ours(folder, bytecode)
        pairs = [(run_ours(folder, bytecode), run_baseline(command, folder)) for _ in range(runs)]
    ours, theirs = (min(results) for results in zip(*pairs, strict=True))
    for name, (elapsed_s, cpu_s, ranks) in (("stream-svc analyze", ours), (BASELINE, theirs)):
        print(f"{name:24} {elapsed_s:6.2f} s elapsed {cpu_s:6.2f} s CPU   names {ranks} (truth: {SLOW_RANK})")
    ratio = theirs[0] / ours[0]
    print(f"{ratio:.1f} times faster (target: {TARGET:.0f}); {theirs[1] / ours[1]:.1f} times less CPU")
    if not ours[2] == theirs[2] == [SLOW_RANK]:
        sys.exit("the answers differ from the truth")


if __name__ == "__main__":
    main()
