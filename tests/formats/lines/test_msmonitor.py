import json
import os
import random

import pytest

from stream_svc.model.activity import TaskClass
from stream_svc.model.columns import UNKNOWN
from stream_svc.model.job import group_key
from stream_svc.model.ops import Op
from stream_svc.model.state import pack_state, unpack_state
from stream_svc.sources.lines.reader import LinesReader
from stream_svc.sources.reader import ReadOptions
from tests.support.lines import (
    EPOCH,
    MS,
    append,
    assert_never_late,
    catch_up,
    contents,
    merged,
    read_all,
    rows,
)
from tests.support.state import load_state


def record(kind, step, begin_ms, end_ms, **fields):
    start = EPOCH + step * 1000 * MS
    return {"kind": kind, "startNs": start + begin_ms * MS, "endNs": start + end_ms * MS, **fields}


def step_records(step):
    device = {"deviceId": 1, "streamId": 2}
    call = {"algType": "MESH-RING", "commName": "group_name_4", "count": 4096, "dataType": "BFP16"}
    return [
        record("Marker", step, 0, 900, name=f"step {step}", id=step, sourceKind="Host"),
        record("Marker", step, 5, 990, name="", id=step, sourceKind="Device", **device),
        record("Marker", step, 0, 5, name="dataloader", id=1000 + step, sourceKind="Host"),
        record("API", step, 1, 2, name="launch"),
        record("Kernel", step, 10, 500, name="MatMulV2", type="KERNEL_AICORE", **device),
        record("Kernel", step, 500, 900, name="hcom_allReduce_", type="KERNEL_AIVEC", **device),
        record("Communication", step, 500, 900, name="hcom_allReduce_", **call, **device),
    ]


def file_in(folder, part=0, rank=9):
    return folder / f"msmonitor_410_20260528101500{part:03}_{rank}.jsonl"


def test_a_recording_gives_tasks_collectives_groups_and_each_step_once(tmp_path):
    groups = {"group_name_4": {"group_name": "dp", "group_rank": 1, "global_ranks": [1, 9]}}
    stop = [{"kind": "parallel_group_info", "value": value} for value in ("", json.dumps(groups))]
    append(file_in(tmp_path), [*step_records(3), *step_records(4)[::-1], *stop])
    reading = read_all(tmp_path)
    [activity] = reading.activities
    assert (activity.info.rank, activity.info.device) == (9, 1)
    assert activity.tasks["task_class"].tolist() == 2 * [TaskClass.COMPUTE, TaskClass.COMMUNICATION]
    call = contents(reading)[None, 9, "collectives"][0]
    assert (call["op"], call["seq"], call["count"]) == (Op.ALL_REDUCE, UNKNOWN, 4096)
    assert (call["group"], call["algorithm"], call["data_type"]) == (
        group_key("group_name_4"),
        "MESH-RING",
        "BFP16",
    )
    assert [(group.role, group.ranks) for group in activity.groups] == [("dp", (1, 9))]
    assert activity.step_marks[["step", "end_ns"]].tolist() == [
        (3, EPOCH + 3990 * MS),
        (4, EPOCH + 4990 * MS),
    ]
    assert (reading.stats.records, reading.stats.notices) == ({"event": 14, "skipped": 2}, [])


def test_live_through_rotation_disorder_and_restarts(tmp_path):
    readings, saved, shuffle = [], None, random.Random(2).shuffle
    for step in range(21):
        records = step_records(step) if step < 20 else [{"kind": "rank_device_map", "rank": 9, "device": [1]}]
        shuffle(records)
        for line in records:
            append(file_in(tmp_path, step // 3), [line])
            file_in(tmp_path, step // 3 - 2).unlink(missing_ok=True)
            reader = LinesReader(tmp_path, ReadOptions())
            if saved:
                load_state(reader, unpack_state(saved))
            readings.append(catch_up(reader))
            saved = pack_state(reader.save())
    reading = merged(readings)
    assert_never_late(reading)
    assert len(rows(merged(readings[:-1]), "step_marks")) >= 16
    assert rows(reading, "step_marks")["end_ns"].tolist() == [
        EPOCH + (n * 1000 + 990) * MS for n in range(20)
    ]
    assert (len(rows(reading, "collectives")), reading.activities[-1].ended) == (20, True)


def test_a_writer_that_fell_silent_has_nothing_held_back(tmp_path):
    append(file_in(tmp_path), step_records(0))
    os.utime(file_in(tmp_path), (1, 1))
    assert len(rows(catch_up(LinesReader(tmp_path, ReadOptions())), "step_marks")) == 1


@pytest.mark.parametrize(
    ("rank_map", "stop", "rank"),
    [({}, [], None), ({"1": 5}, [], 5), ({}, [{"kind": "rank_device_map", "rank": 7, "device": [1]}], 7)],
)
def test_a_rank_that_the_name_lacks(tmp_path, rank_map, stop, rank):
    append(file_in(tmp_path, rank=-1), step_records(0) + stop)
    reading = read_all(tmp_path, rank_map=rank_map)
    assert [activity.info.rank for activity in reading.activities] == [rank]
    assert [notice.reason for notice in reading.stats.notices] == (["rank_unknown"] if rank is None else [])


def test_instant_markers_bound_steps_and_markers_alone_get_advice(tmp_path):
    append(file_in(tmp_path), [record("Marker", n, 0, 0, name=f"step {n}", id=n) for n in range(3)])
    reading = read_all(tmp_path)
    assert rows(reading, "step_marks")["step"].tolist() == [0, 1]
    assert [(notice.reason, notice.level) for notice in reading.stats.notices] == [("markers_only", "advice")]


def test_numbers_as_strings_and_other_letter_case(tmp_path):
    for name, change in (
        ("clean", lambda key, value: (key, value)),
        ("odd", lambda k, v: (k.upper(), str(v))),
    ):
        (tmp_path / name).mkdir()
        append(
            file_in(tmp_path / name),
            [dict(change(*item) for item in line.items()) for line in step_records(0)],
        )
    assert contents(read_all(tmp_path / "odd")) == contents(read_all(tmp_path / "clean")) != {}
