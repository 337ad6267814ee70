import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_svc.formats.traces import flight_recorder
from stream_svc.formats.traces.document import Document
from stream_svc.formats.traces.plain_pickle import load_plain
from stream_svc.model.activity import IN_FLIGHT, UNTIMED
from stream_svc.model.errors import InputError
from stream_svc.model.ops import Op
from tests.support.lines import EPOCH, MS, contents, read_all

CONFIG = {
    "0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1, 2, 3, 4, 5]"},
    "7": {"name": "7", "desc": "PIPELINE_MODEL_PARALLEL_GROUP", "ranks": "[1, 3, 5]"},
}


def entry(number, name="nccl:all_reduce", state="completed", **fields):
    return {
        "record_id": number,
        "process_group": ("7", "PIPELINE_MODEL_PARALLEL_GROUP"),
        "collective_seq_id": number,
        "p2p_seq_id": 40,
        "profiling_name": name,
        "time_created_ns": EPOCH + number * MS,
        "input_sizes": [[4, 8]],
        "output_sizes": [[4, 8], [4, 8]],
        "input_dtypes": ["BFloat16"],
        "state": state,
        "retired": state == "completed",
    } | fields


def dump(*entries):
    return {"version": "2.10", "pg_config": CONFIG, "entries": list(entries)}


def parse(data, path="trace_3"):
    return flight_recorder.parse(Document(path=path, data=data, origin="test"))


def activity_of(*entries):
    return parse(pickle.dumps(dump(*entries))).activities[0]


def test_finished_and_unfinished_calls():
    activity = activity_of(
        entry(3, "nccl:recv 1<-0", "scheduled"),
        entry(1),
        entry(2, "nccl:send 1->2"),
        entry(4, state="started"),
    )
    assert activity.collectives[["op", "seq", "peer", "end_ns", "bytes"]].tolist() == [
        (Op.ALL_REDUCE, 1, -1, UNTIMED, 128),
        (Op.SEND, -1, 5, UNTIMED, 128),
        (Op.RECEIVE, 40, 1, IN_FLIGHT, 128),
        (Op.ALL_REDUCE, 4, -1, IN_FLIGHT, 128),
    ]
    assert (activity.info.rank, activity.info.world_size, activity.info.clock) == (3, 6, "host")
    assert [group.role for group in activity.groups] == ["world", "pp"]


def test_durations_make_the_calls_timed():
    activity = activity_of(entry(1, duration_ms=2.5), entry(2, duration_ms=1.0))
    assert (activity.collectives["end_ns"] - EPOCH).tolist() == [3.5 * MS, 4.5 * MS]
    assert activity.info.clock == "device"


@pytest.mark.parametrize(
    ("entries", "ends"),
    [
        (
            [entry(1, "gloo:barrier", "scheduled", retired=True), entry(2, "gloo:barrier", "scheduled")],
            [UNTIMED, IN_FLIGHT],
        ),
        ([entry(1), entry(2, state="scheduled", retired=True)], [UNTIMED, IN_FLIGHT]),
        ([entry(1, "nccl:send 1->0", "scheduled"), entry(2, "nccl:coalesced", is_p2p=True)], [UNTIMED]),
        ([entry(1, "nccl:send 1->0", "scheduled"), entry(2, "nccl:coalesced", "started")], [IN_FLIGHT]),
    ],
    ids=["gloo", "timed out", "finished batch", "unfinished batch"],
)
def test_what_counts_as_finished(entries, ends):
    assert activity_of(*entries).collectives["end_ns"].tolist() == ends


@pytest.mark.parametrize(("state", "end"), [("completed", UNTIMED), ("started", IN_FLIGHT)])
@pytest.mark.parametrize(
    ("part", "whole", "op"),
    [
        ("_broadcast_oop", "ALLGATHER", Op.ALL_GATHER_V),
        ("_reduce_oop", "REDUCE_SCATTER", Op.REDUCE_SCATTER_V),
    ],
)
def test_a_call_of_unequal_parts_is_one_call(part, whole, op, state, end):
    parts = [entry(number, f"nccl:{part}", "scheduled", collective_seq_id=2) for number in (2, 3, 4)]
    closing = entry(5, f"nccl:{whole}_coalesced", state, collective_seq_id=2, input_sizes=[], output_sizes=[])
    calls = activity_of(entry(1, "nccl:all_gather_into_tensor_coalesced"), *parts, closing).collectives
    rows = [(Op.ALL_GATHER, 1, 128, UNTIMED), (op, 2, 3 * 128, end)]
    assert calls[["op", "seq", "bytes", "end_ns"]].tolist() == rows


