"""How often the verdict on a job's speed is right, and how near its costs are to the truth.

Each job is drawn at random, written to files by the simulator, and read by `analyze`. Even seeds are plain
jobs: 2 to 512 ranks, ten steps, and a steady fault or none. Odd seeds have up to 32 ranks and 24 or 60 steps,
with uneven load, faults that come and go, job-wide slowdowns, or decoys. One job in three is written as raw
captures, as they look while a job runs: no step marks, no rank and no group metadata. Stalls and changes of
batch size are always event lines, since captures cannot state them. Half of the other jobs are poorer event
lines: they state no layout and no roles, or a tenth of the innocent ranks is not recorded. Half of the event
lines state each step's work.

A job is right when the ranks named, at any confidence and in findings open or over, are exactly the culprits.
A true cost comes from playing the job again without the fault or load. It is a share of the time in steps, so
checkpoints and evaluations are no part of it. Of several findings for one fault, the costliest is scored; a
fault with episodes is right only if all of them are.

These are left out:
- the cost and cause of what was not found;
- whether load, or a job-wide fault, that costs under 10% is found;
- an episode that the job's end cuts to under four steps, unless it is reported;
- the goodput of a stalled job, which `scorecard_endings` scores.
The true goodput counts a healthy job's noise as training, and so its rare pauses too.

The vendor's drill-down is this project's implementation, which the vendor's test vectors confirm. It is
scored on whole event lines only, because it needs the groups' roles. It lists up to three ranks, group mates
among them by design, so "a culprit listed first" is the fair row for it.
"""

import math
import random
from dataclasses import replace
from functools import partial

from benchmarks.scoring import (
    BLAMING,
    Mark,
    Marked,
    chosen_seeds,
    describe,
    findings,
    named,
    options,
    played,
    score,
    sure,
)
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.spec import Fault
from tests.support.random_jobs import CASES, random_job
from tests.support.random_workloads import WORKLOAD_CASES, random_workload

MILD = {"8_percent": 1.08, "5_percent": 1.05}  # one card's kernels, from the first step
COST_TOLERANCE, GOODPUT_TOLERANCE = 0.05, 0.03
NOTICEABLE = 0.1  # of the step: load and job-wide faults that cost less need not be reported
SHORTEST_EPISODE, ONSET_TOLERANCE = 4, 2  # in steps. Inferred ones are counted from the first whole step

TARGETS = {
    "no innocent rank at high confidence": 1.0,
    "exactly the right ranks": 0.95,
    "exactly the right ranks, a card 8% slow": 0.95,
    "exactly the right ranks, a card 5% slow": 0.8,
    "the cost within 0.05": 0.9,
    "the right cause": 0.95,
    "goodput within 0.03": 1.0,
}


def drawn(seed, max_ranks=512):
    if seed % 2:
        return random_workload(seed, max_ranks=min(max_ranks, 32))
    draw = random.Random(f"mild {seed}")
    if draw.random() < 0.7:
        return random_job(seed, max_ranks=max_ranks)
    case, job = draw.choice(list(MILD)), random_job(seed, max_ranks=max_ranks, case="healthy")
    return replace(
        job, name=case, faults=(Fault("device", draw.randrange(job.world_size), factor=MILD[case]),)
    )


