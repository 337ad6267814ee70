"""Files of lines: every kind of event, msMonitor's records, encodings, gzip, and a restart midway."""

import gzip
import json
from collections.abc import Iterator

from fuzz.case import Case
from fuzz.pipeline import file_case, resumed_case
from fuzz.seeds import as_lines
from tests.formats.lines.test_msmonitor import step_records
from tests.support.lines import EPOCH, MS, steps_events

_LATE = EPOCH + 300 * MS
_RANK = {"kind": "rank", "rank": 0, "v": 1, "job": "j", "attempt": "1", "world_size": 2, "node": "n"}
_CALL = {"kind": "collective", "rank": 0, "group": "dp", "start_ns": _LATE, "seq": 3, "bytes": 64}
EVENTS = [
    _RANK | {"device": 0, "clock": "device", "chip": "910B", "hccl_algo": "level0:NA;level1:ring"},
    _RANK | {"rank": 1, "device": 1, "layout": {"tp": 1, "dp": 2, "ep": 1, "order": "tp-cp-ep-dp-pp"}},
    {"kind": "group", "group": "dp", "ranks": [0, 1], "role": "dp"},
    *steps_events(0, range(3)),
    *steps_events(1, range(3)),
    _CALL | {"op": "send", "peer": 1, "end_ns": _LATE + MS, "algorithm": "MESH-RING"},
    _CALL | {"op": "broadcast", "seq": 4, "finished": True},
    _CALL | {"op": "all_gather", "seq": 5},
    {"Kind": "Task", "Rank": "1", "name": 7, "startNs": f"{_LATE}", "end_ns": _LATE + MS},
    {"kind": "phase", "rank": 1, "name": "checkpoint", "start_ns": EPOCH, "end_ns": EPOCH + MS},
    {"kind": "phase", "rank": 0, "name": "evaluation", "start_ns": _LATE},
    {"kind": "stack", "rank": 1, "time_ns": _LATE + 90_000 * MS, "frames": ["train.py:1 in main"]},
    {"kind": "heartbeat", "rank": 0, "time_ns": _LATE + 90_000 * MS},
    {"kind": "exit", "rank": 1, "code": 1, "time_ns": _LATE + 91_000 * MS},
]
_GROUPS = {"group_name_4": {"group_name": "dp", "group_rank": 1, "global_ranks": [1, 9]}}
_MONITORED = [
    *step_records(3),
    *step_records(4),
    {"kind": "parallel_group_info", "value": json.dumps(_GROUPS)},
]


def cases() -> Iterator[Case]:
    events, restart = as_lines(EVENTS), as_lines([_RANK | {"attempt": "2"}, *steps_events(0, range(4, 6))])
    monitor = "msmonitor_410_20260528101500000_9.jsonl"
    yield file_case("events", {"a.jsonl": events}, "a.jsonl")
    yield file_case("msmonitor", {monitor: as_lines(_MONITORED)}, monitor)
    yield file_case("array", {"a.json": json.dumps(EVENTS, indent=1).encode()}, "a.json")
    yield file_case("utf16", {"a.jsonl": events.decode().encode("utf-16")}, "a.jsonl")
    yield resumed_case("events_resumed", {"a.jsonl": events + restart}, "a.jsonl")
    yield resumed_case("msmonitor_resumed", {monitor: as_lines(_MONITORED)}, monitor)
    yield resumed_case("gzip_resumed", {"a.jsonl.gz": gzip.compress(events, 0, mtime=0) * 2}, "a.jsonl.gz")
