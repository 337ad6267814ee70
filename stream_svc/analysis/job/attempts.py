"""A job's groups and calls. Each attempt numbers its calls anew, so those of two are kept apart."""

import numpy as np

from stream_svc.analysis.calls.batch import CallTables
from stream_svc.analysis.calls.calls import Calls
from stream_svc.analysis.calls.lanes import LONGEST_DELAY_S
from stream_svc.analysis.calls.totals import CallTotals
from stream_svc.analysis.job.members import MemberChanges
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.columns import Mask, Rows
from stream_svc.model.job import Group
from stream_svc.model.summary import Summary

MAX_GROUPS = 131_072
# Members listed in all of a job's groups: 64 groups for each of 262,144 ranks.
MAX_GROUP_MEMBERS = 1 << 24


class Attempts:
    def __init__(self, grace_s: float | None) -> None:
        self.totals = CallTotals()
        self._grace_s = grace_s
        self._groups: dict[int, Group] = {}
        self._group_members = 0
        self._changes = 0
        self.calls = Calls(self.totals, self._groups, grace_s)
        self._former: Calls | None = None
        self._former_heard_s = 0.0
        self._stated_in_world: dict[int, int] = {}  # groups from before a restart, and the job's size then

    def version(self) -> tuple[int, ...]:
        """Changes with anything that a topology is made from."""
        return (
            self._changes,
            int(self.calls.lanes.lanes["endpoints"].sum()),
            len(self.calls.reporters.sending_groups),
        )

    def add_groups(self, groups: list[Group]) -> None:
        for group in groups:
            known = self._groups.get(group.key)
            if known == group or (known is None and len(self._groups) >= MAX_GROUPS):
                continue
            merged = known.updated(group) if known else group
            grown = len(merged.ranks) - (len(known.ranks) if known else 0)
            if merged != known and self._group_members + grown <= MAX_GROUP_MEMBERS:
                self._groups[group.key] = merged
                self._group_members += grown
                self._stated_in_world.pop(group.key, None)
                self._changes += 1
                if known is None or merged.size != known.size:
                    for calls in filter(None, (self.calls, self._former)):
                        calls.lanes.groups_changed()

    def current_groups(self, world_size: int | None) -> dict[int, Group]:
        """Without those that a job of another size has left behind."""
        if world_size is None:
            return dict(self._groups)
        in_use = set(self.calls.lanes.lanes["group"].tolist())
        return {
            key: group
            for key, group in self._groups.items()
            if key in in_use
            or (
                self._stated_in_world.get(key, world_size) == world_size
                and max(group.ranks, default=0) < world_size
            )
        }

    def add_calls(self, summary: Summary, changes: MemberChanges, now_s: float) -> None:
        tables = CallTables(summary.calls, summary.settled_calls, summary.settled_ranks)
        if changes.ignored:
            tables = tables.where(lambda rows: ~np.isin(rows["rank"], changes.ignored))
        if changes.former_until_ns:
            former = tables.where(lambda rows: _is_former(rows, changes.former_until_ns))
            if former.size:
                self._former = self._former or Calls(self.totals, self._groups, self._grace_s)
                self._former.add(former, summary.strings, now_s)
                self._former_heard_s = now_s
                tables = tables.where(lambda rows: ~_is_former(rows, changes.former_until_ns))
        if tables.size:
            self.calls.add(tables, summary.strings, now_s)

    def restart(self, world_size: int | None, now_s: float) -> None:
        if world_size is not None:
            self._stated_in_world = dict.fromkeys(self._groups, world_size) | self._stated_in_world
        self._close_former(now_s)
        self._former, self._former_heard_s = self.calls, now_s
        self._former.groups = dict(self._groups)
        self.calls = Calls(self.totals, self._groups, self._grace_s)
        self._changes += 1

    def withdraw(self, ranks: list[int], now_s: float) -> None:
        """Forget ranks that a sender had taken a recording for by mistake."""
        self.calls.withdraw(ranks, now_s)
        self._changes += 1
        self.totals.waited_ns[[rank for rank in ranks if rank < len(self.totals.waited_ns)]] = 0
        for rank in ranks:
            self._groups.update({key: group.without(rank) for key, group in self._groups.items()})

    def settle(self, now_s: float, *, final: bool) -> None:
        """Once a window, after `calls.process`."""
        if final:
            self.calls.process(now_s, final=True)
        if final or now_s - self._former_heard_s > LONGEST_DELAY_S:
            self._close_former(now_s)
        elif self._former is not None:
            self._former.process(now_s)
            self._former.close_window(0)

    def moments_s(self, now_s: float) -> set[float]:
        """When the totals may change though no call comes."""
        moments_s = self.calls.moments_s(now_s)
        if self._former is not None:
            moments_s |= {self._former_heard_s + LONGEST_DELAY_S, *self._former.moments_s(now_s)}
        return moments_s

    def _close_former(self, now_s: float) -> None:
        if self._former is not None:
            self._former.process(now_s, final=True)
            self._former.close_window(0)
        self._former = None


def _is_former(rows: Rows, former_until_ns: dict[int, int | None]) -> Mask:
    earliest_ns = rows["end_ns"].min(initial=MAX_TIME)
    is_former = np.zeros(len(rows), bool)
    for rank, until_ns in former_until_ns.items():
        if until_ns is None or until_ns > earliest_ns:
            is_former |= (rows["rank"] == rank) & (until_ns is None or rows["end_ns"] < until_ns)
    return is_former
