import gzip
import json
import pickle

import pytest

from stream_svc.model.state import pack_state, unpack_state
from stream_svc.sources import documents
from stream_svc.sources.reader import Folder, ReadOptions
from tests.support.lines import EPOCH, merged, read_all

TRACE_HEAD = b'{"schemaVersion": 1, "traceEvents": ['


def dump(entries):
    entry = {"profiling_name": "hccl:all_reduce", "time_created_ns": EPOCH}
    return pickle.dumps({"pg_config": {}, "entries": [entry] * entries})


def claims(folder):
    return list(documents.KIND.claim(Folder(folder, tuple(path.name for path in folder.iterdir()), ())))


def look(reader):
    return merged(reader.poll(final=False) for _ in range(3))


def test_a_file_is_read_once_it_is_whole_and_again_when_rewritten(tmp_path):
    path = tmp_path / "trace_2"
    path.write_bytes(dump(1)[:-9])
    [claim] = claims(tmp_path)
    reader = claim.open(ReadOptions())
    assert look(reader) == merged([])
    path.write_bytes(dump(1))
    [first] = look(reader).activities
    restored = claim.open(ReadOptions())
    restored.load(unpack_state(pack_state(reader.save())))
    assert not look(restored).activities
    path.write_bytes(dump(2))
    [second] = look(restored).activities
    assert (len(first.collectives), len(second.collectives)) == (1, 2)


def test_a_file_that_stays_cut_is_reported_once(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PATIENCE_S", 0)
    (tmp_path / "t.json").write_bytes(TRACE_HEAD + b'{"ph": "X"}')
    tally = look(claims(tmp_path)[0].open(ReadOptions())).tally
    assert [notice.message for notice in tally.notices] == ["the trace is cut short"]


def test_other_files_are_left_alone(tmp_path):
    others = {
        "trace_view.json": json.dumps([{"ph": "X", "name": "hcom_allReduce_", "ts": "1.5"}]).encode(),
        "perfetto.json": b'{"traceEvents": []}',
        "model.pt": pickle.dumps({"version": 3, "weights": [1.0]}),
        "train.log": b"pg_config profiling_name\n",
        "empty": b"",
        "trace_0.tmp": dump(1),
    }
    for name, data in others.items():
        (tmp_path / name).write_bytes(data)
    assert claims(tmp_path) == []


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(TRACE_HEAD) + gzip.compress(b" " * (1 << 20)) * 4000, "times its size"),
        (gzip.compress(TRACE_HEAD + b"]}")[:-6], "ends early"),
    ],
    ids=["bomb", "cut"],
)
def test_a_bad_file_is_named_and_the_others_are_read(tmp_path, data, cause):
    (tmp_path / "bad.json.gz").write_bytes(data)
    (tmp_path / "trace_1").write_bytes(dump(0))
    reading = read_all(tmp_path)
    [notice] = reading.tally.notices
    assert (notice.path.endswith("bad.json.gz"), cause in notice.message) == (True, True)
    assert [(activity.info.rank, activity.is_dump) for activity in reading.activities] == [(1, True)]
