"""The jsonl files of msMonitor. Each process writes its own, and only their names hold the rank."""

import copy
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np

from stream_svc.formats.exports.metadata import parse_metadata
from stream_svc.formats.lines.event_rows import integers, op_numbers
from stream_svc.formats.lines.json_lines import BadLine, Fields, as_text, build, decode_lines, plain
from stream_svc.formats.lines.parser import LineParser
from stream_svc.formats.lines.rank_rows import Track
from stream_svc.formats.lines.reorder_buffer import ReorderBuffer
from stream_svc.formats.lines.schema import Count, RankOrUnknown, Small
from stream_svc.formats.lines.spellings import rank_list
from stream_svc.formats.lines.time_check import MAX_SPAN_NS, TimeCheck
from stream_svc.model.activity import COLLECTIVES, STEP_MARKS, TASKS, TaskClass
from stream_svc.model.columns import UNKNOWN, Rows
from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_RANKS, RankInfo
from stream_svc.model.read_stats import Notice, ReadStats
from stream_svc.model.state import State

# Records leave the device in buffers, so they come out of order by about this much within one kind.
HOLD_NS = 2 * 10**9
# The writer keeps its last records back for up to 30 s by default.
QUIET_NS = 35 * 10**9
# Step markers of a process that are remembered, so that the host's and the device's count once.
MAX_MARKERS = 256

_FILE_NAME = re.compile(r"msmonitor_(\d{1,9})_\d+_(-?\d{1,9})\b", re.IGNORECASE)
_STEP_NAME = re.compile(r"\s*step[\s_#:]*(\d{1,18})\s*", re.IGNORECASE)
_COMMUNICATION_KERNEL = re.compile(
    r"hcom|hccl|lccl|aiv_(all|reduce_scatter|broadcast)|.*AicpuKernel", re.IGNORECASE
)
_API_KINDS = ("api", "aclapi", "nodeapi", "runtimeapi")


class _Record(msgspec.Struct, tag_field="kind", rename="camel", gc=False):
    start_ns: Count
    end_ns: Count
    name: str = ""
    device_id: Small = UNKNOWN
    stream_id: Count = 0


class _Kernel(_Record, tag="Kernel"):
    type: str = ""


class _Communication(_Record, tag="Communication"):
    comm_name: str = ""
    count: Count | None = None
    data_type: str = ""
    alg_type: str = ""


class _Marker(_Record, tag="Marker"):
    id: int = 0
    source_kind: str = ""


class _RankOfProcess(msgspec.Struct):
    rank: RankOrUnknown


class _Range(msgspec.Struct):
    """What is known of one marker, from the host's record and the device's."""

    step: int | None = None
    on_device: tuple[int, int] | None = None
    reported: bool = False


class _Process(msgspec.Struct):
    track: int
    markers: dict[str, _Range] = {}
    last_instant: tuple[int, int] | None = None  # a step that is marked at its start only, and that time
    advised: bool = False
    times: TimeCheck = msgspec.field(default_factory=TimeCheck)


_KINDS: dict[str, type[_Record]] = {"kernel": _Kernel, "communication": _Communication, "marker": _Marker}
_STRICT = msgspec.json.Decoder(_Kernel | _Communication | _Marker).decode


