"""One device's part of a raw capture: bytes of its streams in, activities out.

    task log -> DeviceLog: pairs -----------------------> TaskLabeller: held, named, gathered -> Activity
    host streams -> HostTasks: launches -> LaunchTable --^

However the bytes are cut and in whatever order the streams come, the rows are the same, as long as no
stream is later than `HoldTimeout` allows.

Each stage is given its part of `CaptureMatcherState` and works on it in place. What a stage keeps in other
attributes is lost at a restart.
"""

import math
from collections.abc import Collection

import msgspec
import numpy as np

from stream_svc.formats.capture import host, streams, track
from stream_svc.formats.capture.control import Control
from stream_svc.formats.capture.framing import Framer, FramerState, Peek
from stream_svc.formats.capture.records import Records, only
from stream_svc.formats.capture.streams import STREAMS
from stream_svc.matching.collectives.rank_resolver import Places, RankResolver
from stream_svc.matching.naming.hold_timeout import HoldTimeout
from stream_svc.matching.naming.task_labels import BATCH_TASKS, Identify, TaskLabeller, TaskLabellerState
from stream_svc.matching.pairing.device_log import DeviceLog, DeviceLogState
from stream_svc.matching.pairing.steps import MarkedSteps, MarkedStepsState
from stream_svc.matching.pairing.watermarks import Watermarks, WatermarksState
from stream_svc.matching.stats import CaptureStats, CaptureStatsState
from stream_svc.model.activity import STEP_MARKS, Activity
from stream_svc.model.arrays import MAX_TIME, MIN_TIME
from stream_svc.model.columns import Mask
from stream_svc.model.job import RankInfo
from stream_svc.model.reading import Reading
from stream_svc.model.state import Shape

# The log is wanted until this many tasks are held: enough to spread the fixed cost of naming them.
WANTED_TASKS = 45_000
# Rows of a stream that are read before any task needs them, since the profiler deletes old files.
READ_AHEAD_ROWS = 1 << 16
# Of a piece, this much more is read than seems needed, so that a second read is rare.
SPARE_SHARE = 0.08

_EAGER_STREAMS = {streams.both(kind)[0] for kind in streams.HOST_KINDS if kind != streams.AICPU_STREAMS}
_TELL_OF_GROUPS = {
    streams.kind_of(streams.DICTIONARY),
    streams.COMMUNICATION_TASKS,
    streams.AICPU_STREAMS,
    streams.AICPU,
}


class CaptureMatcherState(Shape):
    stats: CaptureStatsState = msgspec.field(default_factory=CaptureStatsState, name="journal")
    framers: dict[str, FramerState] = {}  # by stream
    watermarks: WatermarksState = msgspec.field(default_factory=WatermarksState, name="progress")
    log: DeviceLogState = msgspec.field(default_factory=DeviceLogState)
    labeller: TaskLabellerState = msgspec.field(default_factory=TaskLabellerState, name="naming")
    steps: MarkedStepsState = msgspec.field(default_factory=MarkedStepsState)
    gaps: dict[str, int] = {}  # by host stream: the stamp before a gap whose end is yet to come
    complete_ns: int = MIN_TIME  # as last reported
    heartbeat_ns: int = MIN_TIME
    finished: bool = False


