"""Megabytes of a job's log a second on one core, from the file on disk to the report.

The log is 256 MB of a training loop's progress lines, and ends with the timeouts of 1,023 of 1,024 ranks. The
time is the process's CPU time for `analyze`, the best of three runs. The baseline only iterates over the
file's lines in Python. Memory is the growth of the process's peak during the runs.
"""

import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from stream_svc.service.analyze import analyze
from tests.support import logs

TARGET_MB_PER_S = 100
SIZE, RANKS, CULPRIT, RUNS = 256 * 10**6, 1024, 517, 3


def name_culprit(path: Path) -> None:
    [finding] = analyze([path]).report.findings
    if [each.rank for each in finding.culprits] != [CULPRIT]:
        raise SystemExit(f"the wrong answer: {finding.summary}")


def iterate(path: Path) -> None:
    with path.open(encoding="utf-8") as file:
        sum(1 for _ in file)


def rate(read: Callable[[Path], None], path: Path) -> float:
    started = time.process_time()
    read(path)
    return path.stat().st_size / 1e6 / (time.process_time() - started)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, piece = Path(folder, "slurm-1.out"), logs.progress(5000)
        with path.open("w", encoding="utf-8") as file:
            file.writelines(piece for _ in range(SIZE // len(piece)))
            file.writelines(logs.timeout("2.7", rank) for rank in range(RANKS) if rank != CULPRIT)
        before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        ours, baseline = (max(rate(read, path) for _ in range(RUNS)) for read in (name_culprit, iterate))
        grown_mib = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib) / 1024
    print(
        f"{ours:.0f} MB/s  target: {TARGET_MB_PER_S}  baseline: {baseline:.0f}  memory: +{grown_mib:.0f} MiB"
    )


if __name__ == "__main__":
    main()
