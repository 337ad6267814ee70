import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from fuzz.case import CORPUS_ONLY
from fuzz.targets import PARSERS, TARGETS, cases_of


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
        limit = f"-runs={executions}" if executions else f"-max_total_time={seconds}"
        sound = [_fuzz(target, out / target, limit) for target in targets or TARGETS]
        sys.exit(not all(sound))
    cases = {case.name: case for target in targets for case in cases_of(target)}
    if replay.name not in cases:
        raise click.UsageError(f"name the target that has a case `{replay.name}`")
    cases[replay.name].run(replay.read_bytes())


def _fuzz(target: str, folder: Path, limit: str) -> bool:
    shutil.rmtree(folder / "faults", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "log").write_text("")
    status = _run_engine(target, folder, limit)
    counts = "" if status else (folder / "counts").read_text()
    if not status and target in PARSERS:
        status = _run_engine(target, folder, CORPUS_ONLY)  # each reached new code, so it goes to the report
    faults = sorted(folder.glob("faults/*/traceback"))
    if status:
        print(f"{target}: the fuzzer ended with status {status}; see {folder / 'log'}")
    else:
        executions, cpu_s = counts.split()
        print(f"{target}: {executions} executions in {cpu_s} s of CPU, faults: {len(faults)}")
    for path in faults:
        print(f"  {path.parent}: {path.read_text().splitlines()[-1][:160]}")
    sys.stdout.flush()
    return not (status or faults)


def _run_engine(target: str, folder: Path, limit: str) -> int:
    with (folder / "log").open("a") as log, tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "fuzz.engine", target, str(folder), limit]
        # Each of OpenBLAS's threads would reserve a good share of the capped address space.
        environment = os.environ | {"TMPDIR": scratch, "OPENBLAS_NUM_THREADS": "1"}
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        ).returncode


main()
