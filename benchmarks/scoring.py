"""What the scorecards share: their options, what they read of a report, and their table."""

import argparse
import random
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec

from stream_svc.service.analyze import analyze
from stream_svc.simulator.output import write_job

TUNING_SEEDS = 100_000
BLAMING = ("slow_rank", "stall", "crash")


class Mark(NamedTuple):
    row: str
    right: bool
    note: str = ""  # for the list of misses


class Marked(NamedTuple):
    seed: int
    case: str
    description: str
    marks: list[Mark]


def options(description, jobs, cases=()):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=jobs)
    parser.add_argument(
        "--first-seed",
        type=int,
        default=random.randrange(TUNING_SEEDS, 10**9),
        help=f"tune on seeds below {TUNING_SEEDS:,}; the default is drawn anew from above",
    )
    parser.add_argument("--seeds", type=int, nargs="+", help="these alone, such as a run's misses")
    parser.add_argument("--workers", type=int, default=1)
    if cases:
        parser.add_argument("--kinds", nargs="+", choices=cases, metavar="KIND", help=", ".join(cases))
        parser.add_argument("--keep", type=Path, help="leave each job's files in KEEP/<seed>")
    return parser


def chosen_seeds(arguments, case_of=None):
    """Seeds of other kinds are passed over, so a seed is the same job whatever the options."""
    seeds, seed = arguments.seeds or [], arguments.first_seed
    while not arguments.seeds and len(seeds) < arguments.jobs:
        if case_of is None or not arguments.kinds or case_of(seed) in arguments.kinds:
            seeds.append(seed)
        seed += 1
    return seeds


def played(job, form, keep=None):
    """The truth, and the report as `analyze --json` prints it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep / str(job.seed) if keep else Path(scratch)
        if keep:
            folder.mkdir(parents=True)
        truth = write_job(job, folder, form)
        return truth, as_json(analyze([folder]).report)


def as_json(report):
    return msgspec.json.decode(msgspec.json.encode(report))


def findings(report, *kinds):
    """Those that are over count too."""
    return [each for each in report["findings"] + report["cleared_findings"] if each["kind"] in kinds]


def named(some):
    return {culprit["rank"] for finding in some for culprit in finding["culprits"]}


def sure(some):
    return [finding for finding in some if finding["confidence"] == "high"]


def describe(job, form):
    return f"{form}, tp={job.tp} cp={job.cp} dp={job.dp} ep={job.ep} pp={job.pp}"


def score(mark, seeds, targets, workers):
    """Prints each row's share of right answers, those with a target first, then the misses."""
    with ProcessPoolExecutor(workers) as pool:
        jobs = list(pool.map(mark, seeds))
    rows, misses = defaultdict(list), defaultdict(list)
    for job in jobs:
        for row, right, note in job.marks:
            rows[row].append(right)
            misses[row] += [] if right else [f"  {job.seed}: {job.case}, {job.description}; {note}"]
    print(f"{len(seeds)} jobs, seeds from {min(seeds)}")
    order = [row for row in targets if row in rows] + sorted(rows.keys() - targets.keys())
    for row in order:
        share = sum(rows[row]) / len(rows[row])
        target = (
            f"target {targets[row]:.0%}{'' if share >= targets[row] else ': MISSED'}"
            if row in targets
            else ""
        )
        print(f"{row:62}{sum(rows[row]):>5} of {len(rows[row]):<5}{share:7.1%}  {target}".rstrip())
    for row in order:
        if any(not line.endswith("; ") for line in misses[row]):
            print(f"\nMisses of: {row}", *misses[row], sep="\n")
