"""A job's calls: seated, aligned, lined up, and booked as waits and transfers."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stream_svc.analysis.job.alignment import Aligner
from stream_svc.analysis.job.clocks import Clocks
from stream_svc.analysis.job.index import Index
from stream_svc.analysis.job.lanes import Lanes
from stream_svc.analysis.job.lineup import SEATED, SEQ_BITS, Lineup
from stream_svc.analysis.job.transfers import (
    MAX_ALGORITHMS,
    MAX_KINDS,
    Transfers,
    split_total_key,
    total_keys,
)
from stream_svc.analysis.node.totals import MAX_LABEL_CHARS, role_label
from stream_svc.model.calls import CallStats
from stream_svc.model.columns import UNKNOWN, Floats, Ints, Mask, Rows, Strings, Table
from stream_svc.model.job import Group
from stream_svc.model.ops import IS_POINT_TO_POINT, SIZE_CLASSES, Op, bus_factors
from stream_svc.model.summary import CALLS

# Calls are joined in batches: large enough to be quick, and small enough to stay near the cache.
BATCH_ROWS = 131_072
# Waits and communication times are averaged over about this many steps.
RECENT_STEPS = 16
MAX_REPORTERS = 8

# The op, the reported algorithm, the group's role and the size class.
BusKey = tuple[str, str, str, str]


@dataclass(frozen=True)
class _Window:
    steps: float
    waited_ns: Floats  # by rank
    duration_ns: Floats  # by seat


class Calls:
    """Totals outlive a restart of the job; all that belongs to one attempt is begun anew by `restart`."""

    def __init__(self) -> None:
        # By rank. Waits in sends and receives are left out: a healthy pipeline is full of them.
        self.waited_ns: Floats = np.zeros(0)
        self.bus_totals: dict[BusKey, list[float]] = {}  # bytes and seconds
        self._algorithms = Strings()
        self._queued: list[Rows] = []
        self._queued_rows = 0
        self.restart()

    def restart(self) -> None:
        self.lanes = Lanes()
        self.transfers = Transfers()
        self.lined_up = 0
        self._aligner, self._lineup = Aligner(self.lanes), Lineup(self.lanes)
        self._reports = Index(4 * MAX_KINDS, Table(unused="u1").rows(1))
        self._reporters: dict[int, list[int]] = {}
        self._windows: deque[_Window] = deque()
        self._window_waited_ns: Floats = np.zeros(0)
        self._published: Floats = np.zeros((2, 0))

    @property
    def unaligned(self) -> int:
        return self._aligner.given_up

    def queue(self, calls: Rows, strings: Sequence[str]) -> bool:
        """True when a batch is ready for `process`."""
        calls = CALLS.copy(calls)
        numbers = np.full(len(strings) + 1, UNKNOWN, np.int16)
        for used in np.flatnonzero(np.bincount(calls["algorithm"] + 1)[1:]).tolist():
            name = strings[used][:MAX_LABEL_CHARS]
            if name != "unknown" and (
                name in self._algorithms or len(self._algorithms.values) < MAX_ALGORITHMS
            ):
                numbers[used] = self._algorithms.number(name)
        calls["algorithm"] = numbers[calls["algorithm"]]
        self._queued.append(calls)
        self._queued_rows += len(calls)
        return self._queued_rows >= BATCH_ROWS

    def process(
        self,
        groups: Mapping[int, Group],
        now_s: float,
        *,
        groups_changed: bool,
        step_ns: float | None,
        all_ranks_seen: bool,
        grace_s: float,
        final: bool = False,
    ) -> None:
        calls, self._queued, self._queued_rows = CALLS.join(self._queued), [], 0
        lanes, seats = self.lanes.seat(calls)
        self.lanes.learn_sizes(groups, changed=groups_changed)
        if np.any(seats < 0):
            calls, lanes, seats = calls.compress(seats >= 0), lanes[seats >= 0], seats[seats >= 0]
        self._note_reports(calls, lanes, seats)
        durations = np.maximum(calls["duration_ns"], 0)
        self.lanes.seats["duration_ns"][:] += np.bincount(seats, durations, len(self.lanes.seats))
        booked = (calls["wait_peer"] >= 0) & (calls["wait_ns"] >= 0)
        self._book(calls["wait_peer"][booked], calls["wait_ns"][booked], calls["op"][booked])

        copied = {name: calls[name] for name in ("seq", "end_ns", "duration_ns", "bytes", "algorithm", "op")}
        seated = SEATED.rows(len(calls), lane=lanes, seat=seats, arrived_s=now_s, booked=booked, **copied)
        usable = self.lanes.can_line_up(calls, lanes) & (calls["duration_ns"] >= 0)
        numbered: Mask = (calls["seq"] >= 0) & (calls["seq"] < 1 << (SEQ_BITS - 1))
        aligned = self._aligner.align(seated.compress(usable & ~numbered), now_s, final=final)
        seated = seated if np.all(usable & numbered) else seated.compress(usable & numbered)
        joined = self._lineup.join(SEATED.join([seated, aligned]), now_s, grace_s=grace_s, final=final)

        self.lined_up += len(joined)
        waits = joined["unbooked_ns"] - joined["unbooked"] * joined["shortest_ns"]
        self._book(self.lanes.seats["rank"][joined["last_seat"]], waits, joined["op"])
        self.transfers.add_totals(joined)
        lane = self.lanes.lanes.values[joined["key"] >> SEQ_BITS]
        size = np.where((lane["size"] == 0) & all_ranks_seen, lane["seats"], lane["size"])
        self.transfers.add_recent(joined.compress(joined["members"] == size), step_ns)

    def _book(self, ranks: Ints, waits_ns: Ints, ops: Rows) -> None:
        booked = np.bincount(ranks, waits_ns * ~IS_POINT_TO_POINT[ops], len(self.waited_ns))
        self.waited_ns = _padded(self.waited_ns, len(booked)) + booked
        with_sends = np.bincount(ranks, waits_ns, len(booked))
        self._window_waited_ns = _padded(self._window_waited_ns, len(booked)) + with_sends

    def _note_reports(self, calls: Rows, lanes: Ints, seats: Ints) -> None:
        """Remember a few of the ranks that reported each algorithm, to tell who disagrees."""
        known = len(self._reports)
        self._reports.numbers(total_keys(seats, calls["op"], calls["algorithm"], calls["bytes"]))
        new = self._reports.keys[known:]
        seat = self.lanes.seats.values[new >> 17]
        keys = seat["lane"].astype(np.int64) << 17 | new & ((1 << 17) - 1)
        for key, rank in zip(keys.tolist(), seat["rank"].tolist(), strict=True):
            reporters = self._reporters.setdefault(key, [])
            if len(reporters) < MAX_REPORTERS:
                reporters.append(rank)

    def close_window(self, groups: Mapping[int, Group], new_steps: float) -> None:
        self._publish_bus_totals(groups)
        if new_steps <= 0:
            return
        self._windows.append(
            _Window(new_steps, self._window_waited_ns, self.lanes.seats["duration_ns"].copy())
        )
        self._window_waited_ns = np.zeros(0)
        self.lanes.seats["duration_ns"][:] = 0
        while len(self._windows) > RECENT_STEPS or (
            sum(window.steps for window in self._windows) - self._windows[0].steps >= RECENT_STEPS
        ):
            self._windows.popleft()

    def _publish_bus_totals(self, groups: Mapping[int, Group]) -> None:
        totals = self.transfers.totals
        current = np.stack((totals["bytes"], totals["transfer_ns"]))
        added = current - np.pad(self._published, ((0, 0), (0, len(totals) - self._published.shape[1])))
        self._published = current
        changed = np.flatnonzero(added[1])
        lanes = self.lanes.lanes.values[totals.keys[changed] >> 17]
        sizes = np.maximum(lanes["size"], lanes["seats"]).astype(np.int64)
        bus_bytes = added[0, changed] * bus_factors((totals.keys[changed] >> 9).astype(np.uint8), sizes)
        labels: dict[tuple[int, str], list[float]] = {}
        for key, group, size, time_ns in zip(
            totals.keys[changed].tolist(),
            lanes["group"].tolist(),
            bus_bytes.tolist(),
            added[1, changed].tolist(),
            strict=True,
        ):
            total = labels.setdefault((key & ((1 << 17) - 1), role_label(groups.get(group))), [0.0, 0.0])
            total[0] += size
            total[1] += time_ns / 1e9
        for (key, role), (size, seconds) in labels.items():
            _, op, algorithm, size_class = split_total_key(key)
            label = (_op(op).label, self._algorithm(algorithm) or "unknown", role, SIZE_CLASSES[size_class])
            before = self.bus_totals.get(label, [0.0, 0.0])
            self.bus_totals[label] = [before[0] + size, before[1] + seconds]

    def recent_waited_ns(self) -> Floats | None:
        """How long others waited for each rank in a recent step, sends included; None when unknown."""
        if not any(window.waited_ns.any() for window in self._windows):
            return None
        return self._per_step([window.waited_ns for window in self._windows], len(self.waited_ns))

    def recent_duration_ns(self) -> Floats:
        """Each seat's time in calls in a recent step."""
        return self._per_step([window.duration_ns for window in self._windows], len(self.lanes.seats))

    def _per_step(self, sums: list[Floats], length: int) -> Floats:
        total = sum((_padded(values, length) for values in sums), np.zeros(length))
        return total / max(sum(window.steps for window in self._windows), 1)

    def sending_groups(self) -> set[int]:
        keys = self._reports.keys
        seats = keys[IS_POINT_TO_POINT[keys >> 9 & 255]] >> 17
        return set(np.unique(self.lanes.lanes["group"][self.lanes.seats["lane"][seats]]).tolist())

    def clocks(self) -> Clocks:
        seats = self.lanes.seats.values
        seats = seats[seats["clock_rank"] >= 0]
        clocks = Clocks()
        for link in zip(
            *(seats[name].tolist() for name in ("rank", "clock_rank", "clock_offset_ns")), strict=True
        ):
            clocks.link(*link)
        return clocks

    def stats(self) -> list[CallStats]:
        keys = np.fromiter(self._reporters, np.int64, len(self._reporters))
        rows = self.transfers.totals.find(keys)
        totals = np.append(self.transfers.totals.values, np.zeros(1, self.transfers.totals.values.dtype))[
            rows
        ]
        stats = []
        groups = self.lanes.lanes["group"][keys >> 17].tolist()
        for (key, reporters), group, total in zip(
            self._reporters.items(), groups, totals.tolist(), strict=True
        ):
            _, op, algorithm, size_class = split_total_key(key)
            calls, size, transfer_ns, fastest_bytes, fastest_ns = total
            stats.append(
                CallStats(
                    group=group,
                    op=_op(op),
                    algorithm=self._algorithm(algorithm),
                    size_class=SIZE_CLASSES[size_class] if size_class >= 0 else None,
                    reporters=tuple(reporters),
                    calls=calls,
                    bytes=int(size),
                    transfer_ns=int(transfer_ns),
                    fastest_bytes=fastest_bytes,
                    fastest_ns=fastest_ns,
                )
            )
        return stats

    def _algorithm(self, number: int) -> str | None:
        return self._algorithms.values[number] if number >= 0 else None


_OPS = list(Op)


def _op(number: int) -> Op:
    """A newer sender may know ops that this release does not."""
    return _OPS[number] if number < len(_OPS) else Op.OTHER


def _padded(values: Floats, length: int) -> Floats:
    return np.pad(values, (0, length - len(values)))
