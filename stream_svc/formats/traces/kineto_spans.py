"""The JSON of a Kineto trace, as its header and the spans that matter."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from stream_svc.formats.text import TOO_DEEP, load_json, to_utf8
from stream_svc.formats.values import exact_decimal, fields, nanoseconds, quoted
from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import ReadStats

# Python's own parser takes what the fast one refuses, and needs about ten times the text's size.
MAX_IRREGULAR_BYTES = 256 << 20

DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver", "runtime")
_HOST_NAME = re.compile(r"ProfilerStep#|[a-z]ccl:|gloo:")
_MAX_MICROSECONDS = (1 << 61) // 1000
# Found in the text of the arguments, since decoding them all would double the cost of a trace.
_CORRELATION = re.compile(rb'"correlation"\s*:\s*"?(\d{1,20})', re.IGNORECASE)
_OPERATOR_ID = re.compile(rb'"external id"\s*:\s*"?(\d{1,20})', re.IGNORECASE)
_NULL = msgspec.Raw(b"null")


class _Event(msgspec.Struct, gc=False):
    """Numbers stay text until they are needed: a float cannot hold Unix microseconds to the nanosecond."""

    ph: str
    name: str = ""
    cat: str = ""
    tid: int | str = 0
    ts: msgspec.Raw = _NULL
    dur: msgspec.Raw = _NULL
    args: msgspec.Raw = _NULL


@dataclass(slots=True)
class Span:
    name: str
    category: str
    thread: int | str
    start_ns: int
    end_ns: int
    raw_args: msgspec.Raw

    @property
    def args(self) -> dict[str, Any]:
        """Under lower-case keys."""
        return fields(_decoded(self.raw_args))


@dataclass
class Trace:
    distributed: dict[str, Any]
    host_name: Any
    device: list[Span]
    host: list[Span]  # steps and collectives
    launches: list[Span]
    operators: dict[bytes, msgspec.Raw] = field(default_factory=dict)  # their arguments, by id

    @functools.cached_property
    def _launches_by_id(self) -> dict[bytes, Span]:
        return {found[1]: span for span in self.launches if (found := _CORRELATION.search(span.raw_args))}

    def launch_of(self, kernel: Span) -> Span | None:
        found = _CORRELATION.search(kernel.raw_args)
        return self._launches_by_id.get(found[1]) if found else None

    def input_shapes(self, kernel: Span) -> Any:
        """Of the operator that launched it, if `record_shapes` was on."""
        found = _OPERATOR_ID.search(kernel.raw_args)
        arguments = self.operators.get(found[1]) if found else None
        return None if arguments is None else fields(_decoded(arguments)).get("input dims")


def load_trace(data: bytes, path: str, stats: ReadStats) -> Trace:
    try:
        header, events = _split(to_utf8(data))
        return _collect(header, events, path, stats)
    except RecursionError:
        raise InputError(TOO_DEEP) from None


def _split(utf8: bytes) -> tuple[dict[str, msgspec.Raw], list[msgspec.Raw]]:
    try:
        members = msgspec.json.decode(utf8, type=dict[str, msgspec.Raw])
    except msgspec.DecodeError as error:
        if not utf8[-4096:].rstrip().endswith(b"}") or "truncated" in str(error):
            raise InputError("the trace is cut short") from None
        if len(utf8) > MAX_IRREGULAR_BYTES:
            raise InputError(f"not valid JSON: {error}") from None
        regular = msgspec.json.encode(fields(load_json(utf8)))
        members = msgspec.json.decode(regular, type=dict[str, msgspec.Raw])
    header = fields(members)
    try:
        return header, msgspec.json.decode(header.get("traceevents", _NULL), type=list[msgspec.Raw])
    except msgspec.DecodeError:
        raise InputError("not a trace: it has no list of `traceEvents`") from None


def _collect(header: dict[str, msgspec.Raw], events: list[msgspec.Raw], path: str, stats: ReadStats) -> Trace:
    base_ns = nanoseconds("baseTimeNanoseconds", _decoded(header.get("basetimenanoseconds", _NULL)) or 0)
    if not 0 <= base_ns < 1 << 61:
        raise InputError("`baseTimeNanoseconds` is no time")
    distributed = fields(_decoded(header.get("distributedinfo", _NULL)))
    trace = Trace(distributed, _decoded(header.get("host_name", _NULL)), [], [], [])
    decode = msgspec.json.Decoder(_Event).decode
    for index, raw in enumerate(events):
        try:
            try:
                event = decode(raw)
            except ValueError:
                event = _respelled(raw)
            category = event.cat.strip().lower()
            if category == "cpu_op" and (found := _OPERATOR_ID.search(event.args)):
                trace.operators[found[1]] = event.args
            spans = _list_for(trace, event, category)
            if spans is not None:
                start_ns = base_ns + _from_microseconds("ts", event.ts)
                end_ns = start_ns + _from_microseconds("dur", event.dur)
                spans.append(Span(event.name, category, event.tid, start_ns, end_ns, event.args))
        except InputError as error:
            stats.reject(path, error.reason or "bad_line", f"event {index}: {error}")
    for spans in (trace.device, trace.host):
        spans.sort(key=lambda span: span.start_ns)
    return trace


def _list_for(trace: Trace, event: _Event, category: str) -> list[Span] | None:
    if event.ph.strip() not in ("X", "x"):
        return None
    if category in DEVICE_CATEGORIES:
        return trace.device
    if category in _LAUNCH_CATEGORIES:
        return trace.launches if "Launch" in event.name else None
    return trace.host if category != "gpu_user_annotation" and _HOST_NAME.match(event.name) else None


def _respelled(raw: msgspec.Raw) -> _Event:
    try:
        members = fields(msgspec.json.decode(raw, type=dict[str, msgspec.Raw]))
    except msgspec.DecodeError:
        raise InputError("not an object") from None
    ph, name, cat, tid = (
        str(_decoded(members.get(key, _NULL)) or "") for key in ("ph", "name", "cat", "tid")
    )
    ts, dur, args = (members.get(key, _NULL) for key in ("ts", "dur", "args"))
    return _Event(ph, name, cat, tid, ts, dur, args)


def _from_microseconds(name: str, raw: msgspec.Raw) -> int:
    written = bytes(raw).strip(b'" ').decode(errors="replace").replace("\\t", "")
    value = exact_decimal(written)
    if value is None or not 0 <= value < _MAX_MICROSECONDS:
        raise InputError(f"`{name}` is {quoted(written)}, not a number of microseconds", "bad_time")
    if name == "ts" and int(value.as_tuple().exponent) > 0:
        raise InputError(f"`ts` is {quoted(written)}, which has lost precision", "lost_precision")
    return round(value * 1000)


def _decoded(raw: msgspec.Raw) -> Any:
    try:
        return msgspec.json.decode(raw)
    except (ValueError, RecursionError):
        return None
