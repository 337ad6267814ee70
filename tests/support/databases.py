"""Writes a job as the databases that the PyTorch profiler exports at level 0.

A collective has one task here. On a real device it has dozens, which say nothing more at this level.
"""

import contextlib
import json
import sqlite3
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from stream_svc.model.activity import NO_CONTEXT
from stream_svc.model.columns import Strings
from stream_svc.model.errors import InputError
from stream_svc.model.job import group_key
from stream_svc.model.ops import DATA_TYPES, full_buffer_bytes, parse_op
from stream_svc.simulator.algorithms import Algorithms
from stream_svc.simulator.capture.transfers import OP_TYPES
from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.engine import play
from stream_svc.simulator.program import COMPUTE_STREAM, Instruction
from stream_svc.simulator.spec import Job
from stream_svc.simulator.steps import Step
from stream_svc.simulator.truth import Truth, TruthKeeper

_COMMUNICATION_STREAM = 4
_BFP16 = 11

_SCHEMA = {
    "STRING_IDS": "id INTEGER PRIMARY KEY, value TEXT",
    "TASK": "startNs, endNs, deviceId, connectionId, globalTaskId, taskType, contextId, streamId, taskId",
    "COMPUTE_TASK_INFO": "name, globalTaskId INTEGER PRIMARY KEY",
    "COMMUNICATION_TASK_INFO": "name, globalTaskId, groupName, opId",
    "COMMUNICATION_OP": "opName, startNs, endNs, connectionId, groupName, opId INTEGER PRIMARY KEY, "
    "dataType, algType, count",
    "CANN_API": "startNs, endNs, connectionId INTEGER PRIMARY KEY, name",
    "STEP_TIME": "id, startNs, endNs",
    "RANK_DEVICE_MAP": "rankId, deviceId",
    "HOST_INFO": "hostUid TEXT, hostName TEXT",
    "NPU_INFO": "id, name TEXT",
    "META_DATA": "name TEXT, value TEXT",
    "ENUM_HCCL_DATA_TYPE": "id, name TEXT",
}


def write_databases(job: Job, out: Path) -> Truth:
    """One folder for each rank under `out`, as the profiler leaves them once the job has ended."""
    cluster = Cluster(job)
    if job.steps is None or any(fault.kind == "stall" and fault.seconds is None for fault in job.faults):
        raise InputError("only a job that ends can be exported")
    algorithms, keeper = Algorithms(cluster), TruthKeeper(cluster)
    steps = []
    for step in play(cluster):
        keeper.observe(step)
        steps.append(step)
    for rank in sorted(set(range(job.world_size)) - set(job.recording.missing_ranks)):
        export = _Export(algorithms, rank)
        for step in steps:
            export.add(step)
        export.write(out / f"{cluster.node_name(rank)}_{rank}_20260101000000000_ascend_pt")
    return keeper.truth()


