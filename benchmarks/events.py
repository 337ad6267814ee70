"""Event lines a second on one core, from files on disk to summaries.

Each rank writes a file: steps of 60 tasks, 40 collectives and a step line. There are 8 long files, as on a
node, and then 1,024 short ones, where the fixed cost of each rank's NumPy calls outweighs its lines. The time
is the process's CPU time for finding, reading and summarising them, the best of three runs. The baseline only
calls `json.loads` on each line of the same files.
"""

import functools
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from stream_svc.analysis.node.summariser import Summariser
from stream_svc.sources.lines.reader import KIND
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.watcher import Watcher

TARGET = 300_000
SHAPES = ((8, 500), (1024, 3))  # ranks, and steps of each
OPERATIONS = 100
RUNS = 3


def events(rank: int, ranks: int, steps: int) -> Iterator[dict[str, object]]:
    yield {"kind": "rank", "rank": rank, "world_size": ranks}
    yield {"kind": "group", "group": "dp", "role": "dp", "ranks": list(range(ranks))}
    now, seq = 1_780_000_000 * 10**9, 0
    for step in range(steps):
        began = now
        for index in range(OPERATIONS):
            span = {"rank": rank, "start_ns": now, "end_ns": now + 900_000 + index}
            now += 1_000_000
            if index % 5 < 3:
                yield {"kind": "task", "name": f"MatMul_{index}", **span}
            else:
                seq += 1
                yield {
                    "kind": "collective",
                    "group": "dp",
                    "op": "all_reduce",
                    "seq": seq,
                    "bytes": 4096,
                    **span,
                }
        yield {"kind": "step", "rank": rank, "step": step, "start_ns": began, "end_ns": now}


def summarise(expected_steps: int, folder: Path) -> int:
    summariser, lines, steps = Summariser("job", "node", epoch=0), 0, 0
    for update in Watcher([folder], [KIND], ReadOptions(), live=False).follow():
        summariser.add(update.result, now_s=0.0)
        lines += update.result.stats.records["event"]
        steps += len(summariser.summary(final=update.result.finished).steps)
    if steps != expected_steps:
        raise SystemExit(f"{steps} steps were summarised, not {expected_steps}")
    return lines


def load_each_line(folder: Path) -> int:
    return sum(bool(json.loads(line)) for path in folder.iterdir() for line in path.read_text().splitlines())


def rate(read: Callable[[Path], int], folder: Path) -> float:
    started = time.process_time()
    lines = read(folder)
    return lines / (time.process_time() - started)


def measure(ranks: int, steps: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for rank in range(ranks):
            text = "".join(json.dumps(event) + "\n" for event in events(rank, ranks, steps))
            (folder / f"rank-{rank}.jsonl").write_text(text)
        readers = (functools.partial(summarise, ranks * steps), load_each_line)
        ours, baseline = (max(rate(read, folder) for _ in range(RUNS)) for read in readers)
    print(f"{ranks:,} files of {steps} steps, to summaries: {ours:,.0f} lines a second (target {TARGET:,})")
    print(f"  baseline, json.loads alone: {baseline:,.0f} a second")


if __name__ == "__main__":
    for shape in SHAPES:
        measure(*shape)
