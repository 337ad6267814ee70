"""The calls of one attempt: numbered, joined across ranks, and added up as waits and transfers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stream_svc.analysis.calls.alignment import FIRST_SEQ, CallAligner
from stream_svc.analysis.calls.batch import CallBatch, CallTables
from stream_svc.analysis.calls.joiner import CallJoiner
from stream_svc.analysis.calls.lanes import Lanes
from stream_svc.analysis.calls.recent import RecentTimes
from stream_svc.analysis.calls.reporters import Reporters
from stream_svc.analysis.calls.totals import CallTotals
from stream_svc.analysis.calls.transfer_history import TransferHistory
from stream_svc.analysis.calls.transfers import Transfers, as_sums, describe_kinds
from stream_svc.analysis.node.totals import role_label
from stream_svc.model.calls import CallStats
from stream_svc.model.columns import Columns, Floats, Ints, Rows
from stream_svc.model.job import Group
from stream_svc.model.ops import IS_POINT_TO_POINT, Op
from stream_svc.model.summary import CALLS, SETTLED_CALLS

# Calls are joined in batches: large enough to be quick, and small enough to stay near the cache.
BATCH_ROWS = 65_536
_COPIED_COLUMNS = ("seq", "end_ns", "duration_ns", "bytes", "algorithm", "op")


class Calls:
    def __init__(self, totals: CallTotals, groups: Mapping[int, Group], grace_s: float | None) -> None:
        """`grace_s` is how long a call waits for ranks that have not been seen; None for finished files."""
        self.groups = groups
        self.step_ns: float | None = None
        self.all_ranks_seen = False
        self.lanes, self.transfers = Lanes(), Transfers()
        self.transfer_history = TransferHistory(live=grace_s is not None)
        self.reporters = Reporters(self.lanes)
        self._totals, self._grace_s = totals, grace_s or np.inf
        self._aligner = CallAligner(self.lanes, live=grace_s is not None)
        self._joiner = CallJoiner(self.lanes)
        self._waits, self._durations = RecentTimes(), RecentTimes()
        self._last_arrivals = RecentTimes()
        self._batch = CallBatch()

    def add(self, tables: CallTables, strings: Sequence[str], now_s: float) -> None:
        self._batch.add(tables, strings)
        # Each batch goes over all that is held, so it must not be much smaller.
        if self._batch.size >= max(BATCH_ROWS, (self._aligner.held_rows + self._joiner.held_rows) // 4):
            self.process(now_s)

    def process(self, now_s: float, *, final: bool = False) -> None:
        batch, self._batch = self._batch, CallBatch()
        tables = batch.joined(self._totals.number_algorithm)
        records = self._records_of(tables.calls, now_s)
        if len(tables.settled_ranks):
            self._add_settled_ranks(tables.settled_ranks, now_s)
        if len(tables.settled_calls):
            self._add_settled_calls(tables.settled_calls)
        has_seq = (records["seq"] >= 0) & (records["seq"] < FIRST_SEQ)
        aligned, given_up = self._aligner.align(records.where(~has_seq), now_s, final=final)
        self._totals.unaligned += given_up
        records = records.where(has_seq).plus(aligned)
        settled = self._joiner.join(records, now_s, grace_s=self._grace_s, final=final)
        if settled.size:
            # Either side of a send may have come last, and it is one transfer.
            settled["op"][settled["op"] == Op.RECEIVE] = Op.SEND
            endpoints, last = self.lanes.endpoints, settled["endpoint"]
            self._book(endpoints["rank"][last], settled["wait_ns"] * endpoints["active"][last], settled["op"])
            is_collective = settled["is_new"] & ~IS_POINT_TO_POINT[settled["op"]]
            self._last_arrivals.add(endpoints["rank"][last], is_collective.astype(np.int64))
            sums = as_sums(settled)
            self.transfers.add_totals(sums.where(settled["is_new"]))
            sizes = self.lanes.lanes["size"]
            sizes = np.where((sizes == 0) & self.all_ranks_seen, self.lanes.lanes["endpoints"], sizes)
            whole = sums.where(settled["members"] == sizes[settled["lane"]])
            self.transfer_history.add(whole, self.step_ns)

    def _add_settled_ranks(self, rows: Rows, now_s: float) -> None:
        heads = CALLS.rows(len(rows), rank=rows["rank"], group=rows["group"])
        _, endpoints, _ = self.lanes.assign(heads, self.groups, now_s)
        self._durations.add(endpoints[endpoints >= 0], rows["duration_ns"][endpoints >= 0])
        self._book(rows["rank"], rows["waited_for_ns"], heads["op"])
        self._last_arrivals.add(rows["rank"], rows["last_arrivals"])

    def _add_settled_calls(self, rows: Rows) -> None:
        calls = Columns({name: rows[name].copy() for name in SETTLED_CALLS.names})
        calls["lane"] = self.lanes.of_groups(calls.pop("group"))
        calls = calls.where(calls["lane"] >= 0)
        self.transfers.add_totals(calls)
        self.transfer_history.add(calls, self.step_ns)

    def _records_of(self, calls: Rows, now_s: float) -> Columns:
        """Book what each record tells by itself, and return those that can be lined up."""
        records = Columns({name: calls[name].copy() for name in _COPIED_COLUMNS})
        records["lane"], records["endpoint"], records["usable"] = self.lanes.assign(calls, self.groups, now_s)
        named = np.flatnonzero(calls["wait_peer"] >= 0)
        named = named[calls["wait_ns"][named] >= 0]
        self._book(calls["wait_peer"][named], calls["wait_ns"][named], records["op"][named])
        records["unbooked"] = np.ones(len(calls), bool)
        records["unbooked"][named] = False
        records = records.where(records["endpoint"] >= 0)
        self.reporters.note(records)
        self._durations.add(records["endpoint"], np.maximum(records["duration_ns"], 0))
        return records.where(records.pop("usable") & (records["duration_ns"] >= 0))

    def moments_s(self, now_s: float) -> set[float]:
        """When `process` may have something to do though no call comes."""
        return self._joiner.moments_s(self._grace_s) | ({now_s} if self._aligner.has_waiting else set())

    def withdraw(self, ranks: list[int], now_s: float) -> None:
        self.process(now_s)
        self.lanes.remove_ranks(ranks)
        for reporters in self.reporters.by_kind.values():
            reporters[:] = [rank for rank in reporters if rank not in ranks]

    def _book(self, ranks: Ints, waits_ns: Ints, ops: Rows) -> None:
        self._totals.add_waits(ranks, waits_ns * ~IS_POINT_TO_POINT[ops])
        self._waits.add(ranks, waits_ns)

    def close_window(self, new_steps: int) -> None:
        self._waits.close_window(new_steps)
        self._durations.close_window(new_steps)
        self._last_arrivals.close_window(new_steps)
        keys, bus_bytes, times_ns = self.transfers.take_added(self.lanes)
        sums: dict[tuple[Any, ...], list[float]] = {}
        for (group, *kind), size, time_ns in zip(
            describe_kinds(keys, self.lanes), bus_bytes.tolist(), times_ns.tolist(), strict=True
        ):
            total = sums.setdefault((role_label(self.groups.get(group)), *kind), [0.0, 0.0])
            total[0] += size
            total[1] += time_ns
        for (role, op, algorithm, size_class), (size, time_ns) in sums.items():
            label = op.label, self._totals.algorithm(algorithm) or "unknown", role, size_class
            self._totals.add_transfer(label, size, time_ns / 1e9)

    def recent_waited_ns(self) -> Floats | None:
        """How long others waited for each rank in a recent step, sends included; None when unknown."""
        waited_ns = self._waits.per_step()
        return waited_ns if waited_ns.any() else None

    def recent_last_arrivals(self) -> Floats:
        """By rank: the collectives of a recent step to which it came last."""
        return self._last_arrivals.per_step()

    def recent_duration_ns(self) -> Floats:
        """Each endpoint's time in calls in a recent step."""
        return self._durations.per_step(len(self.lanes.endpoints))

    def stats(self) -> list[CallStats]:
        reporters = self.reporters.by_kind
        keys = np.fromiter(reporters, np.int64, len(reporters))
        stats = []
        for (group, op, algorithm, size_class), ranks, total in zip(
            describe_kinds(keys, self.lanes), reporters.values(), self.transfers.totals_of(keys), strict=True
        ):
            calls, size, transfer_ns, fastest_bytes, fastest_ns = total
            stats.append(
                CallStats(
                    group=group,
                    op=op,
                    algorithm=self._totals.algorithm(algorithm),
                    size_class=size_class,
                    reporters=tuple(ranks),
                    calls=calls,
                    bytes=int(size),
                    transfer_ns=int(transfer_ns),
                    fastest_bytes=fastest_bytes,
                    fastest_ns=fastest_ns,
                )
            )
        return stats
