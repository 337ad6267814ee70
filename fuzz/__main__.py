import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from fuzz.case import CORPUS_ONLY
from fuzz.targets import PARSERS, TARGETS, cases_of

# Under atheris a process grows by up to 40 kB with each execution. The next one goes on from the corpus.
RUNS_A_PROCESS = 20_000


@click.command()
@click.argument("targets", nargs=-1, type=click.Choice(TARGETS))
@click.option("--seconds", type=click.IntRange(1), default=120, show_default=True, help="For each target.")
@click.option("--executions", type=click.IntRange(1), help="For each target, in place of a time.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="build/fuzz",
    show_default=True,
    help="For each target's corpus, log and faults.",
)
@click.option(
    "--replay",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Run one saved input of the target instead. The file's name is its case.",
)
def main(
    targets: tuple[str, ...], seconds: int, executions: int | None, out: Path, replay: Path | None
) -> None:
    """Fuzz the targets, or all, one after the other. Exits with 1 if any had a fault."""
    if replay is None:
        sound = [_fuzz(target, out / target, seconds, executions) for target in targets or TARGETS]
        sys.exit(not all(sound))
    cases = {case.name: case for target in targets for case in cases_of(target)}
    if replay.name not in cases:
        raise click.UsageError(f"name the target that has a case `{replay.name}`")
    cases[replay.name].run(replay.read_bytes())


def _fuzz(target: str, folder: Path, seconds: int, executions: int | None) -> bool:
    shutil.rmtree(folder / "faults", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "log").write_text("")
    status, done, cpu_s, until_s = 0, 0, 0.0, time.monotonic() + seconds
    while not status and (done < executions if executions else time.monotonic() < until_s):
        runs = min(RUNS_A_PROCESS, executions - done + 1) if executions else RUNS_A_PROCESS
        limit_s = 0 if executions else max(math.ceil(until_s - time.monotonic()), 1)
        if not (status := _run_engine(target, folder, f"-runs={runs}", f"-max_total_time={limit_s}")):
            counts = (folder / "counts").read_text().split()
            done, cpu_s = done + int(counts[0]), cpu_s + float(counts[1])
    if not status and target in PARSERS:
        status = _run_engine(target, folder, CORPUS_ONLY)  # each reached new code, so it goes to the report
    faults = sorted(folder.glob("faults/*/traceback"))
    if status:
        print(f"{target}: the fuzzer ended with status {status}; see {folder / 'log'}")
    else:
        print(f"{target}: {done} executions in {cpu_s:.0f} s of CPU, faults: {len(faults)}")
    for path in faults:
        print(f"  {path.parent}: {path.read_text().splitlines()[-1][:160]}")
    sys.stdout.flush()
    return not (status or faults)


def _run_engine(target: str, folder: Path, *limits: str) -> int:
    with (folder / "log").open("a") as log, tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "fuzz.engine", target, str(folder), *limits]
        # Each of OpenBLAS's threads would reserve a good share of the capped address space.
        environment = os.environ | {"TMPDIR": scratch, "OPENBLAS_NUM_THREADS": "1"}
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        ).returncode


main()
