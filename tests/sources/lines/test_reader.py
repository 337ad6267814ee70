import gzip
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from stream_svc.model.job import group_key
from stream_svc.model.state import pack_state, unpack_state
from stream_svc.sources.lines import reader as lines
from stream_svc.sources.lines.reader import LinesReader
from stream_svc.sources.reader import ReadOptions
from tests.support.lines import (
    EPOCH,
    MS,
    append,
    assert_never_late,
    catch_up,
    contents,
    jsonl,
    merged,
    read_all,
    rows,
    step_events,
    steps_events,
)
from tests.support.state import load_state

HEADER = [{"kind": "rank", "rank": rank, "job": "j"} for rank in (0, 1)]
EVENTS = [event for step in range(60) for rank in (0, 1) for event in step_events(rank, step)]
TEXT = jsonl(HEADER + EVENTS)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    path = tmp_path_factory.mktemp("clean") / "events.jsonl"
    path.write_bytes(TEXT.encode())
    return contents(read_all(path))


@pytest.fixture
def small_polls(monkeypatch):
    """Makes a few hundred lines a backlog of many polls."""
    for name in ("PIECE_BYTES", "POLL_BYTES"):
        monkeypatch.setattr(lines, name, 2048)
    monkeypatch.setattr(lines, "ROWS_AN_ACTIVITY", 1)


@pytest.fixture
def reader(tmp_path):
    return LinesReader(tmp_path, ReadOptions())


def steps_of(reading):
    return [step for activity in reading.activities for step in activity.step_marks["step"].tolist()]


def rewritten(change):
    return jsonl(map(change, HEADER + EVENTS)).encode()


