"""Makes the files that pin what version 1 stores and sends: `python -m tests.compat.make WHAT`.

schema  proto/v1/schema.json and tables.json; run it after adding a field or a column
golden  proto/v1/golden/
state   tests/compat/state-v1.zip

`golden` and `state` stand for what released versions wrote. Making them again would hide a break.
"""

import contextlib
import json
import random
import shutil
import sqlite3
import sys
import tempfile
import time
import zipfile
import zlib
from pathlib import Path
from urllib.parse import quote

import msgpack
import msgspec

from stream_svc.analysis.node.summariser import Summariser
from stream_svc.model.options import AnalysisOptions
from stream_svc.model.summary import TABLES
from stream_svc.service.address import Address
from stream_svc.service.job_names import JobNaming
from stream_svc.service.node import NodeSettings
from stream_svc.service.run import Pipeline, RunSettings
from stream_svc.service.sidecar.worker import SidecarWorker
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import TRUTH_FILE, write_job
from stream_svc.simulator.spec import Fault, Job
from stream_svc.sources.kinds import KINDS
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.watcher import TICK_S, Watcher
from stream_svc.state.store import DATABASE, Store
from stream_svc.transport import messages
from stream_svc.transport.codec import decode_summary, encode_summary
from stream_svc.transport.topics import MessageKind, NodeTopic
from tests.support.cluster import copy_in_pieces
from tests.support.needs import ROOT

PROTO = ROOT / "proto/v1"
STATE_ARCHIVE = Path(__file__).with_name("state-v1.zip")
# Readers store absolute paths. This one leads to the working folder of whoever opens the state.
HERE = Path("/proc/self/cwd")
SHAPES = {
    "summary": messages.Packed,
    "snapshot": messages.Packed,
    "heartbeat": messages.Heartbeat,
    "offline": messages.Versioned,
    "hello": messages.Hello,
    "request": messages.Request,
    "chunk": messages.Chunk,
}
FORMS = {"events": EventFormat(), "captures": CaptureFormat(rank_id=True)}


def write_simulated(folder, form, steps):
    job = Job(steps=steps, dp=4, microbatches=1, layers=1, faults=(Fault("device", rank=2, factor=1.5),))
    write_job(job, folder, form)
    (folder / TRUTH_FILE).unlink()


def column_type(kind):
    return "".join(map(str, kind.shape)) + kind.base.str[1:]


def schemas():
    _, definitions = msgspec.json.schema_components(
        [*SHAPES.values(), messages.Details, messages.PackedTable]
    )
    for definition in definitions.values():
        definition.pop("description", None)
    tables = {
        name: {column: column_type(t.dtype[column]) for column in t.dtype.names} for name, t in TABLES.items()
    }
    return {"schema.json": {"$defs": definitions}, "tables.json": tables}


def contents(name, payload):
    """What a message holds, as JSON values."""
    value = msgspec.to_builtins(messages.decode(payload, SHAPES[name]))
    if SHAPES[name] is messages.Packed:
        summary = decode_summary(NodeTopic(MessageKind(name), "node0", "sim"), payload)
        value["details"] = inflated(payload)["details"]
        value["tables"] = {
            table: {column: getattr(summary, table)[column].tolist() for column in packed["columns"]}
            for table, packed in inflated(payload)["tables"].items()
        }
    return value


def inflated(payload):
    value = msgpack.unpackb(payload)
    parts = value.keys() & {"details", "tables"}
    return value | {part: msgpack.unpackb(zlib.decompress(value[part])) for part in parts}


def make_schema():
    for name, value in schemas().items():
        (PROTO / name).write_text(json.dumps(value, indent=1) + "\n")


def make_golden():
    write_simulated(Path("job"), CaptureFormat(), steps=5)
    summariser = Summariser("sim", "node0", 1_800_000_000_000)
    for update in Watcher([HERE / "job"], KINDS, ReadOptions(), live=False).follow():
        summariser.add(update.result, 1_800_000_000.0)
    summary = summariser.summary(final=True)
    position = {"v": 1, "epoch": summary.epoch, "sequence": summary.sequence}
    payloads = {
        "summary": encode_summary(summary),
        "snapshot": encode_summary(summariser.snapshot()),
        "heartbeat": messages.encode(messages.Heartbeat(**position)),
        "offline": messages.encode(messages.Versioned(v=1)),
        "hello": messages.encode(messages.Hello(v=1, buckets=[1, 3], within_s=2.5)),
        "request": messages.encode(messages.Request(action="snapshot", job="sim", **position)),
        "chunk": messages.encode(messages.Chunk(v=1, offset=64, data=bytes(range(8)))),
    }
    (PROTO / "golden").mkdir(exist_ok=True)
    for name, payload in payloads.items():
        (PROTO / "golden" / f"{name}.msgpack").write_bytes(payload)
        (PROTO / "golden" / f"{name}.json").write_text(json.dumps(contents(name, payload)) + "\n")


def node_settings(source):
    return NodeSettings(paths=(source,), node="node0", naming=JobNaming(fixed="sim"))


@contextlib.contextmanager
def sidecar(name):
    with contextlib.closing(Store(Path(name, "sidecar"), "sidecar --node node0")) as store:
        settings = node_settings(HERE / name / "live")
        yield SidecarWorker(settings, store, window_s=5, outbox_bytes=1 << 20)


@contextlib.contextmanager
def run(name):
    """Its state holds an aggregator's too."""
    settings = RunSettings(
        node=node_settings(HERE / name / "live"), listen=Address("", 0), analysis=AnalysisOptions()
    )
    with contextlib.closing(Store(Path(name, "run"), "run")) as store:
        yield Pipeline(settings, store)


def move_state(folder, made_in):
    """An input's key holds its real path. Plain SQLite leaves the folder at its version."""
    with contextlib.closing(sqlite3.connect(folder / DATABASE)) as db, db:
        for key, value in db.execute("SELECT key, value FROM state").fetchall():
            moved = key.replace(quote(made_in), quote(str(Path.cwd())))
            crc = zlib.crc32(value, zlib.crc32(moved.encode()))
            db.execute("UPDATE state SET key = ?, crc = ? WHERE key = ?", (moved, crc, key))


def make_state():
    """For each form: the whole files, and the states after reading about half of them."""
    for name, form in FORMS.items():
        write_simulated(Path(name, "whole"), form, steps=30)
        growing = copy_in_pieces(Path(name, "whole"), Path(name, "live"), 3, random.Random(0))
        next(growing), next(growing)
        for opened in (sidecar, run):
            with opened(name) as service:
                for _ in range(10):  # a live capture's rows are held until its files have settled
                    service.node.read(time.time())
                    time.sleep(TICK_S)
                service.finish()
        shutil.rmtree(Path(name, "live"))
    with zipfile.ZipFile(STATE_ARCHIVE, "w", zipfile.ZIP_LZMA) as archive:
        for path in sorted([*Path().glob("*/whole/**/*"), *Path().glob(f"*/*/{DATABASE}")]):
            archive.write(path)
        archive.writestr("made-in.txt", str(Path.cwd()))


if __name__ == "__main__":
    makers = {"schema": make_schema, "golden": make_golden, "state": make_state}
    if not sys.argv[1:] or set(sys.argv[1:]) - makers.keys():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for what in sys.argv[1:]:
            makers[what]()
