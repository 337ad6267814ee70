"""Numbers a rank's calls and times its waits. The taps report here, on the threads that train.

- A call is numbered when it is launched, so the members of a group agree without asking each other.
- A call counts as a wait only while the rank is blocked in it. One that nobody waits for is never written.
- No tensor, work or process group is kept, and no method here raises.
"""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import time_ns
from typing import Any, NamedTuple

from stream_svc.probe.blind_spots import CAPTURED_CALLS, OTHER_WAITS, BlindSpots
from stream_svc.probe.calls import POINT_TO_POINT, Call, CallCounter, CallKind, new_call
from stream_svc.probe.capture import CaptureWatch
from stream_svc.probe.device_clock import DeviceClock
from stream_svc.probe.groups import Groups
from stream_svc.probe.last_call import BYTES, LABEL, SEQ, START, LastCall

# Calls that may wait for the probe's thread: two seconds of the busiest plausible job.
MAX_ENDED = 65_536
# Calls that are launched and not yet waited for. Beyond this, the oldest never will be.
MAX_UNWAITED = 4096
# The latest calls are remembered, to tell them from others in the recorder's ring.
MAX_LAUNCHES = 4096
# Kinds of call remembered. A job that makes groups without end loses the oldest.
MAX_KINDS = 65_536
# A wait that follows its launch this closely, with no other call between them, is one blocking call.
BLOCKING_GAP_NS = 1_000_000
# A wait for an unknown call hides something if it is this long, in so many steps in a row.
NOTABLE_WAIT_NS = 1_000_000
NOTABLE_STEPS = 8


class Signature(NamedTuple):
    """How to read a call from a function's arguments. The numbers are positions."""

    op: str
    buffer: int | None = 0
    is_share: bool = False  # `buffer` is one rank's share of the full one
    peer: int | None = None
    received: int | None = None


