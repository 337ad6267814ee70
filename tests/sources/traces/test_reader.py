import gzip
import json
import os
import pickle
import subprocess
import sys

import pytest

from stream_svc.model.ops import Op
from stream_svc.model.state import pack_state, unpack_state
from stream_svc.sources.files import whole
from stream_svc.sources.reader import Folder, ReadOptions
from stream_svc.sources.traces import reader as documents
from tests.support.lines import EPOCH, merged, read_all, rows
from tests.support.needs import python_module
from tests.support.state import load_state

TRACE_HEAD = b'{"schemaVersion": 1, "traceEvents": ['
GLOO_JOB = """
import pathlib, torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
with torch.profiler.profile(record_shapes=True) as profile:
    for _ in range(3):
        dist.all_reduce(torch.ones(100))
profile.export_chrome_trace("trace.json")
c10d = torch._C._distributed_c10d
pathlib.Path("dump_0").write_bytes(c10d._dump_fr_trace(True, True, False))
pathlib.Path("dump_0.json").write_bytes(c10d._dump_fr_trace_json(True, False))
dist.destroy_process_group()
"""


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
    load_state(restored, unpack_state(pack_state(reader.save())))
    assert not look(restored).activities
    path.write_bytes(dump(2))
    [second] = look(restored).activities
    assert (len(first.collectives), len(second.collectives)) == (1, 2)


def test_a_file_that_stays_cut_is_reported_once(tmp_path, monkeypatch):
    monkeypatch.setattr(whole, "PATIENCE_S", 0)
    (tmp_path / "t.json").write_bytes(TRACE_HEAD + b'{"ph": "X"}')
    stats = look(claims(tmp_path)[0].open(ReadOptions())).stats
    assert [notice.message for notice in stats.notices] == ["the trace is cut short"]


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
    [notice] = reading.stats.notices
    assert (notice.path.endswith("bad.json.gz"), cause in notice.message) == (True, True)
    assert [(activity.info.rank, activity.is_dump) for activity in reading.activities] == [(1, True)]


def test_what_pytorch_itself_writes_for_gloo(tmp_path):
    python_module("torch", "torch")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", GLOO_JOB], cwd=tmp_path, env=environment, check=True)
    for name in ("trace.json", "dump_0", "dump_0.json"):
        reading = read_all(tmp_path / name)
        assert rows(reading, "collectives")[["op", "bytes"]].tolist() == 3 * [(Op.ALL_REDUCE, 400)]
        assert reading.activities[0].info.rank == 0
