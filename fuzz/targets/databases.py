"""The profiler's databases: the values in their tables, and the bytes of their pages."""

import contextlib
import sqlite3
from collections.abc import Iterator
from typing import Any

from fuzz.case import Case, written_by
from fuzz.pipeline import file_case
from fuzz.seeds import PAIR, as_json, described
from tests.support.databases import write_databases
from tests.support.export_samples import DIGITS, EPOCH_US, KEY

_Tables = dict[str, list[dict[str, Any]]]

_STEP = {"step": 7, "computing": 120.5, "communication_not_overlapped": 1.25, "overlapped": 0, "free": 9.5}
_OP = {"step": "step7", "hccl_op_name": f"hcom_allReduce__{DIGITS}_0_1", "group_name": str(KEY)}
_CALL = _OP | {"start_timestamp": EPOCH_US + 0.25, "elapse_time": 2.5}
_LINK = _OP | {
    "src_rank": 1,
    "dst_rank": 0,
    "transport_type": "HCCS",
    "transit_size": 5.0,
    "transit_time": 0.25,
}
_ANALYSIS: _Tables = {"StepTraceTime": [_STEP], "CommAnalyzerTime": [_CALL], "CommAnalyzerMatrix": [_LINK]}
_CLUSTER: _Tables = {
    "ClusterStepTraceTime": [_STEP | {"type": "rank", "index": rank, "pp_index": 0} for rank in (1, 3)],
    "ClusterCommunicationTime": [_CALL | {"rank_id": rank} for rank in (1, 3)],
    "ClusterCommunicationMatrix": [_LINK],
    "CommunicationGroupMapping": [{"rank_set": "(1,3)", "group_name": str(KEY), "pg_name": "dp"}],
    "ClusterBaseInfo": [{"key": "distributed_args", "value": '{"world_size": 4}'}],
    "HostInfo": [{"hostUid": "1", "hostName": "node"}],
    "RankDeviceMap": [{"rankId": 1, "deviceId": 1, "hostUid": "1"}],
}
_MEMBERS = {"rank_set": "(1,3)"}
_OLDER_CLUSTER: _Tables = {
    "ClusterStepTraceTime": _CLUSTER["ClusterStepTraceTime"],
    "ClusterCommAnalyzerTime": [row | _MEMBERS for row in _CLUSTER["ClusterCommunicationTime"]],
    "ClusterCommAnalyzerMatrix": [_LINK | _MEMBERS],
    "ClusterBaseInfo": [{"distributed_args": '{"world_size": 4}'}],
}


def cases() -> Iterator[Case]:
    files = written_by(lambda folder: write_databases(PAIR, folder))
    path = next(name for name in files if name.endswith(".db"))
    identity = {"profiler_info_1.json": b"{}"}
    for name, others, place, tables in (
        ("profiler", files, path, _at_level_1(_tables(files[path]))),
        ("analysis", identity, "analysis.db", _ANALYSIS),
        ("cluster", {}, "cluster_analysis.db", _CLUSTER),
        ("older_cluster", {}, "cluster_analysis.db", _OLDER_CLUSTER),
    ):
        yield file_case(f"{name}_values", others | {place: as_json(tables)}, place, described(_database))
        yield file_case(f"{name}_bytes", others | {place: _database(tables)}, place)


def _at_level_1(tables: _Tables) -> _Tables:
    tables["STRING_IDS"] += [{"id": 900, "value": "Notify_Wait"}, {"id": 901, "value": "Memcpy"}]
    for number, row in enumerate(tables["COMMUNICATION_TASK_INFO"]):
        row |= {"taskType": 900 + number % 2, "srcRank": 0, "dstRank": 1, "size": 4096, "linkType": 1}
    for row in tables["COMMUNICATION_OP"]:
        row["rankSize"] = 2
    return tables


def _tables(database: bytes) -> _Tables:
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.deserialize(database)
        names = [name for (name,) in connection.execute("SELECT name FROM sqlite_master")]
        connection.row_factory = sqlite3.Row
        return {name: list(map(dict, connection.execute(f"SELECT * FROM {name}"))) for name in names}


def _database(tables: _Tables) -> bytes:
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("PRAGMA page_size = 512")  # so that a few rows make a tree
        for name, rows in tables.items():
            connection.execute(f"CREATE TABLE [{name}] ({', '.join(f'[{column}]' for column in rows[0])})")
            values = [[row.get(column) for column in rows[0]] for row in rows]
            connection.executemany(f"INSERT INTO [{name}] VALUES ({', '.join('?' * len(rows[0]))})", values)
        connection.commit()
        return connection.serialize()