class _Export:
    def __init__(self, algorithms: Algorithms, rank: int) -> None:
        self._algorithms, self._cluster, self._rank = algorithms, algorithms.cluster, rank
        self._device = int(self._cluster.device[rank])
        self._strings = Strings()
        self._rows: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self._calls_in: Counter[str] = Counter()
        self._counts: dict[Instruction, int] = {}

    def add(self, step: Step) -> None:
        line, string = step.timeline(self._rank), self._strings.number
        origin = self._cluster.clock_origin_ns(self._rank)
        launches, starts, ends = (
            (origin + self._cluster.drifted(self._rank, times)).tolist()
            for times in (line.ready, line.start, line.end)
        )
        self._rows["STEP_TIME"].append((step.number, launches[0], launches[-1]))
        for op, launch, start, end in zip(line.program.ops, launches, starts, ends, strict=True):
            number = len(self._rows["TASK"])
            if op.role is None:
                task_type, stream = "KERNEL_AICORE", COMPUTE_STREAM
                self._rows["COMPUTE_TASK_INFO"].append((string(op.name), number))
            else:
                task_type, stream = "SDMA", _COMMUNICATION_STREAM
                self._add_call(op, number, start, end)
            task = (
                start,
                end,
                self._device,
                number,
                number,
                string(task_type),
                NO_CONTEXT,
                stream,
                number % 65536,
            )
            self._rows["TASK"].append(task)
            self._rows["CANN_API"].append((launch, launch, number, string("launch")))

    def _add_call(self, op: Instruction, number: int, start: int, end: int) -> None:
        assert op.role is not None
        string, groups = self._strings.number, self._cluster.groups[op.role]
        group = groups.name(self._rank)
        name = string(f"{OP_TYPES[op.name]}_{group_key(group) % 1000:03}_{self._calls_in[group]}_1")
        self._calls_in[group] += 1
        if op not in self._counts:
            element = full_buffer_bytes(
                np.array([parse_op(op.name)]), np.array([DATA_TYPES[_BFP16][1]]), groups.size
            )
            self._counts[op] = op.bytes // int(element[0])
        algorithm = string(self._algorithms.reported(self._rank, op) or "N/A")
        call = (name, start, end, number, string(group), number, _BFP16, algorithm, self._counts[op])
        self._rows["COMMUNICATION_OP"].append(call)
        self._rows["COMMUNICATION_TASK_INFO"].append((name, number, string(group), number))

    def write(self, folder: Path) -> None:
        rank, cluster = self._rank, self._cluster
        metadata = self._metadata()
        rows: dict[str, list[Any]] = {
            **self._rows,
            "STRING_IDS": list(enumerate(self._strings.values)),
            "RANK_DEVICE_MAP": [(rank, self._device)],
            "HOST_INFO": [(str(cluster.node[rank]), cluster.node_name(rank))],
            "NPU_INFO": [(self._device, "Ascend910A" if cluster.job.chip == "910" else "Ascend910B")],
            "META_DATA": [(name, json.dumps(value)) for name, value in metadata.items()],
            "ENUM_HCCL_DATA_TYPE": [(number, name) for number, (name, _) in DATA_TYPES.items()],
        }
        path = folder / "ASCEND_PROFILER_OUTPUT" / f"ascend_pytorch_profiler_{rank}.db"
        path.parent.mkdir(parents=True)
        with contextlib.closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("PRAGMA synchronous = OFF")
            for table, columns in _SCHEMA.items():
                typed = [column if " " in column else f"{column} INTEGER" for column in columns.split(", ")]
                connection.execute(f"CREATE TABLE {table} ({', '.join(typed)})")
                connection.executemany(
                    f"INSERT INTO {table} VALUES ({','.join('?' * len(typed))})", rows[table]
                )
        settings = {"_profiler_level": "Level0", "_export_type": "db"}
        info = {"config": {"common_config": {}, "experimental_config": settings}, "rank_id": rank}
        (folder / f"profiler_info_{rank}.json").write_text(json.dumps(info))

    def _metadata(self) -> dict[str, Any]:
        job, rank = self._cluster.job, self._rank
        members = [(groups, groups.ranks(rank).tolist()) for groups in self._cluster.groups.values()]
        return {
            "ENV_VARIABLES": {"HCCL_ALGO": self._algorithms.setting(rank)},
            "distributed_args": {
                "tensor_model_parallel_size": job.tp,
                "pipeline_model_parallel_size": job.pp,
                "data_parallel_size": job.dp,
                "context_parallel_size": job.cp,
                "expert_model_parallel_size": job.ep,
                "sequence_parallel": False,
                "rank": rank,
                "world_size": job.world_size,
            },
            "parallel_group_info": {
                groups.name(rank): {
                    "group_name": groups.label,
                    "group_rank": ranks.index(rank),
                    "global_ranks": ranks,
                }
                for groups, ranks in members
            },
        }
