"""Traces of PyTorch's profiler: kernels, NCCL and gloo collectives, and steps of one rank."""

import re
from typing import Any

from stream_svc.formats.traces.document import Document, object_keys
from stream_svc.formats.traces.kineto_launches import requested_ops, step_marks
from stream_svc.formats.traces.kineto_spans import Span, Trace, load_trace
from stream_svc.formats.traces.pytorch import MAX_ELEMENTS, byte_count, elements, process_group, text
from stream_svc.formats.values import fields, label, number_or_unknown, rank_list, rank_number, whole_number
from stream_svc.model.activity import COLLECTIVES, TASKS, Activity, TaskClass
from stream_svc.model.columns import UNKNOWN, Rows, Strings
from stream_svc.model.communication_kernels import is_library_kernel
from stream_svc.model.job import MAX_RANKS, NO_GROUP, Group, RankInfo
from stream_svc.model.ops import POINT_TO_POINT, Op, parse_op
from stream_svc.model.read_stats import Notice, ReadStats
from stream_svc.model.reading import Reading

# A few steps of a large model, with stacks, take some hundred MB.
MAX_BYTES = 1 << 30

_ALGORITHM = re.compile(r"_(RING|TREE|NVLS_TREE|NVLS|COLLNET_DIRECT|COLLNET_CHAIN|PAT)(?![A-Z])")
_SIZE_KEYS = ("in msg nelems", "out msg nelems")
_OWN_KEYS = {b"schemaversion", b"deviceproperties", b"distributedinfo", b"basetimenanoseconds"}


def recognises(head: bytes) -> bool:
    found = object_keys(head)
    marks = len(found & _OWN_KEYS) + (b"external id" in head.lower() if b"traceevents" in found else 0)
    return marks + (b"traceevents" in found) >= 2


def parse(document: Document) -> Reading:
    stats, strings = ReadStats(), Strings()
    trace = load_trace(document.data, document.path, stats)
    groups = _ProcessGroups(trace.distributed)
    on_host = _gloo_calls(trace, groups, strings)
    calls = COLLECTIVES.join([*_nccl_calls(trace, groups, strings), *on_host])
    info = RankInfo(
        rank=_rank(trace, document),
        world_size=whole_number(trace.distributed.get("world_size"), MAX_RANKS + 1) or None,
        node=label(trace.host_name),
        clock="device",
    )
    activity = Activity(
        info=info,
        origin=document.origin,
        strings=strings.values,
        groups=list(groups.by_name.values()),
        tasks=_task_rows(trace, strings),
        collectives=calls[calls["start_ns"].argsort(kind="stable")],
        step_marks=step_marks(trace),
        ended=True,
    )
    stats.records["event"] += len(activity.tasks) + len(on_host) + len(activity.step_marks)
    stats.notices += _notices(document.path, trace, activity)
    return Reading(activities=[activity], stats=stats)


class _ProcessGroups:
    def __init__(self, distributed: dict[str, Any]) -> None:
        self.by_name: dict[str, Group] = {}
        config = distributed.get("pg_config")
        for entry in map(fields, config if isinstance(config, list) else ()):
            if name := text(entry.get("pg_name", entry.get("uid"))):
                self.by_name[name] = process_group(name, text(entry.get("pg_desc")), entry.get("ranks"))
        # With more groups, calls that do not name theirs could be of any, and must not be lined up.
        alone = len(self.by_name) == 1 and whole_number(distributed.get("pg_count", 1), MAX_RANKS) == 1
        self.only = next(iter(self.by_name.values())) if alone else None

    def key_for(self, args: dict[str, Any]) -> int:
        members = args.get("process group ranks")
        if name := text(args.get("process group name")):
            if name not in self.by_name or not self.by_name[name].ranks:
                self.by_name[name] = process_group(name, text(args.get("process group description")), members)
            return self.by_name[name].key
        ranks = rank_list(members)
        fitting = [group for group in self.by_name.values() if ranks and group.ranks == ranks]
        group = fitting[0] if len(fitting) == 1 else self.only
        return group.key if group else NO_GROUP


def _is_nccl(span: Span) -> bool:
    return span.category == "kernel" and is_library_kernel(span.name)


