"""A small cluster of real processes, and simulated jobs to feed it."""

import contextlib
import json
from pathlib import Path

from stream_svc.model.report import report_json
from stream_svc.service.analyze import analyze
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.cluster import DEFAULT_EPOCH_NS
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import TRUTH_FILE, write_job
from stream_svc.simulator.spec import Fault, Job
from tests.support.mosquitto import Mosquitto
from tests.support.needs import eventually
from tests.support.services import Service

WINDOW_S = 0.25
NODES = ("node0", "node1")


def simulate(
    folder,
    *,
    seed=0,
    raw=False,
    slow_rank=5,
    name="sim",
    steps=40,
    dp=4,
    onset=0,
    fault=None,
    exit_lines=True,
    epoch_ns=DEFAULT_EPOCH_NS,
):
    """A job of 8 ranks on 2 nodes, with a slow rank or another `fault`. Gives what `analyze` says of it."""
    fault = fault or Fault("device", rank=slow_rank, factor=1.5, onset=onset)
    job = Job(name=name, seed=seed, steps=steps, tp=2, dp=dp, cards=(4,), microbatches=1, faults=(fault,))
    write_job(job, folder, CaptureFormat() if raw else EventFormat(exit_lines=exit_lines), epoch_ns=epoch_ns)
    (folder / TRUTH_FILE).unlink()
    report = json.loads(report_json(analyze([folder]).report))
    [(kind, cause, ranks)] = [each for each in verdict(report) if each[0] != "algorithm"]
    assert ranks == [fault.rank], report["findings"]
    assert (kind, cause) == ("slow_rank", "device") if fault.kind == "device" else kind == fault.kind
    return report


def verdict(report):
    return [
        (finding["kind"], finding.get("cause"), [culprit["rank"] for culprit in finding["culprits"]])
        for finding in report["findings"]
    ]


def outcome(report):
    return report["counts"], report["ranks_seen"], report["world_size"], verdict(report)


def await_outcome(service, job, expected, timeout_s=60):
    seen = [None]

    def agrees():
        seen[0] = outcome(service.report(job))
        return seen[0] == outcome(expected)

    try:
        eventually(agrees, f"job {job} to agree with `analyze`", timeout_s)
    except BaseException as failure:
        failure.add_note(f"expected {outcome(expected)}\ngot      {seen[0]}")
        raise


def dips(prometheus):
    """The counters of jobs that have ever gone down, which `increase()` would turn into a spike."""
    names = json.loads(prometheus.get("/api/v1/label/__name__/values"))["data"]
    counters = [name for name in names if name.endswith(("_total", "_count", "_sum"))]
    return [
        (name, series["metric"])
        for name in counters
        for series in prometheus.query(f'resets({name}{{training_job!=""}}[1d]) > 0')
    ]


def copy_in_pieces(source, target, pieces, chance, host_lead=0):
    """Grow a copy of a folder, cut anywhere, and yield after each piece. Marks of the end come last.

    A capture's host files may lead by some pieces. Then no task waits for its name, however long a pause is.
    """
    files = [path for path in sorted(source.rglob("*")) if path.is_file()]
    last = [path for path in files if path.name.startswith("end_info") or path.suffix == ".done"]
    growing = [path for path in files if path not in last and _grows(path)]
    streams = {}
    for path in sorted(growing, key=lambda path: (len(path.name), path.name)):
        streams.setdefault(str(path).partition(".slice_")[0], []).append(path)

    def append(path, data):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("ab") as file:
            file.write(data)

    for path in sorted(set(files) - {*last, *growing}):
        append(path, path.read_bytes())
    done = dict.fromkeys(streams, 0)
    for piece in range(1, pieces + 1):
        for stream, slices in streams.items():
            total = sum(path.stat().st_size for path in slices)
            reached = piece - chance.random() + host_lead * ("host" in slices[0].relative_to(source).parts)
            until = total if piece == pieces else int(total * min(reached / pieces, 1))
            start = 0
            for path in slices:
                data = path.read_bytes()
                if part := data[max(done[stream] - start, 0) : max(until - start, 0)]:
                    append(path, part)
                start += len(data)
            done[stream] = until
        yield piece
    for path in sorted(last, key=lambda path: path.name.startswith("end_info")):
        append(path, path.read_bytes())


def _grows(path):
    is_data = path.suffix == ".jsonl" or (".slice_" in path.name and "expand_stream_spec" not in path.name)
    return is_data and path.stat().st_size > 0


class Cluster(contextlib.ExitStack):
    """Mosquitto, an aggregator and a sidecar for each node. A job's files go to `live/<node>/<job>`."""

    def __init__(self, folder, window_s=WINDOW_S, expire_s=600):
        super().__init__()
        self.folder, self.window_s, self._expire_s = Path(folder), window_s, expire_s

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.broker = stack.enter_context(Mosquitto(self.folder / "broker"))
            self.aggregator = stack.enter_context(
                self._service("aggregate", "aggregator", "--expire", self._expire_s)
            )
            self.sidecars = [stack.enter_context(self._sidecar(node)) for node in NODES]
            for service in (self.aggregator, *self.sidecars):
                service.ready()
            self.push(stack.pop_all())
        return self

    def _sidecar(self, node):
        source = self.folder / "live" / node
        return self._service("sidecar", node, source, "--node", node, "--job-pattern", f"{source}/{{job}}")

    def _service(self, command, name, *arguments):
        common = ("--broker", self.broker.url, "--window", self.window_s, "--state-dir", self.folder / name)
        return Service(command, *arguments, *common)

    def feed(self, staged, job, pieces, chance):
        copies = [
            copy_in_pieces(staged / node, self.folder / "live" / node / job, pieces, chance, host_lead=2)
            for node in NODES
        ]
        for piece, *_ in zip(*copies, strict=True):
            yield piece
