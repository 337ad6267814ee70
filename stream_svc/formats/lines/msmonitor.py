"""The jsonl files of msMonitor. Each process writes its own, and only their names hold the rank."""

import copy
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np

from stream_svc.formats.exports.metadata import parse_metadata
from stream_svc.formats.lines.attempt_rows import AttemptRows
from stream_svc.formats.lines.event_rows import integers, op_numbers
from stream_svc.formats.lines.json_lines import Fields, build, plain
from stream_svc.formats.lines.parser import LineParser, LineParserState
from stream_svc.formats.lines.reorder_buffer import ReorderBuffer
from stream_svc.formats.lines.schema import Count, RankOrUnknown, Small
from stream_svc.formats.lines.time_check import MAX_SPAN_NS, TimeCheck
from stream_svc.formats.text import numbered_lines
from stream_svc.formats.values import rank_list
from stream_svc.model.activity import COLLECTIVES, STEP_MARKS, TASKS, TaskClass
from stream_svc.model.bounded import BoundedDict
from stream_svc.model.columns import UNKNOWN, Rows
from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_RANKS, RankInfo
from stream_svc.model.ranks import mapped_rank
from stream_svc.model.read_stats import Notice, ReadStats
from stream_svc.model.state import Shape

# Records leave the device in buffers, so they come out of order by about this much within one kind.
HOLD_NS = 2 * 10**9
# The writer keeps its last records back for up to 30 s by default.
QUIET_NS = 35 * 10**9
# Step markers of a process that are remembered, so that the host's and the device's count once.
MAX_MARKERS = 256

_FILE_NAME = re.compile(r"msmonitor_(\d{1,9})_\d+_(-?\d{1,9})\b", re.IGNORECASE)
_STEP_NAME = re.compile(r"\s*step[\s_#:]*(\d{1,18})\s*", re.IGNORECASE)
_STOP_KINDS = ("parallelgroupinfo", "rankdevicemap")  # written when monitoring stops
_API_KINDS = ("api", "aclapi", "nodeapi", "runtimeapi")


class _MonitorRecord(msgspec.Struct, tag_field="kind", rename="camel", gc=False):
    start_ns: Count
    end_ns: Count
    name: str = ""
    device_id: Small = UNKNOWN
    stream_id: Count = 0


class _KernelRecord(_MonitorRecord, tag="Kernel"):
    type: str = ""


class _CommunicationRecord(_MonitorRecord, tag="Communication"):
    comm_name: str = ""
    count: Count | None = None
    data_type: str = ""
    alg_type: str = ""


class _MarkerRecord(_MonitorRecord, tag="Marker"):
    id: int = 0
    source_kind: str = ""


class _RankOfProcess(msgspec.Struct):
    rank: RankOrUnknown


class MarkerState(Shape):
    """What is known of one marker, from the host's record and the device's."""

    step: int | None = None
    on_device: tuple[int, int] | None = None
    reported: bool = False


class ProcessState(Shape):
    attempt: int = msgspec.field(name="track")  # its number in the buffer
    markers: dict[str, MarkerState] = {}
    last_instant: tuple[int, int] | None = None  # a step that is marked at its start only, and that time
    advised: bool = False
    times: TimeCheck = msgspec.field(default_factory=TimeCheck)

    def __post_init__(self) -> None:
        self.markers = BoundedDict(MAX_MARKERS, self.markers)


class MsMonitorParserState(LineParserState):
    processes: dict[str, ProcessState]


_KINDS: dict[str, type[_MonitorRecord]] = {
    "kernel": _KernelRecord,
    "communication": _CommunicationRecord,
    "marker": _MarkerRecord,
}
_STRICT = msgspec.json.Decoder(_KernelRecord | _CommunicationRecord | _MarkerRecord).decode


