"""False alarms over long jobs, and how soon a real fault is named, live on a fake clock.

Event lines go through a sidecar for each node and an aggregator, which reports every five seconds. Each seed
plays two jobs. One has up to 8 ranks, no fault, uneven load, evaluations that grow longer, checkpoints and a
stated change of batch size; none of its reports may hold a `slow_rank`, at any confidence. In the other, a
rank of up to 16 turns 25% slow. It must be named by one window after the end of its fifth slow step.
"""

import math
from functools import partial

from benchmarks.scoring import (
    Mark,
    Marked,
    as_json,
    chosen_seeds,
    describe,
    findings,
    named,
    options,
    score,
    sure,
)
from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.engine import play
from tests.support.jobs import simulated, watched
from tests.support.random_workloads import decoy_job, turning_job

WINDOW_S, STEPS_ALLOWED = 5.0, 5
TARGETS = {"decoys: no slow_rank in any report": 1.0, "25% slow: named within five steps and a window": 1.0}


def reports_of(job, **form):
    return {
        time_s: as_json(report)
        for time_s, report in watched(simulated(job, **form), window_s=WINDOW_S).items()
    }


def mark_decoys(seed, steps):
    job = decoy_job(seed, steps=steps)
    reports = reports_of(job, work=True)

    def never(row, pick):
        alarms = [(time_s, each["id"]) for time_s, report in reports.items() for each in pick(report)]
        return Mark(row, not alarms, f"{alarms[0][1]} at {alarms[0][0]:.0f} s" if alarms else "")

    marks = [
        never("decoys: no slow_rank in any report", lambda report: findings(report, "slow_rank")),
        never("decoys: none at high confidence", lambda report: sure(findings(report, "slow_rank"))),
        never("decoys: no stall or crash", lambda report: findings(report, "stall", "crash")),
        never("decoys: no job_slowdown", lambda report: findings(report, "job_slowdown")),
    ]
    return Marked(seed, job.name, describe(job, "events with work"), marks)


def mark_turning(seed):
    job = turning_job(seed)
    [fault], reports = job.faults, reports_of(job)
    starts_s = [step.start[fault.rank] / 1e9 for step in play(Cluster(job))]

    def in_time(row, pick):
        times = [
            time_s
            for time_s, report in reports.items()
            if fault.rank in named(pick(findings(report, "slow_rank")))
        ]
        first_s = min((time_s for time_s in times if time_s > starts_s[fault.onset]), default=math.inf)
        late_s = first_s - starts_s[fault.onset + STEPS_ALLOWED] - WINDOW_S
        return Mark(row, bool(late_s <= 0), f"{late_s:.1f} s late")

    innocent = set().union(*(named(findings(report, "slow_rank")) for report in reports.values())) - {
        fault.rank
    }
    marks = [
        in_time("25% slow: named within five steps and a window", list),
        in_time("25% slow: the same, at high confidence", sure),
        Mark("25% slow: nobody else is named", not innocent, f"named {sorted(innocent)}"),
    ]
    return Marked(seed, job.name, describe(job, "events"), marks)


def main():
    parser = options(__doc__, 100)
    parser.add_argument("--steps", type=int, default=2000, help="of each job with decoys; at least 12")
    parser.add_argument("--only", choices=("decoys", "turning"))
    arguments = parser.parse_args()
    for name, mark in (("turning", mark_turning), ("decoys", partial(mark_decoys, steps=arguments.steps))):
        if arguments.only in (None, name):
            score(mark, chosen_seeds(arguments), TARGETS, arguments.workers)


if __name__ == "__main__":
    main()
