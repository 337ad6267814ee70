"""A sidecar and a `run` that follow one job of every kind of input, in the working folder.

`stages/first` holds the inputs as they were when the services stopped, and `stages/whole` as they end.
Under each, `files/<job>` is copied to `live/<job>`, and `messages` is what an `mqtt://` source receives.
"""

import contextlib
import json
import os
from pathlib import Path

import msgpack
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from stream_svc.analysis.aggregator import Aggregator
from stream_svc.model.options import AnalysisOptions
from stream_svc.outputs.publication import publish
from stream_svc.service.address import Address
from stream_svc.service.job_names import JobNaming, path_pattern
from stream_svc.service.node import NodeSettings
from stream_svc.service.run import Pipeline, RunSettings
from stream_svc.service.sidecar.worker import SidecarWorker
from stream_svc.state.history.query import IncidentQuery
from stream_svc.state.store import Store
from stream_svc.transport.broker import Broker, Credentials
from stream_svc.transport.codec import decode_summary
from stream_svc.transport.link import Message
from stream_svc.transport.topics import MessageKind, NodeTopic

ARCHIVES = sorted(Path(__file__).parent.glob("state-v*-every-input.tar.xz"))
# Readers store absolute paths. This one leads to the working folder of whoever opens the state.
HERE = Path("/proc/self/cwd")
NODE = NodeSettings(
    paths=(HERE / "live",),
    # Its URL names a source's state. Nothing connects to it: messages are handed to the source directly.
    brokers=(Broker("mqtt://127.0.0.1:1", Credentials()),),
    node="node0",
    naming=JobNaming(pattern=path_pattern("live/{job}")),
)
ANALYSIS = AnalysisOptions(expire_s=1e10, retention_days=36_500)  # the samples grow old
# These come from joining a call across ranks. An aggregator stores no half-joined calls.
JOINED = ("bus_bytes_total", "transfer_seconds_total", "waited_for_seconds_total")


@contextlib.contextmanager
def sidecar():
    with contextlib.closing(Store(HERE / "sidecar", "sidecar --node node0")) as store:
        yield SidecarWorker(NODE, store, window_s=5, outbox_bytes=1 << 24)


@contextlib.contextmanager
def run():
    settings = RunSettings(node=NODE, listen=Address("", 0), analysis=ANALYSIS)
    with contextlib.closing(Store(HERE / "run", "run")) as store:
        yield Pipeline(settings, store)


def grow_files(stage):
    """A file that does not change keeps its time stamp, by which readers know that they have read it."""
    source = Path("stages", stage, "files")
    files = sorted(path for path in source.rglob("*") if path.is_file())
    for path in sorted(files, key=lambda path: (path.name.startswith("end_info"), path.suffix == ".done")):
        copy, data = Path("live", path.relative_to(source)), path.read_bytes()
        if not copy.exists() or copy.read_bytes() != data:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
            os.utime(copy, (int(path.stat().st_mtime),) * 2)


def send_messages(stage, service):
    [source] = service.node._subscribed
    for topic, payload in msgpack.unpackb(Path("stages", stage, "messages").read_bytes()):
        source._inbox.put(Message(topic, payload, retained=False))


def results_of_outbox(worker):
    """What an aggregator makes of the summaries that a sidecar has yet to send."""
    aggregator = Aggregator(ANALYSIS, live=False)
    for entry in worker.outbox.waiting():
        topic = NodeTopic(MessageKind.SUMMARY, "node0", entry.job)
        aggregator.ingest(decode_summary(topic, worker.outbox.payload(entry)), 0)
    return aggregator.evaluate(0, final=True)


def incidents(pipeline):
    return json.loads(pipeline.windows.history.incidents_json(IncidentQuery()))["incidents"]


def totals(results):
    """By job: the report's counts, each series of each counter, and who is accused of what."""
    jobs = {}
    for report in (result.report for result in results):
        jobs[report.job] = msgspec.to_builtins(report.counts) | {"ranks": report.ranks_seen}
        for finding in report.findings:
            jobs[report.job][f"{finding.kind} {[culprit.rank for culprit in finding.culprits]}"] = 1
    for family in text_string_to_metric_families(publish(results).metrics.decode()):
        for name, labels, value, *_ in family.samples if family.type == "counter" else ():
            if not name.endswith(JOINED):
                jobs[labels.pop("training_job")][f"{name} {sorted(labels.items())}"] = round(value, 6)
    return jobs
