"""Event lines a second: from files on disk to summaries on one core, and through the whole of `analyze`.

Each rank writes a file: steps of 60 tasks, 40 collectives and a step line. There are 8 long files, as on a
node, and then 1,024 short ones, where the fixed cost of each rank's NumPy calls outweighs its lines. The
first figure is a process's CPU time for finding, reading and summarising them. `analyze` is run as a user
would run it, start-up included. Each is the best of several runs.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.baseline import add_baseline_option
from benchmarks.commands import Timing, best_of, timed, timed_analyze
from stream_svc.analysis.node.summariser import Summariser
from stream_svc.sources.lines.reader import KIND
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.watcher import Watcher

# Ranks and the steps of each, with the target.
SHAPES = {(8, 500): "300,000 lines a second", (1024, 3): "twice the speed of the first release"}
OPERATIONS = 100
# Each checkout runs its own copy of this module, since the names inside the product are private.
_RATE = (
    "import functools, pathlib, sys; from benchmarks.events import rate, summarise;"
    "print(rate(functools.partial(summarise, int(sys.argv[1])), pathlib.Path(sys.argv[2])))"
)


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


def summarising_s(checkout: Path | None, folder: Path, lines: int, steps: int) -> float:
    python = checkout / ".venv/bin/python" if checkout else sys.executable
    return lines / float(timed(python, "-c", _RATE, str(steps), folder, cwd=checkout)[1])


def analyze_timing(checkout: Path | None, folder: Path, bytecode: str) -> Timing:
    return timed_analyze(checkout, folder, bytecode)[0]


def measure(ranks: int, steps: int, baseline: Path | None, runs: int) -> None:
    checkouts = [None, baseline] if baseline else [None]
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as bytecode:
        folder = Path(name)
        for rank in range(ranks):
            text = "".join(json.dumps(event) + "\n" for event in events(rank, ranks, steps))
            (folder / f"rank-{rank}.jsonl").write_text(text)
        lines, plain = load_each_line(folder), max(rate(load_each_line, folder) for _ in range(runs))
        cpu_s = best_of(
            runs, {each: partial(summarising_s, each, folder, lines, ranks * steps) for each in checkouts}
        )
        commands = {each: partial(analyze_timing, each, folder, bytecode) for each in checkouts}
        best_of(1, commands)  # compiles the bytecode
        whole = best_of(runs, commands)
    print(f"{ranks:,} files of {steps} steps; json.loads alone: {plain:,.0f} lines a second")
    for each in checkouts:
        label = "the baseline checkout" if each else "this checkout"
        print(f"  {label:22} to summaries: {lines / cpu_s[each]:7,.0f} a second   analyze: {whole[each]}")
    if baseline:
        print(f"  to summaries: {cpu_s[baseline] / cpu_s[None]:.2f} times the baseline's speed")
        print(f"  analyze: {whole[None].beside(whole[baseline])}")
    print(f"  target: {SHAPES[ranks, steps]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3)
    add_baseline_option(parser)
    arguments = parser.parse_args()
    for ranks, steps in SHAPES:
        measure(ranks, steps, arguments.baseline, arguments.runs)


if __name__ == "__main__":
    main()
