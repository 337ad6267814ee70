"""Writing event lines, and reading inputs to their end."""

import json
from collections import defaultdict

import numpy as np

from stream_svc.model.reading import Reading
from stream_svc.sources.lines import reader as lines
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.traces import reader as documents
from stream_svc.sources.watcher import Watcher

EPOCH = 1_780_000_000 * 10**9
MS = 10**6


def step_events(rank, step, *, base=EPOCH):
    """A step of 100 ms: two tasks, an all-reduce, and the step's own line."""
    start = base + step * 100 * MS

    def span(begin_ms, end_ms):
        return {"rank": rank, "start_ns": start + begin_ms * MS, "end_ns": start + end_ms * MS}

    return [
        {"kind": "task", "name": "前向", **span(0, 30)},
        {"kind": "task", "name": "backward", "stream": 2, **span(30, 80)},
        {"kind": "collective", "group": "dp", "op": "all_reduce", "seq": step, "bytes": 64, **span(80, 99)},
        {"kind": "step", "step": step, **span(0, 100)},
    ]


def steps_events(rank, steps, **options):
    return [event for step in steps for event in step_events(rank, step, **options)]


def jsonl(events):
    return "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in events)


def append(path, events):
    with path.open("a", encoding="utf-8") as file:
        file.write(jsonl(events))


def merged(readings):
    total = Reading()
    for reading in readings:
        total.activities += reading.activities
        total.groups += reading.groups
        total.stats.add(reading.stats)
    return total


def read_all(*paths, **options):
    watcher = Watcher(paths, [lines.KIND, documents.KIND], ReadOptions(**options), live=False)
    return merged(update.result for update in watcher.follow())


def catch_up(reader, *, final=False):
    polls = [reader.poll(final=final)]
    while polls[-1].behind_bytes:
        polls.append(reader.poll(final=final))
    return merged(polls)


def rows(reading, table):
    return np.concatenate([getattr(activity, table) for activity in reading.activities])


def contents(reading):
    """Each rank's rows in the order of their report, with strings in place of their numbers."""
    found = defaultdict(list)
    for activity in reading.activities:
        for table in ("tasks", "collectives", "step_marks"):
            for row in getattr(activity, table):
                values = dict(zip(row.dtype.names, row.item(), strict=True))
                for name in {"name", "task_type", "algorithm", "data_type"} & values.keys():
                    values[name] = activity.strings[values[name]] if values[name] >= 0 else None
                values.pop("op_type", None)
                found[activity.info.job, activity.info.rank, table].append(values)
    return dict(found)


def assert_never_late(reading):
    """No row ends by a time that an earlier activity of its rank called complete."""
    complete = {}
    for activity in reading.activities:
        key = (activity.info.job, activity.info.rank, activity.info.attempt)
        for table in (activity.tasks, activity.collectives):
            assert (table["end_ns"][table["end_ns"] >= 0] > complete.get(key, -1)).all()
        complete[key] = activity.complete_ns or complete.get(key, -1)
