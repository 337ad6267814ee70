"""A task's batch is the number of its stream's flips before it, whichever side reports them."""

import pytest

from stream_svc.formats.capture import streams
from tests.support.captures import Capture, Result, matched

# Task ids in order of time; `F<id>` is a flip. Then the batch of each task.
CASES = {
    "a wrap": ("65533 65534 F0 1 2", [0, 0, 1, 1]),
    "tasks outran the flip": ("65534 0 1 F2 3", [0, 1, 1, 1]),
    "two wraps with nothing between": ("65534 F0 1 65534 F0 1", [0, 1, 1, 2]),
    "two late flips": ("0 65534 0 1 F2 3 65534 0 F1 2", [0, 0, 1, 1, 1, 1, 2, 2]),
    "an id recurs": ("5 F0 5 F0 5", [0, 1, 2]),
    "a stream made anew, then a late flip": ("3 F65535 0 65534 0 F1 2", [0, 1, 1, 2, 2]),
    "a stream made anew half way": ("40000 40001 F65535 0 1", [0, 0, 1, 1]),
    "ids in no order": ("32769 5 50000 17 65534 30000", [0] * 6),
}


def played(text, *, launches, host_flips, device_flips):
    capture = Capture()
    for number, word in enumerate(text.split()):
        at, task = 100 * number, int(word.removeprefix("F"))
        if not word.startswith("F"):
            capture.run(1, task, at + 10, at + 20)
            capture.run(2, number, at + 11, at + 19)
            if launches:
                capture.launch(f"op{number}", 1, task, at)
        if word.startswith("F") and host_flips:
            capture.track(1, task, at, kind=98)
        if word.startswith("F") and device_flips:
            capture.device_flip(1, task, at + 10)
    return capture


def record_by_record(capture):
    matcher, data, result = capture.matcher(), capture.streams(), Result()
    log = data.pop(streams.TASK_LOG)
    for stream, whole in data.items():
        matcher.feed(stream, whole)
    for at in range(0, len(log), 64):
        matcher.feed(streams.TASK_LOG, log[at : at + 64])
        result.add(matcher.advance(at)).add(matcher.advance(at + 30))
    return result


@pytest.mark.parametrize("read", [matched, record_by_record])
@pytest.mark.parametrize(
    ("launches", "host_flips", "device_flips"),
    [(True, True, True), (True, True, False), (True, False, True), (False, False, True)],
)
@pytest.mark.parametrize("case", CASES)
def test_flips_of_either_side_count(case, launches, host_flips, device_flips, read):
    text, expected = CASES[case]
    tasks = read(played(text, launches=launches, host_flips=host_flips, device_flips=device_flips)).tasks
    assert [task["batch"] for task in tasks if task["stream"] == 1] == expected
    assert {task["batch"] for task in tasks if task["stream"] == 2} == {0}
    names = [f"op{number}" for number, word in enumerate(text.split()) if word.isdigit()]
    assert [task["name"] for task in tasks if task["name"]] == (names if launches else [])


@pytest.mark.parametrize("read", [matched, record_by_record])
def test_a_task_from_before_a_wrap_may_end_after_it(read):
    capture = Capture()
    for task, start, end in [(65533, 0, 5), (65534, 10, 100), (0, 20, 25), (1, 30, 35), (2, 110, 115)]:
        capture.run(1, task, start, end)
    assert {task["task_id"]: task["batch"] for task in read(capture).tasks} == {
        65533: 0,
        65534: 0,
        0: 1,
        1: 1,
        2: 1,
    }


@pytest.mark.parametrize("read", [matched, record_by_record])
def test_a_wrap_shows_through_lost_records(read):
    capture = played("50000 50001 9000 9001", launches=False, host_flips=False, device_flips=False)
    assert [task["batch"] for task in read(capture).tasks if task["stream"] == 1] == [0, 0, 1, 1]
