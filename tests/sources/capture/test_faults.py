import os
import random
import shutil

import pytest

from stream_svc.formats.capture import streams
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Job
from stream_svc.sources.capture.reader import CONTROL_WAIT_S
from tests.support.captures import EPOCH_NS, Capture, Follower, read

TASKS = 40


def kernels(device=0):
    capture = Capture(device)
    for task in range(TASKS):
        capture.launch(f"op{task} on {device}", 1, task, 100 * task, thread=device)
        capture.run(1, task, 100 * task + 10, 100 * task + 50)
    return capture


@pytest.fixture
def log(tmp_path):
    return kernels().write(tmp_path / "PROF_1", rank_id=0) / "data/stars_soc.data.0.slice_0"


def losses_us(result):
    spans = [span for activity in result.activities for span in activity.losses]
    return [((begin - EPOCH_NS) // 1000, (end - EPOCH_NS) // 1000) for begin, end in spans]


def slices(log, size):
    data = log.read_bytes()
    paths = [log.with_suffix(f".slice_{number}") for number in range(-(-len(data) // size))]
    for number, path in enumerate(paths):
        path.write_bytes(data[number * size : (number + 1) * size])
        path.with_name(path.name + ".done").write_text(f"filesize:{path.stat().st_size}\nstarttime:0\n")
    return paths


def test_wrong_magic_is_counted_and_explained_once(log, tmp_path):
    data = bytearray(log.read_bytes())
    data[5 * 64 + 2] = data[20 * 64 + 2] = 0
    log.write_bytes(data)
    result = read(tmp_path)
    assert (result.stats.rejected, result.stats.unmatched) == ({"bad_magic": 2}, {"start": 1, "end": 1})
    assert [notice.path for notice in result.stats.notices] == [str(log)]
    assert (len(result.tasks), losses_us(result)) == (TASKS - 2, [(210, 310), (950, 1050)])


def test_a_jump_of_the_counter_is_a_loss(log, tmp_path):
    data = log.read_bytes()
    log.write_bytes(data[: 4 * 64] + data[8 * 64 :])
    result = read(tmp_path)
    assert (result.stats.rejected, losses_us(result)) == ({"counter_jump": 1}, [(150, 410)])


def test_records_of_other_kinds_are_no_loss(log, tmp_path):
    data = log.read_bytes()
    log.write_bytes(data[:128] + b"\x18\x00\xd3\x6b".ljust(64, b"\0") + data[128:])
    result = read(tmp_path)
    assert (len(result.tasks), result.stats.records["skipped"], result.reasons) == (TASKS, 1, [])


@pytest.mark.parametrize(("cut", "reason"), [(10, "cut_record"), (64, "cut_file")])
def test_a_cut_file(log, tmp_path, cut, reason):
    [path] = slices(log, 1 << 20)
    os.truncate(path, path.stat().st_size - cut)
    result = read(tmp_path)
    assert (len(result.tasks), result.reasons, result.stats.unmatched) == (TASKS - 1, [reason], {"start": 1})


def test_slices_are_read_in_numeric_order_and_may_cut_records(log, tmp_path):
    assert len(slices(log, 333)) > 11
    result = read(tmp_path)
    assert (result.names, result.reasons) == ([f"op{task} on 0" for task in range(TASKS)], [])


@pytest.mark.parametrize("live", [False, True])
def test_aged_slices_are_a_loss_and_the_rest_is_read(log, tmp_path, live):
    paths = slices(log, 1000)
    paths[0].unlink()
    paths[3].unlink()
    if live:
        for path in tmp_path.rglob("end_info*"):
            path.unlink()
    result = Follower(tmp_path).wait(20) if live else read(tmp_path)
    assert result.names == [f"op{task} on 0" for task in (*range(8, 23), *range(32, 40))]
    assert (result.stats.rejected["missing_slice"], len(losses_us(result))) == (2, 2)


def test_a_slice_that_ages_after_it_was_read_is_no_loss(log, tmp_path):
    for path in tmp_path.rglob("end_info*"):
        path.unlink()
    first, second = slices(log, TASKS * 64)
    second.rename(tmp_path / "later")
    follower = Follower(tmp_path).wait(3)
    first.unlink()
    (tmp_path / "later").rename(second)
    assert (len(follower.wait(4).tasks), follower.reasons) == (TASKS, [])


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("dev_start.log.0", None, "missing_control_file"),
        ("start_info.0", b"{", "bad_control_file"),
        ("info.json.0", b'{"platform_version": "1"}', "unsupported_chip"),
        ("info.json.0", b'{"platform_version": "5"}', "bad_control_file"),
    ],
)
def test_a_capture_without_its_facts_is_explained_and_the_others_go_on(log, tmp_path, name, content, reason):
    path = kernels().write(tmp_path / "PROF_2") / name
    path.unlink() if content is None else path.write_bytes(content)
    result = read(tmp_path)
    assert len(result.tasks) == TASKS
    assert [(notice.path, notice.reason) for notice in result.stats.notices] == [(str(path), reason)]


def test_a_control_file_may_come_late(tmp_path):
    path = kernels().write(tmp_path / "PROF_1", ended=False, rank_id=0) / "start_info.0"
    path.rename(tmp_path / "later")
    follower = Follower(tmp_path).wait(3)
    assert not follower.reasons
    assert follower.poll(CONTROL_WAIT_S).wait(1).reasons == ["missing_control_file"]
    (tmp_path / "later").rename(path)
    assert len(follower.wait(5).tasks) == TASKS


def test_the_device_alone_gives_unnamed_tasks(log, tmp_path):
    shutil.rmtree(tmp_path / "PROF_1/host")
    result = read(tmp_path)
    assert (result.names, result.reasons) == ([None] * TASKS, ["missing_control_file"])


def test_an_unreadable_folder_or_slice_is_explained(log, tmp_path):
    shutil.rmtree(tmp_path / "PROF_1/host/data")
    (tmp_path / "PROF_1/host/data").write_text("no folder")
    (log.parent / "ts_track.data.0.slice_0").mkdir()
    os.mkfifo(log.parent / "aicpu.data.0.slice_0")
    result = read(tmp_path)
    assert len(result.tasks) == TASKS
    assert set(result.reasons) == {"unreadable"}


def test_devices_share_the_hosts_records(tmp_path):
    for device in (0, 3):
        kernels(device).write(tmp_path / "PROF_1")
    result = read(tmp_path)
    assert sorted(result.names) == sorted(
        f"op{task} on {device}" for task in range(TASKS) for device in (0, 3)
    )
    assert result.stats.records["host"] == 2 * 3 * TASKS


@pytest.mark.parametrize(
    "form", [CaptureFormat(step_marks=True), CaptureFormat(dispatch="aicpu"), CaptureFormat(stars="v6")]
)
def test_damage_anywhere_gives_a_result_whose_counts_add_up(tmp_path, form):
    write_job(Job(tp=2, dp=1, pp=2, cards=(1,), steps=1), tmp_path / "job", form)
    folder = next((tmp_path / "job").rglob("PROF_*"))
    paths = sorted(path for path in folder.rglob("*.slice_0") if streams.EXPANSION not in path.name)
    originals = {path: path.read_bytes() for path in paths}
    chance = random.Random(5)
    for _ in range(int(os.environ.get("CAPTURE_DAMAGE_ROUNDS", 30))):
        for path, original in originals.items():
            data = bytearray(original)
            for _ in range(chance.choice([0, 1, 20, 300])):
                at = chance.randrange(len(data))
                data[at : at + 4] = chance.choice([chance.randbytes(4), b"\xff" * 4, bytes(4)])
            path.write_bytes(data[: chance.choice([None, None, chance.randrange(len(data))])])
        result = read(folder)
        records = result.stats.records["task_start"] + result.stats.records["task_end"]
        assert records == 2 * len(result.tasks) + result.stats.unmatched.total()
