import gzip
import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_svc.formats.traces import kineto
from stream_svc.formats.traces.document import Document
from stream_svc.model.activity import TaskClass
from stream_svc.model.errors import InputError
from stream_svc.model.job import group_key
from stream_svc.model.ops import Op
from tests.support.lines import EPOCH, contents, read_all

WORLD = {"pg_name": "0", "pg_desc": "default_pg", "ranks": [0, 1, 2, 3]}
PAIR = {"pg_name": "5", "pg_desc": "TENSOR_MODEL_PARALLEL_GROUP", "ranks": [2, 3]}


def span(category, name, ts, dur, args=None):
    return {"ph": "X", "cat": category, "name": name, "tid": 7, "ts": ts, "dur": dur, "args": args or {}}


GATHER = {"Collective name": "_allgather_base", "In msg nelems": 8, "Out msg nelems": 16, "dtype": "Half"}
EVENTS = [
    span(
        "kernel",
        "ncclDevKernel_AllGather_RING_LL(x)",
        20.001,
        5,
        GATHER | {"Process Group Name": "5", "Seq": 9},
    ),
    span("kernel", "ncclDevKernel_SendRecv(x)", 30, 5, {"Collective name": "send", "Dst Rank": 1, "Seq": 4}),
    span("kernel", "gemm", 10, 8),
    span("gpu_memcpy", "Memcpy HtoD", 5, 1),
    span("user_annotation", "ProfilerStep#4", 0, 50),
    span("gpu_user_annotation", "ProfilerStep#4", 5, 30),
    span("user_annotation", "nccl:_all_gather_base", 2, 1),
    {"ph": "M", "name": "process_name"},
]


def trace(events=EVENTS, groups=(WORLD, PAIR)):
    distributed = {"rank": 3, "world_size": 4, "pg_config": groups}
    document = {"distributedInfo": distributed, "traceEvents": events, "baseTimeNanoseconds": EPOCH}
    return json.dumps(document, indent=1)


def parse(data):
    return kineto.parse(Document(path="t.json", data=data, origin="test"))


def test_a_recent_trace():
    [activity] = parse(trace().encode()).activities
    assert activity.collectives[["start_ns", "op", "group", "seq", "bytes", "peer"]].tolist() == [
        (EPOCH + 20_001, Op.ALL_GATHER, group_key("5"), 9, 32, -1),
        (EPOCH + 30_000, Op.SEND, 0, -1, -1, 1),
    ]
    assert activity.strings[activity.collectives["algorithm"][0]] == "RING"
    classes = [TaskClass.COPY, TaskClass.COMPUTE, TaskClass.COMMUNICATION, TaskClass.COMMUNICATION]
    assert activity.tasks["task_class"].tolist() == classes
    assert activity.step_marks[["step", "start_ns", "end_ns"]].tolist() == [(4, EPOCH, EPOCH + 50_000)]
    assert (activity.info.rank, [group.role for group in activity.groups]) == (3, ["world", "tp"])


@pytest.mark.parametrize(("groups", "key", "size"), [([WORLD], group_key("0"), 160), ([WORLD, PAIR], 0, -1)])
def test_gloo_calls_have_a_group_only_where_there_is_one(groups, key, size):
    events = [
        span("user_annotation", "gloo:all_gather", 1, 2, {"Input Dims": [[10]], "Input type": ["float"]})
    ]
    [activity] = parse(trace(events, groups).encode()).activities
    assert activity.collectives[["op", "group", "bytes"]].tolist() == [(Op.ALL_GATHER, key, size)]


def launched(name, at, start, duration, request=None):
    ids = {"correlation": start}
    host = [span("user_annotation", request, at, 2)] if request else []
    launch = [] if at is None else [span("cuda_runtime", "cudaLaunchKernel", at, 1, ids)]
    return [*host, *launch, span("kernel", name, start, duration, ids)]


@pytest.mark.parametrize(
    ("requests", "op", "group"),
    [
        (["nccl:all_to_all"] * 2, Op.ALL_TO_ALL, group_key("0")),
        (["nccl:all_to_all", "nccl:send"], Op.OTHER, 0),
        ([], Op.OTHER, 0),
    ],
)
def test_a_kernel_without_a_launch_does_what_all_others_of_its_name_do(requests, op, group):
    events = launched("ncclDevKernel_SendRecv(x)", None, 1, 1)
    for number, request in enumerate(requests, 1):
        events += launched("ncclDevKernel_SendRecv(x)", 10 * number, 10 * number + 5, 1, request)
    [activity] = parse(trace(events, [WORLD]).encode()).activities
    assert activity.collectives[["op", "group"]].tolist()[0] == (op, group)


