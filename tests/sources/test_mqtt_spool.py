import pytest

from stream_svc.model.errors import InputError
from stream_svc.sources.mqtt import spool as mqtt_spool
from stream_svc.sources.mqtt.spool import Spool
from stream_svc.transport.messages import Chunk


def write(spool, name, offset=0, data=b"0123456789"):
    return spool.write("节点", "a/b", name, Chunk(v=1, offset=offset, data=data))


def test_chunks_may_repeat_or_come_late(tmp_path):
    spool = Spool(tmp_path)
    chunks = [(0, b"ab"), (4, b"ef"), (0, b"ab"), (2, b"cd")]
    assert [write(spool, "P/host/info.json", *chunk) for chunk in chunks] == [0, 2, 0, 0]
    [path] = tmp_path.rglob("info.json")
    assert (path.read_bytes(), Spool(tmp_path).sender_of(path)) == (b"abcdef", ("节点", "a/b"))


@pytest.mark.parametrize(
    "name", ["../host/x", "P/host/..", "P/../x", "/P/host/x", "P/host/data", "P/x", "P/host/a/b"]
)
def test_only_the_files_of_a_capture_can_be_written(tmp_path, name):
    with pytest.raises(InputError):
        write(Spool(tmp_path), name)
    assert not list(tmp_path.iterdir())


def test_a_full_spool_ages_slices_and_then_quiet_captures(tmp_path, monkeypatch):
    monkeypatch.setattr(mqtt_spool, "MAX_SPOOL_BYTES", 40)
    write(Spool(tmp_path), "P/host/info.json")
    spool = Spool(tmp_path)
    for name in ["unaging.x.slice_0", *(f"aging.x.slice_{number}" for number in range(4))]:
        write(spool, f"P/host/data/{name}")
    kept = sorted(path.name for path in tmp_path.glob("*/P/**/*.*"))
    assert kept == ["aging.x.slice_2", "aging.x.slice_3", "info.json", "unaging.x.slice_0"]
    monkeypatch.setattr(mqtt_spool, "QUIET_S", 0)
    write(spool, "Q/host/info.json")
    assert [path.name for path in tmp_path.glob("*/[A-Z]")] == ["Q"]
