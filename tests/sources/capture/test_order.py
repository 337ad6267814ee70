"""The same bytes give the same rows, however and in whatever order they arrive."""

import json
import random
import shutil
from collections import Counter

import pytest

from stream_svc.model.activity import LinkType, TaskClass
from stream_svc.model.state import pack_state
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Job
from stream_svc.sources.capture import feed as capture_feed
from stream_svc.sources.capture.control import ControlFiles
from stream_svc.sources.capture.reader import CaptureReader
from stream_svc.sources.reader import ReadOptions
from tests.support.captures import Follower, read

JOB = Job(tp=2, dp=1, pp=2, cards=(2,), steps=2, microbatches=2)
FORMATS = {
    "ffts": CaptureFormat(first_task_id=65_500, slice_bytes=8192),
    "tasks": CaptureFormat(dispatch="tasks", ids="split", first_task_id=65_500),
    "v6": CaptureFormat(stars="v6", step_marks=True),
    "aicpu": CaptureFormat(dispatch="aicpu", ids="swapped", first_task_id=65_500),
    "vector": CaptureFormat(dispatch="vector", ids="plain", rank_id=True),
    "level 0": CaptureFormat(level=0, rank_id=True),
    "aicpu at level 0": CaptureFormat(level=0, dispatch="aicpu", rank_id=True),
}


def copy_in_pieces(source, target, follower, chance, *, interleaved, restarts=0.0):
    files = sorted(path.relative_to(source) for path in source.rglob("*") if path.is_file())
    last = [path for path in files if path.name.startswith("end_info")]
    data = [path for path in files if path.parent.name == "data" and "expand_stream" not in path.name]
    for path in files:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        if path not in last and path not in data:
            shutil.copy(source / path, target / path)
    left = [[path, (source / path).read_bytes()] for path in chance.sample(data, len(data))]
    poll_chance = min(1, 25 / len(left))
    while left:
        entry = chance.choice(left) if interleaved else left[0]
        size = chance.choice([1, 63, 256, 1 + len(entry[1]) // 2, len(entry[1])])
        with open(target / entry[0], "ab") as file:
            file.write(entry[1][:size])
        entry[1] = entry[1][size:]
        if not entry[1]:
            left.remove(entry)
        if chance.random() < poll_chance / 2:
            follower.poll(0.1)
            if chance.random() < restarts:
                follower.restart()
    for path in last:
        shutil.copy(source / path, target / path)


def assert_same(follower, whole):
    assert follower.finished
    assert [set(a) ^ set(b) for a, b in zip(follower.rows(), whole.rows(), strict=True)] == [set(), set()]
    assert (len(follower.tasks), len(follower.collectives)) == (len(whole.tasks), len(whole.collectives))
    assert (follower.stats.records, follower.stats.unmatched) == (whole.stats.records, whole.stats.unmatched)
    assert not follower.stats.rejected
    assert follower.joined("transfers")["bytes"].sum() == whole.joined("transfers")["bytes"].sum()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ["eye-2025", "rebuilt-hccl-2of8", "v4-div-l1", "v4-pypto-ffts"])
def test_real_captures(shared, tmp_path, name, seed):
    source, follower = shared / "data/captures" / name, Follower(tmp_path)
    copy_in_pieces(source, tmp_path, follower, random.Random(seed), interleaved=seed % 2)
    assert_same(follower.wait(6), read(source))


@pytest.fixture(scope="module", params=FORMATS)
def simulated(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    write_job(JOB, folder, FORMATS[request.param])
    return folder, read(folder)


@pytest.mark.parametrize("seed", range(2))
def test_simulated_captures_with_restarts(simulated, tmp_path, seed):
    follower = Follower(tmp_path)
    copy_in_pieces(simulated[0], tmp_path, follower, random.Random(seed), interleaved=seed % 2, restarts=0.1)
    assert_same(follower.wait(6), simulated[1])


def test_small_reads_give_the_same(simulated, monkeypatch):
    monkeypatch.setattr(capture_feed, "PIECE_BYTES", 3001)
    monkeypatch.setattr(capture_feed, "LOG_PIECE_BYTES", 3001)
    monkeypatch.setattr(capture_feed, "MAX_PIECES", 1)
    assert_same(read(simulated[0]), simulated[1])


def test_a_capture_that_never_ends_gives_all_the_same(simulated, tmp_path):
    shutil.copytree(simulated[0], tmp_path / "copy", ignore=shutil.ignore_patterns("end_info*"))
    follower = Follower(tmp_path).wait(15)
    assert follower.rows() == simulated[1].rows()
    assert not follower.finished


def test_every_form_agrees_with_the_same_job_as_event_lines(simulated, tmp_path):
    write_job(JOB, tmp_path, EventFormat())
    events = [
        json.loads(line) for path in tmp_path.rglob("*.jsonl") for line in path.read_text().splitlines()
    ]
    result = simulated[1]
    kernels = Counter(
        (task["rank"], task["name"]) for task in result.tasks if task["task_class"] == TaskClass.COMPUTE
    )
    assert kernels == Counter((event["rank"], event["name"]) for event in events if event["kind"] == "task")
    found = sorted((call["rank"], call["end_ns"] - call["start_ns"]) for call in result.collectives)
    calls = sorted(
        (each["rank"], each["end_ns"] - each["start_ns"]) for each in events if each["kind"] == "collective"
    )
    assert [rank for rank, _ in found] == [rank for rank, _ in calls]
    assert [ns for _, ns in found] == pytest.approx([ns for _, ns in calls], abs=2000, rel=1e-4)


def test_transfers_waits_and_marks(tmp_path):
    write_job(JOB, tmp_path, CaptureFormat(step_marks=True))
    result = read(tmp_path)
    routes = {(min(row[:2]), max(row[:2]), row[4]) for row in result.joined("transfers").tolist()}
    assert {(0, 1, LinkType.HCCS), (0, 2, LinkType.RDMA)} <= routes
    sends = {(call["rank"], call["peer"]) for call in result.collectives if call["op_type"] == "hcom_send_"}
    assert sends == {(0, 2), (2, 0), (1, 3), (3, 1)}
    assert Counter(result.joined("step_marks")["step"].tolist()) == {0: 4, 1: 4}


@pytest.mark.parametrize("dispatch", ["ffts", "aicpu"])
def test_what_is_kept_does_not_grow_with_the_capture(tmp_path, monkeypatch, dispatch):
    monkeypatch.setattr(capture_feed, "PIECE_BYTES", 1 << 15)
    monkeypatch.setattr(capture_feed, "LOG_PIECE_BYTES", 1 << 16)
    monkeypatch.setattr("stream_svc.matching.capture.WANTED_TASKS", 2000)
    write_job(Job(tp=2, dp=1, layers=8, steps=60), tmp_path, CaptureFormat(dispatch=dispatch))
    reader, sizes = CaptureReader(ControlFiles(next(tmp_path.rglob("device_0")), 0), ReadOptions()), []
    while not reader.poll(final=True).finished:
        sizes.append(len(pack_state(reader.save())))
    third = len(sizes) // 3
    assert third > 5
    assert max(sizes[third : 2 * third + 3]) < 1.2 * max(sizes[:third])
