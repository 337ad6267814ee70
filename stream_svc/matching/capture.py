"""One device's part of a raw capture: bytes of its streams in, activities out.

    task log -> DeviceLog: pairs ------------------> TaskLabeller: held, named, gathered -> Activity
    host streams -> HostTasks: launches -> Ledger ---^

However the bytes are cut and in whatever order the streams come, the rows are the same, as long as no
stream is later than `patience` allows.
"""

from collections.abc import Collection, Sequence

import numpy as np

from stream_svc.formats.capture import host, streams, track
from stream_svc.formats.capture.control import Control
from stream_svc.formats.capture.framing import Framer
from stream_svc.formats.capture.records import Records
from stream_svc.formats.capture.streams import STREAMS
from stream_svc.matching.collectives.rank_resolver import Places, RankResolver
from stream_svc.matching.naming.hold_timeout import HoldTimeout
from stream_svc.matching.naming.task_labels import BATCH_TASKS, Identify, TaskLabeller
from stream_svc.matching.pairing.device_log import DeviceLog
from stream_svc.matching.pairing.steps import MarkedSteps
from stream_svc.matching.pairing.watermarks import Watermarks
from stream_svc.matching.saved import Saved
from stream_svc.matching.stats import CaptureStats
from stream_svc.model.activity import STEP_MARKS, Activity
from stream_svc.model.arrays import MAX_TIME, MIN_TIME
from stream_svc.model.columns import Mask
from stream_svc.model.job import RankInfo
from stream_svc.model.reading import Reading

# The log is wanted until this many tasks are held: enough to spread the fixed cost of naming them.
WANTED_TASKS = 30_000
# Rows of a stream that are read before any task needs them, lest the profiler age them away.
READ_AHEAD_ROWS = 1 << 16