VARIANTS = {
    "gzip": gzip.compress(TEXT.encode()),
    "bom, crlf, blank lines": TEXT.replace("\n", "\t\r\n\r\n").encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "gbk": TEXT.encode("gbk"),
    "no last newline": TEXT.encode()[:-1],
    "array": ("[\n" + TEXT.replace("\n", ",\n") + "]\n").encode(),
    "array on one line": json.dumps(HEADER + EVENTS).encode(),
    "array with its brackets on the objects' lines": f"[{TEXT.strip()}]".replace("\n", ",\n").encode(),
    "indented array": json.dumps(HEADER + EVENTS, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "indented objects": "\n".join(json.dumps(event, indent=2) for event in HEADER + EVENTS).encode(),
    "numbers as strings": rewritten(lambda event: {key: f"{value}" for key, value in event.items()}),
    "upper-case keys": rewritten(lambda event: {key.upper(): value for key, value in event.items()}),
    "capitalised kinds": rewritten(lambda event: event | {"kind": event["kind"].title()}),
    "other keys": rewritten(lambda event: {"loss": float("nan"), "peer": None} | event),
    "NaN for none": rewritten(lambda event: dict.fromkeys(("peer", "work", "node"), float("nan")) | event),
    "op spelling": TEXT.replace("all_reduce", "AllReduce").encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_reads_like_the_clean_file(tmp_path, clean, variant):
    (tmp_path / "训练 1").mkdir()
    (tmp_path / "训练 1" / "events.jsonl").write_bytes(VARIANTS[variant])
    reading = read_all(tmp_path)
    assert contents(reading) == clean
    assert not reading.stats.notices


def test_an_array_that_is_cut_is_refused_with_the_cause(tmp_path):
    (tmp_path / "events.json").write_text(json.dumps(EVENTS)[:-30])
    [notice] = read_all(tmp_path).stats.notices
    assert notice.message.endswith("truncated; write one whole object a line")


def test_a_backup_of_lines_is_not_taken_for_an_array(tmp_path, clean):
    for name in ("events.jsonl", "events.jsonl.bak"):
        (tmp_path / name).write_text(TEXT)
    assert contents(read_all(tmp_path)) == clean


@pytest.mark.parametrize("name", ["events (1)", "events - Copy", "events copy 2", "events - 副本"])
def test_a_copy_beside_its_original_is_not_counted(tmp_path, clean, name):
    for stem in ("events", name):
        (tmp_path / f"{stem}.jsonl").write_text(TEXT)
    reading = read_all(tmp_path)
    assert contents(reading) == clean
    assert [note.detail for note in reading.stats.inputs if note.state == "skipped"] == [
        "a copy of events.jsonl"
    ]


def test_a_file_that_is_only_named_like_a_copy_is_read(tmp_path):
    for rank, name in enumerate(("events.jsonl", "events (1).jsonl")):
        append(tmp_path / name, step_events(rank, 0))
    assert {activity.info.rank for activity in read_all(tmp_path).activities} == {0, 1}


def by(key):
    files = {}
    for index, event in enumerate(EVENTS):
        files.setdefault(key(index, event), []).append(event)
    return {"z-header": HEADER} | files


ARRANGEMENTS = {
    "grouped by kind": {"all": HEADER + sorted(EVENTS, key=lambda event: event["kind"])},
    "rank after rank": {"all": HEADER + sorted(EVENTS, key=lambda event: event["rank"])},
    "shuffled": {"all": random.Random(1).sample(HEADER + EVENTS, len(HEADER + EVENTS))},
    "a file a kind": by(lambda _, event: event["kind"]),
    "rotated": by(lambda index, event: f"rank{event['rank']}-{index // 30}"),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_any_arrangement_comes_out_in_order_through_restarts(tmp_path, clean, small_polls, arrangement):
    for name, events in ARRANGEMENTS[arrangement].items():
        append(tmp_path / f"{name}.jsonl", events)
    polls, saved = [], None
    while not (polls and polls[-1].finished):
        reader = LinesReader(tmp_path, ReadOptions())
        if saved:
            load_state(reader, unpack_state(saved))
        polls.append(reader.poll(final=True))
        saved = pack_state(reader.save())
    reading = merged(polls)
    assert contents(reading) == clean
    assert_never_late(reading)
    assert len({activity.origin for activity in reading.activities}) == 1


def test_ranks_stay_abreast(tmp_path, reader, small_polls):
    for rank in range(4):
        append(tmp_path / f"{rank}.jsonl", steps_events(rank, range(100)))
    reached = Counter()
    while not (poll := reader.poll(final=True)).finished:
        reached.update({a.info.rank: len(a.step_marks) for a in poll.activities})
        assert max(reached.values(), default=0) - min(reached[rank] for rank in range(4)) <= 1
    assert reached[0] > 80


def test_disorder_beyond_the_limit_is_reported_and_loses_no_row(tmp_path, small_polls, monkeypatch):
    monkeypatch.setattr(lines, "MAX_HELD_ROWS", 100)
    monkeypatch.setattr(lines, "FILE_COST_BYTES", 1024)
    append(tmp_path / "all.jsonl", EVENTS[::-1])
    reading = read_all(tmp_path)
    assert len(steps_of(reading)) == 120
    assert {notice.reason for notice in reading.stats.notices} == {"out_of_order"}


def test_a_step_is_complete_as_soon_as_its_line_is(tmp_path, reader):
    path, text = tmp_path / "a.jsonl", jsonl(step_events(0, 0)).encode()
    path.write_bytes(text[:-10])
    assert catch_up(reader).activities[0].complete_ns == EPOCH + 99 * MS
    path.write_bytes(text[:-1])
    assert catch_up(reader).activities[0].complete_ns == EPOCH + 100 * MS
    assert not catch_up(reader).activities


def test_a_step_waits_for_tasks_that_lie_in_another_file(tmp_path, reader):
    tasks, steps = (
        [event for event in steps_events(0, range(5)) if event["kind"] == k] for k in ("task", "step")
    )
    append(tmp_path / "tasks.jsonl", tasks[:6])
    append(tmp_path / "steps.jsonl", steps)
    assert steps_of(catch_up(reader)) == [0, 1]
    append(tmp_path / "tasks.jsonl", tasks[6:])
    for path in tmp_path.iterdir():
        os.utime(path, (1, 1))  # both have long been quiet
    assert steps_of(catch_up(reader, final=True)) == [2, 3, 4]


def test_renaming_packing_and_deleting_neither_lose_nor_repeat(tmp_path, reader):
    current, former = tmp_path / "a.jsonl", tmp_path / "a.jsonl.1"
    append(current, HEADER[:1] + step_events(0, 0))
    readings = [catch_up(reader)]
    append(current, step_events(0, 1))
    current.rename(former)
    append(current, step_events(0, 2))
    readings.append(catch_up(reader))
    former.unlink()
    append(current, step_events(0, 3))
    (tmp_path / "a.jsonl.gz").write_bytes(
        gzip.compress(current.read_bytes() + jsonl(step_events(0, 4)).encode())
    )
    readings.append(catch_up(reader))
    current.unlink()
    append(tmp_path / "b.jsonl", step_events(0, 5))
    reading = merged([*readings, catch_up(reader, final=True)])
    assert steps_of(reading) == list(range(6))
    assert {activity.info.job for activity in reading.activities} == {"j"}
    assert not reading.stats.notices


@pytest.mark.parametrize("second_base", [EPOCH - 3600 * 10**9, EPOCH, EPOCH + 3600 * 10**9])
def test_attempts_in_separate_files_follow_each_other(tmp_path, small_polls, second_base):
    for name, attempt, base in (("b", 0, EPOCH), ("a", 1, second_base)):
        header = {"kind": "rank", "rank": 0, "attempt": attempt}
        append(tmp_path / f"{name}.jsonl", [header, *steps_events(0, range(30), base=base)])
    reading = read_all(tmp_path)
    assert steps_of(reading) == 2 * list(range(30))
    assert reading.activities[-1].info.attempt == ("0" if second_base < EPOCH else "1")


def test_jobs_that_share_a_folder_keep_their_ranks_and_groups(tmp_path):
    for job, ranks in (("a", [0, 1]), ("b", [0, 2, 3])):
        group = {"kind": "group", "group": "dp", "ranks": ranks}
        append(
            tmp_path / f"{job}-0.jsonl", [group, {"kind": "rank", "rank": 0, "job": job}, *step_events(0, 0)]
        )
        append(tmp_path / f"{job}-1.jsonl", steps_events(0, range(1, len(ranks))))
    found = {a.info.job: (len(a.step_marks), a.groups[0].ranks) for a in read_all(tmp_path).activities}
    assert found == {"a": (2, (0, 1)), "b": (3, (0, 2, 3))}


def test_groups_may_lie_in_a_file_of_their_own(tmp_path):
    append(tmp_path / "a.jsonl", step_events(0, 0))
    append(tmp_path / "z.jsonl", [{"kind": "group", "group": "dp", "ranks": "[0, 1]"}])
    [group] = read_all(tmp_path).activities[0].groups
    assert (group.key, group.ranks) == (group_key("dp"), (0, 1))


def test_files_are_told_by_their_content(tmp_path):
    append(tmp_path / "train.log", [*step_events(0, 0), {"kind": "loss"}])
    append(tmp_path / "dataset.jsonl", [{"text": "a kind of task"}])
    notes = {Path(note.path).name: (note.state, note.detail) for note in read_all(tmp_path).stats.inputs}
    assert notes == {
        tmp_path.name: ("read", "1 rank in 1 file; lines skipped: 1 of kind loss"),
        "dataset.jsonl": ("skipped", "no line is an event line or an msMonitor record"),
    }


def test_a_named_file_is_read_without_its_neighbours(tmp_path):
    for rank in (0, 1):
        append(tmp_path / f"{rank}.jsonl", step_events(rank, 0))
    assert {activity.info.rank for activity in read_all(tmp_path / "1.jsonl").activities} == {1}


def test_a_thousand_rotated_files(tmp_path):
    for step in range(1000):
        append(tmp_path / f"part-{step}.jsonl", step_events(0, step))
    assert steps_of(read_all(tmp_path)) == list(range(1000))


def test_the_producer_in_the_manual_is_read(tmp_path):
    page = (Path(__file__).parents[3] / "docs/inputs.md").read_text()
    [producer] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(producer.splitlines()) <= 10
    subprocess.run([sys.executable, "-c", producer], cwd=tmp_path, env={"RANK": "5"}, check=True)
    reading = read_all(tmp_path)
    assert {activity.info.rank for activity in reading.activities} == {5}
    assert len(rows(reading, "tasks")) == len(rows(reading, "collectives")) == len(steps_of(reading)) == 20
    assert not reading.stats.notices


@pytest.mark.parametrize("name", ["slow-worker", "heavy-stage"])
def test_real_jobs_load_with_the_counts_of_their_files(shared, name):
    folder = shared / "data/stragglers" / name
    events = [
        json.loads(line)
        for path in folder.iterdir()
        for line in gzip.decompress(path.read_bytes()).splitlines()
    ]
    reading = read_all(folder)
    assert (reading.stats.records, reading.stats.notices) == ({"event": len(events)}, [])
    kinds = Counter(event["kind"] for event in events)
    for kind, table in (("task", "tasks"), ("collective", "collectives"), ("step", "step_marks")):
        assert len(rows(reading, table)) == kinds[kind]
    assert_never_late(reading)
