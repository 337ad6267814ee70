"""Files of lines: events, msMonitor's records, encodings, gzip, and a restart midway."""

import gzip
import json
from collections.abc import Iterator

from fuzz.case import Case
from fuzz.pipeline import file_case, resumed_case
from fuzz.seeds import EVENTS, RERUNS, as_lines
from tests.formats.lines.test_msmonitor import step_records

_GROUPS = {"group_name_4": {"group_name": "dp", "group_rank": 1, "global_ranks": [1, 9]}}
_MONITORED = [
    *step_records(3),
    *step_records(4),
    {"kind": "parallel_group_info", "value": json.dumps(_GROUPS)},
]


def cases() -> Iterator[Case]:
    events, restart = as_lines(EVENTS), as_lines(RERUNS)
    monitor = "msmonitor_410_20260528101500000_9.jsonl"
    yield file_case("events", {"a.jsonl": events}, "a.jsonl")
    yield file_case("msmonitor", {monitor: as_lines(_MONITORED)}, monitor)
    yield file_case("array", {"a.json": json.dumps(EVENTS, indent=1).encode()}, "a.json")
    yield file_case("utf16", {"a.jsonl": events.decode().encode("utf-16")}, "a.jsonl")
    yield resumed_case("events_resumed", {"a.jsonl": events + restart}, "a.jsonl")
    yield resumed_case("msmonitor_resumed", {monitor: as_lines(_MONITORED)}, monitor)
    yield resumed_case("gzip_resumed", {"a.jsonl.gz": gzip.compress(events, 0, mtime=0) * 2}, "a.jsonl.gz")
