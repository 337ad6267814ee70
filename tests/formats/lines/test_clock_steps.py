import itertools
import random

import pytest

from stream_svc.formats.lines.events import EventParser
from stream_svc.model.read_stats import ReadStats
from stream_svc.service.analyze import analyze
from tests.support.lines import EPOCH, MS, contents, jsonl, merged, rows, step_events, steps_events

HOUR = 3600 * 10**9


def moved(events, by_ns, keys=("start_ns", "end_ns")):
    return [event | {key: event[key] + by_ns for key in keys} for event in events]


def parsed(*pieces):
    """Each piece is a source's name and its next events."""
    parser, stats, readings = EventParser("origin"), ReadStats(), []
    for source, events in pieces:
        parser.feed(source, jsonl(events).encode(), stats)
        readings.append(parser.release())
        state, parser = parser.save(), EventParser("origin")
        parser.load(state)
    reading = merged(readings)
    reading.stats.add(stats)
    return reading


STEADY = steps_events(0, range(10))
BEFORE, FIFTH, AFTER = STEADY[:20], STEADY[20:24], STEADY[24:]
DISTURBED = {
    "set back": BEFORE + moved(FIFTH + AFTER, -HOUR),
    "set back twice": BEFORE + moved(FIFTH, -HOUR) + moved(AFTER, -2 * HOUR),
    "set back within a step": [
        *BEFORE,
        FIFTH[0],
        *moved(FIFTH[1:3], -HOUR),
        *moved(FIFTH[3:], -HOUR, ["end_ns"]),
        *moved(AFTER, -HOUR),
    ],
    "a step ahead": BEFORE + moved(FIFTH, HOUR) + AFTER,
    "its own line ahead": BEFORE + FIFTH[:3] + moved(FIFTH[3:], HOUR) + AFTER,
}


@pytest.mark.parametrize("events", DISTURBED.values(), ids=DISTURBED)
def test_a_disturbed_clock_reads_like_a_steady_one(events):
    reading = parsed(("a", events))
    assert contents(reading) == contents(parsed(("a", STEADY)))
    assert (set(reading.stats.mishaps), reading.stats.rejected) == ({"clock_step"}, {})


@pytest.mark.parametrize("events", DISTURBED.values(), ids=DISTURBED)
def test_line_by_line_the_last_steps_are_whole_and_the_latest(events):
    reading = parsed(*(("a", [event]) for event in events))
    marks, tasks = rows(reading, "step_marks"), rows(reading, "tasks")
    assert len(tasks) == 20 and marks["end_ns"][:-2].max() <= marks["start_ns"][-2]
    assert tasks["start_ns"][-4::2].tolist() == marks["start_ns"][-2:].tolist()


def test_the_shift_goes_on_in_a_later_file_and_leaves_an_earlier_one_alone():
    events = DISTURBED["set back"]
    reading = parsed(("a2", events[8:28]), ("a1", events[:8]), ("a3", events[28:]))
    assert sorted(rows(reading, "tasks")["start_ns"]) == sorted(
        rows(parsed(("a", STEADY)), "tasks")["start_ns"]
    )
    assert reading.stats.mishaps == {"clock_step": 1}


def test_the_shift_outlasts_a_rank_line_that_is_repeated():
    head, events = [{"kind": "rank", "rank": 0}], DISTURBED["set back"]
    reading = parsed(("a", head + events[:28]), ("a", head + events[28:]))
    assert contents(reading) == contents(parsed(("a", STEADY)))


@pytest.mark.parametrize("order", [1, -1])
def test_kinds_in_separate_files_get_a_blind_spot(order):
    events = DISTURBED["set back"]
    files = [(kind, [each for each in events if each["kind"] == kind]) for kind in ("task", "step")]
    [spot] = parsed(*files[::order]).activities[-1].info.blind_spots
    assert spot.hides_waits and "set back" in spot.what


def test_lines_in_another_order_and_a_wrong_unit_are_no_step_of_the_clock():
    events = [event for step in range(30) for event in step_events(0, step, base=EPOCH + step * 9000 * MS)]
    in_microseconds = [event | {key: event[key] // 1000 for key in ("start_ns", "end_ns")} for event in FIFTH]
    orders = [
        events[::-1],
        random.Random(0).sample(events, len(events)),
        sorted(events, key=lambda event: event["kind"]),
        BEFORE + in_microseconds + AFTER,
        list(itertools.chain(STEADY, moved(STEADY, HOUR))),
    ]
    assert [parsed(("a", order)).stats.mishaps for order in orders] == [{}] * len(orders)


def test_a_rank_that_slows_after_its_clock_was_set_back_is_named(shared):
    [finding] = analyze([shared / "data/cases/clock-steps-back"]).report.findings
    assert (finding.kind, [culprit.rank for culprit in finding.culprits]) == ("slow_rank", [3])
