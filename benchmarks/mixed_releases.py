"""A cluster in the middle of an upgrade: `python -m benchmarks.mixed_releases --baseline PATH`.

Two sidecars and an aggregator of each checkout run as real processes on one Mosquitto. Each aggregator
has a copy of each job from either kind of sidecar. The jobs are large enough for this checkout's sidecars to
settle calls, and each has a fault within a node. While it is being written, a sidecar of each kind is killed
and started again.

Each aggregator must give the counts of `analyze`, and the same sum of waits from either kind. This checkout's
must give the findings of `analyze`, and the baseline's name the ranks that it names from its own sidecars.
"""

import argparse
import contextlib
import json
import math
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.baseline import add_baseline_option, stream_svc_of
from stream_svc.analysis.node.settling import MIN_WORLD_SIZE
from stream_svc.model.report import report_json
from stream_svc.service.analyze import analyze
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import TRUTH_FILE, write_job
from stream_svc.simulator.spec import Fault, Job
from tests.support.cluster import copy_in_pieces, verdict
from tests.support.mosquitto import Mosquitto
from tests.support.services import Service

FAULTS = {
    "slow-rank": Fault("device", rank=13, factor=1.5),
    "slow-link": Fault("link", rank=13, role="tp", factor=4),
    "stall": Fault("stall", rank=13, onset=12),
    "mismatch": Fault("other_op", rank=13, role="tp", onset=12),
}
NAMES, HALVES = ("ours", "baseline"), ("left", "right")
CARDS, PIECES, WINDOW_S, TIMEOUT_S = 8, 4, 1, 60


def stage(folder, fault):
    """Gives the report of `analyze`. The nodes' files are shared out between the two halves."""
    job = Job(steps=16, tp=CARDS, dp=MIN_WORLD_SIZE // CARDS, microbatches=2, kernels=1, faults=(fault,))
    write_job(job, folder, EventFormat())
    (folder / TRUTH_FILE).unlink()
    for place, node in enumerate(sorted(folder.iterdir())):
        (folder / HALVES[place % 2]).mkdir(exist_ok=True)
        node.rename(folder / HALVES[place % 2] / node.name)
    return json.loads(report_json(analyze([folder]).report))


def start(stack, folder, checkouts):
    """An aggregator and two sidecars of each, by its name. A job's name begins with those two."""
    broker, aggregators, sidecars = stack.enter_context(Mosquitto(folder / "broker")), {}, {}
    for name, checkout in checkouts.items():
        common, program = ("--broker", broker.url, "--window", WINDOW_S), stream_svc_of(checkout)
        share = [f"--job={name}-{kind}-{job}" for kind in NAMES for job in FAULTS]
        aggregators[name] = stack.enter_context(Service("aggregate", *common, *share, program=program))
        for half in HALVES:
            source, node = folder / name / half, f"{name}-{half}"
            options = (
                source,
                "--node",
                node,
                "--job-pattern",
                f"{source}/{{job}}",
                "--state-dir",
                folder / node,
            )
            sidecars[name, half] = stack.enter_context(Service("sidecar", *options, *common, program=program))
    for service in (*aggregators.values(), *sidecars.values()):
        service.ready()
    return aggregators, sidecars


def feed(folder, job, sidecars):
    copies = [
        copy_in_pieces(
            folder / job / half, folder / kind / half / f"{name}-{kind}-{job}", PIECES, random.Random(0)
        )
        for kind, half in sidecars
        for name in NAMES
    ]
    for piece, *_ in zip(*copies, strict=True):
        time.sleep(2 * WINDOW_S)
        for (_, half), sidecar in sidecars.items():
            if piece == PIECES // 2 and half == HALVES[0]:
                sidecar.kill()
                sidecar.start()
                sidecar.ready()


class Outcome(NamedTuple):
    counts: dict
    verdict: list
    waited_s: float

    @property
    def named(self):
        return [finding for finding in self.verdict if finding[2]]


def outcome_of(aggregator, job):
    report, waits = aggregator.report(job), "rank_waited_for_seconds_total"
    return Outcome(report["counts"], verdict(report), aggregator.metrics().total(waits, training_job=job))


def misses(outcomes, expected):
    """`outcomes` is by the names of the aggregator and of the sidecars."""
    ours, theirs = ([outcomes[name, kind] for kind in NAMES] for name in NAMES)
    checks = {
        "counts": all(each.counts == expected["counts"] for each in outcomes.values()),
        "findings": all(each.verdict == verdict(expected) for each in ours),
        "waits": all(math.isclose(each[0].waited_s, each[1].waited_s) for each in (ours, theirs)),
        "the baseline's culprits": theirs[0].named == theirs[1].named,
    }
    return [what for what, holds in checks.items() if not holds]


def await_agreement(aggregators, job, expected):
    """Gives the last outcomes, and what is wrong with them."""
    deadline_s = time.monotonic() + TIMEOUT_S
    while True:
        time.sleep(3 * WINDOW_S)
        outcomes = {
            (name, kind): outcome_of(aggregators[name], f"{name}-{kind}-{job}")
            for name in NAMES
            for kind in NAMES
        }
        if not (wrong := misses(outcomes, expected)) or time.monotonic() > deadline_s:
            return outcomes, wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_baseline_option(parser)
    if (baseline := parser.parse_args().baseline) is None:
        parser.error("it needs --baseline")
    has_failed = False
    with tempfile.TemporaryDirectory() as path, contextlib.ExitStack() as stack:
        folder = Path(path)
        aggregators, sidecars = start(stack, folder, dict(zip(NAMES, (None, baseline), strict=True)))
        for job, fault in FAULTS.items():
            expected = stage(folder / job, fault)
            feed(folder, job, sidecars)
            outcomes, wrong = await_agreement(aggregators, job, expected)
            print(f"{job}: {'wrong ' + ', '.join(wrong) if wrong else 'passed'}")
            for (name, kind), each in outcomes.items():
                waits = f"waits {each.waited_s:6.2f} s"
                print(f"  aggregator: {name:<10}sidecars: {kind:<10}{waits}  {each.verdict}", flush=True)
            has_failed |= bool(wrong)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
