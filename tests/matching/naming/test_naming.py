import struct

import pytest

from stream_svc.formats.capture import streams
from stream_svc.matching.naming.hold_timeout import MAX_HOLD_S, QUIET_S
from stream_svc.model.activity import TaskClass
from stream_svc.model.job import group_key
from tests.support.captures import ANCHOR, EPOCH_NS, MS, Capture, Result, matched

SECOND = 1000 * MS


def kernels(count, capture=None):
    capture = capture or Capture()
    for task in range(count):
        capture.launch(f"op{task}", 1, task, 100 * task)
        capture.run(1, task, 100 * task + 10, 100 * task + 50)
    return capture


def in_turns(capture, turn_us):
    """As a live capture arrives: host records first, then the device's of the same time."""
    matcher, result, data = capture.matcher(), Result(), capture.streams()
    matcher.feed(streams.DICTIONARY, data.pop(streams.DICTIONARY))
    turns = {}
    for stream, whole in data.items():
        size = streams.framing(stream, v6=False).size
        offset = 8 if stream == streams.TASK_LOG else 24 if streams.API in stream else 16
        for at in range(0, len(whole), size):
            time = struct.unpack_from("<Q", whole, at + offset)[0] - ANCHOR
            turn = time // turn_us + (stream == streams.TASK_LOG)
            turns.setdefault(turn, {}).setdefault(stream, []).append(whole[at : at + size])
    for now_s, turn in enumerate(sorted(turns)):
        for stream, records in turns[turn].items():
            matcher.feed(stream, b"".join(records))
        result.add(matcher.advance(now_s)).add(matcher.advance(now_s + 0.5))
    return result.add(matcher.advance(len(turns), ended=True))


def test_the_name_is_the_operators_else_the_launchs_else_the_kernels():
    capture = Capture()
    capture.launch("operator", 1, 0, 0)
    capture.span("launch", 10, 20)
    capture.track(1, 1, 15)
    capture.track(1, 2, 30, kernel="kernel")
    capture.span("no kernel", 40, 50)
    capture.track(1, 3, 45, kind=2)
    for task in range(5):
        capture.run(1, task, 100 + 2 * task, 101 + 2 * task)
    assert matched(capture).names == ["operator", "launch", "kernel", None, None]


@pytest.mark.parametrize("children", [1, 40])
def test_a_task_belongs_to_the_innermost_span_of_its_own_thread(children):
    capture = Capture(detailed=False)
    capture.span("outer", 0, 1000)
    capture.track(1, 0, 5)
    capture.span("other thread", 4, 6, thread=2)
    for child in range(children):
        capture.launch("inner", 1, 1 + child, 10 + 10 * child)
    capture.track(2, 0, 7, thread=2, kernel="outside")
    for number, (stream, task) in enumerate([(1, 0), (1, 1), (2, 0)]):
        capture.run(stream, task, 2000 + 2 * number, 2001 + 2 * number)
    assert matched(capture).names == ["outer", "inner", "outside"]


def test_contexts_of_a_launch_of_several_operators_take_their_owners_names():
    capture = Capture()
    capture.span("graph", 0, 20)
    capture.track(1, 0, 1, kind=52)
    for context, name in enumerate(["first", "second"]):
        capture.record(streams.OPERATORS, 2 + context, struct.pack("<Q", capture.hashed(name)))
        capture.record(streams.CONTEXTS, 5 + context, struct.pack("<QII", group_key(name), 1, context))
        capture.run(1, 0, 101 + context, 110 + context, context=context)
    capture.run(1, 0, 100, 120)
    result = matched(capture)
    assert result.names[:2] == ["first", "second"]
    assert result.tasks[2]["task_class"] == TaskClass.OTHER


@pytest.mark.parametrize("drift_ppm", [-30, 0, 30])
def test_wrapping_ids_keep_their_names_through_a_day_of_drift(drift_ppm):
    capture, expected = Capture(), []
    for hour in range(24):
        for wrap in range(3):
            for task in (1, 20_000, 40_000, 65_000):
                at = hour * 3600 * SECOND + wrap * 2 * SECOND + task * 30
                start = at + 20 + at * drift_ppm // 10**6
                expected.append((f"op {hour} {wrap} {task}", hour * 3 + wrap))
                capture.launch(expected[-1][0], 1, task, at)
                capture.run(1, task, start, start + 10)
            capture.track(1, 0, at + 100, kind=98)
    assert [(task["name"], task["batch"]) for task in in_turns(capture, 5 * SECOND).tasks] == expected


