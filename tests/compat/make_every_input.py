"""Records the states of `every_input`: `python -m tests.compat.make_every_input ARCHIVE`.

Run it with the code of a release, and give each release an archive of its own.
The machine must be idle.
"""

import contextlib
import gzip
import json
import os
import pickle
import random
import shutil
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import msgpack

from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.kernels import FAULTS, write_canary
from stream_svc.simulator.output import TRUTH_FILE, write_job
from stream_svc.simulator.spec import Fault, Job
from tests.compat import every_input
from tests.formats.lines.test_msmonitor import file_in, step_records
from tests.formats.traces.test_flight_recorder import dump, entry
from tests.formats.traces.test_kineto import trace
from tests.support import export_samples as samples
from tests.support.cluster import copy_in_pieces
from tests.support.databases import write_databases

FIRST, WHOLE = Path("stages/first/files"), Path("stages/whole/files")
SLOW = Job(steps=16, dp=4, microbatches=1, layers=1, faults=(Fault("device", rank=2, factor=2),))
PAIR = Job(steps=6, dp=2, microbatches=1, layers=1)
# Less than a capture waits for its host's records, or what is lost would depend on the moment of the stop.
FIRST_S = 4


def write(name, first, whole):
    """`first` may be the share of `whole` that has been written, or None for no file yet."""
    first = whole[: int(len(whole) * first)] if isinstance(first, float) else first
    for path, data in ((FIRST / name, first), (WHOLE / name, whole)):
        if data is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data.encode() if isinstance(data, str) else data)


def simulate(job, folder, form):
    write_job(job, folder, form)
    (folder / TRUTH_FILE).unlink()
    return sorted(path for path in folder.rglob("*") if path.is_file())


def write_growing():
    for name, job, form in [
        ("capture", SLOW, CaptureFormat(rank_id=True, slice_bytes=1 << 15)),
        ("capture-aicpu", PAIR, CaptureFormat(rank_id=True, dispatch="aicpu")),
        ("capture-v6-no-ranks", PAIR, CaptureFormat(stars="v6", step_marks=True)),
        ("events", SLOW, EventFormat()),
    ]:
        simulate(job, WHOLE / name, form)
        growing = copy_in_pieces(WHOLE / name, FIRST / name, 3, random.Random(0))
        next(growing), next(growing)
        if name in ("capture", "capture-aicpu"):  # in the third, tasks wait for their names
            for path in (WHOLE / name).rglob("unaging*.slice_0"):
                shutil.copy(path, FIRST / path.relative_to(WHOLE))
    for path in simulate(SLOW, Path("plain"), EventFormat()):
        write(f"events-gzip/{path.name}.gz", 0.6, gzip.compress(path.read_bytes()))
    records = "".join(json.dumps(record) + "\n" for step in range(6) for record in step_records(step))
    write(file_in(Path("msmonitor")), 0.55, records)


def write_exports():
    write_databases(SLOW, WHOLE / "export-db")
    for folder in sorted(path for path in (WHOLE / "export-db").iterdir() if path.is_dir())[:2]:
        shutil.copytree(folder, FIRST / "export-db" / folder.name)
    for name in samples.IDENTITY:
        write(f"export-text/{name}", 1.0, samples.text_of(name))
    first_step = {
        "kernel_details.csv": samples.as_csv(samples.KERNELS[:3]),
        "step_trace_time.csv": samples.as_csv(samples.STEPS[:2]),
        "communication.json": json.dumps({"step7": samples.COMMUNICATION["step7"]}),
        "communication_matrix.json": 1.0,
    }
    for name, first in first_step.items():
        write(f"export-text/ASCEND_PROFILER_OUTPUT/{name}", first, samples.text_of(name))
    steps = [*samples.CLUSTER_STEPS, *(["rank", rank, *samples.STEPS[2]] for rank in "13")]
    write("export-cluster/cluster_step_trace_time.csv", samples.as_csv(steps[:4]), samples.as_csv(steps))
    write("export-cluster/cluster_communication.json", 1.0, json.dumps(samples.CLUSTER_COMMUNICATION))


