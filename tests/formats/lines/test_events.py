import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_svc.formats.lines import schema
from stream_svc.formats.lines.events import EventParser
from stream_svc.formats.lines.reorder_buffer import MAX_NAMES
from stream_svc.model.activity import IN_FLIGHT, UNTIMED, Exit, Phase, Stack, TaskClass
from stream_svc.model.job import Group, LayoutHint, RankInfo, group_key
from stream_svc.model.ops import Op
from stream_svc.model.read_stats import ReadStats
from stream_svc.model.state import pack_state, unpack_state
from tests.support.lines import EPOCH, MS, contents, jsonl, rows, step_events, steps_events
from tests.support.state import load_state

TASK, _, CALL, STEP = step_events(3, 0)


def parse(events):
    parser, stats = EventParser("test"), ReadStats()
    parser.feed("a.jsonl", events if isinstance(events, bytes) else jsonl(events).encode(), stats)
    reading = parser.release()
    reading.stats = stats
    return reading


def test_every_kind_reaches_the_activity():
    described = {"job": "llama", "world_size": 8, "node": "n0", "device": 3, "chip": "910B", "hccl_algo": ""}
    frames = ["f (a.py:1)", {"name": "g", "filename": "b.py", "line": 2}]
    reading = parse(
        [
            {"kind": "rank", "rank": 3, "attempt": 2, "clock": "Host", "layout": {"TP": "2"}, **described},
            {"kind": "group", "group": "dp", "role": "dp", "ranks": [3, 1]},
            *step_events(3, 0),
            {"kind": "phase", "rank": 3, "name": "checkpoint", "start_ns": EPOCH},
            {"kind": "stack", "rank": 3, "time_ns": EPOCH, "frames": frames},
            {"kind": "heartbeat", "rank": 3, "time_ns": EPOCH + 1},
            {"kind": "exit", "rank": 3, "code": 1},
            {"kind": "loss", "value": 2.5},
        ]
    )
    [activity] = reading.activities
    assert activity.info == RankInfo(rank=3, attempt="2", clock="host", layout=LayoutHint(tp=2), **described)
    assert activity.groups == [Group(key=group_key("dp"), name="dp", role="dp", ranks=(3, 1), size=2)]
    assert [activity.strings[name] for name in activity.tasks["name"]] == ["前向", "backward"]
    assert set(activity.tasks["task_class"]) == {TaskClass.COMPUTE}
    call = activity.collectives[["group", "op", "seq", "bytes", "end_ns"]].tolist()
    assert call == [(group_key("dp"), Op.ALL_REDUCE, 0, 64, EPOCH + 99 * MS)]
    assert activity.step_marks[["step", "start_ns", "end_ns"]].tolist() == [(0, EPOCH, EPOCH + 100 * MS)]
    assert activity.complete_ns == EPOCH + 100 * MS
    assert activity.phases == [Phase("checkpoint", EPOCH)]
    assert activity.stack == Stack(EPOCH, ("f (a.py:1)", "g (b.py:2)"))
    assert (activity.heartbeat_ns, activity.exit) == (EPOCH + 1, Exit(1))
    assert reading.stats.records == {"event": 10, "skipped": 1}


def test_values_are_read_in_any_spelling_that_says_the_same():
    loose = {"rank": " 03", "seq": "0.0", "bytes": 64.0, "start_ns": f"{CALL['start_ns']}.0", "peer": ""}
    group = {"kind": "group", "group": "dp", "ranks": "(03, 1)"}
    launch = {"seq": 1, "end_ns": None}
    reading = parse([group, CALL | loose, CALL | launch | {"finished": "Yes"}])
    assert contents(reading) == contents(parse([CALL, CALL | launch | {"finished": True}]))
    assert reading.activities[0].groups[0].ranks == (3, 1)


@pytest.mark.parametrize(
    ("seqs", "rejected"),
    [
        ([5, 6, 9, 10], {"seq_gap": 2}),
        ([0, 2, 1, 2, 3], {}),
        ([0, "damaged", 2, 4], {"bad_line": 1, "seq_gap": 1}),
        ([0, 1, 10**12], {}),
    ],
)
def test_gaps_in_seq_are_counted_once_however_the_lines_arrive(seqs, rejected):
    parser, stats = EventParser("test"), ReadStats()
    for seq in seqs:
        parser.feed("a.jsonl", jsonl([CALL | {"seq": seq}]).encode(), stats)
        stats.add(parser.release().stats)
        load_state(parser, unpack_state(pack_state(parser.save())))
    parser.end()
    assert stats.rejected + parser.release().stats.rejected == rejected


@pytest.mark.parametrize(("name", "rejected"), [("a.jsonl", {"seq_gap": 1}), ("events-17-rank3.jsonl", {})])
def test_a_gap_shows_while_the_job_runs_unless_the_probe_sampled_it(name, rejected):
    parser = EventParser("test")
    parser.feed(name, jsonl(steps_events(3, [0, *range(2, 40)])).encode(), ReadStats())
    assert parser.release().stats.rejected == rejected


def test_a_launch_comes_before_the_line_that_completes_it():
    launch = CALL | {"end_ns": None}
    reading = parse([launch | {"finished": True}, launch, launch | {"seq": None}])
    assert rows(reading, "collectives")["end_ns"].tolist() == [IN_FLIGHT, UNTIMED]
    assert reading.stats.rejected == {"missing_seq": 1}