class CaptureMatcher:
    def __init__(
        self, control: Control, state: CaptureMatcherState, origin: str, info: RankInfo, devices: list[int]
    ) -> None:
        """`devices` are all that share the host's streams, where there are several."""
        self._control, self.state, self._origin = control, state, origin
        self._shares_host = len(devices) > 1
        self._counts_host = control.device <= min(devices, default=control.device)
        self._resolver = RankResolver(info)
        self.stats = CaptureStats(origin, state.stats)
        self._framers: dict[str, Framer] = {}
        for stream in (*streams.DEVICE_STREAMS, *streams.HOST_STREAMS):
            saved = state.framers.setdefault(stream, FramerState())
            self._framers[stream] = Framer(streams.framing(stream, v6=control.v6), saved)
        self._watermarks = Watermarks(state.watermarks)
        self._log = DeviceLog(control, self.stats, state.log)
        self._labeller = TaskLabeller(control, self._watermarks, self.stats, state.labeller)
        self._steps = MarkedSteps(state.steps)
        self._timeout = HoldTimeout()
        self._stuck = False  # the held tasks wait for more bytes, or for the timeout
        self._awaits_rank = False
        self._reported_rank = info.rank
        self._draining = False  # the last task has been given out: other records are only counted

    def save(self) -> CaptureMatcherState:
        return msgspec.structs.replace(self.state, labeller=self._labeller.save())

    @property
    def position_ns(self) -> int:
        return max(self.state.complete_ns, self._control.device_clock.unix_ns)

    @property
    def holds_tasks(self) -> bool:
        return self._labeller.held.size > 0

    def is_due(self, now_s: float) -> bool:
        """Whether `advance` may have news although nothing has been fed."""
        return self.holds_tasks or (self._log.pairs.holds_back and now_s >= self._timeout.flush_s)

    def ends_inside_record(self, stream: str) -> bool:
        return stream in self._framers and bool(self._framers[stream].state.carry)

    def wants(self, stream: str, *, reads_ahead: bool) -> bool:
        """Whether to feed more of a stream now. This keeps any from running far ahead of the others.

        With `reads_ahead`, the host's records are also wanted before any task needs them.
        """
        labeller, kind = self._labeller, streams.kind_of(stream)
        if self._awaits_rank and self.holds_tasks and kind not in _TELL_OF_GROUPS:
            return False
        if stream == streams.TASK_LOG:
            return labeller.held.size < WANTED_TASKS
        if self._draining or stream == streams.DICTIONARY or kind == streams.AICPU_STREAMS:
            return True
        if stream == streams.TRACK:
            return self._steps.buffered < WANTED_TASKS
        if stream == streams.AICPU:
            held_ns = int(labeller.held["end"][-1]) if labeller.held.size else MIN_TIME
            return labeller.dispatched.wants_more(held_ns, READ_AHEAD_ROWS)
        buffered = labeller.host_tasks.buffered(stream)
        if buffered >= READ_AHEAD_ROWS:
            return False
        if reads_ahead or self._awaits_rank or streams.is_lasting(stream) or not buffered:
            return True
        needed = self._needed_stamp()
        return needed is not None and self._watermarks.stamps.get(stream, MIN_TIME) <= needed

    def _needed_stamp(self) -> int | None:
        needed_ns, clock = self._labeller.needed_through_ns, self._control.host_clock
        return clock.tick_at(needed_ns) if needed_ns and clock else None

    def needed_bytes(self, stream: str, count: int, peek: Peek) -> int:
        """About how many of a stream's next `count` bytes the held tasks need, if records come evenly."""
        needed, clock = self._needed_stamp(), self._control.host_clock
        if stream not in _EAGER_STREAMS or self._awaits_rank or needed is None or clock is None:
            return count
        first, framer = self._watermarks.stamps.get(stream, clock.tick), self._framers[stream]
        last = host.newest_stamp(streams.kind_of(stream), framer.last_records(count, peek))
        if last is not None and first <= needed < last:
            count = min(count, math.ceil(count * ((needed - first) / (last - first) + SPARE_SHARE)))
        return framer.whole_bytes(count)

    def slowest_stream(self, unread: Collection[str]) -> str | None:
        """The stream that is furthest behind, if the held tasks are stuck. Feed it even if not wanted."""
        others = [stream for stream in unread if stream != streams.TASK_LOG]
        if not self._stuck or not others:
            return None
        return min(others, key=lambda stream: self._watermarks.stamps.get(stream, MAX_TIME))

    def feed(self, stream: str, data: bytes, *, file: str | None = None, last: bool = False) -> None:
        """The next bytes of one of `STREAMS`. `file` is where they are from, for messages."""
        if file is not None:
            self.stats.files[stream] = file
        if data:
            self._watermarks.grew(stream)
            self._timeout.note_bytes(len(data), of_log=stream == streams.TASK_LOG)
        if stream == streams.DICTIONARY:
            self._labeller.names.feed(data, last=last)
            return
        records, valid, stray_bytes = self._framers[stream].cut(data, last=last)
        counted = self._counts_host or stream in streams.DEVICE_STREAMS
        if stray_bytes and counted:
            self.stats.reject(stream, "cut_record", f"a record is cut: {stray_bytes} bytes are left over")
        if counted and (bad := int(len(valid) - np.count_nonzero(valid))):
            self.stats.reject(stream, "bad_magic", "records lack their magic number and are skipped", bad)
        if len(records):
            self._take(stream, records, valid)

    def _take(self, stream: str, records: Records, valid: Mask) -> None:
        if stream == streams.TASK_LOG:
            self._labeller.hold(self._log.add(records, valid))
            return
        records = only(records, valid)
        if stream in streams.DEVICE_STREAMS or self._counts_host:
            self.stats.count("track" if stream in streams.DEVICE_STREAMS else "host", len(records))
        if stream == streams.TRACK:
            self._take_track(records)
        elif self._draining:
            return
        elif stream == streams.AICPU:
            self._labeller.dispatched.add(records)
        elif streams.kind_of(stream) == streams.AICPU_STREAMS:
            self._watermarks.grew(stream, MAX_TIME)
            self._labeller.dispatched.add_streams(records)
        else:
            self._take_host(stream, records)

    def _take_track(self, records: Records) -> None:
        clock = self._control.device_clock
        self._labeller.stream_order.add_flips(self.stats.timed(streams.TRACK, track.flips(records), clock))
        marks = track.step_marks(records, v6=self._control.v6)
        self._steps.add(self.stats.timed(streams.TRACK, marks, clock))

    def _take_host(self, stream: str, records: Records) -> None:
        kind, clock = streams.kind_of(stream), self._control.host_clock
        if clock is None:
            return
        tables = self._labeller.host_tasks.add(stream, records)
        if kind == streams.COMMUNICATION_TASKS and not self._shares_host:
            self._labeller.collectives.add_places(tables["members"].only("group", "place", "size"))
        low, high = clock.bounds
        if (stamp := host.newest_stamp(kind, records)) is not None and low <= stamp <= high:
            self._watermarks.grew(stream, stamp)
            if (before := self.state.gaps.pop(stream, None)) is not None:
                resumed = min(max(host.newest_stamp(kind, records[:1]) or stamp, low), stamp)
                self.stats.lose([clock.ns_at(before)], [clock.ns_at(resumed)])

    def gap(self, stream: str) -> None:
        """Bytes were lost: what is fed next does not continue the stream."""
        self.feed(stream, b"", last=True)
        if stream == streams.TASK_LOG:
            self._log.gap()
        elif stream in streams.HOST_STREAMS and (clock := self._control.host_clock):
            stamp = self._watermarks.stamps.get(stream, clock.tick)
            self.state.gaps.setdefault(stream, min(stamp, clock.bounds[1]))

    def advance(
        self,
        now_s: float,
        *,
        ended: bool = False,
        still: bool = False,
        unread: Collection[str] = (),
        identify: Identify | None = None,
    ) -> Reading:
        """All that can be given out. Call it after feeding, and now and then while nothing comes.

        `now_s` is any steady clock. `unread` names the streams of which more could be fed at once, and
        `ended` says that none will grow beyond that. `still`: they may, but have long been quiet.
        """
        changed = self._timeout.tick(now_s, log_is_cut=self.ends_inside_record(streams.TASK_LOG))
        changed |= unread != self._watermarks.unread
        self._watermarks.unread = unread
        changed |= self._stop_waiting(now_s, ended, still)
        log_is_read, activities = streams.TASK_LOG not in unread, []
        if changed or not self._stuck:
            activities = self._release(identify, last=ended and log_is_read)
        if log_is_read and not self.holds_tasks and not self.state.finished:
            if identify is not None and not activities:
                self._resolver = identify(self._labeller.collectives.places) or self._resolver
            activities += self._finish() if ended else self._heartbeat()
        if activities:
            activities[0].losses = self.stats.take_losses()
        return Reading(activities=activities, stats=self.stats.take_counts())

    def _stop_waiting(self, now_s: float, ended: bool, still: bool) -> bool:
        """Lets go of what has waited long enough. Returns whether there was any."""
        unread = self._watermarks.unread
        for stream in STREAMS if ended else ():
            if stream not in unread and (stream == streams.DICTIONARY or self.ends_inside_record(stream)):
                self.feed(stream, b"", last=True)
        paused = now_s >= self._timeout.flush_s and self._log.pairs.holds_back
        flushed = streams.TASK_LOG not in unread and (ended or paused)
        if flushed:
            self._labeller.hold(self._log.flush(last=ended))
        if (
            ended
            or self._control.host_clock is None
            or (still and self.holds_tasks)
            or self._timeout.has_run_out(now_s, self._labeller.held["end"])
        ):
            self._watermarks.give_up()
            return True
        return flushed

    def _release(self, identify: Identify | None, *, last: bool) -> list[Activity]:
        def resolver(places: Places) -> RankResolver | None:
            found = identify(places) if identify else self._resolver
            self._resolver, self._awaits_rank = found or self._resolver, found is None
            return found

        if self._awaits_rank and resolver(self._labeller.collectives.places) is None:
            return []
        activities = []
        while activity := self._labeller.release(self._origin, resolver, last=last):
            activities.append(self._with_progress(activity))
            if not self.holds_tasks or len(activity.tasks) < BATCH_TASKS:
                break
        self._stuck = self.holds_tasks and not activities and not self._awaits_rank
        return activities

    def _with_progress(self, activity: Activity) -> Activity:
        """Adds how far the capture is complete, and the steps that have begun by then."""
        tick, self._reported_rank = self._log.pairs.state.complete_tick, activity.info.rank
        log_ns = MIN_TIME if tick == MIN_TIME else self._control.device_clock.ns_at(tick)
        self.state.complete_ns = max(self.state.complete_ns, self._labeller.complete_ns(log_ns))
        activity.complete_ns, activity.is_whole_origin = max(self.state.complete_ns, 0), True
        latest_ns = int(activity.tasks["end_ns"][-1]) if len(activity.tasks) else MIN_TIME
        activity.step_marks = self._steps.take(max(latest_ns, self.state.complete_ns))
        return activity

    def _without_tasks(self) -> Activity:
        return self._with_progress(Activity(info=self._resolver.info, origin=self._origin))

    def _finish(self) -> list[Activity]:
        self._draining, activity = True, self._without_tasks()
        activity.ended = self.state.finished = not self._watermarks.unread
        activity.step_marks = STEP_MARKS.join([activity.step_marks, self._steps.take(MAX_TIME)])
        return [activity] if activity.ended or len(activity.step_marks) else []

    def _heartbeat(self) -> list[Activity]:
        """Between the device's bursts, the host's launches show that the process is alive."""
        stamp = self._watermarks.stamps.get(streams.both(streams.HOST_TASKS)[0])
        if stamp is None or (clock := self._control.host_clock) is None:
            return []
        if clock.ns_at(stamp) <= self.state.heartbeat_ns and self._resolver.info.rank == self._reported_rank:
            return []
        activity = self._without_tasks()
        activity.heartbeat_ns = self.state.heartbeat_ns = max(self.state.heartbeat_ns, clock.ns_at(stamp))
        return [activity]
