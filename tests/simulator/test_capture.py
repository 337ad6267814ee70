import json
import struct
import threading
from dataclasses import replace

import numpy as np
import pytest

from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job, Recording

JOB = Job(dp=4, steps=3, layers=1)
STARS = np.dtype([("head", "<u2"), ("magic", "<u2"), ("ids", "<u4"), ("tick", "<u8"), ("rest", "V48")])


def capture(out, job=JOB, **options):
    """The folder of the rank on card 0."""
    write_job(job, out, CaptureFormat(**options))
    return next(out.glob("node0/**/device_0")).parent


def slices(folder, name):
    return sorted(folder.glob(f"*/data/*{name}*[0-9]"), key=lambda path: int(path.name.rpartition("_")[2]))


def stream(folder, name):
    return b"".join(path.read_bytes() for path in slices(folder, name))


def stars(folder):
    return np.frombuffer(stream(folder, "stars_soc"), STARS)


def test_by_default_nothing_states_the_rank_the_groups_or_the_steps(tmp_path):
    folder = capture(tmp_path)
    assert folder.parent.name == "node0" and folder.name.startswith("PROF_000001_")
    assert json.loads((folder / "host" / "info.json").read_text())["rank_id"] == -1
    assert not list(tmp_path.rglob("profiler_*")) and not slices(folder, "ts_track")


def test_a_finished_capture_has_every_file_marked_done(tmp_path):
    folder = capture(tmp_path, slice_bytes=2048)
    assert len(slices(folder, "stars_soc")) > 10 and (folder / "host" / "end_info").exists()
    for path in folder.rglob("*"):
        if path.is_file() and path.suffix != ".done":
            done = path.with_name(path.name + ".done").read_text()
            assert done.splitlines()[0] == f"filesize:{path.stat().st_size}"


def test_device_records_run_in_time_order_and_the_counter_jumps_only_over_a_loss(tmp_path):
    whole = stars(capture(tmp_path / "whole", replace(JOB, tp=2, pp=2, overlap=True)))
    assert (whole["magic"] == 0x6BD3).all() and (np.diff(whole["tick"].astype(np.int64)) >= 0).all()
    assert (np.diff(whole["head"] >> 6) & 15 == 1).all()
    lossy = stars(capture(tmp_path / "lossy", replace(JOB, recording=Recording(lost=0.05))))
    assert 0.02 < (np.diff(lossy["head"] >> 6) & 15 != 1).mean() < 0.08


def test_a_capture_in_progress_holds_back_device_data_but_not_host_data(tmp_path):
    whole = capture(tmp_path / "whole")
    small = capture(tmp_path / "small", finish=False, burst_bytes=16384)
    real = capture(tmp_path / "real", finish=False)
    data = stream(whole, "stars_soc")
    assert stream(small, "stars_soc") == data[: len(data) // 16384 * 16384] != b""
    assert not slices(real, "stars_soc") and not list(real.rglob("end_info*"))
    assert stream(real, "task_track") == stream(whole, "task_track")


def test_a_stalled_capture_never_ends_and_only_the_victims_hosts_run_ahead(tmp_path):
    victim = capture(tmp_path, replace(JOB, faults=(Fault("stall", rank=1, onset=1),)), burst_bytes=0)
    culprit = next(tmp_path.glob("node0/*/device_1")).parent
    assert not list(tmp_path.rglob("end_info*"))
    assert len(stream(victim, "hccl_op_info")) > len(stream(culprit, "hccl_op_info"))
    open_tasks = [int((1 - 2 * (stars(each)["head"] & 1).astype(int)).sum()) for each in (victim, culprit)]
    assert open_tasks == [2, 0]  # the FFTS+ parent, and the wait for rank 1


def test_aging_deletes_old_slices_but_not_the_dictionaries(tmp_path):
    whole = capture(tmp_path / "whole", slice_bytes=256)
    aged = capture(tmp_path / "aged", slice_bytes=256, keep_slices=2)
    assert [path.name for path in slices(aged, "stars_soc")] == [
        path.name for path in slices(whole, "stars_soc")[-2:]
    ]
    assert len(slices(aged, "hash_dic")) > 2 and stream(aged, "hash_dic") == stream(whole, "hash_dic")


@pytest.mark.parametrize(("stars_version", "mark_offset"), [("v4", 36), ("v6", 32)])
def test_step_marks_bound_each_step(tmp_path, stars_version, mark_offset):
    data = stream(capture(tmp_path, stars=stars_version, step_marks=True), "ts_track")
    marks = [
        (
            data[at + 1],
            *struct.unpack_from("<Q", data, at + 16),
            *struct.unpack_from("<H", data, at + mark_offset),
        )
        for at in range(0, len(data), 40)
    ]
    assert marks == [(10, step, mark) for step in range(3) for mark in (60000, 60001)]


def test_a_wrap_is_reported_by_host_and_device(tmp_path):
    folder = capture(tmp_path, first_task_id=65533)
    tracks = [fields[:4] for fields in struct.iter_unpack("<26xHHHQ24x", stream(folder, "task_track"))]
    assert [(task, flip) for _, task, flip, _ in tracks[:4]] == [(65533, 0), (65534, 0), (0, 1), (1, 1)]
    on_host = [(stream_id, flip) for stream_id, _, flip, kind in tracks if kind == 98]
    assert on_host == list(struct.iter_unpack("<16xHH20x", stream(folder, "ts_track")))


def test_metadata_states_the_groups_and_hccl_algo(tmp_path):
    folder = capture(tmp_path, replace(JOB, tp=2, hccl_algo="level0:NA;level1:NHR"), metadata=True)
    metadata = json.loads((folder.parent / "profiler_metadata.json").read_text())
    assert metadata["ENV_VARIABLES"]["HCCL_ALGO"] == "level0:NA;level1:NHR"
    groups = {
        group["group_name"]: group["global_ranks"] for group in metadata["parallel_group_info"].values()
    }
    assert groups == {"default_group": list(range(8)), "dp": [0, 2, 4, 6], "tp": [0, 1]}


def test_live_writing_gives_the_records_of_writing_at_once(tmp_path):
    job, stop = replace(JOB, compute_ms=60, steps=2), threading.Event()
    form = CaptureFormat(burst_bytes=4096)
    write_job(
        replace(job, steps=None),
        tmp_path / "live",
        form,
        live=True,
        stop=stop,
        on_step=lambda step: step.number == 1 and stop.set(),
    )
    live, at_once = next(tmp_path.glob("live/*/*/device_0")).parent, capture(tmp_path / "at-once", job)
    for name in ("stars_soc", "api_event", "task_track", "hccl_info", "hash_dic"):
        assert stream(live, name) == stream(at_once, name) != b""
    assert (live / "host" / "end_info").exists()