def _nccl_calls(trace: Trace, groups: _ProcessGroups, strings: Strings) -> list[Rows]:
    kernels, calls = list(filter(_is_nccl, trace.device)), []
    for span, requested in zip(kernels, requested_ops(trace, kernels), strict=True):
        args, function = span.args, text(span.name).split("(")[0]
        name = text(args.get("collective name")) or requested or function
        op, group = parse_op(name), groups.key_for(args)
        if name == function and op in (Op.OTHER, Op.BATCH_SEND_RECV):
            op, group = Op.OTHER, NO_GROUP  # `SendRecv` and `Generic` run sends and all-to-alls alike
        count = max(number_or_unknown(args.get(key), MAX_ELEMENTS) for key in _SIZE_KEYS)
        algorithm = _ALGORITHM.search(span.name) if parse_op(function) == op else None
        peer = {Op.SEND: args.get("dst rank"), Op.RECEIVE: args.get("src rank")}.get(op)
        columns = {
            "op": op,
            "bytes": byte_count(count, text(args.get("dtype"))),
            "peer": number_or_unknown(peer, MAX_RANKS),
            "seq": UNKNOWN if op in POINT_TO_POINT else number_or_unknown(args.get("seq"), MAX_ELEMENTS),
            "algorithm": strings.number(algorithm and algorithm[1]),
        }
        calls.append(_call(span, name, strings, group=group, count=count, **columns))
    return calls


def _gloo_calls(trace: Trace, groups: _ProcessGroups, strings: Strings) -> list[Rows]:
    calls = []
    for span in (span for span in trace.host if span.name.startswith("gloo:")):
        args, name = span.args, text(span.name)
        count, types = elements(args.get("input dims")), args.get("input type")
        whole = count
        if parse_op(name) in (Op.ALL_GATHER, Op.GATHER):  # the input is one rank's share
            whole = count * groups.only.size if groups.only and groups.only.size else UNKNOWN
        size = byte_count(whole, text(types[0])) if isinstance(types, list) and types else UNKNOWN
        calls.append(_call(span, name, strings, group=groups.key_for(args), count=count, bytes=size))
    return calls


def _call(span: Span, name: str, strings: Strings, **columns: int) -> Rows:
    columns = {"op_type": strings.number(name), "op": parse_op(name)} | columns
    return COLLECTIVES.rows(1, start_ns=span.start_ns, end_ns=span.end_ns, **columns)


def _task_rows(trace: Trace, strings: Strings) -> Rows:
    spans = trace.device

    def task_class(span: Span) -> TaskClass:
        if span.category != "kernel":
            return TaskClass.COPY
        return TaskClass.COMMUNICATION if _is_nccl(span) else TaskClass.COMPUTE

    return TASKS.rows(
        len(spans),
        start_ns=[span.start_ns for span in spans],
        end_ns=[span.end_ns for span in spans],
        name=[strings.number(text(span.name)) for span in spans],
        task_type=[strings.number(span.category) for span in spans],
        stream=[number_or_unknown(span.thread, 1 << 31) for span in spans],
        task_class=[task_class(span) for span in spans],
        elements=[_input_elements(trace.input_shapes(span)) for span in spans],
    )


def _input_elements(shapes: Any) -> int:
    """An empty shape stands for an argument that is no tensor."""
    return max(0, elements([shape for shape in shapes if shape])) if isinstance(shapes, list) else 0


def _rank(trace: Trace, document: Document) -> int | None:
    rank = rank_number(trace.distributed.get("rank"))
    device = text(trace.device[0].args.get("device")) if trace.device else None
    return document.rank(device, text(trace.host_name)) if rank is None else rank


def _notices(path: str, trace: Trace, activity: Activity) -> list[Notice]:
    calls = activity.collectives
    notices = []
    if activity.info.rank is None:
        message = "names no rank, so it is compared with nobody; put rank<N> in its name, or give --rank-map"
        notices.append(Notice(path, "rank_unknown", message))
    advice = {
        "no_device_activity": (
            not trace.device and any(span.name.startswith("nccl:") for span in trace.host),
            "has only the host's side of its collectives; add ProfilerActivity.CUDA to the activities",
        ),
        "no_steps": (
            not len(activity.step_marks),
            "marks no steps; give the profiler a schedule and call its step()",
        ),
        "no_groups": (
            bool((calls["group"] == NO_GROUP).any()),
            "does not name its collectives' groups, so they are not lined up; the probe records them",
        ),
    }
    return notices + [Notice(path, reason, words, "advice") for reason, (due, words) in advice.items() if due]
