"""Turns one rank's steps into the host and device streams of its capture."""

import math
from pathlib import Path

import numpy as np

from stream_svc.simulator.algorithms import Algorithms
from stream_svc.simulator.capture import device, records
from stream_svc.simulator.capture.aicpu import AicpuRecords
from stream_svc.simulator.capture.device import IdCounters, Ids
from stream_svc.simulator.capture.folder import DEVICE_TICK_NS, HOST_TICK_NS, WrittenFolder
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.capture.launches import Launcher
from stream_svc.simulator.capture.records import HostRecords
from stream_svc.simulator.capture.script import Script, Words, as_words
from stream_svc.simulator.capture.slices import SlicedStream
from stream_svc.simulator.capture.transfers import ARRIVAL, IDLE, MODULE_CARDS
from stream_svc.simulator.cluster import Floats, Ints
from stream_svc.simulator.program import COMPUTE_STREAM, Program
from stream_svc.simulator.recorder import Losses
from stream_svc.simulator.steps import FIRST_ATTEMPT, OpTimes, PlayedAttempt, Step

QUEUE_DEPTH = 8  # operations that the host runs ahead of the device
STARVED_AFTER_NS = 15e3  # a longer gap means that the device was waiting for this very launch
SUBMISSION_NS = 8e3  # from the end of a launch to the earliest start of its task
DICTIONARY_DELAY_NS = 1e9  # records can reach the disk before the strings that they refer to
STAMP, SPAN_END, TRACK_IDS, TRACK_TYPE, TRACK_KERNEL = 2, 3, 3, 4, 5  # words of host records
OP_COUNT = slice(34, 42)  # bytes of an op's record


