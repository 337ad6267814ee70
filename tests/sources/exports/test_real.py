"""The reference exports, with what is expected counted from the files by plainer means."""

import csv
import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from stream_svc.model.activity import LinkType, TaskClass
from stream_svc.model.job import LayoutHint, group_key
from stream_svc.model.ops import Op
from tests.support.exports import by_rank, joined, read, warnings


def query(path, sql):
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as connection:
        return connection.execute(sql).fetchall()


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def test_every_set_loads_with_nothing_rejected(shared):
    for folder in (shared / "data/exports").glob("*/"):
        reading = read(folder)
        assert reading.activities and not reading.stats.rejected, folder
        noted = {note.path for note in reading.stats.inputs}
        assert noted == {str(path) for path in folder.rglob("*") if path.is_file()}


def test_the_analysis_gets_the_same_without_the_details_of_tasks(shared):
    def needed(activity):
        tasks, calls = activity.tasks, activity.collectives
        kernels = [activity.strings[name] for name in tasks["name"][tasks["task_class"] == TaskClass.COMPUTE]]
        tables = tasks[["start_ns", "end_ns", "task_class"]], calls[["start_ns", "group", "bytes", "wait_ns"]]
        return kernels, *(rows.tolist() for rows in (*tables, activity.step_marks, activity.transfers))

    for name in ("ddp-2rank-db", "msprof-old-schema"):
        whole, lean = (read(shared / "data/exports" / name, task_details=each) for each in (True, False))
        assert whole.activities and list(map(needed, lean.activities)) == list(map(needed, whole.activities))


@pytest.mark.parametrize("level", ["level0", "level1", "level2"])
def test_databases(shared, level):
    folder = shared / "data/exports/ddp-2rank-db" / level
    ranks = by_rank(read(folder))
    assert sorted(ranks) == [0, 1]
    for rank, activity in ranks.items():
        (path,) = folder.rglob(f"ascend_pytorch_profiler_{rank}.db")
        tasks = query(path, "SELECT startNs, endNs, streamId, taskId, contextId FROM TASK")
        assert sorted(
            activity.tasks[["start_ns", "end_ns", "stream", "task_id", "context"]].tolist()
        ) == sorted(tasks)
        calls = query(path, "SELECT startNs, endNs, count * 4 FROM COMMUNICATION_OP ORDER BY 1")
        assert activity.collectives[["start_ns", "end_ns", "bytes"]].tolist() == calls
        communicating = (activity.tasks["task_class"] == TaskClass.COMMUNICATION).sum()
        assert [(communicating,)] == query(path, "SELECT count(*) FROM COMMUNICATION_TASK_INFO")
        ((computing_us,),) = query(path.with_name("analysis.db"), "SELECT computing FROM StepTraceTime")
        kernels = activity.tasks[activity.tasks["task_class"] == TaskClass.COMPUTE]
        assert (kernels["end_ns"] - kernels["start_ns"]).sum() == pytest.approx(computing_us * 1000, rel=0.02)
        assert activity.step_totals["compute_ns"].tolist() == [round(computing_us * 1000)]
        assert (activity.info.device, activity.info.node) == (rank, "ubuntu")


@pytest.mark.parametrize(
    "name", [*(f"ddp-2rank-text/level{level}" for level in range(3)), "pp2-dp2-4rank", "tp8-pp2-16rank"]
)
def test_text_exports(shared, name):
    for folder in (shared / "data/exports" / name).glob("*rank*/"):
        ((rank, activity),) = by_rank(read(folder)).items()
        assert (folder / f"profiler_info_{rank}.json").exists()
        files = folder / "ASCEND_PROFILER_OUTPUT"
        kernels = rows_of(files / "kernel_details.csv")
        calls = sum(row["Name"].startswith("hcom_") for row in kernels)
        assert len(activity.tasks) == len(kernels) - calls
        if (files / "communication.json").exists():
            calls = (files / "communication.json").read_text().count("Start Timestamp")
        assert len(activity.collectives) == calls
        (step,) = rows_of(files / "step_trace_time.csv")
        assert activity.step_totals[["step", "free_ns"]].tolist() == [
            (int(step["Step"]), round(float(step["Free"]) * 1000))
        ]


def test_a_database_agrees_with_the_vendors_reading_of_the_raw_capture(shared):
    activities = by_rank(read(shared / "data/exports/ddp-2rank-db/level1"))
    expected = rows_of(shared / "data/captures/rebuilt-hccl-2of8/expected_collectives.csv")
    assert len(expected) == 8
    for row in expected:
        activity = activities[int(row["rank"])]
        call = activity.collectives[int(row["op_name"].split("_")[-2])]
        for ours, theirs in (("start_ns",) * 2, ("end_ns",) * 2, ("wait_ns", "longest_wait_ns")):
            assert abs(call[ours] - int(row[theirs])) <= 1000
        assert (int(call["group"]), call["wait_peer"]) == (
            int(row["group_hash"]),
            int(row["longest_wait_peer"]),
        )
        names = [activity.strings[call[column]] for column in ("op_type", "data_type", "algorithm")]
        assert names == [row["op_type"], row["data_type"], row["alg_type"]]
        assert [group.size for group in activity.groups] == [int(row["rank_size"])]


