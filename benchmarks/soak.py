"""A simulated week on a fake clock: `python -m benchmarks.soak [--days 7] [--jobs 1000]`.

The simulator writes files, and `run`'s own pipeline reads them: watcher, readers, summariser, aggregator
and a state folder on disk. To fit in under three minutes of CPU, jobs have two ranks and steps of minutes,
and a window is 20 minutes. So this finds what grows with time, jobs or files, and not what grows with load.

- One job writes raw captures all week. Its task ids wrap, its slices age away, and it restarts every day.
- One job writes event lines all week. Its files are rotated, and it restarts every day too.
- Short jobs come and go, every tenth as raw captures. Their files are deleted two hours after they end.
- The service itself is stopped and started from its state twice a day.

Each figure is the highest of a day. Flat means that the last day is within a tenth of the highest of the
first three, in which the tables that are limited by count fill. Every job is healthy, so any alert is false.
Then a backlog grows faster than it is read: the lag must show in its metric, and memory must not follow it.
"""

import argparse
import contextlib
import gc
import logging
import os
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

DAY_S, WINDOW_S = 86_400, 1200
KEPT_S = 2 * 3600
ROTATE_BYTES = 64 << 10
SETTLING_DAYS, FLAT = 3, 1.1
OVERLOAD_ROUNDS = 64


class Clock:
    """Stands in for the wall clock and the monotonic one. It only moves when told to."""

    def __init__(self):
        self.elapsed_s, self.start_s = 0.0, time.time()
        time.time = lambda: self.start_s + self.elapsed_s
        time.time_ns = lambda: int(time.time() * 1e9)
        self.reads_slowly = False
        time.monotonic = self._monotonic

    def _monotonic(self):
        # A round of reading ends by this clock, so each look at it then leaves time for one poll.
        self.elapsed_s += 0.2 * self.reads_slowly
        return 1000 + self.elapsed_s


# Before the imports, since some modules bind `time.monotonic` as a default argument.
CLOCK = Clock()

from stream_svc.model.options import AnalysisOptions  # noqa: E402
from stream_svc.service.address import Address  # noqa: E402
from stream_svc.service.job_names import JobNaming, path_pattern  # noqa: E402
from stream_svc.service.node import NodeSettings  # noqa: E402
from stream_svc.service.own_metrics import OwnMetrics  # noqa: E402
from stream_svc.service.run import Pipeline, RunSettings  # noqa: E402
from stream_svc.simulator.algorithms import Algorithms  # noqa: E402
from stream_svc.simulator.capture.format import LAST_TASK_ID, CaptureFormat  # noqa: E402
from stream_svc.simulator.capture.writer import CaptureWriter  # noqa: E402
from stream_svc.simulator.cluster import Cluster  # noqa: E402
from stream_svc.simulator.engine import play  # noqa: E402
from stream_svc.simulator.events import EventFormat, EventWriter  # noqa: E402
from stream_svc.simulator.spec import Job  # noqa: E402
from stream_svc.state.store import Store  # noqa: E402

SMALL = Job(dp=2, steps=None, microbatches=1, layers=1, kernels=2, compute_ms=110_000)
RAW = CaptureFormat(
    first_task_id=LAST_TASK_ID - 50, burst_bytes=0, slice_bytes=16 << 10, keep_slices=3, rank_id=True
)


class AttemptWriter(EventWriter):
    """Event lines that name their attempt, in files that are rotated as logrotate does it."""

    def _introduction(self):
        return [self._line("rank", attempt=str(self._cluster.job.seed)), *super()._introduction()]

    def flush(self, until):
        if self._path.exists() and self._path.stat().st_size > ROTATE_BYTES:
            self._path.rename(f"{self._path}.1")
        super().flush(until)


class Attempt:
    """One run of a job, written as far as the clock has come."""

    def __init__(self, job, folder, raw, lasts_s):
        cluster = Cluster(job, time.time_ns())
        writer, form = (CaptureWriter, RAW) if raw else (AttemptWriter, EventFormat(in_flight_after_s=1e9))
        algorithms = Algorithms(cluster)
        self._writers = [writer(folder, algorithms, rank, form) for rank in range(job.world_size)]
        self._steps, self._queued_ns, self._lasts_s = play(cluster), 0.0, lasts_s
        self._began_s = CLOCK.elapsed_s
        self.folder, self.ended_s = folder, None

    def write(self):
        age_s = CLOCK.elapsed_s - self._began_s
        while self._queued_ns < min(age_s, self._lasts_s) * 1e9:
            step = next(self._steps)
            self._queued_ns = max(writer.queue(step) for writer in self._writers)
        for writer in self._writers:
            writer.flush(age_s * 1e9)
        if age_s > self._lasts_s and age_s * 1e9 >= self._queued_ns:
            self.ended_s = CLOCK.elapsed_s
            for writer in self._writers:
                writer.finish(self._queued_ns)


class Workload:
    def __init__(self, root, jobs_a_day):
        self._root, self._jobs_a_day = root, jobs_a_day
        self._attempts = []
        self.short_jobs = 0

    def advance(self):
        day, within_s = divmod(int(CLOCK.elapsed_s), DAY_S)
        if not within_s:
            self._start("captures", f"day{day}", day, True, DAY_S - WINDOW_S)
            self._start("lines", ".", day, False, DAY_S - WINDOW_S)
        while self.short_jobs < CLOCK.elapsed_s / DAY_S * self._jobs_a_day:
            self.short_jobs += 1
            self._start(f"short{self.short_jobs}", ".", self.short_jobs, self.short_jobs % 10 == 0, 1000)
        CLOCK.elapsed_s += WINDOW_S
        for attempt in list(self._attempts):
            if attempt.ended_s is None:
                attempt.write()
            elif CLOCK.elapsed_s - attempt.ended_s > KEPT_S:
                self._attempts.remove(attempt)
                if attempt.folder.name != "lines":
                    shutil.rmtree(attempt.folder)

    def _start(self, name, part, seed, raw, lasts_s):
        job = replace(SMALL, name=name, seed=seed)
        self._attempts.append(Attempt(job, self._root / name / part, raw, lasts_s))


