"""What version 1 sent and stored must stay readable. If one of these fails, mend the code, not the files."""

import json
import shutil
import zipfile
import zlib
from pathlib import Path

import msgpack
import msgspec
import pytest

from stream_svc.analysis.aggregator import Aggregator
from stream_svc.model.options import AnalysisOptions
from stream_svc.service.analyze import analyze
from stream_svc.transport import messages
from stream_svc.transport.codec import decode_summary, encode_summary
from stream_svc.transport.topics import MessageKind, NodeTopic
from tests.compat import make
from tests.support.cluster import outcome
from tests.support.needs import eventually


def golden(name):
    return (make.PROTO / "golden" / f"{name}.msgpack").read_bytes()


def decoded(kind, payload):
    return decode_summary(NodeTopic(MessageKind(kind), "node0", "sim"), payload)


def within(old, new):
    """Equal, but for keys that have been added since."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


@pytest.mark.parametrize("name", make.SHAPES)
def test_a_golden_message_decodes_and_encodes_again(name):
    payload = golden(name)
    assert make.contents(name, payload) == json.loads((make.PROTO / "golden" / f"{name}.json").read_text())
    if make.SHAPES[name] is messages.Packed:
        again = encode_summary(decoded(name, payload))
    else:
        again = messages.encode(messages.decode(payload, make.SHAPES[name]))
    assert within(make.inflated(payload), make.inflated(again))


@pytest.mark.parametrize("name", make.SHAPES)
def test_the_msgpack_library_reads_and_writes_the_same_messages(name):
    """Another producer needs nothing but that library and zlib."""
    payload, expected = golden(name), json.loads((make.PROTO / "golden" / f"{name}.json").read_text())
    value = make.inflated(payload)
    plain = {key: item for key, item in value.items() if key != "tables"}
    assert msgspec.to_builtins(plain) == {key: expected[key] for key in expected.keys() - {"tables"}}
    parts = {part: zlib.compress(msgpack.packb(value[part])) for part in value.keys() & {"details", "tables"}}
    assert make.contents(name, msgpack.packb(value | parts)) == expected
    assert msgpack.packb(msgpack.unpackb(payload)) == payload


def test_the_published_schema_is_the_code_s():
    for name, value in make.schemas().items():
        assert json.loads((make.PROTO / name).read_text()) == json.loads(json.dumps(value)), name


def test_the_contract_s_example_of_a_column():
    table = {"rows": 3, "columns": {"name": bytes.fromhex("00 01 FE 01 01 FF")}}
    envelope = msgspec.msgpack.decode(golden("summary"))
    envelope["tables"] = zlib.compress(messages.encode({"operators": table}))
    assert decoded("summary", messages.encode(envelope)).operators["name"].tolist() == [256, 257, -2]


@pytest.fixture(params=make.FORMS)
def form(request, tmp_path, monkeypatch, caplog):
    """Unpacks the states, and lets the files that they had half read grow to their end."""
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile(make.STATE_ARCHIVE) as archive:
        archive.extractall()
    name = request.param
    shutil.copytree(Path(name, "whole"), Path(name, "live"))
    for service in ("sidecar", "run"):
        make.move_state(Path(name, service), Path("made-in.txt").read_text())
    yield name
    assert [
        record
        for record in caplog.get_records("call")
        if "state" in record.getMessage().replace(str(tmp_path), "")
    ] == []


def expected_outcome(form):
    return outcome(msgspec.to_builtins(analyze([Path(form, "whole")]).report))


def work_done(outcome):
    counts, *_ = outcome
    return counts["records"] + counts["collectives"]


def test_a_sidecar_resumes_from_its_state(form):
    aggregator, expected = Aggregator(AnalysisOptions(), live=False), expected_outcome(form)

    def deliver(worker):
        for entry in worker.outbox.waiting():
            aggregator.ingest(decoded("summary", worker.outbox.payload(entry)), 0)
        [result] = aggregator.evaluate(0, final=True)
        worker.finish()
        return outcome(msgspec.to_builtins(result.report))

    with make.sidecar(form) as worker:
        assert 0 < work_done(deliver(worker)) < work_done(expected)
        eventually(lambda: deliver(worker) == expected, "the outcome of `analyze`")


def test_run_and_its_aggregator_resume_from_their_state(form):
    expected = expected_outcome(form)

    def read_on(pipeline):
        pipeline.finish()
        return outcome(msgspec.to_builtins(pipeline.reports[0]))

    with make.run(form) as pipeline:
        eventually(lambda: read_on(pipeline) == expected, "the outcome of `analyze`")
