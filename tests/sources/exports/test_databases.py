"""Databases in the forms that no reference file has, built to their documented schemas."""

import json
import os
import random
import sqlite3
from contextlib import closing

import pytest

from stream_svc.model.activity import LinkType, TaskClass
from stream_svc.model.job import LayoutHint, group_key
from stream_svc.simulator.spec import Job
from tests.support.databases import write_databases
from tests.support.exports import by_rank, drain, joined, read, readers, warnings

T = 1_790_000_000_000_000_000
NONE = 4294967295
KEY = group_key("group_name_4")
GROUPS = json.dumps({"group_name_4": {"group_name": "dp", "group_rank": 0, "global_ranks": [1, 9]}})

RECORDED = {
    "COMMUNICATION_OP(opName, startNs, endNs, connectionId, groupName, opId, "
    "dataType, algType, count, deviceId)": [
        (1, T + 500, T + 900, 91, 2, 0, 11, 3, 4096, 1)
    ],
    "TASK(startNs, endNs, deviceId, connectionId, globalTaskId, taskType, contextId, streamId, taskId)": [
        (T + 100, T + 400, 1, 88, 0, 5, NONE, 2, NONE),
        (T + 90, T + 950, 1, 4_000_000_007, 1, 6, NONE, 2, NONE),
    ],
    "COMPUTE_TASK_INFO(name, globalTaskId)": [(4, 0)],
    "MSTX_EVENTS(startNs, endNs, message, connectionId)": [(T + 1, T + 80, 7, 4_000_000_007)],
}  # fmt: skip
NAMES = [
    "hcom_allGather__001_0_1",
    "group_name_4",
    "MESH-RING",
    "MatMulV2",
    "KERNEL_AICORE",
    "MsTx",
    "step 3",
]
AT_STOP = {
    "STRING_IDS(id, value)": list(enumerate([*NAMES, "Notify_Wait", "allgatherAicpuKernel_001_0_1"], 1)),
    "META_DATA(name, value)": [("SCHEMA_VERSION", "1.2.0"), ("parallel_group_info", GROUPS)],
}
MONITOR_NAME = "msmonitor_410_20260101000000000_1.db"


def write(path, tables, then=""):
    with closing(sqlite3.connect(path)) as connection, connection:
        for table, rows in tables.items():
            connection.execute(f"CREATE TABLE {table}")
            marks = ",".join("?" * len(rows[0]))
            connection.executemany(f"INSERT INTO {table.partition('(')[0]} VALUES ({marks})", rows)
        connection.executescript(then)
    return path


def test_msmonitor_is_read_once_it_has_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("stream_svc.sources.exports.listing.ExportFile.quiet_s", 3600.0)
    path = write(tmp_path / MONITOR_NAME, RECORDED)
    (reader,) = readers(tmp_path)
    early = drain(reader, final=False)
    assert not early.activities and not early.stats.rejected
    assert "still being recorded" in early.stats.inputs[0].detail
    write(path, AT_STOP)
    activity = by_rank(drain(reader, final=False))[1]
    assert activity.tasks["task_class"].tolist() == [TaskClass.COMPUTE]
    assert activity.collectives[["group", "bytes"]].tolist() == [(KEY, 4096 * 2 * 2)]
    assert activity.step_marks[["step", "start_ns", "end_ns"]].tolist() == [(3, T + 90, T + 950)]


@pytest.mark.parametrize(("details", "listed"), [(True, 9), (False, 9), (False, 1)])
def test_each_task_has_its_class_whichever_details_are_read(tmp_path, monkeypatch, details, listed):
    monkeypatch.setattr("stream_svc.formats.exports.profiler_tables._MAX_LISTED", listed)
    [table] = [name for name in RECORDED if name.startswith("TASK")]
    kernel, marker = RECORDED[table]
    parent, sub_task = (T + 99, T + 401, 1, 88, 2, *kernel[5:]), (*kernel[:6], 0, *kernel[7:])
    wait = (T + 410, T + 420, 1, None, 3, 8, *kernel[6:])
    write(tmp_path / MONITOR_NAME, RECORDED | AT_STOP | {table: [marker, parent, sub_task, wait]})
    [activity] = read(tmp_path, task_details=details).activities
    assert activity.tasks["task_class"].tolist() == [TaskClass.OTHER, TaskClass.COMPUTE, TaskClass.SYNC]
    assert activity.step_marks["start_ns"].tolist() == [T + 90]


