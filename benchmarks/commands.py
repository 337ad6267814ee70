"""Times whole commands as a user runs them: start-up and child processes included."""

import json
import os
import resource
import subprocess
import sys
import time
from typing import NamedTuple

from benchmarks.baseline import stream_svc_of


class Timing(NamedTuple):
    elapsed_s: float
    cpu_s: float

    def __str__(self):
        return f"{self.elapsed_s:6.2f} s elapsed {self.cpu_s:6.2f} s CPU"

    def beside(self, other):
        elapsed, cpu = other.elapsed_s / self.elapsed_s, other.cpu_s / self.cpu_s
        return f"{elapsed:.2f} times the speed, {cpu:.2f} times by CPU"


def timed(*command, **options):
    """Its timing and its standard output."""
    started_s, cpu_before_s = time.perf_counter(), _children_cpu_s()
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return Timing(time.perf_counter() - started_s, _children_cpu_s() - cpu_before_s), done.stdout


def timed_analyze(checkout, path, bytecode):
    """Its timing and its report. The first run compiles the bytecode, as pip would have."""
    env = os.environ | {"PYTHONPYCACHEPREFIX": str(bytecode), "PYTHONDONTWRITEBYTECODE": ""}
    timing, output = timed(*stream_svc_of(checkout), "analyze", path, "--json", env=env)
    return timing, json.loads(output)


def best_of(runs, contenders):
    """The least result of each function, by name. They take turns, so that other load falls on all alike."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(runs)]
    return {name: min(each[name] for each in rounds) for name in contenders}


def _children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
