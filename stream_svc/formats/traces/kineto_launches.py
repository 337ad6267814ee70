"""Joins the kernels of a Kineto trace with what the host was doing when it launched them."""

import bisect
import re
from collections import defaultdict

from stream_svc.formats.traces.kineto_spans import Span, Trace
from stream_svc.formats.traces.pytorch import text
from stream_svc.model.activity import STEP_MARKS
from stream_svc.model.columns import Rows
from stream_svc.model.communication_kernels import role_of

_STEP = re.compile(r"ProfilerStep#(\d{1,18})")


class EnclosingSpans:
    """Spans in order of their start, of which none lies within another."""

    def __init__(self, spans: list[Span]) -> None:
        self._spans, self._starts = spans, [span.start_ns for span in spans]

    def at(self, time_ns: int) -> Span | None:
        index = bisect.bisect_right(self._starts, time_ns) - 1
        return self._spans[index] if index >= 0 and time_ns <= self._spans[index].end_ns else None


def requested_ops(trace: Trace, kernels: list[Span]) -> list[str | None]:
    """For each kernel the host's span, such as `nccl:all_reduce`, within which it was launched.

    One that was launched before profiling began, or by a graph, has none. It is taken to do what all the
    others of its name do, if they agree.
    """
    spans: dict[int | str, list[Span]] = defaultdict(list)
    for span in trace.host:
        if span.name.startswith("nccl:"):
            spans[span.thread].append(span)
    by_thread = {thread: EnclosingSpans(listed) for thread, listed in spans.items()}
    found: list[str | None] = []
    by_name: dict[str, set[str]] = defaultdict(set)
    for kernel in kernels:
        launch = trace.launch_of(kernel)
        request = by_thread[launch.thread].at(launch.start_ns) if launch and launch.thread in spans else None
        found.append(text(request.name) if request else None)
        if request:
            by_name[kernel.name].add(text(request.name))
    usual = {name: min(requests) for name, requests in by_name.items() if len(requests) == 1}
    return [request or usual.get(kernel.name) for kernel, request in zip(kernels, found, strict=True)]


def step_marks(trace: Trace) -> Rows:
    """The host runs ahead of the device, so a step lasts until the last kernel that it launched has ended.

    Communication does not count: it may be a prefetch that waits far into the next step.
    """
    steps = {int(named[1]): span for span in trace.host if (named := _STEP.fullmatch(span.name))}
    enclosing = EnclosingSpans(sorted(steps.values(), key=lambda span: span.start_ns))
    kernels = [span for span in trace.device if span.category == "kernel" and not role_of(span.name)]
    launched: dict[str, list[Span]] = defaultdict(list)
    for kernel in kernels:
        launch = trace.launch_of(kernel)
        if step := launch and enclosing.at(launch.start_ns):
            launched[step.name].append(kernel)
    marks: list[Rows] = []
    busy_until_ns = 0
    for number, step in steps.items():
        own = launched[step.name]
        if own and not marks:  # the device may still be at work that was launched before profiling began
            earlier = (span.end_ns for span in kernels if span.start_ns < own[0].start_ns)
            busy_until_ns = min(own[0].start_ns, max(earlier, default=0))
        start_ns = max(step.start_ns, busy_until_ns)
        busy_until_ns = max(start_ns, step.end_ns, *(kernel.end_ns for kernel in own))
        marks.append(STEP_MARKS.rows(1, step=number, start_ns=start_ns, end_ns=busy_until_ns))
    return STEP_MARKS.join(marks)