class CaptureMatcher(Saved):
    SAVED = (
        "journal",
        "_framers",
        "_progress",
        "_log",
        "_naming",
        "_steps",
        "_gaps",
        "_complete_ns",
        "_heartbeat_ns",
        "finished",
    )

    def __init__(self, control: Control, *, origin: str, info: RankInfo, devices: Sequence[int] = ()) -> None:
        """`devices` are all that share the host's streams, where there are several."""
        self._control, self._origin = control, origin
        self._shares_host = len(devices) > 1
        self._counts_host = control.device <= min(devices, default=control.device)
        self.roster = RankResolver(
            RankInfo(device=control.device, chip=control.chip, clock="device").updated(info)
        )
        self.journal = CaptureStats(origin)
        self._framers = {
            stream: Framer(streams.framing(stream, v6=control.v6))
            for stream in STREAMS
            if stream != streams.DICTIONARY
        }
        self._progress = Watermarks()
        self._log = DeviceLog(control, self.journal)
        self._naming = TaskLabeller(control, self._progress, self.journal)
        self._steps = MarkedSteps()
        self._gaps: dict[str, int] = {}  # by host stream: the stamp before a gap whose end is yet to come
        self._complete_ns = self._heartbeat_ns = MIN_TIME
        self.finished = False
        self._patience = HoldTimeout()
        self._stuck = False  # the held tasks wait for more bytes, or for patience to run out
        self._awaits_rank = False
        self._reported_rank = info.rank
        self._draining = False  # the last task has been given out: other records are only counted

    @property
    def position_ns(self) -> int:
        return max(self._complete_ns, self._control.device_clock.unix_ns)

    @property
    def holds_tasks(self) -> bool:
        return self._naming.held.size > 0

    def is_due(self, now_s: float) -> bool:
        """Whether `advance` may have news although nothing has been fed."""
        return self.holds_tasks or (self._log.pairs.holds_back and now_s >= self._patience.flush_s)

    def ends_inside_record(self, stream: str) -> bool:
        return stream in self._framers and self._framers[stream].pending_bytes > 0

    def wants(self, stream: str, *, log_is_read: bool) -> bool:
        """Whether to feed more of a stream now. Feeding only these keeps the streams abreast."""
        naming, kind = self._naming, streams.kind_of(stream)
        if stream == streams.TASK_LOG:
            return naming.held.size < WANTED_TASKS
        if self._draining or stream == streams.DICTIONARY or kind == streams.AICPU_STREAMS:
            return True
        if stream == streams.TRACK:
            return self._steps.buffered < WANTED_TASKS
        if stream == streams.AICPU:
            held_ns = int(naming.held["end"][-1]) if naming.held.size else MIN_TIME
            return naming.dispatched.complete_ns <= held_ns and naming.dispatched.buffered < READ_AHEAD_ROWS
        buffered = naming.host_tasks.buffered(stream)
        if buffered >= READ_AHEAD_ROWS:
            return False
        if log_is_read or streams.is_lasting(stream) or not buffered:
            return True
        needed_ns, clock = naming.needed_through_ns, self._control.host_clock
        return bool(
            needed_ns and clock and self._progress.stamps.get(stream, MIN_TIME) <= clock.tick_at(needed_ns)
        )

    def laggard(self, unread: Collection[str]) -> str | None:
        """When nothing could be given out: the stream to feed although it is not wanted."""
        others = [stream for stream in unread if stream != streams.TASK_LOG]
        if not self._stuck or not others:
            return None
        return min(others, key=lambda stream: self._progress.stamps.get(stream, MAX_TIME))

    def feed(self, stream: str, data: bytes, *, file: str | None = None, last: bool = False) -> None:
        """The next bytes of one of `STREAMS`. `file` is where they are from, for messages."""
        if file is not None:
            self.journal.files[stream] = file
        if data:
            self._progress.grew(stream)
            self._patience.note_bytes(len(data), of_log=stream == streams.TASK_LOG)
        if stream == streams.DICTIONARY:
            self._naming.names.feed(data, last=last)
            return
        records, valid, stray_bytes = self._framers[stream].cut(data, last=last)
        counted = self._counts_host or stream in streams.DEVICE_STREAMS
        if stray_bytes and counted:
            self.journal.reject(stream, "cut_record", f"a record is cut: {stray_bytes} bytes are left over")
        if counted and (bad := len(valid) - np.count_nonzero(valid)):
            self.journal.reject(
                stream, "bad_magic", "records lack their magic number and are skipped", int(bad)
            )
        if len(records):
            self._take(stream, records, valid)

    def _take(self, stream: str, records: Records, valid: Mask) -> None:
        if stream == streams.TASK_LOG:
            self._naming.hold(self._log.add(records, valid))
            return
        records = records if valid.all() else records[valid]
        if stream in streams.DEVICE_STREAMS or self._counts_host:
            self.journal.count("track" if stream in streams.DEVICE_STREAMS else "host", len(records))
        if stream == streams.TRACK:
            self._take_track(records)
        elif self._draining:
            return
        elif stream == streams.AICPU:
            self._naming.dispatched.add(records)
        elif streams.kind_of(stream) == streams.AICPU_STREAMS:
            self._progress.grew(stream, MAX_TIME)
            self._naming.dispatched.add_streams(records)
        else:
            self._take_host(stream, records)

    def _take_track(self, records: Records) -> None:
        clock = self._control.device_clock
        flips, marks = (
            table.where(self.journal.timely(streams.TRACK, table["tick"], clock))
            for table in (track.flips(records), track.step_marks(records, v6=self._control.v6))
        )
        flips["ns"], marks["ns"] = clock.to_ns(flips["tick"]), clock.to_ns(marks["tick"])
        self._naming.sequence.add_flips(flips)
        self._steps.add(marks)

    def _take_host(self, stream: str, records: Records) -> None:
        kind, clock = streams.kind_of(stream), self._control.host_clock
        if clock is None:
            return
        self._naming.host_tasks.add(stream, records)
        if kind == streams.COMMUNICATION_TASKS and not self._shares_host:
            self._naming.collectives.add_places(host.places(records))
        low, high = clock.bounds
        if (stamp := host.newest_stamp(kind, records)) is not None and low <= stamp <= high:
            self._progress.grew(stream, stamp)
            if (before := self._gaps.pop(stream, None)) is not None:
                resumed = min(max(host.newest_stamp(kind, records[:1]) or stamp, low), stamp)
                self.journal.lose([clock.ns_at(before)], [clock.ns_at(resumed)])

    def gap(self, stream: str) -> None:
        """Bytes were lost: what is fed next does not continue the stream."""
        self.feed(stream, b"", last=True)
        if stream == streams.TASK_LOG:
            self._log.gap()
        elif stream in streams.HOST_STREAMS and (clock := self._control.host_clock):
            self._gaps.setdefault(stream, min(self._progress.stamps.get(stream, clock.tick), clock.bounds[1]))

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
        `ended` says that none will grow beyond that. With `still` they may, but have been waited for enough.
        """
        changed = self._patience.tick(now_s, log_is_cut=self.ends_inside_record(streams.TASK_LOG))
        changed |= unread != self._progress.unread
        self._progress.unread = unread
        changed |= self._stop_waiting(now_s, ended, still)
        activities = (
            self._release(identify, last=ended and streams.TASK_LOG not in unread)
            if changed or not self._stuck
            else []
        )
        if not self._naming.held.size and streams.TASK_LOG not in unread and not self.finished:
            if identify is not None and not activities:
                self.roster = identify(self._naming.collectives.places) or self.roster
            activities += self._wind_up() if ended else self._heartbeat()
        if activities:
            activities[0].losses = self.journal.take_losses()
        return Reading(activities=activities, stats=self.journal.take_tally())

    def _stop_waiting(self, now_s: float, ended: bool, still: bool) -> bool:
        """Lets go of what has waited long enough. Returns whether there was any."""
        unread = self._progress.unread
        for stream in STREAMS if ended else ():
            if stream not in unread and (stream == streams.DICTIONARY or self.ends_inside_record(stream)):
                self.feed(stream, b"", last=True)
        paused = now_s >= self._patience.flush_s and self._log.pairs.holds_back
        flushed = streams.TASK_LOG not in unread and (ended or paused)
        if flushed:
            self._naming.hold(self._log.flush(last=ended))
        if (
            ended
            or self._control.host_clock is None
            or (still and self.holds_tasks)
            or self._patience.has_run_out(now_s, self._naming.held["end"])
        ):
            self._progress.give_up()
            return True
        return flushed

    def _release(self, identify: Identify | None, *, last: bool) -> list[Activity]:
        def roster(places: Places) -> RankResolver | None:
            found = identify(places) if identify else self.roster
            self.roster, self._awaits_rank = found or self.roster, found is None
            return found

        if self._awaits_rank and roster(self._naming.collectives.places) is None:
            return []
        activities = []
        while True:
            activity = self._naming.release(self._origin, roster, last=last)
            if activity is None:
                break
            activities.append(self._dated(activity))
            if not self._naming.held.size or len(activity.tasks) < BATCH_TASKS:
                break
        self._stuck = self._naming.held.size > 0 and not activities and not self._awaits_rank
        return activities

    def _dated(self, activity: Activity) -> Activity:
        tick, self._reported_rank = self._log.pairs.complete_tick, activity.info.rank
        log_ns = MIN_TIME if tick == MIN_TIME else self._control.device_clock.ns_at(tick)
        self._complete_ns = max(self._complete_ns, self._naming.complete_ns(log_ns))
        activity.complete_ns, activity.is_whole_origin = max(self._complete_ns, 0), True
        latest_ns = int(activity.tasks["end_ns"][-1]) if len(activity.tasks) else MIN_TIME
        activity.step_marks = self._steps.take(max(latest_ns, self._complete_ns))
        return activity

    def _wind_up(self) -> list[Activity]:
        self._draining, self.finished = True, not self._progress.unread
        activity = self._dated(Activity(info=self.roster.info, origin=self._origin, ended=self.finished))
        activity.step_marks = STEP_MARKS.join([activity.step_marks, self._steps.take(MAX_TIME)])
        return [activity] if self.finished or len(activity.step_marks) else []

    def _heartbeat(self) -> list[Activity]:
        """Between the device's bursts, the host's launches show that the process is alive."""
        stamp, clock = (
            self._progress.stamps.get(streams.both(streams.HOST_TASKS)[0]),
            self._control.host_clock,
        )
        is_same_rank = self.roster.info.rank == self._reported_rank
        if clock is None or stamp is None or (clock.ns_at(stamp) <= self._heartbeat_ns and is_same_rank):
            return []
        self._heartbeat_ns = max(self._heartbeat_ns, clock.ns_at(stamp))
        return [
            self._dated(Activity(info=self.roster.info, origin=self._origin, heartbeat_ns=self._heartbeat_ns))
        ]
