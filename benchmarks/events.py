"""Event lines a second on one core, from files on disk to summaries.

Eight ranks write a file each: steps of 60 tasks, 40 collectives and a step line. The time is the process's
CPU time for finding, reading and summarising them, the best of three runs. The baseline only calls
`json.loads` on each line of the same files.
"""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from stream_svc.analysis.summariser import Summariser
from stream_svc.sources.lines import KIND
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.watcher import Watcher

TARGET = 300_000
RANKS, STEPS, OPERATIONS = 8, 500, 100
RUNS = 3


def events(rank: int) -> Iterator[dict[str, object]]:
    yield {"kind": "rank", "rank": rank, "world_size": RANKS}
    yield {"kind": "group", "group": "dp", "role": "dp", "ranks": list(range(RANKS))}
    now, seq = 1_780_000_000 * 10**9, 0
    for step in range(STEPS):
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


def summarise(folder: Path) -> int:
    summariser, lines, steps = Summariser("job", "node", epoch=0), 0, 0
    for news in Watcher([folder], [KIND], ReadOptions(), live=False).follow():
        summariser.add(news.poll, now_s=0.0)
        lines += news.poll.tally.records["event"]
        steps += len(summariser.summary(final=news.poll.finished).steps)
    if steps != RANKS * STEPS:
        raise SystemExit(f"{steps} steps were summarised, not {RANKS * STEPS}")
    return lines


def load_each_line(folder: Path) -> int:
    return sum(bool(json.loads(line)) for path in folder.iterdir() for line in path.read_text().splitlines())


def rate(read: Callable[[Path], int], folder: Path) -> float:
    started = time.process_time()
    lines = read(folder)
    return lines / (time.process_time() - started)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for rank in range(RANKS):
            (folder / f"rank-{rank}.jsonl").write_text("".join(json.dumps(e) + "\n" for e in events(rank)))
        ours, baseline = (
            max(rate(read, folder) for _ in range(RUNS)) for read in (summarise, load_each_line)
        )
    print(f"event lines to summaries: {ours:,.0f} a second (target {TARGET:,})")
    print(f"baseline, json.loads alone: {baseline:,.0f} a second")


if __name__ == "__main__":
    main()
