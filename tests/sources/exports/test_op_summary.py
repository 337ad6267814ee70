"""msprof's default export, with the columns of Ascend/msprof's `op_summary`."""

import json
import shutil

import pytest

from stream_svc.service.analyze import analyze
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Job
from tests.support.export_samples import EPOCH_US
from tests.support.exports import read

SUMMARY = f"""\
Device_id,Task ID,Stream ID,Op Name,OP Type,Task Type,Task Start Time(us),Task Duration(us),Input Shapes
0,7,2,MatMul_1,MatMul,AI_CORE,"{EPOCH_US}.125\t",40.5,\"\"\"2,3;3,5\"\"\"
0,N/A,N/A,hcom_allReduce__483_2_1,hcom_allReduce_,COMMUNICATION,{EPOCH_US + 50},9,N/A
"""


def write_summary(folder):
    folder.mkdir(parents=True)
    (folder / "op_summary_20260101120000.csv").write_text(SUMMARY)


@pytest.mark.parametrize("place", ["mindstudio_profiler_output", "device_0/summary"])
def test_the_rank_comes_from_the_profile_that_it_lies_in(tmp_path, place):
    write_summary(tmp_path / "PROF_1" / place)
    (tmp_path / "PROF_1/device_0").mkdir(exist_ok=True)
    (tmp_path / "PROF_1/device_0/info.json.0").write_text(json.dumps({"rank_id": 6}))
    [activity] = read(tmp_path).activities
    assert (activity.info.rank, len(activity.collectives)) == (6, 1)
    assert activity.tasks[["end_ns", "elements"]].tolist() == [(EPOCH_US * 1000 + 40_625, 21)]


def test_it_counts_only_where_the_raw_capture_was_not_read(tmp_path):
    write_job(Job(dp=1, steps=1, layers=1), tmp_path, CaptureFormat())
    profile = next(tmp_path.rglob("PROF_*"))
    raw_tasks = analyze([profile]).report.counts.tasks
    write_summary(profile / "mindstudio_profiler_output")
    assert analyze([profile]).report.counts.tasks == raw_tasks
    assert analyze([profile / "mindstudio_profiler_output"]).report.counts.tasks == 1
    shutil.rmtree(profile / "device_0")
    assert analyze([profile]).report.counts.tasks == 1