def test_tasks_whose_host_records_were_lost_do_not_take_those_of_another_wrap():
    capture, expected = Capture(), []
    for wrap in range(4):
        for task in (1, 20_000, 40_000, 65_000):
            at = wrap * 2 * SECOND + task * 30
            expected.append((None if wrap in (1, 2) else f"op {wrap} {task}", wrap))
            if expected[-1][0]:
                capture.launch(expected[-1][0], 1, task, at)
            capture.run(1, task, at + 20, at + 30)
    for result in (matched(capture), in_turns(capture, SECOND)):
        assert [(task["name"], task["batch"]) for task in result.tasks] == expected


def test_a_stream_that_is_made_anew_begins_a_batch():
    capture = Capture()
    for batch in range(3):
        capture.launch(f"life{batch}", 1, 0, batch * 100)
        capture.run(1, 0, batch * 100 + 10, batch * 100 + 20)
        capture.track(1, 65535, batch * 100 + 50, kind=98)
    assert [(task["name"], task["batch"]) for task in matched(capture).tasks] == [
        ("life0", 0),
        ("life1", 1),
        ("life2", 2),
    ]


def test_tasks_that_outran_their_flip_are_in_the_new_batch():
    capture = Capture()
    for task, time in [(65534, 110), (0, 120), (1, 130), (3, 150)]:
        capture.launch("op", 1, task, time)
        capture.run(1, task, time + 1000, time + 1005)
    capture.track(1, 2, 140, kind=98)
    assert [task["batch"] for task in matched(capture).tasks] == [0, 1, 1, 1]


def test_a_maintenance_record_does_not_hide_the_task_of_its_id():
    capture = Capture()
    capture.launch("kernel", 1, 7, 0)
    capture.track(1, 7, 5, kind=6)
    capture.run(1, 7, 100, 110)
    assert matched(capture).names == ["kernel"]


def test_on_v6_the_first_record_of_an_id_gives_its_stream():
    capture, log = Capture(), b""
    for stream, task, kind in [(7, 9, 0), (8, 9, 0), (5, 11, 6)]:
        capture.track(stream, task, stream, kind=kind)
    for number, task in enumerate([9, 9, 11, 11, 1 << 31, 1 << 31]):
        log += struct.pack("<HHIQ16x", number % 2 | number << 6, 0x6BD3, task, ANCHOR + 100 + number)
    matcher = capture.matcher(platform=15)
    for stream, data in (capture.streams() | {streams.TASK_LOG: log}).items():
        matcher.feed(stream, data)
    tasks = Result().add(matcher.advance(0, ended=True)).tasks
    assert [(task["task_id"], task["stream"]) for task in tasks] == [(9, 7), (11, 65535), (1 << 31, 65535)]


def replayed(*, lasting, lose=None):
    capture = Capture()
    capture.launch("matmul", 5, 0, 0, graph=lasting)
    capture.collective("group", 5, [1, 2, 3], 10, size=4, graph=lasting)
    for replay in range(4):
        at = (replay + 1) * 10 * SECOND
        capture.launch("eager", 1, replay, at - 50)
        capture.run(1, replay, at - 40, at - 30)
        for task in range(4):
            end = None if (replay, task) == lose else at + 10 * task + 9
            capture.run(5, task, at + 10 * task, end, sqe=7 if task else 0)
    return capture


@pytest.mark.parametrize("lasting", [True, False])
def test_a_graph_keeps_its_names_at_every_replay(lasting):
    capture = replayed(lasting=lasting)
    for result in (matched(capture), in_turns(capture, SECOND)):
        calls = [f"hcom_allReduce__{group_key('group') % 1000:03}_0_{run}" for run in range(1, 5)]
        assert result.names == [name for call in calls for name in ("eager", "matmul", call, call, call)]
        assert [(call["run"], call["end_ns"] - call["start_ns"]) for call in result.collectives] == [
            (run, 29_000) for run in range(1, 5)
        ]


@pytest.mark.parametrize("lost_task", [1, 2, 3])
def test_a_lost_record_spoils_only_one_replay(lost_task):
    capture = replayed(lasting=True, lose=(1, lost_task))
    for result in (matched(capture), in_turns(capture, SECOND)):
        durations = [call["end_ns"] - call["start_ns"] for call in result.collectives]
        assert (len(durations), durations[0], durations[2:]) == (4, 29_000, [29_000, 29_000])


