"""How often the verdict is exactly right, beside the vendor's drill-down.

Each job is drawn at random (2 to 512 ranks, ten steps, a fault or none), written to files by the simulator,
and read by `analyze`. One job in three is written as raw captures, as they look while a job runs: no step
marks, no rank and no group metadata; stalls are always event lines, since captures cannot show them.
A job is right when the ranks named, at any confidence, are exactly the culprits. Jobs are banded by the
measured excess of their mildest culprit's own time. The drill-down is this project's implementation,
which the vendor's test vectors confirm; it is given the true layout and is scored on whole event lines only,
because it needs the groups' roles. It lists up to three ranks, group mates among them by design, so the row
"a culprit listed first" is the fair one for it. Half of the other jobs are poorer event lines: they state no
layout and no roles, or a tenth of the innocent ranks is not recorded.

Thresholds were tuned on seeds below 100,000. By default the seeds are drawn anew from above that.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from stream_svc.model.report import Report
from stream_svc.service.analyze import analyze
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Job
from stream_svc.simulator.truth import Truth
from tests.support.random_jobs import random_job

TUNING_SEEDS = 100_000
LARGE, SMALL, TINY = "15% or more", "8% to 15%", "under 8%"


@dataclass
class Outcome:
    seed: int
    form: str
    truth: Truth
    slow: dict[int, str]  # the cause of each rank named
    stalled: set[int] | None
    others: dict[str, set]  # the subjects of the other kinds of finding
    vendor: list[int] | None

    @property
    def band(self) -> str | None:
        excess = min((culprit.excess or 0 for culprit in self.truth.slow_ranks), default=None)
        return None if excess is None else LARGE if excess >= 0.15 else SMALL if excess >= 0.08 else TINY

    @property
    def culprits(self) -> set[int]:
        return {culprit.rank for culprit in self.truth.slow_ranks}


def _recorded(seed: int) -> tuple[Job, str, CaptureFormat | EventFormat]:
    job = random_job(seed)
    if seed % 3 == 0 and job.name != "stall":
        return job, "capture", CaptureFormat()
    if seed % 6 == 1:
        return job, "events, no layout", EventFormat(layout=False)
    # A transfer is known only with all of its members, and a stall is traced only through recorded ranks.
    if seed % 6 == 4 and job.world_size // job.pp >= 8 and job.name not in ("link", "stall"):
        cluster = Cluster(job)
        faulty = [cluster.targets(fault) for fault in job.faults if fault.kind != "stage"]
        innocent = [rank for rank in range(job.world_size) if not any(targets[rank] for targets in faulty)]
        missing = tuple(random.Random(seed).sample(innocent, max(len(innocent) // 10, 1)))
        recording = replace(job.recording, missing_ranks=missing)
        return replace(job, recording=recording), "events, ranks missing", EventFormat()
    return job, "events", EventFormat()


def play(seed: int) -> Outcome:
    job, form, writer = _recorded(seed)
    with tempfile.TemporaryDirectory() as folder:
        truth = write_job(job, Path(folder), writer)
        report = analyze([Path(folder)]).report
    others = defaultdict(set)
    for finding in report.findings:
        others[finding.kind].add(finding.subject)
    stall = next((finding for finding in report.findings if finding.kind == "stall"), None)
    return Outcome(
        seed=seed,
        form=form,
        truth=truth,
        slow={f.culprits[0].rank: f.cause for f in report.findings if f.kind == "slow_rank"},
        stalled=None if stall is None else {culprit.rank for culprit in stall.culprits},
        others=others,
        vendor=_drill_down(report) if form == "events" else None,
    )


def _drill_down(report: Report) -> list[int]:
    level = (report.vendor_view or {}).get("levels", {}).get("tp", {})
    return [suspect["element"] for suspect in level.get("drill_down", {}).get("top", [])]


def checks(outcome: Outcome):
    """The rows that a job counts in: each with whether we are right, and whether the drill-down is."""
    truth, vendor = outcome.truth, outcome.vendor
    if outcome.band:
        exact = set(outcome.slow) == outcome.culprits
        yield (
            f"exactly the right ranks, {outcome.band}",
            exact,
            None if vendor is None else set(vendor) == outcome.culprits,
        )
        yield (
            "a culprit listed first",
            next(iter(outcome.slow), None) in outcome.culprits,
            None if vendor is None else next(iter(vendor), None) in outcome.culprits,
        )
        for culprit in truth.slow_ranks:
            if culprit.rank in outcome.slow:
                yield "the right cause", outcome.slow[culprit.rank] == culprit.cause, None
    if truth.job.name == "healthy":
        quiet = not outcome.slow and outcome.stalled is None
        yield "healthy: no slow_rank or stall", quiet, None if vendor is None else not vendor
        yield "healthy: no slow stage, link or load", not outcome.others.keys() - {"algorithm"}, None
    else:
        innocent = set(outcome.slow) - outcome.culprits
        yield (
            "faulty: no innocent rank",
            not innocent,
            None if vendor is None else set(vendor) <= outcome.culprits,
        )
    if truth.stalled_ranks:
        yield "stall: exactly the right ranks", outcome.stalled == set(truth.stalled_ranks), None
    if truth.slow_stages:
        yield (
            "slow_stage: the right stage",
            outcome.others["slow_stage"] == set(map(str, truth.slow_stages)),
            None,
        )
    if truth.slow_groups:
        named = outcome.others["slow_link"]
        yield "slow_link: found, in slowed groups only", bool(named) and named <= set(truth.slow_groups), None
    if truth.uneven_load:
        yield "uneven_load: found", bool(outcome.others["uneven_load"]), None


TARGETS = {
    f"exactly the right ranks, {LARGE}": "99%",
    f"exactly the right ranks, {SMALL}": "90%",
    "the right cause": "95%",
    "healthy: no slow_rank or stall": "100%",
}


def _share(results: list[bool]) -> str:
    return f"{sum(results)}/{len(results)} ({sum(results) / len(results):.1%})" if results else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=random.randrange(TUNING_SEEDS, 10**9))
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.jobs)
    ours, theirs, misses = defaultdict(list), defaultdict(list), []
    with ProcessPoolExecutor(arguments.workers) as pool:
        for outcome in pool.map(play, seeds):
            for row, right, vendor_right in checks(outcome):
                ours[row].append(right)
                theirs[row] += [] if vendor_right is None else [vendor_right]
                misses += [] if right else [(row, outcome)]
    print(f"{len(seeds)} jobs, seeds from {seeds[0]}")
    print(f"{'':44}{'stream-svc':20}{'target':8}drill-down")
    for row in sorted(ours):
        print(f"{row:44}{_share(ours[row]):20}{TARGETS.get(row, ''):8}{_share(theirs[row])}")
    for row, outcome in sorted(misses, key=lambda miss: miss[0]):
        job = outcome.truth.job
        wanted = {c.rank: round(c.excess or 0, 3) for c in outcome.truth.slow_ranks[:4]}
        print(
            f"miss: {row}: seed {outcome.seed}, {job.name}, {outcome.form}, "
            f"tp={job.tp} cp={job.cp} dp={job.dp} pp={job.pp}; "
            f"culprits {wanted}; named {sorted(outcome.slow)[:8]}"
        )


if __name__ == "__main__":
    main()