class Waits:
    def __init__(self, capture: CaptureWatch) -> None:
        self._capture = capture
        capture.on_begin = self._leave_usual_way
        self.usual_kinds: dict[str, dict[int, CallKind]] = {}  # by op, and the id of the process group
        self.restart(None, lambda: None)

    def restart(
        self, groups: Groups | None, on_failure: Callable[[], None], last_call: LastCall | None = None
    ) -> None:
        """Without groups, nothing is recorded."""
        self.groups = groups
        self.thread = get_ident()  # the one that trains
        self.launches: deque[Call] = deque(maxlen=MAX_LAUNCHES)
        self.unwaited: dict[int, Call] = {}
        self.blocked: set[Call] = set()
        self.ended: deque[Call] = deque(maxlen=MAX_ENDED)
        self.blind_spots = BlindSpots()
        self.clock = DeviceClock(self._capture)
        self._last_call = last_call or LastCall()
        self.words = self._last_call.words
        # For `taps.usual_call`:
        self.usual_thread = 0  # the training thread, unless its calls are being timed, batched or captured
        for kinds in self.usual_kinds.values():
            kinds.clear()
        self.usual_blocked: Call | None = None
        self._on_failure = on_failure
        self._kinds: dict[tuple[Any, ...], CallKind] = {}
        self._counters: dict[tuple[Any, ...], CallCounter] = {}
        self._batches: dict[int, list[Call]] = {}  # by thread
        self._waited_for_unknown = False
        self._steps_with_unknown = 0

    @property
    def count(self) -> int:
        return sum(counter.count for counter in list(self._counters.values()))

    def blocked_calls(self) -> list[Call]:
        return list(filter(None, {self.usual_blocked, *self.blocked.copy()}))

    def launch(
        self,
        group_name: str,
        signature: Signature,
        arguments: tuple[Any, ...],
        on_host: bool = False,
        blocks: bool = True,
    ) -> Call | None:
        """Numbers a call. If it `blocks`, the rank is in it until `launched` or `raised`."""
        if self.groups is None:
            return None
        if self._capture.active:
            self.blind_spots.add(CAPTURED_CALLS)
            return None
        op, position, is_share, peer, received = signature
        size = None
        if position is not None:
            try:
                buffer = arguments[position]
                if type(buffer) is list and len(buffer) == 1:
                    buffer = buffer[0]
                size, on_host = measure(buffer) if type(buffer) is list else (buffer.nbytes, buffer.is_cpu)
            except Exception:  # a sparse tensor, or arguments by keyword
                pass
        try:
            key = (group_name, on_host, op, None if peer is None else arguments[peer])
            kind = self._kinds.get(key) or self._new_kind(key)
        except Exception:  # its wait will count as one for an unknown call
            return None
        if is_share and size is not None:
            size *= len(kind.group.ranks)
        kind.counter.count += 1
        call = new_call(kind, kind.counter.count, size, time_ns())
        if received is not None:
            with contextlib.suppress(Exception):
                call.received_bytes = measure(arguments[received])[0]
        self.launches.append(call)
        if blocks:
            self.block(call)
        return call

    def _new_kind(self, key: tuple[Any, ...]) -> CallKind:
        name, on_host, op, place = key
        group = self.groups.find(name, on_host=on_host) if self.groups else None
        if group is None:
            raise LookupError(name)
        for table in (self._kinds, self._counters):
            if len(table) >= MAX_KINDS:
                table.pop(next(iter(table)), None)
        peer = None if place is None else group.ranks[place]
        counted = (group.name, op, peer) if op in POINT_TO_POINT else (group.name,)
        kind = self._kinds[key] = CallKind(group, op, peer, self._counters.setdefault(counted, CallCounter()))
        kind.label = self._last_call.label(kind.fields)
        return kind

    def launched(self, call: Call, key: int | None) -> None:
        """`key` is what a wait for it will give; None if the launch was the wait as well."""
        call.launched_ns = self.unblock(call)
        if self._batches and get_ident() in self._batches:
            self._batches[get_ident()].append(call)
        elif key is None:
            self.ended.append(call)
        else:
            self.unwaited[key] = call

    def alias(self, key: int, other_key: int) -> None:
        """A wait may give `other_key` too."""
        call = self.unwaited.get(key)
        if call is not None:
            self.unwaited[other_key] = call

    def forget_unwaited(self) -> None:
        """For the probe's thread."""
        for key in list(self.unwaited)[:-MAX_UNWAITED]:
            self.unwaited.pop(key, None)

    def withdraw(self, call: Call) -> None:
        """The call was never made: its arguments were refused, or it was only traced."""
        call.launched_ns = self.unblock(call)
        if call.kind.counter.count == call.seq:
            call.kind.counter.count -= 1

    def open_batch(self) -> None:
        self._batches[get_ident()] = []
        self._leave_usual_way()

    def _leave_usual_way(self) -> None:
        """Until the step ends."""
        self.usual_thread = 0

    def close_batch(self) -> Call | None:
        return self.launch_together(self._batches.pop(get_ident(), []))

    def launch_together(self, calls: list[Call]) -> Call | None:
        """Returns the first, which stands for all. The rank is blocked in it, as after `launch`."""
        if not calls:
            return None
        first = calls[0]
        first.others, first.launched_ns = calls[1:], 0
        for other in first.others:
            other.launched_ns = other.launched_ns or other.launch_ns
        self.block(first)
        return first

    def wait(self, key: int) -> Call | None:
        """The rank is blocked in the call until `waited` or `raised`."""
        call = self.unwaited.pop(key, None)
        if call is None or call.awaited or self._capture.active:
            return None
        call.awaited = True
        now_ns = time_ns()
        if now_ns - call.launched_ns > BLOCKING_GAP_NS or self.words[START] != call.start_ns:
            call.start_ns, call.overlapped = now_ns, True
        self.block(call)
        return call

    def waited(self, call: Call) -> None:
        self.unblock(call)
        self.ended.append(call)

    def waited_for_unknown(self, since_ns: int) -> None:
        if time_ns() - since_ns > NOTABLE_WAIT_NS and self._trains():
            self._waited_for_unknown = True

    def raised(self, call: Call, error: BaseException) -> None:
        if self.usual_blocked is call:
            self.usual_blocked = None
        if not call.launched_ns and not call.announced and not _is_from_waiting(call, error):
            self.withdraw(call)
            return
        call.failed, call.end_ns = True, time_ns()
        call.launched_ns = call.launched_ns or call.end_ns
        self.blocked.discard(call)
        self.ended.append(call)
        self._on_failure()

    def block(self, call: Call) -> None:
        self.blocked.add(call)
        if get_ident() != self.thread and not self._trains():
            call.in_background = call.overlapped = True
            return
        words = self.words
        words[BYTES], words[SEQ], words[START] = (
            -1 if call.bytes is None else call.bytes,
            call.seq,
            call.start_ns,
        )
        words[LABEL] = call.kind.label
        if self.clock.sample is not None:
            self.clock.before(call)

    def unblock(self, call: Call) -> int:
        if not call.in_background:
            if self.clock.sample is not None:
                self.clock.after(call)
            self.words[LABEL] = 0
        call.end_ns = now_ns = time_ns()
        self.blocked.discard(call)
        return now_ns

    def step_ended(self) -> None:
        """After the clock has turned."""
        self.thread = get_ident()
        self.usual_thread = self.thread if self.clock.sample is None and not self._capture.active else 0
        self._batches.pop(self.thread, None)  # left open by an exception
        self._steps_with_unknown = self._steps_with_unknown + 1 if self._waited_for_unknown else 0
        self._waited_for_unknown = False
        if self._steps_with_unknown == NOTABLE_STEPS:
            self.blind_spots.add(OTHER_WAITS)

    def _trains(self) -> bool:
        """On an accelerator, the backward pass has threads of its own."""
        graph_task = getattr(sys.modules.get("torch._C"), "_current_graph_task_id", lambda: -1)
        return get_ident() == self.thread or bool(graph_task() >= 0)


def measure(buffer: Any) -> tuple[int, bool]:
    """The bytes of a tensor, or of nested lists of them, and whether they lie in the host's memory."""
    if not isinstance(buffer, (list, tuple)):
        return int(buffer.nbytes), buffer.is_cpu
    parts = [measure(part) for part in buffer]
    return sum(size for size, _ in parts), parts[0][1]


def _is_from_waiting(call: Call, error: BaseException) -> bool:
    """A launch can block too, as when it first connects. PyTorch refuses bad arguments at once."""
    is_network = any(kind.__name__ == "DistError" for kind in type(error).__mro__)
    return is_network or call.kind.op == "barrier" or time_ns() - call.launch_ns > 1_000_000_000