def test_hccls_batch_is_not_taken_for_the_collective_before_it():
    batch = entry(2, "hccl:coalesced", "scheduled", collective_seq_id=1, is_p2p=False, input_sizes=[])
    calls = activity_of(entry(1, ""), batch).collectives
    assert calls[["op", "end_ns"]].tolist() == [(Op.OTHER, UNTIMED), (Op.BATCH_SEND_RECV, IN_FLIGHT)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_reads_like_the_pickle(tmp_path, encoding):
    entries = [entry(1), entry(2, state="started")]
    as_strings = [{k.upper(): str(v) if isinstance(v, int) else v for k, v in e.items()} for e in entries]
    (tmp_path / "job7_rank_3.json").write_text(json.dumps(dump(*as_strings), indent=1), encoding)
    assert contents(read_all(tmp_path)) == contents(parse(pickle.dumps(dump(*entries))))


def test_a_bad_entry_costs_only_itself():
    reading = parse(json.dumps(dump(entry(1, time_created_ns=1.78e18), None, entry(3))).encode())
    assert reading.activities[0].collectives["seq"].tolist() == [3]
    assert reading.stats.rejected == {"lost_precision": 1, "bad_line": 1}


@pytest.mark.parametrize("protocol", range(2, 6))
def test_plain_data_loads_as_pickle_would(protocol):
    value = dump(entry(1), entry(2, more=(None, True, 1.5, -(2**70), "é" * 300, (), (1,), [[]])))
    assert load_plain(pickle.dumps(value, protocol)) == value


def test_a_pickle_that_names_a_global_is_refused_unrun(tmp_path):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    (tmp_path / "trace_0").write_bytes(pickle.dumps(dump(Call())))
    [notice] = read_all(tmp_path).stats.notices
    assert "never a global" in notice.message
    assert not (tmp_path / "made").exists()


def test_a_pickle_cannot_ask_for_memory_or_depth():
    assert load_plain(b"\x80\x02}r\xff\xff\xff\xff.") == {}
    for data in (
        b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little"),
        b"\x80\x02})" + b"\x85" * 50_000 + b"Ns.",
    ):
        with pytest.raises(InputError):
            load_plain(data)


@settings(max_examples=200)
@given(st.booleans(), st.lists(st.tuples(st.integers(0, 10**4), st.integers(0, 255)), min_size=1, max_size=3))
def test_damage_gives_a_result_or_an_input_error(as_json, changes):
    value = dump(entry(1, duration_ms=1.5), entry(2, "nccl:send 1->2", "started", frames=[{"name": "f"}]))
    data = bytearray(json.dumps(value).encode() if as_json else pickle.dumps(value, 2))
    for place, byte in changes:
        data[place % len(data)] = byte
    try:
        assert parse(bytes(data)).activities[0].is_dump
    except InputError as error:
        assert str(error)


@pytest.mark.parametrize("name", ["gpu_error_1st", "lock_gil_1st"])
def test_real_dumps_load_with_the_entries_of_their_files(shared, name):
    class NoGlobals(pickle.Unpickler):
        def find_class(self, module, name):
            raise pickle.UnpicklingError(name)

    folder = shared / "data/hangs" / name
    reading = read_all(folder)
    assert (sorted(a.info.rank for a in reading.activities), reading.stats.notices) == (list(range(16)), [])
    for activity in reading.activities:
        with (folder / f"_dump_{activity.info.rank}").open("rb") as file:
            entries = NoGlobals(file).load()["entries"]
        calls, groups = activity.collectives, {group.key: group for group in activity.groups}
        assert calls["start_ns"].tolist() == [item["time_created_ns"] for item in entries]
        assert (calls["end_ns"] == IN_FLIGHT).sum() == sum(item["state"] != "completed" for item in entries)
        for call in calls[calls["op"] == Op.SEND]:
            assert call["peer"] in set(groups[call["group"]].ranks) - {activity.info.rank}