class Service:
    def __init__(self, root, state):
        root.mkdir(exist_ok=True)
        naming = JobNaming(pattern=path_pattern(f"{root}/{{job}}/"))
        self._settings = RunSettings(
            node=NodeSettings(paths=(root,), node="node0", naming=naming),
            listen=Address("127.0.0.1", 0),
            analysis=AnalysisOptions(window_s=WINDOW_S),
            state_dir=state,
        )
        self._open()

    def _open(self):
        self._store = Store(self._settings.state_dir, "run")
        self.pipeline = Pipeline(self._settings, self._store)

    def restart(self):
        self.close()
        self._open()

    def close(self):
        self._store.close()

    def catch_up(self):
        """Read all that has been written, close a window, and return its metrics."""
        node = self.pipeline.node
        # A reader may hold rows back until it has seen that nothing follows them.
        for _ in range(2):
            node.watcher.hurry()
            node.read(time.time())
            while node.busy:
                node.read(time.time())
        self.pipeline.finish()
        return self.pipeline.windows.latest.metrics.decode()

    def stored(self):
        return self._store.sizes("")

    def lag_bytes(self):
        metrics = OwnMetrics("")
        metrics.describe_node(self.pipeline.node)
        return float(re.search(r"^lag_bytes (\S+)", metrics.render().decode(), re.MULTILINE)[1])


def resident_mib():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def figures(metrics, state, stored):
    return {
        "memory, MiB": resident_mib(),
        "open files": len(os.listdir("/proc/self/fd")),
        "state on disk, KiB": sum(file.stat().st_size for file in state.iterdir()) / 1024,
        "stored values": len(stored),
        "stored KiB": sum(stored.values()) / 1024,
        "series": len(re.findall(r"^\w", metrics, re.MULTILINE)),
    }


def week(folder, days, jobs):
    root, state = folder / "jobs", folder / "state"
    workload, peaks, alerts, seen = Workload(root, jobs / days), [], Counter(), set()
    with contextlib.closing(Service(root, state)) as service:
        for day in range(days):
            peaks.append(Counter())
            for window in range(DAY_S // WINDOW_S):
                workload.advance()
                if window % 36 == 20:
                    service.restart()
                metrics = service.catch_up()
                alerts.update(re.findall(r"^stream_svc_finding_active(\{.*\}) 1", metrics, re.MULTILINE))
                seen.update(report.job for report in service.pipeline.reports if report.steps_seen)
                peaks[-1] |= Counter(figures(metrics, state, service.stored()))
                if window == 60:
                    long = {
                        r.job: r.status for r in service.pipeline.reports if r.job in ("captures", "lines")
                    }
            gc.collect()
            print(
                f"day {day + 1}:", "; ".join(f"{k} {v:,.0f}" for k, v in peaks[-1].items()), long, flush=True
            )
    growth = {
        name: last / max(day[name] for day in peaks[:SETTLING_DAYS]) for name, last in peaks[-1].items()
    }
    for name, ratio in growth.items():
        print(f"{name:<20} {ratio:.2f} times that of the first days (target: at most {FLAT})")
    print(f"jobs with steps      {len(seen):,} of {workload.short_jobs + 2:,}")
    print(f"false alerts         {len(alerts)} (target: 0)", *list(alerts)[:5])
    return max(growth.values()) <= FLAT and not alerts and len(seen) == workload.short_jobs + 2


def overload(folder):
    """Each round of reading is outrun by what is written meanwhile."""
    root, lags, memory = folder / "flood", [], []
    root.mkdir()
    line = '{"kind":"task","rank":0,"name":"%s","start_ns":%d,"end_ns":%d}\n'
    with (
        contextlib.closing(Service(root, folder / "flood-state")) as service,
        (root / "rank-0.jsonl").open("w") as file,
    ):
        start_ns, CLOCK.reads_slowly = time.time_ns(), True
        for number in range(OVERLOAD_ROUNDS):
            times = range(start_ns + number * 10**8, start_ns + (number + 1) * 10**8, 1600)
            file.writelines(line % ("kernel", each, each + 900) for each in times)
            file.flush()
            service.pipeline.step()
            lags.append(service.lag_bytes() / 2**20)
            memory.append(resident_mib())
    half = OVERLOAD_ROUNDS // 2
    grown = max(memory[half:]) / max(memory[:half])
    print(f"overload: lag_bytes went from {lags[half]:.0f} to {lags[-1]:.0f} MiB (target: it grows)")
    print(f"  while memory went from {max(memory[:half]):.0f} to {max(memory[half:]):.0f} MiB (target: flat)")
    return lags[-1] > lags[half] > 0 and grown <= FLAT


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--days", type=int, default=7, help="0 skips the week")
    parser.add_argument("--jobs", type=int, default=1000)
    options = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        passed = [week(Path(folder), options.days, options.jobs)] if options.days else []
        passed.append(overload(Path(folder)))
    print(f"{time.process_time():.0f} s of CPU")
    sys.exit(None if all(passed) else "a target was missed")


if __name__ == "__main__":
    main()
