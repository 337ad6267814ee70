"""Kineto traces and Flight Recorder dumps, beside those of another rank."""

import gzip
import pickle
from collections.abc import Iterator

from fuzz.case import Case
from fuzz.pipeline import file_case
from fuzz.seeds import as_json, described
from tests.formats.traces.test_flight_recorder import dump, entry
from tests.formats.traces.test_kineto import EVENTS, span, trace
from tests.support.lines import EPOCH, MS

_TIMED = {"duration_ms": 1.5, "time_discovered_started_ns": EPOCH, "time_discovered_completed_ns": EPOCH + MS}
_FRAMES = {"frames": [{"name": "main", "filename": "train.py", "line": 7}], "timeout_ms": 600_000}
_DUMP = dump(
    entry(1, **_TIMED),
    entry(2, "nccl:send 1->2", is_p2p=True),
    entry(3, "nccl:coalesced"),
    entry(4, "gloo:all_gather", "started", **_FRAMES),
)
_OLD_NCCL = [
    span("user_annotation", "nccl:all_reduce", 1, 4),
    span("cuda_runtime", "cudaLaunchKernel", 2, 1, {"correlation": 5}),
    span("kernel", "ncclKernel_AllReduce_RING_LL_Sum_float(x)", 6, 9, {"correlation": 5, "device": 1}),
]
_GLOO = [span("user_annotation", "gloo:all_reduce", 3, 9, {"Input Dims": [[4, 8]], "Input type": ["float"]})]


def cases() -> Iterator[Case]:
    peer = {"rank2.json": trace().replace('"rank": 3', '"rank": 2').encode()}
    for name, events in (("kineto", EVENTS), ("kineto_old", _OLD_NCCL), ("kineto_gloo", _GLOO + EVENTS[4:5])):
        yield file_case(name, peer | {"rank3.json": trace(events).encode()}, "rank3.json")
    yield file_case("kineto_gzip", {"t.json.gz": gzip.compress(trace().encode(), 0, mtime=0)}, "t.json.gz")
    peer = {"trace_1": pickle.dumps(dump(entry(1)))}
    yield file_case("dump_pickle", peer | {"trace_3": pickle.dumps(_DUMP)}, "trace_3")
    yield file_case("dump_json", peer | {"trace_3": as_json(_DUMP)}, "trace_3")
    yield file_case("dump_values", peer | {"trace_3": as_json(_DUMP)}, "trace_3", described(pickle.dumps))
