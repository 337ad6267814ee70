"""Asks PyTorch's Flight Recorder for what only it knows.

That is whether the device has finished a call, and which calls C++ has made past the taps. An entry belongs
to the call during whose launch it was made. Its name and number are not needed for that, which matters on
HCCL: there entries have no names, and batches upset the numbers.
"""

from __future__ import annotations

import bisect
import functools
import json
import math
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from stream_svc.probe.calls import POINT_TO_POINT, Call, CallKind, new_call, parse_op
from stream_svc.probe.groups import HCCL_PREFIX, Groups
from stream_svc.probe.ring_switch import hazard

Entry = dict[str, Any]

# The side of an op that holds one rank's share of the full buffer.
_SHARE = {"all_gather": "input", "gather": "input", "reduce_scatter": "output", "scatter": "output"}
_ELEMENT_BYTES = {
    **dict.fromkeys(("Byte", "Char", "Bool"), 1),
    **dict.fromkeys(("Half", "BFloat16", "Short", "UInt16"), 2),
    **dict.fromkeys(("Float", "Int", "UInt32", "ComplexHalf"), 4),
    **dict.fromkeys(("Double", "Long", "UInt64", "ComplexFloat"), 8),
    "ComplexDouble": 16,
}


class Backend(NamedTuple):
    name: str
    module: str
    dump: str
    watchdog_ns: int  # how late it may notice an end; 0 for one that runs on the host


_BACKENDS = (
    Backend("gloo", "torch._C._distributed_c10d", "_dump_fr_trace", 0),
    Backend("nccl", "torch._C._distributed_c10d", "_dump_nccl_trace", 100_000_000),
    Backend("hccl", "torch_npu._C._distributed_c10d", "_dump_hccl_trace", 1_000_000_000),
)


def open_recorders(groups: Groups, since_ns: int) -> tuple[dict[str, Recorder], dict[str, str]]:
    """By backend: the recorders of this build that are safe to read, and why the others are not."""
    recorders, reasons = {}, {}
    for backend in _BACKENDS:
        top, *path = backend.module.split(".")
        module = functools.reduce(
            lambda parent, name: getattr(parent, name, None), path, sys.modules.get(top)
        )
        read = _reader(module, backend.dump)
        if danger := hazard(backend.name, os.environ):
            reasons[backend.name] = f"{danger}, and reading it could then crash the job"
        elif read is not None:
            recorders[backend.name] = Recorder(read, backend.watchdog_ns, groups, since_ns)
    return recorders, reasons


def _reader(module: Any, dump: str) -> Callable[[], Any] | None:
    # The pickle, made by this very process, costs a third of the JSON.
    if hasattr(module, dump):
        return lambda: pickle.loads(getattr(module, dump)(includeStackTraces=False))
    if hasattr(module, f"{dump}_json"):
        return lambda: json.loads(getattr(module, f"{dump}_json")())
    return None