def test_a_killed_msmonitor_gives_times_but_no_common_groups(tmp_path):
    write(tmp_path / MONITOR_NAME, RECORDED)
    write(tmp_path / MONITOR_NAME.replace("_1.db", "_9.db"), RECORDED)
    reading = read(tmp_path)
    assert sorted(by_rank(reading)) == [1, 9]
    assert len(set(joined(reading, "collectives")["group"].tolist())) == 2
    assert {notice.reason for notice in warnings(reading)} == {"unnamed_records"}


@pytest.mark.parametrize(("metadata", "peer"), [("", 9), ("DELETE FROM META_DATA", -1)])
def test_a_wait_names_its_peer_only_where_the_rank_is_known(tmp_path, metadata, peer):
    members = {
        "COMMUNICATION_TASK_INFO(name, globalTaskId, taskType, srcRank, dstRank, opId)": [(1, 2, 8, 0, 1, 0)]
    }
    wait = f"INSERT INTO TASK VALUES ({T + 500}, {T + 800}, 1, 91, 2, 8, 0, 4, 7);"
    write(tmp_path / MONITOR_NAME, RECORDED | AT_STOP | members, wait + metadata)
    assert joined(read(tmp_path), "collectives")["wait_peer"].tolist() == [peer]


def test_the_kernel_that_dispatches_a_collective_is_no_second_call(tmp_path):
    dispatcher = f"INSERT INTO COMMUNICATION_OP VALUES (9, {T + 450}, {T + 910}, 92, 2, 1, 11, 3, 4096, 1)"
    write(tmp_path / MONITOR_NAME, RECORDED | AT_STOP, dispatcher)
    assert joined(read(tmp_path), "collectives")["start_ns"].tolist() == [T + 500]


def test_rows_without_times_cost_only_themselves(tmp_path):
    rows = f"INSERT INTO TASK (startNs, endNs) VALUES (NULL, 5), ({T + 9}, {T}), ('soon', 'later')"
    reading = read(write(tmp_path / MONITOR_NAME, RECORDED | AT_STOP, rows))
    assert reading.stats.rejected == {"bad_row": 3} and len(joined(reading, "tasks")) == 1


def test_msprof_takes_each_devices_rank_from_the_capture_beside_it(tmp_path):
    second = f"DROP TABLE META_DATA; INSERT INTO TASK VALUES ({T}, {T + 5}, 2, 70, 5, 5, 0, 2, 1)"
    write(tmp_path / "msprof_20260101000000.db", RECORDED | AT_STOP, second)
    for device in (1, 2):
        (tmp_path / f"device_{device}").mkdir()
        (tmp_path / f"device_{device}/info.json.{device}").write_text(json.dumps({"rank_id": 8 + device}))
    ranks = by_rank(read(tmp_path))
    assert {rank: (one.info.device, len(one.collectives)) for rank, one in ranks.items()} == {
        9: (1, 1),
        10: (2, 0),
    }


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("left_open", [False, True])
def test_a_database_in_wal_mode_is_read_whole_and_left_as_it_was(tmp_path, left_open):
    folder = tmp_path / "50% of #1?"
    folder.mkdir()
    path = write(folder / MONITOR_NAME, RECORDED | AT_STOP, "PRAGMA journal_mode = WAL")
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("INSERT INTO TASK SELECT * FROM TASK")
        if not left_open:
            writer.close()
        before = snapshot(folder)
        assert len(joined(read(folder), "tasks")) == 2
        assert snapshot(folder) == before and len(before) == (3 if left_open else 1)


