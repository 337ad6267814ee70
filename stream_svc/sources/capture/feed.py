"""Feeds the files of one device of a capture to its matcher, so that no stream runs far ahead."""

import os

import msgspec

from stream_svc.formats.capture import streams
from stream_svc.formats.capture.control import Control
from stream_svc.matching.capture import CaptureMatcher, CaptureMatcherState
from stream_svc.matching.collectives.rank_resolver import Places, RankResolver
from stream_svc.matching.naming.hold_timeout import BURST_BYTES, QUIET_S
from stream_svc.model.read_stats import InputNote, Notice
from stream_svc.model.state import Shape
from stream_svc.sources.capture.control import ControlFiles, unreadable
from stream_svc.sources.capture.ranks import RankFinder, RankFinderState
from stream_svc.sources.capture.slices import SliceFolder, SliceTail, SliceTailState
from stream_svc.sources.files.names import display_path
from stream_svc.sources.files.unreadable import check_readable, read_error
from stream_svc.sources.reader import ReadResult

# Bytes read at once, at most: a whole slice, since each piece has a fixed cost.
PIECE_BYTES = LOG_PIECE_BYTES = 2 << 20
# Pieces of one stream in a poll.
MAX_PIECES = 16
# A copy brings a capture's files in any order, so they must lie still this long before an absence counts.
SETTLE_S = 1.0
# The host's folder is made before any data is written, so it is waited for only this long.
HOSTLESS_S = 2.0
# While no task needs them, the host's files are read this often: fewer, larger reads cost less.
HOST_PAUSE_S = 2.0
# Tasks of a capture that has vanished stay held this long. It is less than the watcher's `ABSENCE_S`.
AWAY_S = 200.0


class RowTotals(Shape):
    tasks: int = 0
    collectives: int = 0


class CaptureFeedState(Shape):
    matcher: CaptureMatcherState = msgspec.field(default_factory=CaptureMatcherState)
    ranks: RankFinderState = msgspec.field(default_factory=RankFinderState)
    device: dict[str, SliceTailState] = {}  # by stream
    host: dict[str, SliceTailState] = {}
    expanded: bool | None = None  # None: it is not yet known how the log packs its ids
    totals: RowTotals = msgspec.field(default_factory=RowTotals)


