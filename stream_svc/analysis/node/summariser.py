"""The node's half of the analysis, for one job: readings in, summaries out."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated

import msgspec
import numpy as np

from stream_svc.analysis.node.names import Names, renumbered
from stream_svc.analysis.node.rank import RankTracker, RankTrackerState
from stream_svc.analysis.node.reruns import first_start_ns, is_of_rival, rerun_start_ns, split
from stream_svc.analysis.node.rows import by_link, call_rows, kernel_rows, sized_calls
from stream_svc.analysis.node.screen import screened
from stream_svc.analysis.node.settling import MIN_WORLD_SIZE, RECENT_STEPS, settle
from stream_svc.analysis.node.totals import NodeTotals, algorithm_label
from stream_svc.kernels.accounts import fuller
from stream_svc.model.activity import IN_FLIGHT, TRANSFERS, Activity
from stream_svc.model.bounded import BoundedDict
from stream_svc.model.columns import UNKNOWN, Mask, Rows, Strings
from stream_svc.model.findings import Finding
from stream_svc.model.job import MAX_RANKS, Group
from stream_svc.model.logs import LoggedRank
from stream_svc.model.read_stats import InputNote, Notice, ReadStats
from stream_svc.model.reading import Reading
from stream_svc.model.state import Shape
from stream_svc.model.summary import (
    CALLS,
    MAX_UNREADABLE,
    OPERATORS,
    PENDING,
    POSITIONS,
    STEPS,
    Summary,
    Totals,
)

# Recordings whose rank is remembered, in case it is corrected. That happens soon after they begin.
MAX_ORIGINS = 256
MAX_GROUPS = 131_072
# Notices, input notes and kernel findings that are remembered, each. The oldest go first.
MAX_NOTES = 256
# No job is given up as lost sooner than this.
REINTRODUCE_AFTER_S = 15


class SummariserState(Shape, kw_only=True):
    sequence: int
    last_data_s: float | None
    totals: Totals
    strings: list[str]
    rank_of_origin: dict[str, int]
    ranks: list[tuple[int, RankTrackerState]]
    groups: list[Group]
    findings: list[Finding]
    notices: list[Notice]
    inputs: list[InputNote]
    unsent_calls: Annotated[Rows, CALLS]
    unsent_transfers: Annotated[Rows, TRANSFERS]
    has_news: bool
    unreadable: list[Notice] = []
    logs: list[LoggedRank] = []


class Summariser:
    def __init__(self, job: str, node: str, epoch: int) -> None:
        self._job, self._node, self._epoch = job, node, epoch
        self._sequence = 0
        self._last_data_s: float | None = None
        self._totals = NodeTotals()
        self._names = Names()
        self._ranks: dict[int, RankTracker] = {}
        self._rank_of_origin = BoundedDict[str, int](MAX_ORIGINS)
        self._groups: dict[int, Group] = {}
        self._findings = BoundedDict[str, Finding](MAX_NOTES)
        self._notices = BoundedDict[tuple[str, str], Notice](MAX_NOTES)
        self._inputs = BoundedDict[str, InputNote](MAX_NOTES)
        self._logs = BoundedDict[tuple[str, int], LoggedRank](MAX_RANKS)
        self._news = _News()
        self.unreadable: list[Notice] = []
        self.has_news = False

    def add(self, reading: Reading, now_s: float) -> None:
        stats = reading.stats
        has_data = bool(
            reading.activities or any(stats.records.values()) or any(stats.kernel_checks.values())
        )
        if has_data:
            if now_s - (self._last_data_s or now_s) > REINTRODUCE_AFTER_S:
                self._reintroduce()
            self._last_data_s = now_s
        self._totals.add_tally(stats)
        self._add_groups(reading.groups)
        for activity in reading.activities:
            self._add_groups(activity.groups)
        refused = ReadStats()
        for activity in reading.activities:
            self._add_runs(screened(activity, refused))
        if refused.notices:
            self.add(Reading(stats=refused), now_s)
        news = self._news
        accounts = (fuller(self._findings.get(item.id), item) for item in reading.findings)
        news.findings += self._findings.remember((item.id, item) for item in accounts)
        news.inputs += self._inputs.remember((item.path, item) for item in stats.inputs)
        news.logs += self._logs.remember(((item.path, item.rank), item) for item in reading.logs)
        unseen = (item for item in stats.notices if (item.path, item.reason) not in self._notices)
        news.notices += self._notices.remember(((item.path, item.reason), item) for item in unseen)
        self.has_news |= has_data or any(
            (
                news.groups,
                news.findings,
                news.logs,
                news.inputs,
                news.notices,
                stats.rejected,
                stats.unmatched,
                stats.mishaps,
            )
        )

    def note_unreadable(self, notices: list[Notice]) -> None:
        """All of the job's files and sources that cannot be read now. Each is counted when it turns so."""
        if (notices := notices[:MAX_UNREADABLE]) != self.unreadable:
            known = {notice.path for notice in self.unreadable}
            new = Counter(notice.reason for notice in notices if notice.path not in known)
            refused = Counter(unreadable=new.pop("unreadable", 0))
            self._totals.add_tally(ReadStats(rejected=refused, mishaps=new))
            self.unreadable, self.has_news = notices, True

    def _reintroduce(self) -> None:
        """The aggregator may have let the job expire, and forgotten its ranks and groups."""
        self._news.infos.update(self._ranks)
        self._news.groups.update(self._groups)

    def _add_groups(self, groups: Iterable[Group]) -> None:
        for group in groups:
            known = self._groups.get(group.key)
            merged = known.updated(group) if known else group
            if merged != known and (known or len(self._groups) < MAX_GROUPS):
                self._groups[group.key] = merged
                self._news.groups.add(group.key)

    def _add_runs(self, activity: Activity) -> None:
        self._correct_rank(activity)
        rank = activity.info.rank
        if rank is not None and rank not in self._ranks:
            self._tracker(activity)
        tracker = None if rank is None else self._ranks.get(rank)
        while tracker and (start_ns := rerun_start_ns(tracker, activity)) is not None:
            before, activity = split(activity, start_ns)
            if start_ns:
                self._add_activity(before, self._tracker(before))
            self._restart(tracker)
        if tracker and is_of_rival(tracker, activity, self._rank_of_origin):
            tracker.note_rival(first_start_ns(activity) or 0)
            self._news.active.add(tracker.rank)
            if tracker.restarts_with(activity.info):
                self._add_activity(activity, None)
                return
        self._add_activity(activity, self._tracker(activity))

    def _add_activity(self, activity: Activity, tracker: RankTracker | None) -> None:
        calls, fresh_tasks = sized_calls(activity, self._groups), None
        first_mention = np.ones(len(calls), bool)
        if tracker is not None:
            first_mention = tracker.in_flight.update(calls, replace=activity.is_dump)
            finished = _finished(calls)
            tracker.add(activity, kernel_rows(activity, self._names), finished)
            fresh_tasks = tracker.fresh("tasks", activity.origin, *activity.task_times)
            fresh = tracker.fresh("calls", activity.origin, calls["start_ns"], calls["end_ns"])
            if fresh is not None:
                calls, first_mention = self._without_duplicates(calls, fresh), first_mention[fresh]
                finished = _finished(calls)
            if len(finished):
                algorithms = self._names.take(finished["algorithm"], activity.strings)
                self._news.calls.append(call_rows(tracker.rank, finished, algorithms))
        if len(activity.tasks):
            starts, ends = activity.task_times
            classes, times = activity.tasks["task_class"], ends - starts
            if fresh_tasks is not None:
                classes, times = self._without_duplicates(classes, fresh_tasks), times[fresh_tasks]
            self._totals.add_tasks(classes, times)
        if len(calls):
            self._totals.add_calls(calls, first_mention, activity.strings, self._groups)
        if len(activity.transfers) and (len(calls) or not len(activity.collectives)):
            self._news.transfers.append(activity.transfers)

    def _correct_rank(self, activity: Activity) -> None:
        """A capture takes its rank from the largest group so far, which a later one can disprove."""
        origin, rank = activity.origin, activity.info.rank
        if not activity.is_whole_origin:
            return
        wrong = self._rank_of_origin.pop(origin, None)
        if rank is not None:
            self._rank_of_origin[origin] = rank
        if wrong is None or wrong == rank or wrong not in self._ranks:
            return
        self._news.calls = [calls.compress(calls["rank"] != wrong) for calls in self._news.calls]
        self._news.active.add(wrong)
        if not self._ranks[wrong].disown(origin):
            self._groups = {key: group.without(wrong) for key, group in self._groups.items()}

    def _tracker(self, activity: Activity) -> RankTracker | None:
        """None for data that is counted and compared with nobody."""
        info = activity.info
        if info.rank is None or not 0 <= info.rank < MAX_RANKS:
            return None
        tracker = self._ranks.get(info.rank)
        if tracker is None or tracker.progress.withdrawn:
            tracker = self._ranks[info.rank] = tracker or RankTracker(info.rank)
            tracker.progress.withdrawn = False
            self._news.infos.add(info.rank)
        elif tracker.restarts_with(info):
            self._restart(tracker)
        elif _is_second_device(tracker, activity):
            return None
        merged = tracker.info.updated(info)
        if merged != tracker.info:
            tracker.info = merged
            self._news.infos.add(info.rank)
        self._news.active.add(info.rank)
        return tracker

    def _restart(self, tracker: RankTracker) -> None:
        if tracker.progress.progress_ns and (before_ns := tracker.progress.former_end_ns):
            # The aggregator keeps two attempts apart. Calls of a third would clash with their numbers.
            calls = CALLS.join(self._news.calls)
            calls["seq"][(calls["rank"] == tracker.rank) & (calls["end_ns"] <= before_ns)] = UNKNOWN
            self._news.calls = [calls]
        tracker.keep_ending()
        tracker.restart()
        self._news.infos.add(tracker.rank)
        if len(self._news.groups) < len(self._groups):
            self._reintroduce()

    def _without_duplicates(self, rows: Rows, fresh: Mask) -> Rows:
        self._totals.add_duplicates(len(rows) - int(fresh.sum()))
        return rows.compress(fresh)

    def summary(self, *, final: bool = False) -> Summary:
        """The news since the last summary. With `final`, steps still open are closed."""
        news, self._news, self.has_news = self._news, _News(), False
        self._sequence += 1
        active = [self._ranks[rank] for rank in sorted(self._ranks if final else news.active)]
        steps = [tracker.take_steps(final=final) for tracker in active]
        stepped = [tracker for tracker, rows in zip(active, steps, strict=True) if len(rows)]
        summary = self._summary_of(active, stepped, CALLS.join(news.calls))
        summary.ranks = [self._ranks[rank].info for rank in sorted(news.infos)]
        summary.endings = [each for rank in sorted(news.infos) for each in self._ranks[rank].endings]
        summary.logs = news.logs[-MAX_RANKS:]
        summary.groups = [self._groups[key] for key in sorted(news.groups)]
        summary.steps = self._names.keyed(STEPS.join(steps))
        summary.transfers = by_link(TRANSFERS.join(news.transfers))
        summary.findings = news.findings[-MAX_NOTES:]
        summary.notices = news.notices[-MAX_NOTES:]
        summary.inputs = news.inputs[-MAX_NOTES:]
        return summary

    def settled_summary(self, *, is_asked: bool = True) -> Summary:
        """The same, with the calls settled that need no other node, if the job is large.

        An aggregator of the first release would ignore their sums, so a sidecar waits until it is asked.
        """
        if max((each.info.world_size or 0 for each in self._ranks.values()), default=0) < MIN_WORLD_SIZE:
            return self.summary()
        if not is_asked:
            summary = self.summary()
            summary.offers_settling = True
            return summary
        steps = STEPS.join([each.history[-RECENT_STEPS:] for each in self._ranks.values()])
        settlement = settle(CALLS.join(self._news.calls), self._groups, steps)
        self._news.calls = [settlement.calls]
        summary, names = self.summary(), self._names.strings.values
        summary.settled_calls, summary.settled_ranks = settlement.settled_calls, settlement.settled_ranks
        strings, algorithms = Strings(summary.strings), summary.settled_calls["algorithm"]
        algorithms[:] = renumbered(algorithms, lambda old: strings.number(algorithm_label(names[old])))
        summary.strings = strings.values
        if len(held := settlement.held):
            self._news.calls, self._news.active = [held], set(held["rank"].tolist())
            self.has_news = True
        return summary

    def snapshot(self) -> Summary:
        """All that a new aggregator needs for the totals and the verdict."""
        trackers = list(self._ranks.values())
        summary = self._summary_of(trackers, trackers, CALLS.rows())
        summary.is_snapshot = True
        summary.ranks = [tracker.info for tracker in trackers]
        summary.endings = [each for tracker in trackers for each in tracker.endings]
        summary.logs = list(self._logs.values())
        summary.groups = list(self._groups.values())
        summary.steps = self._names.keyed(STEPS.join([tracker.history for tracker in trackers]))
        summary.findings = list(self._findings.values())
        summary.notices = list(self._notices.values())
        summary.inputs = list(self._inputs.values())
        return summary

    def _summary_of(self, active: list[RankTracker], profiled: list[RankTracker], calls: Rows) -> Summary:
        operators = np.array(
            [(tracker.rank, name, time) for tracker in profiled for name, time in tracker.operators],
            OPERATORS.dtype,
        )
        # A summary carries only the strings that it uses.
        strings, names = Strings(), self._names.strings.values
        operators["name"] = renumbered(operators["name"], lambda old: strings.number(names[old]))
        calls["algorithm"] = renumbered(
            calls["algorithm"], lambda old: strings.number(algorithm_label(names[old]))
        )
        return Summary(
            job=self._job,
            node=self._node,
            epoch=self._epoch,
            sequence=self._sequence,
            totals=self._totals.current(),
            last_data_s=self._last_data_s,
            unreadable=self.unreadable,
            progress=[msgspec.structs.replace(tracker.progress) for tracker in active],
            strings=strings.values,
            calls=calls,
            operators=operators,
            pending=np.array([row for t in active for row in t.in_flight.pending(t.rank)], PENDING.dtype),
            positions=np.array(
                [row for t in active for row in t.in_flight.positions(t.rank)], POSITIONS.dtype
            ),
        )

    def save(self) -> SummariserState:
        return SummariserState(
            sequence=self._sequence,
            last_data_s=self._last_data_s,
            totals=self._totals.current(),
            strings=self._names.strings.values,
            rank_of_origin=self._rank_of_origin,
            ranks=[(rank, tracker.save()) for rank, tracker in self._ranks.items()],
            groups=list(self._groups.values()),
            findings=list(self._findings.values()),
            notices=list(self._notices.values()),
            inputs=list(self._inputs.values()),
            unsent_calls=CALLS.join(self._news.calls),
            unsent_transfers=TRANSFERS.join(self._news.transfers),
            has_news=self.has_news,
            unreadable=self.unreadable,
            logs=list(self._logs.values()),
        )

    def load(self, state: SummariserState) -> None:
        self._sequence, self._last_data_s, self.has_news = state.sequence, state.last_data_s, state.has_news
        self._totals, self._names = NodeTotals(state.totals), Names(state.strings)
        self.unreadable = state.unreadable
        self._rank_of_origin.update(state.rank_of_origin)
        for rank, saved in state.ranks:
            self._ranks[rank] = RankTracker(rank)
            self._ranks[rank].load(saved)
        self._groups = {item.key: item for item in state.groups}
        self._findings.update((item.id, item) for item in state.findings)
        self._notices.update(((item.path, item.reason), item) for item in state.notices)
        self._inputs.update((item.path, item) for item in state.inputs)
        self._logs.update(((item.path, item.rank), item) for item in state.logs)
        self._news = _News(calls=[state.unsent_calls], transfers=[state.unsent_transfers])
        if self.has_news:
            # All but calls and transfers may be said twice, so which of them were unsent is not saved.
            news = self._news
            news.active = set(self._ranks)
            self._reintroduce()
            news.logs = state.logs
            news.findings, news.notices, news.inputs = state.findings, state.notices, state.inputs


class _News(msgspec.Struct):
    active: set[int] = set()
    infos: set[int] = set()
    groups: set[int] = set()
    calls: list[Rows] = []
    transfers: list[Rows] = []
    findings: list[Finding] = []
    notices: list[Notice] = []
    inputs: list[InputNote] = []
    logs: list[LoggedRank] = []


def _finished(calls: Rows) -> Rows:
    is_over = calls["end_ns"] != IN_FLIGHT
    return calls if is_over.all() else calls.compress(is_over)


def _is_second_device(tracker: RankTracker, activity: Activity) -> bool:
    """One process can record several devices under one rank. The first stands for the rank."""
    known, info = tracker.info, activity.info
    same_process = info.attempt is not None and info.attempt == known.attempt
    return same_process and None not in (known.device, info.device) and known.device != info.device