@pytest.mark.parametrize(
    ("line", "reason", "words"),
    [
        (
            json.dumps(TASK).replace(str(EPOCH), "1.78E+18"),
            "lost_precision",
            "line 2: `start_ns` is 1.78E+18",
        ),
        (json.dumps(TASK | {"start_ns": EPOCH / 1e9 + 0.25}), "wrong_unit", "line 2: `start_ns`"),
        (json.dumps(TASK | {"start_ns": EPOCH // 1000, "end_ns": EPOCH // 1000 + 5}), "wrong_unit", "years"),
        (json.dumps(TASK | {"end_ns": EPOCH - 1}), "bad_time", "ends before it starts"),
        (json.dumps(TASK | {"rank": 10**9}), "bad_line", "`rank`"),
        (json.dumps(TASK | {"name": None}), "bad_line", "missing required field `name`"),
        ('{"kind":"task","x":' + "[" * 100_000, "bad_line", "nested deeper"),
        ("A title", "bad_line", "line 2: not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_explained_and_costs_only_itself(line, reason, words):
    reading = parse((jsonl([CALL]) + line + "\n" + jsonl([STEP])).encode())
    assert (reading.stats.records, reading.stats.rejected) == ({"event": 2}, {reason: 1})
    [notice] = reading.stats.notices
    assert notice.path == "a.jsonl"
    assert words in notice.message


@pytest.mark.parametrize(
    ("unit", "ns"), [("microseconds", 10**3), ("milliseconds", 10**6), ("seconds", 10**9)]
)
def test_a_file_in_another_unit_is_refused_by_name(unit, ns):
    events = steps_events(0, range(20))
    reading = parse([event | {key: event[key] // ns for key in ("start_ns", "end_ns")} for event in events])
    assert reading.stats.rejected == {"wrong_unit": len(events)}
    assert f"Unix {unit}" in reading.stats.notices[0].message


@pytest.mark.parametrize("uptime_ns", [0, EPOCH // 10**9, EPOCH // 10**6, EPOCH // 10**3])
def test_a_clock_that_counts_from_boot_is_accepted(uptime_ns):
    assert parse(step_events(0, 0, base=uptime_ns)).stats.records == {"event": 4}


def test_a_new_attempt_splits_the_activities_in_order():
    def attempt(name, steps):
        return [{"kind": "rank", "rank": 0, "attempt": name}, *steps_events(0, range(steps))]

    reading = parse([*attempt("b", 2), {"kind": "exit", "rank": 0, "code": 9}, *attempt("a", 3)])
    found = [(a.info.attempt, len(a.step_marks), a.exit) for a in reading.activities]
    assert found == [("b", 2, Exit(9)), ("a", 3, None)]


def test_a_messagepack_array_reads_like_lines():
    events = [{"kind": "rank", "rank": 3}, TASK, CALL | {"seq": "0"}, 7, STEP | {"end_ns": float(EPOCH)}]
    parser, stats = EventParser("test"), ReadStats()
    parser.feed_packed("topic", msgspec.msgpack.encode(events), stats)
    parser.feed_packed("topic", b"\xdd\xff\xff\xff\xff", stats)
    assert contents(parser.release()) == contents(parse([TASK, CALL]))
    assert stats.rejected == {"bad_line": 2, "lost_precision": 1}


def test_names_that_hold_a_counter_cannot_fill_the_memory():
    [activity] = parse([TASK | {"name": f"op{number}"} for number in range(MAX_NAMES + 50)]).activities
    assert (len(activity.tasks), len(activity.strings)) == (MAX_NAMES + 50, MAX_NAMES + 1)


VALUES = st.recursive(
    st.none()
    | st.integers(-2, 3)
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.sampled_from(["", "1", "²", "1e999999999", "host", True]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["tp", "name"]), inner),
    max_leaves=3,
)
SOUND = CALL | STEP | TASK | {"ranks": [3], "time_ns": EPOCH, "frames": []}
KEYS = sorted({key for kind in schema.KINDS.values() for key in kind.__struct_fields__})
EVENTS = st.builds(
    lambda kind, changes: SOUND | {"kind": kind} | changes,
    st.sampled_from(sorted(schema.KINDS)),
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3),
)


@settings(max_examples=150)
@given(st.lists(EVENTS, max_size=6), st.booleans())
def test_every_object_is_counted_and_the_state_can_be_saved(events, packed):
    parser, stats = EventParser("test"), ReadStats()
    parser.feed_packed("a", msgspec.msgpack.encode(events) if packed else jsonl(events).encode(), stats)
    assert stats.records.total() + stats.rejected.total() == len(events)
    restored = EventParser("test")
    load_state(restored, unpack_state(pack_state(parser.save())))
    assert contents(restored.release()) == contents(parser.release())


@pytest.mark.parametrize("signal", [9, "9", "SIGKILL", "kill"])
def test_a_signal_is_read_by_its_number_or_its_name(signal):
    [activity] = parse([{"kind": "exit", "rank": 3, "signal": signal}]).activities
    assert activity.exit.signal == 9