def test_sub_tasks_give_the_traffic_of_the_matrix_and_the_span_of_the_step(shared):
    folder = shared / "data/exports/ddp-2rank-db/level1/rank0_ascend_pt"
    (whole,) = read(folder).activities
    (alone,) = read(folder / "ASCEND_PROFILER_OUTPUT/ascend_pytorch_profiler_0.db").activities
    columns = ["source", "target", "bytes", "link"]
    assert (
        len(alone.transfers) == 7 and alone.transfers[columns].tolist() == whole.transfers[columns].tolist()
    )
    ((step, start, end),), (total,) = (
        alone.step_marks[["step", "start_ns", "end_ns"]].tolist(),
        whole.step_totals,
    )
    assert step == 50 and start in alone.tasks["start_ns"] and end in alone.tasks["end_ns"]
    assert end - start == pytest.approx(
        total["compute_ns"] + total["exposed_ns"] + total["free_ns"], rel=0.05
    )


@pytest.mark.parametrize("name", ["analysis.db", "communication.json", "kernel_details.csv"])
def test_each_file_alone_gives_the_same_calls_under_the_same_keys(shared, name):
    folder = shared / "data/exports/pp2-dp2-4rank/rank_0_ascend_pt"
    whole = joined(read(folder), "collectives")
    alone = by_rank(read(folder / "ASCEND_PROFILER_OUTPUT" / name))[0].collectives
    columns = ["group", "op", "index", "run", "peer"]
    assert alone[columns].tolist() == whole[columns].tolist()
    assert np.abs(alone["end_ns"] - whole["end_ns"]).max() < 1000


def test_places_become_ranks_through_the_metadata(shared):
    activity = by_rank(read(shared / "data/exports/pp2-dp2-4rank"))[2]
    assert (activity.info.device, activity.info.layout) == (4, LayoutHint(pp=2, dp=2))
    exchanges = activity.collectives[activity.collectives["op"] == Op.BATCH_SEND_RECV]
    assert set(exchanges[["group", "peer"]].tolist()) == {(group_key("group_name_19"), 0)}
    assert activity.transfers[["source", "target", "link"]].tolist() == [
        (2, n, LinkType.HCCS) for n in (0, 1, 3)
    ]


def test_a_place_in_an_unknown_group_is_not_taken_for_a_rank(shared):
    activity = by_rank(read(shared / "data/exports/tp8-pp2-16rank/test_rank_0"))[0]
    # Its group with rank 8 calls that rank place 1, and rank 1 is on the same server.
    assert 1 not in activity.transfers["target"][activity.transfers["link"] == LinkType.RDMA]


@pytest.mark.parametrize(("name", "stages"), [("hostbound-8rank", 1), ("tp8-pp2-16rank", 2)])
def test_cluster_files(shared, name, stages):
    folder = shared / "data/exports" / name / "cluster_analysis_output"
    reading = read(folder)
    rows = [row for row in rows_of(folder / "cluster_step_trace_time.csv") if row["Type"] == "rank"]
    assert {
        rank: activity.step_totals["free_ns"].tolist() for rank, activity in by_rank(reading).items()
    } == {int(row["Index"]): [round(float(row["Free"]) * 1000)] for row in rows}
    starts = (folder / "cluster_communication.json").read_text().count("Start Timestamp")
    assert len(joined(reading, "collectives")) == starts
    assert [group.ranks for group in reading.groups if group.role == "stage"] == [
        tuple(range(8 * stage, 8 * stage + 8)) for stage in range(stages)
    ]


def test_group_files_agree_on_keys(shared):
    folder = shared / "data/exports/group-metadata-8rank"
    listed = {group.key: group for group in read(folder / "communication_group").groups}
    stated = read(folder / "metadata").groups
    document = json.loads((folder / "metadata/profiler_metadata.json").read_text())
    assert len(stated) == len(document["parallel_group_info"])
    common = [group for group in stated if group.key in listed]
    assert len(common) == 6
    assert all(
        (group.role, group.ranks) == (listed[group.key].role, listed[group.key].ranks) for group in common
    )


def test_the_oldest_schema_has_no_rank_until_the_user_gives_one(shared):
    folder = shared / "data/exports/msprof-old-schema"
    reading = read(folder)
    assert [(len(by_rank(reading)[None].tasks),)] == query(
        folder / "full_db/msprof_0.db", "SELECT count(*) FROM TASK"
    )
    assert [notice.reason for notice in warnings(reading)] == ["unknown_rank"]
    assert list(by_rank(read(folder, rank_map={"2": 5}))) == [5]
    assert list(by_rank(read(folder, rank_map={"2": 5, "full_db": 6}))) == [6]


def test_unrelated_runs_of_the_same_ranks_are_separate_recordings(shared):
    activities = read(shared / "data/exports/ddp-2rank-db").activities
    assert len({activity.origin for activity in activities}) == len(activities) == 6


def test_the_older_tables_of_a_cluster_database(shared):
    reading = read(shared / "data/exports/cluster-db-old-tables")
    ranks = by_rank(reading)
    assert [len(ranks[rank].collectives) for rank in range(8)] == [42] * 8
    assert all(len(activity.transfers) for activity in ranks.values())
    assert {group.ranks for group in reading.groups if group.role is None} == {tuple(range(8))}


def test_msprofs_operator_summary(shared):
    [activity] = read(shared / "data/msprof/op-summary").activities
    assert (len(activity.tasks), len(activity.collectives)) == (17, 4)
    first = activity.tasks[["start_ns", "end_ns", "elements"]][0].tolist()
    assert first == (1695115378713661000, 1695115378714157851, 232138240)