def test_a_cluster_database(tmp_path):
    arguments = {
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 2,
        "rank": 0,
        "world_size": 2,
    }
    name = f"hcom_allReduce__{KEY % 1000:03}_0_1"
    tables = {
        'ClusterStepTraceTime(step, type, "index", computing, '
        "communication_not_overlapped, free, pp_index)": [
            ("13", "rank", "0", 10.5, 20, 30, 0),
            ("13", "rank", "1", 11.5, 19, 30, 1),
            ("13", "stage", "(0, 1)", 11.5, 20, 30, None),
        ],
        "ClusterCommunicationTime(step, rank_id, hccl_op_name, group_name, start_timestamp, elapsed_time)": [
            ("step13", 1, name, str(KEY), T / 1000 + 0.5, 0.25),
            ("step13", 1, "Total Op Info", str(KEY), 0, 0.25),
        ],
        "ClusterCommunicationMatrix(hccl_op_name, group_name, src_rank, dst_rank, transport_type, "
        "transit_size, transit_time)": [
            (f"allreduce-{sample}", str(KEY), 1.0, 0.0, "RDMA", 2.0, 0.1) for sample in ("total", "middle")
        ],
        "CommunicationGroupMapping(rank_set, group_name, group_id, pg_name)": [
            ("(0,1)", str(KEY), "", "embd")
        ],
        "ClusterBaseInfo(key, value)": [("distributed_args", json.dumps(arguments))],
        "HostInfo(hostUid, hostName)": [("77", "node-b")],
        "RankDeviceMap(rankId, deviceId, hostUid)": [(1, 6, 77)],
    }
    reading = read(write(tmp_path / "results", tables))
    activity = by_rank(reading)[1]
    assert not warnings(reading) and sorted(by_rank(reading)) == [0, 1]
    assert (activity.info.node, activity.info.device, activity.info.layout) == ("node-b", 6, LayoutHint(pp=2))
    assert activity.collectives[["start_ns", "end_ns", "group"]].tolist() == [(T + 500, T + 250_500, KEY)]
    assert activity.step_totals[["step", "compute_ns"]].tolist() == [(13, 11_500)]
    assert activity.transfers.tolist() == [(1, 0, 2_000_000, 100_000, LinkType.RDMA)]
    assert {(group.role, group.ranks) for group in reading.groups} == {
        ("embd", (0, 1)), ("stage", (0,)), ("stage", (1,)),
    }  # fmt: skip


def test_a_table_of_calls_under_an_unknown_name_is_reported(tmp_path):
    tables = {
        "CommunicationGroupMapping(rank_set, group_name)": [("(0,1)", "5")],
        "CallsOfTomorrow(hccl_op_name, start_timestamp)": [("hcom_allReduce__005_0_1", 1)],
    }
    [notice] = read(write(tmp_path / "cluster_analysis.db", tables)).stats.notices
    assert "CallsOfTomorrow is not known" in notice.message


@pytest.fixture
def simulated(tmp_path):
    write_databases(Job(tp=2, dp=1, steps=2), tmp_path)
    return sorted(tmp_path.rglob("*.db"))


def test_a_database_that_was_cut_short_costs_only_itself(tmp_path, simulated):
    os.truncate(simulated[0], simulated[0].stat().st_size // 2)
    reading = read(tmp_path)
    assert list(by_rank(reading)) == [1]
    assert [(notice.path, notice.reason) for notice in warnings(reading)] == [(str(simulated[0]), "bad_file")]


def test_random_damage_is_read_or_reported(simulated):
    path, draw = simulated[0], random.Random(0)
    clean = path.read_bytes()
    used = [offset for offset, byte in enumerate(clean) if byte]
    for _ in range(150):
        data = bytearray(clean)
        for offset in draw.sample(used, 8):
            data[offset] = draw.randrange(256)
        path.write_bytes(data)
        reading = read(path)
        assert reading.activities or reading.stats.rejected["bad_file"]