def write_traces():
    for rank, first in enumerate([1.0, 1.0, 0.5, None]):
        write(f"kineto/rank{rank}.json", first, trace().replace('"rank": 3', f'"rank": {rank}'))
    early = pickle.dumps(dump(entry(1), entry(2), entry(3, state="started")))
    late = dump(*map(entry, range(1, 7)))
    write("flight-recorder/trace_1", early, pickle.dumps(late))
    write("flight-recorder/trace_3", 1.0, json.dumps(late))
    write("flight-recorder/trace_5", None, pickle.dumps(late))


def write_kernels():
    canary = write_canary(Path("canary"), FAULTS)
    write(f"sanitizer-log/{canary.record_log.name}", 0.8, canary.record_log.read_bytes())
    write(f"sanitizer-report/{canary.report.name}", 0.7, canary.report.read_bytes())
    for folder, first in (("a", 1.0), ("b", None)):
        write(f"sanitizer-buffer/{folder}/{canary.buffer.name}", first, canary.buffer.read_bytes())
        write(f"graph/{folder}/{canary.graph.relative_to('canary')}", first, canary.graph.read_bytes())


def write_messages():
    first, rest = [], []
    for path in simulate(SLOW, Path("sent-events"), EventFormat()):
        events = [json.loads(line) for line in path.read_text().splitlines()]
        cut = len(events) // 2 + 3
        first.append(("mqtt-events/events", events[:cut]))
        rest.append(("mqtt-events/events", events[cut:]))
    files = simulate(PAIR, Path("sent-capture"), CaptureFormat(rank_id=True))
    growing = copy_in_pieces(Path("sent-capture"), Path("sent-first"), 3, random.Random(1))
    next(growing), next(growing)
    for path in sorted(files, key=lambda path: (path.name.startswith("end_info"), path.suffix == ".done")):
        early, data = Path("sent-first", *path.parts[1:]), path.read_bytes()
        cut = early.stat().st_size if early.exists() else 0
        topic = "/".join(["mqtt-capture/capture", *path.parts[2:]])
        for messages, start, end in ((first, 0, cut), (rest, cut, len(data))):
            if start < end:
                messages.append((topic, {"v": 1, "offset": start, "data": data[start:end]}))
    for stage, messages in ((FIRST, first), (WHOLE, rest)):
        packed = [(f"stream-svc/v1/records/node1/{topic}", msgpack.packb(body)) for topic, body in messages]
        stage.with_name("messages").write_bytes(msgpack.packb(packed))


def play(stage, services, seconds):
    every_input.grow_files(stage)
    for service in services:
        every_input.send_messages(stage, service)
    end_s = time.monotonic() + seconds
    while time.monotonic() < end_s:
        for service in services:
            service.step()
        time.sleep(0.1)
    for service in services:
        service.finish()


def totals(sidecar, run):
    return {
        "sidecar": every_input.totals(every_input.results_of_outbox(sidecar)),
        "run": every_input.totals(run.windows.results),
    }


def record(archive):
    for part in (write_growing, write_exports, write_traces, write_kernels, write_messages):
        part()
    for written_s, stage in ((int(time.time()) - 2, FIRST), (int(time.time()), WHOLE)):
        for path in stage.rglob("*"):
            os.utime(path, (written_s, written_s))
    with every_input.sidecar() as sidecar, every_input.run() as run:
        play("first", (sidecar, run), FIRST_S)
        facts = {"folder": str(Path.cwd()), "stopped": totals(sidecar, run)}
        facts["incidents"] = every_input.incidents(run)
    shutil.rmtree("live")
    for name in ("sidecar", "run"):
        os.rename(name, f"stopped-{name}")
    with every_input.sidecar() as sidecar, every_input.run() as run:
        play("first", (sidecar, run), FIRST_S)
        play("whole", (sidecar, run), 40)  # until msMonitor's last rows are no longer held
        facts["undisturbed"] = totals(sidecar, run)
    Path("facts.json").write_text(json.dumps(facts, indent=1))
    with tarfile.open(archive, "x:xz") as tar:
        for name in ("facts.json", "stages", "stopped-sidecar", "stopped-run"):
            tar.add(name, name.removeprefix("stopped-"))


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        record(target)
