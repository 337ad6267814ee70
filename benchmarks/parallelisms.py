"""Every parallelism and fault of examples/train_parallel.py, as a real torchrun job of four ranks on gloo.

Each job runs under `exec`. Its verdict is taken live from `run`, and again from `analyze` when it has ended.
It takes about half an hour, and wants an idle machine. Names on the command line pick cases by prefix.
The cases of Hugging Face's Trainer run only where transformers and accelerate are installed.
"""

import argparse
import contextlib
import importlib.util
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.probe.events import analyze, of_kind, read_events
from tests.probe.torchrun import Job, torchrun
from tests.support.needs import ROOT, STREAM_SVC, free_port

EXAMPLE = ROOT / "examples/train_parallel.py"
TRAINER = ROOT / "examples/train_hugging_face.py"
PARALLELISMS = ("ddp", "fsdp", "hsdp", "tp", "tp-dp", "pp", "pp-dp", "experts")
RANK, STEPS, AT_STEP, TIMEOUT_S = 2, 80, 25, 25
NAMED_WITHIN_S = 15
# Two of the service's windows, after the job has ended.
PUBLISHED_WITHIN_S = 10


class Case(NamedTuple):
    parallelism: str
    fault: str
    kind: str | None = None  # of the one finding; None when there must be none
    fields: tuple[tuple[str, str], ...] = ()
    ends_by: signal.Signals | None = None  # sent to torchrun
    times_out: bool = False

    @property
    def name(self):
        ending = f"-{self.ends_by.name}" if self.ends_by else "-timeout" * self.times_out
        return f"{self.parallelism}/{self.fault}{ending}"


CASES = [
    *(
        # Without replicas a slow rank has no like peer, so it is a slow stage.
        Case(parallelism, fault, "slow_stage" if (parallelism, fault) == ("pp", "slow") else kind)
        for parallelism in PARALLELISMS
        for fault, kind in (("none", None), ("slow", "slow_rank"), ("hang", "stall"))
    ),
    Case("experts", "hot-expert", "uneven_load", (("detail", "experts"),)),
    Case("ddp", "long-batches", "uneven_load"),
    Case("ddp", "loader", "slow_rank", (("detail", "data_loader"),)),
    Case("ddp", "garbage", "slow_rank", (("detail", "garbage_collection"),)),
    Case("ddp", "save"),
    Case("ddp", "exception", "crash", (("cause", "exception"),)),
    Case("ddp", "kill", "crash", (("cause", "killed"),)),
    Case("ddp", "short-shard", "stall", (("cause", "exited"),), times_out=True),
    Case("ddp", "mismatch", "stall", (("cause", "mismatch"),), times_out=True),
    Case("ddp", "mismatch-size", "stall", (("cause", "mismatch"),), times_out=True),
    Case("ddp", "hang", "stall", times_out=True),
    Case("ddp", "hang-at-start", "stall", times_out=True),
    Case("ddp", "none", ends_by=signal.SIGINT),
    Case("ddp", "none", ends_by=signal.SIGTERM),
]
if importlib.util.find_spec("transformers"):
    CASES += [Case("trainer", "save"), Case("trainer", "slow", "slow_rank")]


def ranks_of(finding):
    return [culprit["rank"] for culprit in finding["culprits"]]


def is_right(case, findings):
    if case.kind is None:
        return not findings
    if case.kind == "slow_stage":  # its only rank may be named too, as a guess
        findings = [each for each in findings if (each["confidence"], ranks_of(each)) != ("low", [RANK])]
    if [finding["kind"] for finding in findings] != [case.kind]:
        return False
    (finding,) = findings
    ranks = ranks_of(finding)
    blames_right = ranks == [RANK] or (case.kind in ("uneven_load", "slow_stage") and not ranks)
    blames_right = blames_right and (case.kind != "slow_stage" or finding["stage"] == RANK)
    return blames_right and finding.items() >= dict(case.fields).items()


def brief(finding):
    ranks = ranks_of(finding)
    return " ".join(filter(None, (finding["kind"], str(ranks), finding.get("cause"), finding.get("detail"))))


def watch(case, job, service):
    """The findings that were ever published, each as it last stood, and the seconds that a stall took."""
    seen, stall_s, signalled = {}, None, False
    hangs = case.fault == "hang" and not case.times_out
    alive_at = time.monotonic()
    while time.monotonic() - alive_at < PUBLISHED_WITHIN_S:
        if job.process.poll() is None:
            alive_at = time.monotonic()
        with contextlib.suppress(OSError):
            for finding in json.loads(service.get("/api/v1/jobs/ddp"))["findings"]:
                seen[finding["kind"], str(finding["culprits"])] = finding
        steps = of_kind(read_events(job.out, RANK), "step")
        if hangs and steps and steps[-1]["step"] == AT_STEP - 1:
            stall_s = time.time() - steps[-1]["end_ns"] / 1e9
            if any(kind == "stall" for kind, _ in seen) or stall_s > 2 * NAMED_WITHIN_S:
                break
        if case.ends_by and len(steps) >= AT_STEP and not signalled:
            job.process.send_signal(case.ends_by)
            signalled = True
        time.sleep(0.5)
    return list(seen.values()), stall_s


@contextlib.contextmanager
def following(out, log):
    """Unlike `exec --serve`, this service outlives the job."""
    port = free_port()
    with subprocess.Popen([*STREAM_SVC, "run", out, "--listen", f"127.0.0.1:{port}"], stderr=log) as process:
        try:
            yield Job(out, process, port)
        finally:
            process.terminate()


def script_of(case):
    if case.parallelism == "trainer":
        return [TRAINER, f"--steps={STEPS}", *[f"--slow-rank={RANK}"] * (case.fault == "slow")]
    arguments = [f"--parallelism={case.parallelism}", f"--fault={case.fault}", f"--rank={RANK}"]
    arguments += [f"--steps={STEPS}", f"--at-step={AT_STEP}", *[f"--timeout={TIMEOUT_S}"] * case.times_out]
    return [EXAMPLE, *arguments]


def run(case, folder):
    (folder / "events").mkdir(parents=True)
    with (
        (folder / "torchrun.log").open("w") as log,
        following(folder / "events", log) as service,
        torchrun(folder / "events", *script_of(case), log=log) as job,
    ):
        live, stall_s = watch(case, job, service)
    report = analyze(folder / "events")
    right = is_right(case, live) and is_right(case, report["findings"]) and (stall_s or 0) <= NAMED_WITHIN_S
    if case.kind is None and case.ends_by is None:
        right = right and report["status"] == "healthy"
    print(
        f"{'ok    ' if right else 'MISSED'} {case.name:26} live: {', '.join(map(brief, live)) or 'nothing'}"
        + (f" after {stall_s:.1f} s" if stall_s else "")
        + f"; afterwards: {', '.join(map(brief, report['findings'])) or report['status']}",
        flush=True,
    )
    return right


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[""], help="such as fsdp, or ddp/kill")
    parser.add_argument("--keep", type=Path, help="a new folder for the jobs' events and output")
    arguments = parser.parse_args()
    # A shell starts background jobs with Ctrl-C ignored, and torchrun's workers would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    cases = [case for case in CASES if case.name.startswith(tuple(arguments.names))]
    with tempfile.TemporaryDirectory() as scratch:
        results = [
            run(case, (arguments.keep or Path(scratch)) / case.name.replace("/", "-")) for case in cases
        ]
    print(f"{sum(results)} of {len(results)} right")
    sys.exit(not (results and all(results)))


if __name__ == "__main__":
    main()