class MsMonitorParser(LineParser):
    name = "msMonitor"
    kinds = (*_KINDS, *_STOP_KINDS)
    start_pattern = re.compile(rb'tartNs": ?(\d{1,19})')

    def __init__(self, origin: str, rank_map: Mapping[str, int], node: str | None) -> None:
        super().__init__(ReorderBuffer(origin, hold_ns=HOLD_NS, quiet_ns=QUIET_NS))
        self._rank_map, self._node = rank_map, node
        self._processes: dict[str, ProcessState] = {}

    @staticmethod
    def recognises(fields: Fields) -> bool:
        kind = plain(str(fields.get("kind")))
        return kind in _STOP_KINDS or (
            kind in (*_KINDS, *_API_KINDS) and "startns" in fields and "rank" not in fields
        )

    def feed(
        self, source: str, text: bytes, stats: ReadStats, *, first_line: int = 1, written_ns: int = 0
    ) -> None:
        process = self._process(source)
        attempt = self.buffer.attempts[process.attempt]
        attempt.heard_ns = max(attempt.heard_ns, written_ns)
        records = self._decode(numbered_lines(text, first_line), _STRICT, source, stats)
        self._locate(attempt, records, source, stats)
        kernels = [record for record in records if type(record) is _KernelRecord]
        calls = [record for record in records if type(record) is _CommunicationRecord]
        tables = [self._task_rows(kernels), self._collective_rows(calls)]
        masks = process.times.plausible(tables, source, stats)
        for table, rows, keep in zip(("tasks", "collectives"), tables, masks, strict=True):
            self._hold(attempt, table, rows.compress(keep))
            stats.records["event"] += int(keep.sum())
        for marker in (record for record in records if type(record) is _MarkerRecord):
            if 0 <= marker.end_ns - marker.start_ns <= MAX_SPAN_NS:
                self._mark(process, attempt, marker)
                stats.records["event"] += 1
            else:
                stats.reject(
                    source, "bad_time", f"the marker whose start is {marker.start_ns} has a wrong end"
                )
        if process.markers and not (process.advised or {"tasks", "collectives"} & attempt.lanes.keys()):
            process.advised = True
            message = (
                "holds only markers so far; --mspti-activity-kind Marker,Kernel,Communication shows more"
            )
            stats.notices.append(Notice(source, "markers_only", message, "advice"))

    def _process(self, source: str) -> ProcessState:
        key, rank = _writer(source)
        if key not in self._processes or self._processes[key].attempt not in self.buffer.attempts:
            known = self.buffer.numbers_of(rank) if rank is not None else []
            slot = -1 - len(self._processes) if rank is None else rank
            info = RankInfo(rank=rank, node=self._node, clock="device")
            self._processes[key] = ProcessState(known[0] if known else self.buffer.begin(slot, info))
        return self._processes[key]

    def _from_fields(self, kind: str, fields: Fields, source: str, stats: ReadStats) -> _MonitorRecord | None:
        if kind in _KINDS:
            return build(_KINDS[kind], fields)
        if kind == "parallelgroupinfo":
            self._define_groups(fields.get("value"))
        else:
            attempt = self.buffer.attempts[self._process(source).attempt]
            rank, devices = build(_RankOfProcess, fields).rank, rank_list(fields.get("device"))
            device = devices[0] if len(devices) == 1 else None
            attempt.describe(RankInfo(rank=rank if rank >= 0 else None, device=device))
            attempt.ended = True
        stats.records["event"] += 1
        return None

    def _define_groups(self, value: Any) -> None:
        if not value:
            return
        # The same table as in a profile's metadata, here as JSON inside a string.
        table = value.encode(errors="replace") if isinstance(value, str) else msgspec.json.encode(value)
        try:
            groups = parse_metadata(b'{"parallel_group_info":' + table + b"}").groups
        except InputError as error:
            raise InputError(f"parallel_group_info: {error}") from None
        for group in groups:
            self.buffer.define(None, group)

    def _locate(
        self, attempt: AttemptRows, records: list[_MonitorRecord], source: str, stats: ReadStats
    ) -> None:
        if attempt.info.device is not None:
            return
        device = next((record.device_id for record in records if record.device_id >= 0), None)
        if device is None:
            return
        attempt.describe(RankInfo(device=device))
        if attempt.info.rank is None:
            rank = mapped_rank(self._rank_map, PurePath(source), device, self._node)
            attempt.describe(RankInfo(rank=rank))
            if rank is None:
                message = "its name holds no rank; set RANK in the job, or give --rank-map"
                stats.notices.append(Notice(source, "rank_unknown", message))

    def _task_rows(self, kernels: list[_KernelRecord]) -> Rows:
        types = [kernel.type for kernel in kernels]
        classes = {each: int(_task_class(each)) for each in set(types)}
        return TASKS.rows(
            len(kernels),
            start_ns=integers([kernel.start_ns for kernel in kernels]),
            end_ns=integers([kernel.end_ns for kernel in kernels]),
            name=integers(map(self.buffer.string_number, [kernel.name for kernel in kernels])),
            task_type=integers(map(self.buffer.string_number, types)),
            stream=integers([kernel.stream_id for kernel in kernels]),
            task_class=integers(map(classes.__getitem__, types)),
        )

    def _collective_rows(self, calls: list[_CommunicationRecord]) -> Rows:
        number = self.buffer.string_number
        return COLLECTIVES.rows(
            len(calls),
            start_ns=integers([call.start_ns for call in calls]),
            end_ns=integers([call.end_ns for call in calls]),
            group=np.fromiter((self.buffer.group_key(call.comm_name) for call in calls), np.uint64),
            count=integers([UNKNOWN if call.count is None else call.count for call in calls]),
            algorithm=integers([number(call.alg_type) for call in calls]),
            data_type=integers([number(call.data_type.upper()) for call in calls]),
            op_type=integers([number(call.name) for call in calls]),
            op=op_numbers([call.name for call in calls]),
        )

    def _hold(self, attempt: AttemptRows, table: str, rows: Rows) -> None:
        self.buffer.hold(table, rows, [0] * len(rows), lambda _: attempt, table)

    def _mark(self, process: ProcessState, attempt: AttemptRows, marker: _MarkerRecord) -> None:
        named = _STEP_NAME.fullmatch(marker.name)
        on_device = plain(marker.source_kind) == "device"
        if not named and (marker.name or not on_device):  # the device's record may lack the name
            return
        known = process.markers.setdefault(str(marker.id), MarkerState())
        if named and known.step not in (None, int(named[1])):
            known = process.markers[str(marker.id)] = MarkerState()
        known.step = int(named[1]) if named else known.step
        known.on_device = (marker.start_ns, marker.end_ns) if on_device else known.on_device
        if known.step is None:
            return
        step, (start, end) = known.step, known.on_device or (marker.start_ns, marker.end_ns)
        if start == end:
            if not known.reported:
                self._mark_instant(process, attempt, step, start)
        elif not known.reported or (on_device and _withdraw(attempt, step)):
            self._hold(attempt, "step_marks", STEP_MARKS.rows(1, step=step, start_ns=start, end_ns=end))
        known.reported = True

    def _mark_instant(self, process: ProcessState, attempt: AttemptRows, step: int, time_ns: int) -> None:
        before, process.last_instant = process.last_instant, (step, time_ns)
        if before and before[0] + 1 == step and before[1] < time_ns:
            self._hold(
                attempt, "step_marks", STEP_MARKS.rows(1, step=before[0], start_ns=before[1], end_ns=time_ns)
            )

    def _attempts_of(self, source: str) -> Iterable[int]:
        return ()  # there are no attempts to keep apart

    def rename(self, source: str, name: str) -> None:
        if source in self._processes:  # a file whose name is not msMonitor's
            self._processes[name] = self._processes.pop(source)

    def forget(self, source: str) -> None:
        """A process outlives its files."""

    def save(self) -> MsMonitorParserState:
        return MsMonitorParserState(
            self.buffer.save(), dict(self.skipped_kinds), copy.deepcopy(self._processes)
        )

    def load(self, state: MsMonitorParserState) -> None:
        self._load_shared(state)
        self._processes = state.processes


def _writer(source: str) -> tuple[str, int | None]:
    """What names the process that wrote the file, and its rank."""
    named = _FILE_NAME.search(PurePath(source).name)
    if not named:
        return source, None
    rank = int(named[2])
    return f"{named[1]}_{rank}", rank if 0 <= rank < MAX_RANKS else None


def _task_class(kernel_type: str) -> TaskClass:
    kind = kernel_type.upper()
    if "HCCL" in kind or "COMMUNICATION" in kind:
        return TaskClass.COMMUNICATION
    return TaskClass.COMPUTE


def _withdraw(attempt: AttemptRows, step: int) -> bool:
    """Take back the host's mark of a step, if it is still held."""
    marks = STEP_MARKS.join(attempt.held.step_marks)
    same = marks["step"] == step
    if same.any():
        attempt.held.step_marks = [marks[~same]]
    return bool(same.any())