def recorded(job):
    draw = random.Random(f"form {job.seed}")
    form = draw.choice(("capture", "capture", "events", "events", "no layout", "ranks missing"))
    if form == "capture" and job.name not in ("stall", "resize"):
        return job, form, CaptureFormat()
    lines = EventFormat(work=job.name == "resize" or draw.random() < 0.5, received_bytes=draw.random() < 0.5)
    name = "events with work" if lines.work else "events"
    if form == "no layout":
        return job, f"{name}, {form}", replace(lines, layout=False)
    # A transfer is known only with all of its members, and a stall is traced only through recorded ranks.
    needs_all = any(fault.kind in ("link", "stall") for fault in job.faults)
    if form == "ranks missing" and job.world_size // job.pp >= 8 and not needs_all:
        cluster = Cluster(job)
        aimed = [fault for fault in job.faults if fault.rank is not None or fault.node is not None]
        innocent = sorted(set(range(job.world_size)).difference(*map(cluster.target_ranks, aimed)))
        missing = tuple(draw.sample(innocent, max(len(innocent) // 10, 1)))
        return replace(job, recording=replace(job.recording, missing_ranks=missing)), f"{name}, {form}", lines
    return job, name, lines


def rank_marks(truth, report):
    case, slow = truth.job.name, findings(report, "slow_rank")
    culprits = {each.rank for each in truth.slow_ranks}
    exact = named(slow) == culprits and named(findings(report, "stall", "crash")) == set(truth.stalled_ranks)
    wanted = {each.rank: round(each.excess or 0, 3) for each in truth.slow_ranks[:4]} or truth.stalled_ranks
    note = f"culprits {wanted}; named {sorted(named(findings(report, *BLAMING)))[:8]}"
    innocent = named(sure(findings(report, *BLAMING))) - culprits - set(truth.stalled_ranks)
    yield Mark("no innocent rank at high confidence", not innocent, note)
    yield Mark("exactly the right ranks", exact, note)
    yield Mark(f"right ranks by kind: {case}", exact)
    if case in MILD:
        yield Mark(f"exactly the right ranks, a card {MILD[case] - 1:.0%} slow", exact, note)
    causes = {rank: finding.get("cause") for finding in slow for rank in named([finding])}
    for each in truth.slow_ranks:
        if each.rank in causes:
            yield Mark(
                "the right cause", causes[each.rank] == each.cause, f"{causes[each.rank]} for {each.cause}"
            )


def drill_down_marks(truth, report):
    level = (report.get("vendor_view") or {}).get("levels", {}).get("tp", {})
    suspects = [suspect["element"] for suspect in level.get("drill_down", {}).get("top", [])]
    culprits, ours = {each.rank for each in truth.slow_ranks}, findings(report, "slow_rank")
    if not truth.stalled_ranks:
        yield Mark("drill-down: exactly the right ranks", set(suspects) == culprits)
    if culprits:
        yield Mark("drill-down: a culprit listed first", bool(set(suspects[:1]) & culprits))
        yield Mark("drill-down's jobs: we list a culprit first", bool(named(ours[:1]) & culprits))


def cost_marks(what, true_ratio, found):
    if found:
        stated = max(finding.get("lost_ratio", -1) for finding in found)
        near = stated >= 0 and abs(stated - true_ratio) <= COST_TOLERANCE
        yield Mark("the cost within 0.05", near, f"{what} {stated:.3f} for {true_ratio:.3f}")


def fault_marks(truth, report):
    for harm in truth.faults:
        found = findings(report, harm.kind)
        if harm.kind == "slow_rank":
            found = [finding for finding in found if named([finding]) & set(harm.ranks)]
        if harm.kind == "job_slowdown" and harm.cost.lost_ratio >= NOTICEABLE:
            causes = [finding.get("cause") for finding in found]
            yield Mark(
                "job_slowdown: found, with its cause", harm.cause in causes, f"{causes} for {harm.cause}"
            )
        if truth.job.name == "episodes":
            yield from episode_marks(harm, found)
        elif harm.cost:
            yield from cost_marks(harm.kind, harm.cost.lost_ratio, found)
    if truth.slow_stages:
        stages = {finding.get("stage") for finding in findings(report, "slow_stage")}
        yield Mark("slow_stage: the right stage", stages == set(truth.slow_stages), f"named {stages}")
    for harm in (each for each in truth.faults if each.kind == "slow_link"):
        groups = {finding["subject"] for finding in findings(report, "slow_link")}
        right = bool(groups) and groups <= set(truth.slow_groups)
        note = f"named {len(groups)} groups, for a cost of {harm.cost.lost_ratio:.3f}"
        yield Mark("slow_link: found, in slowed groups only", right, note)


def episode_marks(harm, found):
    """Each episode is a finding of its own, which begins with it and has the cost of its steps alone."""
    counts, costs = [], []
    for episode in harm.episodes:
        own = [
            each for each in found if abs(each["evidence"]["first_step"] - episode.onset) <= ONSET_TOLERANCE
        ]
        if own or episode.end - episode.onset >= SHORTEST_EPISODE:
            counts.append(len(own))
            costs += cost_marks("an episode", episode.lost_seconds / episode.step_seconds, own)
    is_each = counts == [1] * len(found)
    yield Mark("episodes: one finding for each", is_each, f"{len(found)} findings; by episode {counts}")
    yield from sorted(costs, key=lambda mark: mark.right)[:1]


def load_marks(truth, report):
    found = findings(report, "uneven_load")
    details = [finding.get("detail") for finding in found]
    for detail, cost in truth.load_costs.items():
        if cost.lost_ratio >= NOTICEABLE:
            yield Mark("uneven_load: found", bool(found), f"{detail} costs {cost.lost_ratio:.2f}")
            if found:
                yield Mark("uneven_load: the right detail", detail in details, f"{details} for {detail}")
        # Pauses have a finding of their own. All other load shares one, which names the largest part.
        is_only = detail != "pauses" and len(truth.load_costs.keys() - {"pauses"}) == 1
        alike = [e for e in found if e.get("detail") == detail or (is_only and e.get("detail") != "pauses")]
        yield from cost_marks(detail, cost.lost_ratio, alike)
    if not truth.faults:
        false = [each["id"] for each in findings(report, "slow_stage", "slow_link", "job_slowdown")]
        false += [] if truth.uneven_load else [each["id"] for each in found]
        yield Mark("no fault: no stage, link, slowdown or false load", not false, " ".join(false[:4]))


def mark(seed, max_ranks, keep):
    job, form, writer = recorded(drawn(seed, max_ranks))
    truth, report = played(job, writer, keep)
    marks = [*rank_marks(truth, report), *fault_marks(truth, report), *load_marks(truth, report)]
    if form in ("events", "events with work"):
        marks += drill_down_marks(truth, report)
    if not truth.stalled_ranks:
        stated, true = (report.get("goodput") or {}).get("ratio", math.nan), truth.goodput.ratio
        marks.append(
            Mark(
                "goodput within 0.03", abs(stated - true) <= GOODPUT_TOLERANCE, f"{stated:.3f} for {true:.3f}"
            )
        )
    return Marked(seed, job.name, describe(job, form), marks)


def main():
    parser = options(__doc__, 500, [*CASES, *MILD, *WORKLOAD_CASES])
    parser.add_argument("--max-ranks", type=int, default=512, help="fewer is quicker, but draws other jobs")
    arguments = parser.parse_args()
    seeds = chosen_seeds(arguments, lambda seed: drawn(seed, arguments.max_ranks).name)
    score(
        partial(mark, max_ranks=arguments.max_ranks, keep=arguments.keep), seeds, TARGETS, arguments.workers
    )


if __name__ == "__main__":
    main()