class MsMonitorParser(LineParser):
    name = "msMonitor"
    start_pattern = re.compile(rb'tartNs": ?(\d{1,19})')

    def __init__(self, origin: str, rank_map: Mapping[str, int], node: str | None) -> None:
        super().__init__(ReorderBuffer(origin, hold_ns=HOLD_NS, quiet_ns=QUIET_NS))
        self._rank_map, self._node = rank_map, node
        self._processes: dict[str, _Process] = {}

    @staticmethod
    def recognises(fields: Fields) -> bool:
        kind = plain(str(fields.get("kind")))
        return kind in ("parallelgroupinfo", "rankdevicemap") or (
            kind in (*_KINDS, *_API_KINDS) and "startns" in fields and "rank" not in fields
        )

    def feed(
        self, source: str, text: bytes, stats: ReadStats, *, first_line: int = 1, written_ns: int = 0
    ) -> None:
        process = self._process(source)
        track = self.ledger.tracks[process.track]
        track.heard_ns = max(track.heard_ns, written_ns)

        def lenient(fields: Fields) -> _Record | None:
            return self._lenient(track, fields, stats)

        records = decode_lines(text, _STRICT, lenient, path=source, first_line=first_line, stats=stats)
        self._locate(track, records, source, stats)
        kernels = [record for record in records if type(record) is _Kernel]
        calls = [record for record in records if type(record) is _Communication]
        tables = [self._task_rows(kernels), self._collective_rows(calls)]
        masks = process.times.plausible(tables, source, stats)
        for table, rows, keep in zip(("tasks", "collectives"), tables, masks, strict=True):
            self._hold(track, table, rows.compress(keep))
            stats.records["event"] += int(keep.sum())
        for marker in (record for record in records if type(record) is _Marker):
            if 0 <= marker.end_ns - marker.start_ns <= MAX_SPAN_NS:
                self._mark(process, track, marker)
                stats.records["event"] += 1
            else:
                stats.reject(
                    source, "bad_time", f"the marker whose start is {marker.start_ns} has a wrong end"
                )
        if process.markers and not (process.advised or {"tasks", "collectives"} & track.lanes.keys()):
            process.advised = True
            message = (
                "holds only markers so far; --mspti-activity-kind Marker,Kernel,Communication shows more"
            )
            stats.notices.append(Notice(source, "markers_only", message, "advice"))

    def _process(self, source: str) -> _Process:
        key, rank = _writer(source)
        if key not in self._processes or self._processes[key].track not in self.ledger.tracks:
            known = self.ledger.attempts_of(rank) if rank is not None else []
            slot = -1 - len(self._processes) if rank is None else rank
            info = RankInfo(rank=rank, node=self._node, clock="device")
            self._processes[key] = _Process(known[0] if known else self.ledger.begin(slot, info))
        return self._processes[key]

    def _lenient(self, track: Track, fields: Fields, stats: ReadStats) -> _Record | None:
        spelled = as_text("kind", fields.get("kind", ""))
        kind = plain(spelled)
        if kind in _KINDS:
            return build(_KINDS[kind], fields)
        if kind == "parallelgroupinfo":
            self._define_groups(fields.get("value"))
        elif kind == "rankdevicemap":  # written at the stop
            rank, devices = build(_RankOfProcess, fields).rank, rank_list(fields.get("device", []))
            device = devices[0] if len(devices) == 1 and 0 <= devices[0] < MAX_RANKS else None
            track.describe(RankInfo(rank=rank if rank >= 0 else None, device=device))
            track.ended = True
        elif kind:
            self._skip(spelled, stats)
            return None
        else:
            raise BadLine("it has no `kind`")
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
            raise BadLine(f"parallel_group_info: {error}") from None
        for group in groups:
            self.ledger.define(None, group)

    def _locate(self, track: Track, records: list[_Record], source: str, stats: ReadStats) -> None:
        if track.info.device is not None:
            return
        device = next((record.device_id for record in records if record.device_id >= 0), None)
        if device is None:
            return
        track.describe(RankInfo(device=device))
        if track.info.rank is None:
            keys = (f"{self._node}:{device}", *reversed(PurePath(source).parent.parts), str(device))
            rank = next((self._rank_map[key] for key in keys if key in self._rank_map), None)
            track.describe(RankInfo(rank=rank))
            if rank is None:
                message = "its name holds no rank; set RANK in the job, or give --rank-map"
                stats.notices.append(Notice(source, "rank_unknown", message))

    def _task_rows(self, kernels: list[_Kernel]) -> Rows:
        labels = [(kernel.name, kernel.type) for kernel in kernels]
        classes = {label: int(_task_class(*label)) for label in set(labels)}
        return TASKS.rows(
            len(kernels),
            start_ns=integers([kernel.start_ns for kernel in kernels]),
            end_ns=integers([kernel.end_ns for kernel in kernels]),
            name=integers(map(self.ledger.string_number, [kernel.name for kernel in kernels])),
            task_type=integers(map(self.ledger.string_number, [kernel.type for kernel in kernels])),
            stream=integers([kernel.stream_id for kernel in kernels]),
            task_class=integers(map(classes.__getitem__, labels)),
        )

    def _collective_rows(self, calls: list[_Communication]) -> Rows:
        number = self.ledger.string_number
        return COLLECTIVES.rows(
            len(calls),
            start_ns=integers([call.start_ns for call in calls]),
            end_ns=integers([call.end_ns for call in calls]),
            group=np.fromiter((self.ledger.group_key(call.comm_name) for call in calls), np.uint64),
            count=integers([UNKNOWN if call.count is None else call.count for call in calls]),
            algorithm=integers([number(call.alg_type) for call in calls]),
            data_type=integers([number(call.data_type.upper()) for call in calls]),
            op_type=integers([number(call.name) for call in calls]),
            op=op_numbers([call.name for call in calls]),
        )

    def _hold(self, track: Track, table: str, rows: Rows) -> None:
        self.ledger.hold(table, rows, np.zeros(len(rows), np.int64), lambda _: track, table)

    def _mark(self, process: _Process, track: Track, marker: _Marker) -> None:
        named = _STEP_NAME.fullmatch(marker.name)
        on_device = plain(marker.source_kind) == "device"
        if not named and (marker.name or not on_device):  # the device's record may lack the name
            return
        known = process.markers.setdefault(str(marker.id), _Range())
        if named and known.step not in (None, int(named[1])):
            known = process.markers[str(marker.id)] = _Range()
        if len(process.markers) > MAX_MARKERS:
            del process.markers[next(iter(process.markers))]
        known.step = int(named[1]) if named else known.step
        known.on_device = (marker.start_ns, marker.end_ns) if on_device else known.on_device
        if known.step is None:
            return
        step, (start, end) = known.step, known.on_device or (marker.start_ns, marker.end_ns)
        if start == end:
            if not known.reported:
                self._mark_instant(process, track, step, start)
        elif not known.reported or (on_device and _withdraw(track, step)):
            self._hold(track, "step_marks", STEP_MARKS.rows(1, step=step, start_ns=start, end_ns=end))
        known.reported = True

    def _mark_instant(self, process: _Process, track: Track, step: int, time_ns: int) -> None:
        before, process.last_instant = process.last_instant, (step, time_ns)
        if before and before[0] + 1 == step and before[1] < time_ns:
            self._hold(
                track, "step_marks", STEP_MARKS.rows(1, step=before[0], start_ns=before[1], end_ns=time_ns)
            )

    def _tracks_of(self, source: str) -> Iterable[int]:
        return ()  # there are no attempts to keep apart

    def rename(self, source: str, name: str) -> None:
        if source in self._processes:  # a file whose name is not msMonitor's
            self._processes[name] = self._processes.pop(source)

    def forget(self, source: str) -> None:
        """A process outlives its files."""

    def save(self) -> State:
        return super().save() | {"processes": copy.deepcopy(self._processes)}

    def load(self, state: State) -> None:
        super().load(state)
        self._processes = msgspec.convert(state["processes"], dict[str, _Process])


def _writer(source: str) -> tuple[str, int | None]:
    """What names the process that wrote the file, and its rank."""
    named = _FILE_NAME.search(PurePath(source).name)
    if not named:
        return source, None
    rank = int(named[2])
    return f"{named[1]}_{rank}", rank if 0 <= rank < MAX_RANKS else None


def _task_class(name: str, kernel_type: str) -> TaskClass:
    kind = kernel_type.upper()
    if "HCCL" in kind or "COMMUNICATION" in kind or _COMMUNICATION_KERNEL.match(name):
        return TaskClass.COMMUNICATION
    return TaskClass.COMPUTE


def _withdraw(track: Track, step: int) -> bool:
    """Take back the host's mark of a step, if it is still held."""
    marks = STEP_MARKS.join(track.held.get("step_marks", []))
    same = marks["step"] == step
    if same.any():
        track.held["step_marks"] = [marks[~same]]
    return bool(same.any())