class CaptureFeed:
    def __init__(
        self,
        files: ControlFiles,
        control: Control,
        matcher: CaptureMatcher,
        ranks: RankFinder,
        device: SliceFolder,
        host: SliceFolder,
        state: CaptureFeedState,
        *,
        opened_s: float,
    ) -> None:
        self._files, self._control, self._matcher, self._ranks = files, control, matcher, ranks
        self._device, self._host, self._opened_s = device, host, opened_s
        self.state, control.expanded = state, bool(state.expanded)
        self._seen_s = opened_s
        self._log_found_s: float | None = None
        self._host_read_s = self._log_read_s = -HOST_PAUSE_S

    def poll(self, now_s: float, *, final: bool, ended: bool) -> ReadResult:
        result = self._read(now_s, final, ended)
        # However the poll went: the counts are no part of the saved state.
        result.stats.add(self._matcher.stats.take_counts())
        return result

    def _read(self, now_s: float, final: bool, ended: bool) -> ReadResult:
        matcher = self._matcher
        tails = self._look(self._device, now_s, final, ended)
        log = tails.get(streams.TASK_LOG)
        has_work = ended or matcher.is_due(now_s) or (log and log.ready)
        if not has_work and now_s - self._host_read_s < HOST_PAUSE_S:
            return ReadResult(position_ns=matcher.position_ns)
        tails |= self._look(self._host, now_s, final, ended)
        self._host_read_s = now_s
        if log and log.ready >= BURST_BYTES:
            self._log_read_s = now_s
        for tail in () if final else tails.values():
            if tail.ready and tail.path:
                check_readable(tail.path)
        has_ids = any(tails[stream].ready for stream in (streams.TASK_LOG, streams.AICPU) if stream in tails)
        has_host = bool(self._host.tails) or os.path.isdir(self._files.host)
        may_read = not has_ids or self._know_ids(now_s, ended or not has_host)
        fed = may_read and self._feed(tails, now_s, ended, final)
        unread = {stream for stream, tail in tails.items() if tail.ready or tail.waiting}
        if not final and self._is_away(now_s):
            return ReadResult()
        if ended and not unread:
            self._notice_cut_files(tails)
        grew_s = max(self._device.grew_s, self._host.grew_s, self._opened_s)
        still = now_s - grew_s >= QUIET_S or not has_host

        def identify(places: Places) -> RankResolver | None:
            return self._ranks.identify(places, now_s, hurried=ended or (still and matcher.holds_tasks))

        reading = matcher.advance(now_s, ended=ended, still=still, unread=unread, identify=identify)
        result = ReadResult(activities=reading.activities, stats=reading.stats)
        result.position_ns, result.finished = matcher.position_ns, matcher.state.finished
        self._add_notes(result)
        ready = {stream for stream in unread if tails[stream].ready}
        # What is left unread on purpose is no reason to come back at once.
        if self._log_flows(now_s, ended) and not matcher.holds_tasks:
            ready &= set(streams.DEVICE_STREAMS)
        if fed or result.activities or (may_read and matcher.slowest_stream(ready)):
            result.behind_bytes = sum(tails[stream].behind_bytes for stream in ready)
        return result

    def _is_away(self, now_s: float) -> bool:
        """Its mount may have gone during this very poll, which must not pass for the end of its files."""
        if os.path.isdir(self._files.folder):
            self._seen_s = now_s
            return False
        return now_s - self._seen_s < AWAY_S

    def _look(self, folder: SliceFolder, now_s: float, final: bool, ended: bool) -> dict[str, SliceTail]:
        try:
            folder.refresh(now_s, final=final)
        except OSError as error:
            if not final:
                raise
            self._reject_once(str(folder.path), "unreadable", unreadable(error))
        for stream, tail in folder.tails.items():
            self._move_on(stream, tail, now_s, ended)
        return dict(folder.tails)

    def _move_on(self, stream: str, tail: SliceTail, now_s: float, ended: bool) -> None:
        if lost := tail.look(now_s, ended=ended):
            self._matcher.gap(stream)
            self._matcher.stats.files[stream] = display_path(tail.path or "")
            message = (
                "slices before this one are missing or cut; msprof ages them away at its --storage-limit"
            )
            self._matcher.stats.reject(stream, "missing_slice", message, lost)

    def _know_ids(self, now_s: float, at_once: bool) -> bool:
        """Whether it is known how the log packs ids. The host says so first, but a copy has any order."""
        if self.state.expanded is None:
            expanded = self._files.expands_streams()
            self._log_found_s = now_s if self._log_found_s is None else self._log_found_s
            # Without the host's tasks the log's would be held anyway, so a longer wait costs nothing.
            has_tasks = any(stream in self._host.tails for stream in streams.both(streams.HOST_TASKS))
            still_s = now_s - max(self._host.changed_s, self._device.changed_s)
            overdue = still_s >= (SETTLE_S if has_tasks else QUIET_S) or now_s - self._log_found_s >= QUIET_S
            if expanded is not None or at_once or overdue:
                self.state.expanded = self._control.expanded = bool(expanded)
        return self.state.expanded is not None

    def _feed(self, tails: dict[str, SliceTail], now_s: float, ended: bool, final: bool) -> bool:
        matcher, log, fed = self._matcher, tails.get(streams.TASK_LOG), False
        log_flows = self._log_flows(now_s, ended)
        slowest = matcher.slowest_stream([stream for stream, tail in tails.items() if tail.ready])
        for stream in (stream for stream in streams.STREAMS if stream in tails):
            tail = tails[stream]
            for piece in range(MAX_PIECES):
                reads_ahead = not (log_flows or (log and log.ready))
                is_forced = stream == slowest and not piece
                if not tail.ready or not (is_forced or matcher.wants(stream, reads_ahead=reads_ahead)):
                    break
                path = display_path(tail.path or "")
                count = min(tail.ready, LOG_PIECE_BYTES if tail is log else PIECE_BYTES)
                if not (reads_ahead or is_forced):
                    count = matcher.needed_bytes(stream, count, tail.peek)
                try:
                    matcher.feed(stream, tail.read(count), file=path)
                except FileNotFoundError:
                    pass  # aged away just now, which the next look counts
                except OSError as error:
                    if not final and read_error(path):  # the next poll waits for it
                        tail.keep_waiting()
                        break
                    self._reject_once(path, "unreadable", unreadable(error))
                fed = True
                if not tail.ready:
                    self._move_on(stream, tail, now_s, ended)
        return fed

    def _log_flows(self, now_s: float, ended: bool) -> bool:
        """More tasks will soon come, and the host's records of them can wait on disk until then."""
        return not ended and now_s - self._log_read_s < HOST_PAUSE_S

    def _reject_once(self, path: str, reason: str, message: str) -> None:
        self._matcher.stats.reject_once(display_path(path), reason, message)

    def _notice_cut_files(self, tails: dict[str, SliceTail]) -> None:
        for stream, tail in tails.items():
            missing = tail.missing_bytes()
            if missing and not self._matcher.ends_inside_record(stream):
                self._reject_once(
                    tail.path or "", "cut_file", f"{missing} bytes shorter than its .done states"
                )

    def _add_notes(self, result: ReadResult) -> None:
        origin, totals = display_path(self._files.folder), self.state.totals
        had_collectives = totals.collectives > 0
        for activity in result.activities:
            totals.tasks += len(activity.tasks)
            totals.collectives += len(activity.collectives)
        if any(activity.info.rank is None and len(activity.tasks) for activity in result.activities):
            self._explain_rank(origin)
        if totals.collectives and not had_collectives and not self._control.detailed:
            message = "its collectives name no peers or links: profile at level 1 to see who waits for whom"
            result.stats.notices.append(Notice(origin, "profiler_level", message, "advice"))
        if result.finished:
            detail = f"{totals.tasks:,} tasks, {totals.collectives:,} collectives"
            result.stats.inputs.append(InputNote(origin, "capture", detail=detail))

    def _explain_rank(self, origin: str) -> None:
        message = (
            "the rank is unknown, so this capture is compared with no other: "
            f"give it with --rank-map, as in --rank-map {self._control.device}=RANK"
        )
        self._matcher.stats.explain(origin, "unknown_rank", message)

    def save(self) -> CaptureFeedState:
        return msgspec.structs.replace(self.state, matcher=self._matcher.save())
