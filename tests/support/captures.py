"""Small raw captures, written record by record, and a way to read captures on a clock of the test's own."""

import json
import struct
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from stream_svc.formats.capture import streams
from stream_svc.formats.capture.control import Clock, Control
from stream_svc.matching.capture import CaptureMatcher, CaptureMatcherState
from stream_svc.model.job import RankInfo, group_key
from stream_svc.model.read_stats import ReadStats
from stream_svc.model.state import pack_state, unpack_state
from stream_svc.sources.capture.control import ControlFiles
from stream_svc.sources.capture.reader import CaptureReader
from stream_svc.sources.reader import ReadOptions
from tests.support.state import load_state

EPOCH_NS = 1_780_000_000 * 10**9
ANCHOR = 10**13
NONE = 0xFFFFFFFF
MS = 1000


class Capture:
    """Both clocks tick once a microsecond. Times are microseconds from the start of the capture."""

    def __init__(self, device=0, *, detailed=True):
        self.device, self.detailed = device, detailed
        self._edges, self._flips = [], []
        self._host = defaultdict(list)
        self._names = set()

    def hashed(self, name):
        self._names.add(name)
        return group_key(name)

    def run(self, stream, task, start, end, *, sqe=0, context=None):
        """A start and an end in the device's log. None leaves that record out."""
        for is_end, time in enumerate((start, end)):
            if time is not None:
                function = is_end + (0 if context is None else 34)
                self._edges.append((time, function | sqe << 10, stream, task, context or 0))

    def record(self, kind, stamp, payload, *, level=10000, thread=1, graph=False, length=0):
        stream = streams.both(kind)[graph]
        header = struct.pack("<HHIIIQ", 0x5A5A, level, 0, thread, length, ANCHOR + stamp)
        self._host[stream].append(
            (stamp, (header + payload).ljust(streams.framing(stream, v6=False).size, b"\0"))
        )

    def span(self, name, begin, end, *, level=10000, kind=5, thread=1, graph=False):
        fields = (0x5A5A, level, kind, thread, 0, ANCHOR + begin, ANCHOR + end, self.hashed(name))
        self._host[streams.both(streams.API)[graph]].append((end, struct.pack("<HHIIIQQQ", *fields)))

    def track(self, stream, task, stamp, *, kind=0, kernel="binary", **where):
        payload = struct.pack("<4HQQ", self.device, stream, task, 0, kind, self.hashed(kernel))
        self.record(streams.HOST_TASKS, stamp, payload, level=5000, **where)

    def launch(self, name, stream, task, at, **where):
        self.track(stream, task, at + 1, **where)
        if self.detailed:
            self.record(streams.OPERATORS, at + 2, struct.pack("<Q", self.hashed(name)), **where)
        self.span(f"{name}_span" if self.detailed else name, at, at + 2, **where)

    def collective(self, group, stream, tasks, at, *, place=0, size=2, op="hcom_allReduce_", **where):
        """One wait for each task id, on the places after this rank's."""
        for number, task in enumerate(tasks):
            begin = at + 1 + 3 * number
            self.track(stream, task, begin + 1, kind=14, **where)
            identity = struct.pack("<3Q", self.hashed("Notify_Wait"), 0, self.hashed(group))
            ranks = struct.pack("<6I", place, (place + number + 1) % size, size, 0, 0, NONE)
            self.record(streams.COMMUNICATION_TASKS, begin + 2, identity + ranks, level=5500, **where)
            self.span("Notify_Wait", begin, begin + 2, level=5500, kind=0x10001, **where)
        end = at + 1 + 3 * len(tasks)
        described = struct.pack("<BBQQQ", 0, 4, self.hashed("MESH-RING"), 1000, self.hashed(group))
        self.record(streams.COLLECTIVE_OPS, end, described, **where)
        self.span(op, at, end, **where)

    def device_flip(self, stream, task, at):
        number = 65535 if task == 65535 else 1
        self._flips.append(struct.pack("<BBHIQ4H16x", 1, 14, 40, 0, ANCHOR + at, stream, number, 98, task))

    def streams(self):
        edges = sorted(self._edges, key=lambda edge: edge[0])
        log = b"".join(
            struct.pack(
                "<4HQHH44x", head | (number & 15) << 6, 0x6BD3, stream, task, ANCHOR + time, 3, context
            )
            for number, (time, head, stream, task, context) in enumerate(edges)
        )
        host = {
            stream: b"".join(record for _, record in sorted(records, key=lambda each: each[0]))
            for stream, records in self._host.items()
        }
        names = "".join(f"{group_key(name)}:{name}\n" for name in sorted(self._names)).encode()
        track = {streams.TRACK: b"".join(self._flips)} if self._flips else {}
        return {**track, streams.TASK_LOG: log, **host, streams.DICTIONARY: names}

    def matcher(self, *, host=True, platform=5):
        clock = Clock(mhz=1, tick=ANCHOR, unix_ns=EPOCH_NS)
        control = Control(
            device=self.device,
            platform=platform,
            device_clock=clock,
            host_clock=clock if host else None,
            detailed=self.detailed,
            begin_ns=EPOCH_NS,
        )
        return CaptureMatcher(control, CaptureMatcherState(), "capture", RankInfo(rank=0), [self.device])

    def write(self, folder, *, ended=True, **info):
        """Returns the device's folder."""
        own, host = Path(folder, f"device_{self.device}"), Path(folder, "host")
        facts = {"platform_version": "5", "rank_id": -1, "pid": "7", "hostname": "node0", **info}
        facts |= {"DeviceInfo": [{"hwts_frequency": "1"}], "CPU": [{"Frequency": "1"}]}
        start = {"collectionTimeBegin": str(info.get("begin_ns", EPOCH_NS) // 1000), "clockMonotonicRaw": "5"}
        for side, suffix in ((own, f".{self.device}"), (host, "")):
            (side / "data").mkdir(parents=True, exist_ok=True)
            (side / f"info.json{suffix}").write_text(json.dumps(facts))
            (side / "sample.json").write_text(json.dumps({"prof_level": f"level{int(self.detailed)}"}))
            (side / f"start_info{suffix}").write_text(json.dumps(start))
            anchor = f"[Host]\nclock_monotonic_raw: 5\ncntvct: {ANCHOR}\ncntvct_diff: 0\n"
            (side / f"host_start.log{suffix}").write_text(anchor)
            if ended:
                (side / f"end_info{suffix}").write_text("{}")
        (own / f"dev_start.log.{self.device}").write_text(f"clock_monotonic_raw: 1\ncntvct: {ANCHOR}\n")
        for stream, data in self.streams().items():
            is_own = stream in streams.DEVICE_STREAMS
            path = own / "data" / f"{stream}.{self.device}" if is_own else host / "data" / stream
            with open(f"{path}.slice_0", "ab") as file:
                file.write(data)
        return own


class Result:
    """All that was read, as plain values."""

    def __init__(self):
        self.activities, self.stats = [], ReadStats()
        self.tasks, self.collectives = [], []

    def add(self, reading):
        self.stats.add(reading.stats)
        self.activities += reading.activities
        for activity in reading.activities:
            self.tasks += _plain(activity, activity.tasks, ("name", "task_type"))
            self.collectives += _plain(activity, activity.collectives, ("op_type", "algorithm", "data_type"))
        return self

    @property
    def names(self):
        return [task["name"] for task in self.tasks]

    @property
    def reasons(self):
        return sorted(notice.reason for notice in self.stats.notices)

    def joined(self, table):
        return np.concatenate([getattr(activity, table) for activity in self.activities])

    def rows(self):
        """In an order that does not depend on how they were read."""
        return [sorted(map(repr, rows)) for rows in (self.tasks, self.collectives)]


def _plain(activity, rows, texts):
    plain = [dict(zip(rows.dtype.names, row, strict=True), rank=activity.info.rank) for row in rows.tolist()]
    for row in plain:
        row.update({name: activity.strings[row[name]] if row[name] >= 0 else None for name in texts})
    return plain


def matched(capture, **options):
    matcher = capture.matcher(**options)
    for stream, data in capture.streams().items():
        matcher.feed(stream, data)
    return Result().add(matcher.advance(0, ended=True))


class Follower(Result):
    """Polls every capture under a folder. Time passes only when the test says so."""

    def __init__(self, root, **options):
        super().__init__()
        self._root, self._options, self.now_s = Path(root), ReadOptions(**options), 1000.0
        self._readers, self._finished = {}, set()

    @property
    def finished(self):
        return len(self._finished) == len(self._readers)

    def _open(self, folder):
        files = ControlFiles(folder, int(folder.name.removeprefix("device_")))
        return CaptureReader(files, self._options, lambda: self.now_s)

    def poll(self, after_s=0.0, *, final=False):
        self.now_s += after_s
        for folder in sorted(self._root.rglob("device_*")):
            if folder not in self._readers:
                self._readers[folder] = self._open(folder)
        for _ in range(10_000):
            results = {
                key: each.poll(final=final)
                for key, each in self._readers.items()
                if key not in self._finished
            }
            for folder, result in results.items():
                self.add(result)
                if result.finished:
                    self._finished.add(folder)
            if self.finished or not (final or any(result.behind_bytes for result in results.values())):
                return self
        raise AssertionError("the readers never come to rest")

    def wait(self, seconds):
        for _ in range(seconds * 2):
            self.poll(0.5)
        return self

    def restart(self):
        saved = {folder: pack_state(reader.save()) for folder, reader in self._readers.items()}
        self._options = replace(self._options)
        for folder, state in saved.items():
            self._readers[folder] = self._open(folder)
            load_state(self._readers[folder], unpack_state(state))


def read(root, **options):
    return Follower(root, **options).poll(final=True)