def test_a_kernel_has_the_input_elements_of_its_operator():
    operator = span("cpu_op", "aten::mm", 1, 1, {"External id": 4, "Input Dims": [[2, 3], [3, 5], []]})
    kernels = [span("kernel", "gemm", 5, 1, {"External id": 4}), span("kernel", "fill", 7, 1)]
    [activity] = parse(trace([operator, *kernels]).encode()).activities
    assert activity.tasks["elements"].tolist() == [21, 0]


def test_a_step_lasts_until_the_kernels_that_it_launched_have_ended():
    steps = [span("user_annotation", f"ProfilerStep#{n}", 10 * n, 10) for n in (1, 2, 9)]
    backlog, prefetch = launched("gemm", None, 5, 20), launched("ncclDevKernel_SendRecv", 12, 26, 99)
    work = launched("gemm", 11, 25, 30) + launched("gemm", 21, 55, 30) + launched("gemm", 91, 92, 1)
    [activity] = parse(trace(steps + backlog + prefetch + work).encode()).activities
    times = [(activity.step_marks[key] - EPOCH) // 1000 for key in ("start_ns", "end_ns")]
    assert list(zip(*times, strict=True)) == [(25, 55), (55, 85), (90, 100)]


VARIANTS = {
    "gzip": gzip.compress(trace().encode()),
    "bom and crlf": trace().replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": trace().encode("utf-16"),
    "strings": trace(
        [{k: v if k == "args" else str(v) for k, v in event.items()} for event in EVENTS]
    ).encode(),
    "upper-case keys": trace([{k.upper(): v for k, v in event.items()} for event in EVENTS]).encode(),
    "not a number": trace([*EVENTS, {"ph": "C", "args": {"x": float("nan")}}]).encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_reads_like_the_clean_file(tmp_path, variant):
    (tmp_path / "any name").write_bytes(VARIANTS[variant])
    assert contents(read_all(tmp_path)) == contents(parse(trace().encode()))


def test_a_time_that_lost_precision_costs_only_its_event():
    reading = parse(trace().replace("20.001", "1.76E+15").encode())
    assert len(reading.activities[0].tasks) == 3
    assert "1.76E+15, which has lost precision" in reading.stats.notices[0].message


def test_deep_nesting_is_refused():
    with pytest.raises(InputError, match="nested"):
        parse(b'{"traceEvents":' + b"[" * 100_000 + b"]" * 100_000 + b"}")


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 10**4), st.sampled_from(b'09e-"[{x\\\xff')), min_size=1, max_size=3))
def test_damage_gives_a_result_or_an_input_error(changes):
    data = bytearray(trace().encode())
    for place, byte in changes:
        data[place % len(data)] = byte
    try:
        assert len(parse(bytes(data)).activities) == 1
    except InputError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("nccl_data", 0),
        ("ns_resolution_rank-0", 0),
        ("sampled_rank-0", 0),
        ("sampled_rank-1", 1),
        ("rank_not_found", None),
        ("distributed_info_not_found", None),
    ],
)
def test_real_traces_load_with_the_spans_of_their_files(shared, name, rank):
    path = shared / f"data/kineto/{name}.json.gz"
    document = json.loads(gzip.decompress(path.read_bytes()), parse_float=Decimal)
    spans = [event for event in document["traceEvents"] if event["ph"] == "X"]
    device = [event for event in spans if event["cat"] in ("kernel", "gpu_memcpy", "gpu_memset")]
    reading = read_all(path)
    [activity] = reading.activities
    base = document.get("baseTimeNanoseconds", 0)
    assert activity.tasks["start_ns"].tolist() == sorted(base + int(event["ts"] * 1000) for event in device)
    assert len(activity.collectives) == sum("nccl" in event["name"] for event in device)
    assert set(activity.collectives["op"].tolist()).isdisjoint({Op.OTHER, Op.BATCH_SEND_RECV})
    assert len(activity.step_marks) == len({e["name"] for e in spans if e["name"].startswith("ProfilerStep")})
    assert (activity.info.rank, reading.stats.rejected) == (rank, {})
    assert any(notice.reason == "rank_unknown" for notice in reading.stats.notices) == (rank is None)
