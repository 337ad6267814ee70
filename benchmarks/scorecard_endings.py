"""How often `analyze` names the rank that broke a job, and nobody else.

Each job has 3 to 32 ranks and one ending, and is written as event lines. The others wait for ever, time out,
fail with connection errors or are ended by a launcher, and one job in three restarts. Half lose up to 2% of
their lines, and half lack the files of up to an eighth of their ranks, which may be the culprit's. Three in
four have heartbeats. Where the recording is flawed, the right rank cannot always be known, but a wrong one
must never be named with high confidence.
"""

import random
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
from stream_svc.simulator.events import EventFormat
from tests.support.random_workloads import ENDING_CASES, random_ending

TARGETS = {"no innocent rank at high confidence": 1.0}
HEARTBEAT_S = 2.0


def mark(seed, keep):
    job, draw = random_ending(seed), random.Random(f"form {seed}")
    form = EventFormat(heartbeat_s=HEARTBEAT_S * (draw.random() < 0.75), attempts=draw.random() < 0.75)
    truth, report = played(job, form, keep)
    [harm], found = truth.faults, findings(report, "stall", "crash")
    culprits, recording = set(harm.ranks), job.recording
    said = [
        (each["kind"], each.get("cause"), sorted(named([each]))[:6], each["confidence"]) for each in found
    ]
    note = f"culprits {harm.ranks}; found {said}"
    exact, whole = named(found) == culprits, not recording.lost and not recording.missing_ranks
    marks = [
        Mark(
            "no innocent rank at high confidence", named(sure(findings(report, *BLAMING))) <= culprits, note
        ),
        Mark(f"exactly the right ranks, {'whole' if whole else 'flawed'} recording", exact, note),
        Mark(f"right ranks by kind: {job.name}", exact),
    ]
    if exact and harm.cause and not culprits & set(recording.missing_ranks):
        right = any((each["kind"], each.get("cause")) == (harm.kind, harm.cause) for each in found)
        marks.append(Mark("the right kind and cause", right, note))
    if job.lifecycle.restart_s is None:
        marks.append(Mark("a broken job is not healthy", report["status"] != "healthy", note))
    elif report.get("goodput"):
        stated, true = report["goodput"]["ratio"], truth.goodput.ratio
        marks.append(Mark("goodput within 0.03", abs(stated - true) <= 0.03, f"{stated:.3f} for {true:.3f}"))
    facts = {**vars(job.lifecycle), "lost": recording.lost, "missing": recording.missing_ranks}
    facts |= {"no_heartbeats": not form.heartbeat_s, "no_attempts": not form.attempts, "startup_s": 0}
    circumstances = " ".join(
        key if value is True else f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in facts.items()
        if value
    )
    return Marked(seed, job.name, describe(job, circumstances), marks)


def main():
    arguments = options(__doc__, 200, ENDING_CASES).parse_args()
    seeds = chosen_seeds(arguments, lambda seed: random_ending(seed).name)
    score(partial(mark, keep=arguments.keep), seeds, TARGETS, arguments.workers)


if __name__ == "__main__":
    main()
