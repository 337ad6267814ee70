"""From a record on disk to /metrics, and the time that `--help` takes.

Event lines are appended at random moments to a folder that a real `run` follows with a window of 1 s, and
/metrics is scraped every 20 ms until its count of tasks includes each. The baseline is the window itself.
`--help` is timed as a whole process, beside a bare interpreter; the best of ten counts.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support.needs import STREAM_SVC
from tests.support.services import Service

WINDOW_S = 1
RECORDS = 300


def delays_s(folder: Path, service: Service) -> list[float]:
    written, delays = [], []
    next_write_s = time.monotonic()
    while len(delays) < RECORDS:
        if len(written) < RECORDS and time.monotonic() >= next_write_s:
            now_ns = time.time_ns()
            line = {"kind": "task", "rank": 0, "name": "MatMul", "start_ns": now_ns - 10**6, "end_ns": now_ns}
            with (folder / "rank-0.jsonl").open("a") as file:
                print(json.dumps(line), file=file)
            written.append(time.monotonic())
            next_write_s += random.uniform(0, 0.15)
        shown = int(service.metrics().total("device_tasks_total"))
        delays += [time.monotonic() - at_s for at_s in written[len(delays) : shown]]
        time.sleep(0.02)
    return delays


def best_s(command: list[str]) -> float:
    times = []
    for _ in range(10):
        started_s = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - started_s)
    return min(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Service("run", folder, "--window", WINDOW_S) as service:
        middle, worst = np.percentile(delays_s(Path(folder), service.ready()), (50, 99))
    print(f"disk to /metrics: median {middle:.2f} s, 99th percentile {worst:.2f} s", end=" ")
    print(f"(window {WINDOW_S} s; target {WINDOW_S + 1} s)")
    help_s, bare_s = best_s([*STREAM_SVC, "--help"]), best_s([sys.executable, "-c", "pass"])
    print(f"--help: {help_s:.3f} s (a bare interpreter {bare_s:.3f} s; target 0.2 s)")


if __name__ == "__main__":
    main()