class CaptureWriter:
    """One attempt of one rank: a process that starts anew gets a folder of its own."""

    def __init__(
        self,
        out: Path,
        algorithms: Algorithms,
        rank: int,
        form: CaptureFormat,
        attempt: PlayedAttempt = FIRST_ATTEMPT,
    ) -> None:
        self._cluster, self._rank, self._form = algorithms.cluster, rank, form
        self._folder = WrittenFolder(out, algorithms, rank, form, attempt)
        self._host = HostRecords(self._folder.pid, self._folder.device)
        self._launcher = Launcher(algorithms, rank, self._host, form)
        self._counters, self._losses = IdCounters(form), Losses(self._cluster, rank)
        self._scripts: dict[Program, Script] = {}
        self._streams: dict[str, SlicedStream] = {}
        self._stars_count = self._strings_written = self._communicators_written = 0
        self._dictionary_due = math.inf

        self._folder.begin()
        if form.ids == "expanded" and not form.v6:
            self._host_stream(records.EXPANSION).write(self._host.stream_expansion(self._folder.host_tick))
        types = "".join(f"{level}_{kind}:{name}\n" for (level, kind), name in records.TYPE_NAMES.items())
        self._host_stream(records.TYPES).write(types.encode())

    def queue(self, step: Step) -> float:
        line = step.timeline(self._rank)
        if line.program not in self._scripts:
            self._scripts[line.program] = Script(line.program, self._launcher)
        script = self._scripts[line.program]
        first = self._losses.first_row(step, line.program.step_length)
        ids = self._counters.assign(script.tasks)
        launched = _launch_ends(line, script)
        launched[:first] = math.inf
        times = self._task_times(step, line, script)
        times[script.tasks.op < first] = math.inf

        self._queue_host(script, ids, launched, line.sent)
        self._queue_stars(script, ids, times.ravel())
        self._queue_ts_track(step, line, script, ids, times[:, 0], whole=first == 0)
        if self._form.dispatch == "aicpu":
            self._queue_aicpu(line, script, ids, first)
        last = float(max(each.max(where=np.isfinite(each), initial=0) for each in (times, launched)))
        self._dictionary_due = min(self._dictionary_due, step.start[self._rank] + DICTIONARY_DELAY_NS, last)
        return last

    def flush(self, until: float) -> None:
        for stream in self._streams.values():
            stream.flush(until)
        if until >= self._dictionary_due:
            self._write_dictionary()

    def finish(self, now: float) -> None:
        self._write_dictionary()
        if self._form.finish:
            for stream in self._streams.values():
                stream.finish()
            self._folder.end(now)

    def _host_stream(self, name: str) -> SlicedStream:
        if name not in self._streams:
            self._streams[name] = SlicedStream(self._folder.host_data / name, self._form)
        return self._streams[name]

    def _device_stream(self, name: str) -> SlicedStream:
        if name not in self._streams:
            stem = self._folder.device_data / f"{name}.data.{self._folder.device}"
            self._streams[name] = SlicedStream(stem, self._form, self._form.burst_bytes)
        return self._streams[name]

    def _write_dictionary(self) -> None:
        new = list(self._host.strings.items())[self._strings_written :]
        self._strings_written += len(new)
        self._dictionary_due = math.inf
        self._host_stream(records.HASHES).write("".join(f"{key}:{text}\n" for text, key in new).encode())

    def _ticks(self, times: Floats) -> Ints:
        return self._folder.device_tick + self._cluster.drifted(self._rank, times) // DEVICE_TICK_NS

    def _task_times(self, step: Step, line: OpTimes, script: Script) -> Floats:
        """By [task, start or end]."""
        anchors = np.zeros((ARRIVAL + MODULE_CARDS, len(line.start)))
        anchors[:ARRIVAL] = line.start, line.met, line.end, line.start
        for rows in line.program.rows.values() if self._form.early_wait else ():
            anchors[IDLE, rows] = np.append(step.start[self._rank], line.end[rows[:-1]])
        for channel, peers in script.mesh_peers.items():
            rows = line.program.rows[channel]
            arrivals = [step.arrivals(peer, channel) for peer in peers]
            anchors[ARRIVAL : ARRIVAL + len(peers), rows] = np.maximum(arrivals, line.start[rows])
        tasks = script.tasks
        start = anchors[tasks.start_anchor, tasks.op] + tasks.start_offset
        end = anchors[tasks.end_anchor, tasks.op] + tasks.end_offset
        return np.column_stack([np.minimum(start, end), end])

    def _queue_kept(self, stream: SlicedStream, due: Floats, rows: Words) -> None:
        kept = np.isfinite(due) & self._losses.kept(len(due))
        stream.queue(*((due, rows) if kept.all() else (due[kept], rows[kept])))

    def _queue_host(self, script: Script, ids: Ids, launched: Floats, sent: Floats | None) -> None:
        ends = np.where(np.isfinite(launched), launched, 0).astype(np.int64) // HOST_TICK_NS
        begins = (self._folder.host_tick + ends - script.launch_ticks).astype(np.uint64)
        for name, table in script.files.items():
            rows, op = table.rows(), table.op
            rows[:, STAMP] += begins[op]
            if name == records.API:
                rows[:, SPAN_END] += begins[op]
            elif name == records.TRACK:
                rows, op = _with_ids_and_flips(rows, op, script.tasks.tracked, ids)
            elif name == records.OP_INFO and sent is not None:
                counts = rows.view(np.uint8)[:, OP_COUNT].view("<u8")
                counts[:] = np.maximum(counts * sent[op, None], 1)
            self._queue_kept(self._host_stream(name), launched[op], rows)

    def _queue_stars(self, script: Script, ids: Ids, times: Floats) -> None:
        edges = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
        due = times[edges]
        rows = device.stars_records(self._form, script.tasks, ids, edges, self._ticks(due), self._stars_count)
        self._stars_count += len(edges)
        self._queue_kept(self._device_stream("stars_soc"), due, rows)

    def _queue_ts_track(
        self, step: Step, line: OpTimes, script: Script, ids: Ids, starts: Floats, *, whole: bool
    ) -> None:
        flips = ids.flips
        due = starts[flips].tolist()
        rows = [
            device.flip_record(tick - 1, script.tasks.stream[task], ids.batch[task])
            for task, tick in zip(flips, self._ticks(starts[flips]), strict=True)
        ]
        if self._form.step_marks and whole:
            bounds = np.array([step.start[self._rank], line.end[line.program.step_length - 1]])
            due += bounds.tolist()
            for mark, tick in zip((device.STEP_START, device.STEP_END), self._ticks(bounds), strict=True):
                rows.append(device.step_mark(self._form, tick, step.stated_number, mark, COMPUTE_STREAM))
        self._queue_few("ts_track", due, rows)

    def _queue_aicpu(self, line: OpTimes, script: Script, ids: Ids, first: int) -> None:
        new = list(self._launcher.communicators.values())[self._communicators_written :]
        if new:
            self._communicators_written += len(new)
            listed = as_words(new)
            listed[:, STAMP] = self._folder.host_tick
            self._host_stream(records.COMMUNICATORS).queue(np.zeros(len(new)), listed)
        kernels, ticks = AicpuRecords(self._form, self._host, script, ids), self._ticks(line.start)
        due: list[float] = []
        rows: list[bytes] = []
        for op in (first + np.flatnonzero(~line.program.is_kernel[first:])).tolist():
            rows += kernels.describe(op, ticks[op])
            due += [line.start[op]] * (len(rows) - len(due))
        self._queue_few("aicpu", due, rows)

    def _queue_few(self, name: str, due: list[float], rows: list[bytes]) -> None:
        if rows:
            order = np.argsort(due, kind="stable")
            self._queue_kept(self._device_stream(name), np.array(due)[order], as_words(rows)[order])


def _launch_ends(line: OpTimes, script: Script) -> Floats:
    """When the host finished launching each operation: in order, one at a time, and before it is needed."""
    ahead = line.ready[np.maximum(np.arange(len(line.ready)) - QUEUE_DEPTH, 0)]
    latest = np.maximum.accumulate(np.where(line.gap > STARVED_AFTER_NS, line.ready, ahead)) - SUBMISSION_NS
    busy = np.cumsum((script.launch_ticks + 2) * HOST_TICK_NS)
    ends: Floats = np.minimum.accumulate((latest - busy)[::-1])[::-1] + busy
    return ends


def _with_ids_and_flips(rows: Words, op: Ints, tracked: Ints, ids: Ids) -> tuple[Words, Ints]:
    """Completes task_track records, and puts a flip before each task that follows a wrap."""
    plain_ids = rows[:, TRACK_IDS].copy()
    batches = ids.batch[tracked].astype(np.uint64) << np.uint64(48)
    rows[:, TRACK_IDS] |= ids.task[tracked].astype(np.uint64) << np.uint64(32) | batches
    if not len(ids.flips):
        return rows, op
    before = np.flatnonzero(np.isin(tracked, ids.flips))
    flips = rows[before]
    flips[:, STAMP] -= np.uint64(1)
    flips[:, TRACK_IDS] = plain_ids[before] | batches[before]
    flips[:, TRACK_TYPE], flips[:, TRACK_KERNEL] = records.HOST_TASK_TYPES["FLIP_TASK"], 0
    return np.insert(rows, before, flips, axis=0), np.insert(op, before, op[before])