def test_collectives_count_only_as_far_as_they_ran_after_the_start():
    capture = Capture()
    for number, start in enumerate([None, -50, 100, 200]):
        capture.collective("group", 1, [number], -1000 + 20 * number)
        capture.run(1, number, start, start and start + 10, sqe=7)
    assert [call["index"] for call in matched(capture).collectives] == [-1, 0, 1]


def test_a_collective_that_lost_a_task_is_given_out_when_the_next_has_finished():
    capture = Capture()
    for number in range(3):
        capture.collective("group", 1, [2 * number, 2 * number + 1], 100 * number)
        capture.run(1, 2 * number, 100 * number + 20, 100 * number + 30, sqe=7)
        capture.run(1, 2 * number + 1, 100 * number + 30, 100 * number + 40 if number else None, sqe=7)
    capture.launch("later", 2, 0, 1000)
    capture.collective("group", 1, [9], 2000)
    matcher = capture.matcher()
    for stream, data in capture.streams().items():
        matcher.feed(stream, data)
    result = Result().add(matcher.advance(0)).add(matcher.advance(1))
    assert [call["index"] for call in result.collectives] == [0, 1, 2]


def test_an_old_release_packs_the_algorithm():
    capture = Capture(detailed=False)
    capture.span("hcom_allReduce_", 0, 10)
    capture.span("Launch_Ffts", 1, 5, level=5500, kind=0x10001)
    capture.track(1, 0, 2, kind=14)
    capture.record(streams.COLLECTIVE_OPS, 10, struct.pack("<BBHQQ", 0, 3, 0x21, 50, 77), length=20)
    capture.run(1, 0, 20, 30)
    [call] = matched(capture).collectives
    assert (call["algorithm"], call["count"], call["group"], call["bytes"]) == ("MESH-RING", 50, 77, 100)


def test_tasks_flow_before_the_capture_ends_and_complete_ns_is_never_early():
    result = in_turns(kernels(2000), 20 * MS)
    assert result.names == [f"op{task}" for task in range(2000)]
    assert len(result.activities) > 8
    complete_ns = 0
    for activity in result.activities:
        assert (activity.tasks["end_ns"] > complete_ns).all()
        complete_ns = activity.complete_ns
    assert complete_ns == EPOCH_NS + (199_900 + 50) * 1000


@pytest.mark.parametrize(
    "late", [streams.DICTIONARY, "aging.api_event.data", "aging.compact.node_basic_info"]
)
def test_tasks_wait_for_a_stream_that_is_late(late):
    capture = kernels(5)
    matcher, data = capture.matcher(), capture.streams()
    for stream in data.keys() - {late}:
        matcher.feed(stream, data[stream])
    result = Result().add(matcher.advance(0)).add(matcher.advance(QUIET_S - 1))
    assert not result.tasks
    matcher.feed(late, data[late])
    assert result.add(matcher.advance(QUIET_S)).names == [f"op{task}" for task in range(5)]


def test_names_that_never_come_are_waited_for_once():
    capture = kernels(10)
    matcher, log = capture.matcher(), capture.streams()[streams.TASK_LOG]
    matcher.feed(streams.TASK_LOG, log[:640])
    result = Result().add(matcher.advance(0)).add(matcher.advance(1))
    assert not result.tasks
    assert result.add(matcher.advance(QUIET_S)).names == [None] * 5
    matcher.feed(streams.TASK_LOG, log[640:])
    assert len(result.add(matcher.advance(QUIET_S + 1)).add(matcher.advance(QUIET_S + 2)).tasks) == 10


def test_a_growing_log_is_not_held_for_ever():
    capture = kernels(100)
    matcher, log, result = capture.matcher(), capture.streams()[streams.TASK_LOG], Result()
    for second in range(int(MAX_HOLD_S) + 3):
        matcher.feed(streams.TASK_LOG, log[second * 128 : (second + 1) * 128])
        result.add(matcher.advance(second)).add(matcher.advance(second + 0.5))
    assert len(result.tasks) > MAX_HOLD_S


def test_without_host_records_nothing_waits_and_device_flips_count():
    capture = Capture()
    for number, task in enumerate([65533, 65534, 1, 2, 0]):
        capture.run(1, task, 10 * number, 10 * number + 5)
    capture.device_flip(1, 0, 17)
    capture.device_flip(1, 65535, 37)
    matcher = capture.matcher(host=False)
    for stream, data in capture.streams().items():
        matcher.feed(stream, data)
    result = Result().add(matcher.advance(0)).add(matcher.advance(1))
    assert [task["batch"] for task in result.tasks] == [0, 0, 1, 1, 2]