class Recorder:
    def __init__(self, read: Callable[[], Any], watchdog_ns: int, groups: Groups, since_ns: int) -> None:
        self.watchdog_ns = watchdog_ns
        self.held = 0  # entries in the ring at the last reading
        self._read = read
        self._groups = groups
        self._since_ns = since_ns  # entries up to here have been looked at
        self._native: dict[int, Call] = {}  # those still running, by the time of their entry

    def read(self, launches: Callable[[], tuple[list[Call], int]], now_ns: int) -> list[Call]:
        """Sets `running` on the calls that the ring holds, and returns the new ones that no tap saw.

        `launches` gives the taps' latest calls, and the time since which it has all of them.
        """
        entries = self._read().get("entries") or []
        self.held = len(entries)
        calls, complete_since_ns = launches()
        entries = _join_batches(entries) if self.watchdog_ns else entries
        unclaimed = self._claim(entries, calls, now_ns)
        since_ns = max(self._since_ns, complete_since_ns)
        self._since_ns = max([self._since_ns, *(entry["time_created_ns"] for entry in entries)])
        before, self._native, new = self._native, {}, []
        for entry in unclaimed:
            created_ns = entry["time_created_ns"]
            call = before.pop(created_ns, None)
            if call is None and created_ns > since_ns and (call := self._native_call(entry)):
                new.append(call)
            if call is not None:
                _note_state(call, [entry], now_ns)
                if call.running:
                    self._native[created_ns] = call
        for call in before.values():  # they have left the ring
            call.running = False
        return new

    def _claim(self, entries: list[Entry], calls: list[Call], now_ns: int) -> list[Entry]:
        by_group: dict[str, list[Entry]] = {}
        groups = functools.cache(self._groups.find)
        for entry in sorted(entries, key=lambda entry: entry["time_created_ns"]):
            if group := groups(self._group_name(entry), on_host=not self.watchdog_ns):
                by_group.setdefault(group.name, []).append(entry)
        times = {name: [entry["time_created_ns"] for entry in own] for name, own in by_group.items()}
        oldest_ns = min((each[0] for each in times.values()), default=now_ns)
        for call in calls:
            if 0 < call.launched_ns < oldest_ns or call.kind.group.name not in times:
                continue
            created = times[call.kind.group.name]
            last = bisect.bisect_right(created, call.launched_ns) if call.launched_ns else len(created)
            own = by_group[call.kind.group.name][bisect.bisect_left(created, call.launch_ns) : last]
            for entry in own:
                entry["claimed"] = True
            if own and self.watchdog_ns and 0 < call.launched_ns < now_ns:
                _note_state(call, own, now_ns)
        return [entry for own in by_group.values() for entry in own if "claimed" not in entry]

    def _group_name(self, entry: Entry) -> str:
        return str(entry["process_group"][0]).removeprefix(HCCL_PREFIX)

    def _native_call(self, entry: Entry) -> Call | None:
        group = self._groups.find(self._group_name(entry), on_host=not self.watchdog_ns)
        name = entry["profiling_name"]
        op = parse_op(name)
        # The recorder's numbers for sends and batches do not agree between ranks.
        if group is None or entry.get("is_p2p") or op in POINT_TO_POINT or name.endswith(":coalesced"):
            return None
        side = _SHARE.get(op)
        size = _bytes(entry, side, len(group.ranks)) if side else _bytes(entry, "input", 1)
        call = new_call(
            CallKind(group, op), int(entry["collective_seq_id"]), size, int(entry["time_created_ns"])
        )
        call.launched_ns = call.end_ns = call.launch_ns
        call.native = True
        return call


def _note_state(call: Call, entries: list[Entry], now_ns: int) -> None:
    def runs(entry: Entry) -> bool:
        # A call that timed out is retired too, but it is still what the rank was stuck in.
        timed_out = call.announced and now_ns - call.launch_ns >= entry.get("timeout_ms", now_ns) * 1_000_000
        return entry["state"] != "completed" and (timed_out or not entry.get("retired"))

    call.running = any(map(runs, entries))
    call.noticed_ns = max(entry.get("time_discovered_completed_ns") or 0 for entry in entries)


def _join_batches(entries: list[Entry]) -> list[Entry]:
    """NCCL's entries for the parts of a batch, or of a gather of unequal sizes, have no events and never end.

    An entry without sizes follows them, named like `nccl:coalesced` or `nccl:ALLGATHER_coalesced`, and
    stands for all. An ordinary coalesced collective has such a name too, but it has sizes.
    """
    parts: dict[tuple[Any, ...], list[Entry]] = {}
    replaced: set[int] = set()
    for entry in entries:
        key = (entry.get("pg_id"), entry["collective_seq_id"], entry.get("p2p_seq_id"))
        name = entry["profiling_name"]
        if name.startswith("nccl:") and name.endswith("coalesced") and not entry.get("input_sizes"):
            replaced.update(id(part) for part in parts.pop(key, ()))
        elif not entry.get("retired"):
            parts.setdefault(key, []).append(entry)
    return [entry for entry in entries if id(entry) not in replaced]


def _bytes(entry: Entry, side: str, shares: int) -> int | None:
    total = None
    for shape, dtype in zip(entry.get(f"{side}_sizes", ()), entry.get(f"{side}_dtypes", ())):
        element = _ELEMENT_BYTES.get(dtype) or (1 if "Float8" in dtype else None)
        if element is None:
            return None
        total = (total or 0) + math.prod(shape) * element * shares
    return total
