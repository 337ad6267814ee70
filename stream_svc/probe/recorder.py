"""Follows PyTorch's Flight Recorder: a ring of recent calls that can only be read whole."""

from __future__ import annotations

import functools
import json
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from stream_svc.probe.calls import POINT_TO_POINT, Call
from stream_svc.probe.groups import Groups

# The watchdog adds a duration after a call has ended; HCCL's looks once a second.
DURATION_WAIT_NS = 1_500_000_000


class Backend(NamedTuple):
    module: str
    dump: str
    watchdog_ns: int  # how late it may notice an end; 0 for one that runs on the host


_BACKENDS = (
    Backend("torch._C._distributed_c10d", "_dump_fr_trace", 0),
    Backend("torch._C._distributed_c10d", "_dump_nccl_trace", 100_000_000),
    Backend("torch_npu._C._distributed_c10d", "_dump_hccl_trace", 1_000_000_000),
)


def open_recorders(groups: Groups, since_ns: int, *, timing: bool) -> list[Recorder]:
    """One for each backend that this build has; a job may use two at once."""
    recorders = []
    for backend in _BACKENDS:
        top, *path = backend.module.split(".")
        module = functools.reduce(
            lambda parent, name: getattr(parent, name, None), path, sys.modules.get(top)
        )
        read = _reader(module, backend.dump)
        if read is not None:
            recorders.append(Recorder(read, backend.watchdog_ns, groups, since_ns, timing=timing))
    if not recorders:
        raise LookupError("this PyTorch has no Flight Recorder that the probe knows")
    return recorders


def _reader(module: Any, dump: str) -> Callable[[], Any] | None:
    # The pickle, made by this very process, costs a third of the JSON.
    if hasattr(module, dump):
        return lambda: pickle.loads(getattr(module, dump)(includeStackTraces=False))
    if hasattr(module, f"{dump}_json"):
        return lambda: json.loads(getattr(module, f"{dump}_json")())
    return None


class Reading(NamedTuple):
    calls: list[Call]  # not seen before; later readings update them in place until they settle
    made: int  # calls made since the last reading, seen or not
    unseen: tuple[int, int] | None  # the time in which calls left the ring unread


class Recorder:
    def __init__(
        self, read: Callable[[], Any], watchdog_ns: int, groups: Groups, since_ns: int, *, timing: bool
    ) -> None:
        self.watchdog_ns = watchdog_ns
        self.held = 0  # entries in the ring at the last reading
        self._read = read
        self._groups = groups
        self._since_ns = self._newest_ns = since_ns
        self._timing = timing
        self._next_id = 0
        self._unsettled: dict[int, Call] = {}
        self._transfers: dict[tuple[str, str, int | None], int] = {}
        self._last: Call | None = None

    def read(self, now_ns: int) -> Reading:
        entries = self._read().get("entries") or []
        self.held = len(entries)
        if not entries:
            return Reading([], 0, None)
        self._groups.refresh()
        first, last = entries[0]["record_id"], entries[-1]["record_id"]
        was_reset = last + 1 < self._next_id
        for record_id in [key for key in self._unsettled if key < first or was_reset]:
            call = self._unsettled.pop(record_id)
            call.settled, call.done_at_ns = True, now_ns
        if was_reset:
            self._next_id = 0
        oldest_ns = entries[0]["time_created_ns"]
        unseen = (
            (self._newest_ns, oldest_ns) if first > self._next_id and oldest_ns > self._newest_ns else None
        )

        entries = entries[max(0, min(self._unsettled, default=self._next_id) - first) :]
        calls = []
        for entry in _join_batches(entries) if self.watchdog_ns else entries:
            record_id = entry["record_id"]
            known = self._unsettled.pop(record_id, None)
            if record_id >= self._next_id and (known := self._new_call(entry)):
                calls.append(known)
            if known is not None and not self._settle(known, entry, now_ns):
                self._unsettled[record_id] = known
        made, self._next_id = last + 1 - self._next_id, last + 1
        if entries:
            self._newest_ns = max(self._newest_ns, entries[-1]["time_created_ns"])
        return Reading(calls, made, unseen)

    def _new_call(self, entry: dict[str, Any]) -> Call | None:
        on_device = bool(self.watchdog_ns) or not entry["profiling_name"].startswith("gloo")
        group = self._groups.find(entry["process_group"][0], on_device=on_device)
        if group is None or entry["time_created_ns"] < self._since_ns:
            return None
        call = Call(entry, group, on_device=on_device)
        if call.op in POINT_TO_POINT:
            # The recorder's own numbers for these do not agree between the two ends.
            key = (group.name, call.op, call.peer)
            call.seq = self._transfers[key] = self._transfers.get(key, 0) + 1
        elif self._last and (self._last.group.name, self._last.seq) == (group.name, call.seq):
            # A further part of one coalesced collective.
            self._last.bytes = (self._last.bytes or 0) + (call.bytes or 0) or None
            return None
        self._last = None if call.op in POINT_TO_POINT else call
        return call

    def _settle(self, call: Call, entry: dict[str, Any], now_ns: int) -> bool:
        completed, retired = entry["state"] == "completed", entry.get("retired")
        # A call that timed out is retired too, but it is still what the rank was stuck in.
        timed_out = call.announced and now_ns - call.created_ns >= entry.get("timeout_ms", now_ns) * 1_000_000
        if not completed and (timed_out or not retired):
            return False
        call.done_at_ns = call.done_at_ns or now_ns
        call.noticed_ns = entry.get("time_discovered_completed_ns") or None
        call.in_batch = entry.get("in_batch", False)
        if entry.get("duration_ms") is not None:
            call.duration_ns = max(0, round(entry["duration_ms"] * 1_000_000))
            call.settled = True
        else:
            waited = now_ns - call.done_at_ns > DURATION_WAIT_NS
            call.settled = waited or not call.on_device or bool(retired and not self._timing)
        return call.settled


def _join_batches(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The calls of a batch never end in the ring: a `coalesced` entry after them does so for all."""
    joined = []
    batches: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for entry in entries:
        key = (entry.get("pg_id"), entry["collective_seq_id"], entry.get("p2p_seq_id"))
        if not entry["profiling_name"].endswith(":coalesced"):
            batches.setdefault(key, []).append(entry)
            joined.append(entry)
            continue
        members = [member for member in batches.pop(key, ()) if not member.get("retired")]
        for index, member in enumerate(members):
            for field in ("state", "retired", "duration_ms", "time_discovered_completed_ns"):
                member[field] = entry.get(field)
            member["in_batch"] = index > 0
        if not members:
            joined.append(entry)
    return joined
