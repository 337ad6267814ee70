"""A value that cannot be loaded is said so, and costs its own input or job alone."""

import contextlib
import sqlite3
import zlib

import msgpack
import pytest

from stream_svc.model.options import AnalysisOptions
from stream_svc.service.address import Address
from stream_svc.service.job_names import JobNaming, path_pattern
from stream_svc.service.node import NodeSettings
from stream_svc.service.run import Pipeline, RunSettings
from stream_svc.service.sidecar.worker import SidecarWorker
from stream_svc.state.store import DATABASE, Store
from stream_svc.transport.broker import Broker, Credentials
from stream_svc.transport.link import Message
from tests.compat.every_input import results_of_outbox
from tests.support.lines import EPOCH, MS, append

JOBS = ("hurt", "sound", "sent")  # the last comes from an MQTT source


def calls(number):
    start = EPOCH + number * 10 * MS
    call = {"kind": "collective", "rank": 0, "group": "g", "op": "all_reduce", "seq": number}
    return [{"kind": "rank", "rank": 0}, call | {"start_ns": start, "end_ns": start + MS}]


def serve(service, folder, number):
    """Starts, reads one more call of each job, and stops. Gives the reports and the count of failures."""
    node = NodeSettings(
        paths=(folder / "in",),
        brokers=(Broker("mqtt://127.0.0.1:1", Credentials()),),  # never connected to
        node="node0",
        naming=JobNaming(pattern=path_pattern(f"{folder}/in/{{job}}")),
    )
    for job in JOBS[:2]:
        (folder / "in" / job).mkdir(parents=True, exist_ok=True)
        append(folder / "in" / job / "events.jsonl", calls(number))
    with contextlib.closing(Store(folder / "state", service)) as store:
        if service == "run":
            worker = Pipeline(
                RunSettings(node=node, listen=Address("", 0), analysis=AnalysisOptions()), store
            )
        else:
            worker = SidecarWorker(node, store, window_s=5, outbox_bytes=1 << 20)
        message = Message("stream-svc/v1/records/n/sent/events", msgpack.packb(calls(number)), retained=False)
        worker.node._subscribed[0]._inbox.put(message)
        worker.finish()
        results = worker.windows.results if service == "run" else results_of_outbox(worker)
    return {result.report.job: result.report for result in results}, store.load_failures


def spoil(folder, pattern, how):
    with contextlib.closing(sqlite3.connect(folder / "state" / DATABASE)) as db, db:
        [(key, value)] = db.execute("SELECT key, value FROM state WHERE key GLOB ?", [pattern])
        stored = msgpack.unpackb(value, strict_map_key=False)
        if how == "version":
            stored["version"] += 1
        elif how == "key":
            stored["state"]["renamed"] = stored["state"].pop(next(iter(stored["state"])))
        value = msgpack.packb(stored)
        crc = zlib.crc32(value, zlib.crc32(key.encode())) + (how == "checksum")
        db.execute("UPDATE state SET crc = ?, value = ? WHERE key = ?", (crc, value, key))


@pytest.mark.parametrize("how", ["key", "version", "checksum"])
@pytest.mark.parametrize(
    ("service", "key", "job", "counted_twice"),
    [
        *((service, "input/*hurt*", "hurt", 1) for service in ("sidecar", "run")),
        *((service, "summariser/hurt", "hurt", 0) for service in ("sidecar", "run")),
        ("sidecar", "job/hurt", "hurt", 0),
        ("sidecar", "mqtt-*/events:*", "sent", 0),
        ("run", "totals/hurt", "hurt", 0),
    ],
)
def test_the_rest_goes_on_and_the_loss_is_said_once(tmp_path, caplog, service, key, job, counted_twice, how):
    """The sidecar's reports come from its outbox, so they also show that it has kept that."""
    serve(service, tmp_path, 0)
    spoil(tmp_path, key, how)
    for number, failures in ((1, 1), (2, 0)):
        reports, counted = serve(service, tmp_path, number)
        counts = {name: report.counts.collectives for name, report in reports.items()}
        assert counts == dict.fromkeys(JOBS, number + 1) | {job: number + 1 + counted_twice}
        assert counted == failures
        if failures:
            told = {
                name: each for name in JOBS for each in reports[name].notices if each.reason == "state_lost"
            }
            assert list(told) == [job]
            assert ("may count twice" in told[job].message) == bool(counted_twice)
    assert caplog.text.count("saved state cannot be loaded") == 1
