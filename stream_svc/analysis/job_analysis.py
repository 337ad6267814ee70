"""All that the aggregator holds of one job."""

from collections.abc import Callable
from dataclasses import replace

import msgspec
import numpy as np

from stream_svc.analysis.calls.totals import CallTotalsState
from stream_svc.analysis.detectors import DETECTORS, STEP_DETECTORS, STEP_KINDS, detect, ending, slow_link
from stream_svc.analysis.detectors.tracker import FindingTracker, FindingTrackerState
from stream_svc.analysis.detectors.view import JobView, Stretch
from stream_svc.analysis.goodput.account import GoodputAccount
from stream_svc.analysis.job.attempts import Attempts
from stream_svc.analysis.job.liveness import Liveness
from stream_svc.analysis.job.members import Member, MemberChanges, Members, last_states
from stream_svc.analysis.job.notes import Notes
from stream_svc.analysis.job.past_attempts import PastAttempts
from stream_svc.analysis.job.rivals import why_not_one_job
from stream_svc.analysis.job.senders import Sender
from stream_svc.analysis.job.topology import JobTopology, make_topology
from stream_svc.analysis.step_judge import StepJudge, StepJudgeState
from stream_svc.analysis.steps.comparison import Comparison
from stream_svc.analysis.steps.history import StepGrid, StepHistory, make_grid
from stream_svc.analysis.steps.peers import Peers, find_peers
from stream_svc.analysis.steps.step_columns import taken
from stream_svc.analysis.steps.timeline import StepTimeline
from stream_svc.analysis.thresholds import MIN_STALL_S
from stream_svc.kernels.accounts import distinct
from stream_svc.model.errors import InputError
from stream_svc.model.findings import Finding
from stream_svc.model.job import RankInfo
from stream_svc.model.logs import LoggedRank
from stream_svc.model.options import AnalysisOptions
from stream_svc.model.summary import RankProgress, Summary
from stream_svc.topology.hccl.audit import Audit, audit

MAX_SENDERS = 32_768
# A large job's audit takes a good part of a window, and changes slowly: one window for so many endpoints.
ENDPOINTS_PER_AUDIT_WINDOW = 8192


class JobAnalysisState(CallTotalsState):
    senders: dict[str, Sender]
    link_totals: list[tuple[int, int, int]]  # a `LinkType`, its bytes and its ns
    tracker: FindingTrackerState = msgspec.field(default_factory=FindingTrackerState)
    goodput: GoodputAccount = msgspec.field(default_factory=GoodputAccount)
    steps: StepJudgeState | None = None


class JobAnalysis:
    def __init__(self, name: str, options: AnalysisOptions, now_s: float, *, live: bool) -> None:
        self.name, self.options, self.live = name, options, live
        self.senders: dict[str, Sender] = {}
        self.members, self.tracker, self.notes = Members(), FindingTracker(live=live), Notes()
        self.attempts = Attempts(max(1.5 * options.window_s, 2) if live else None)
        self.past_attempts = PastAttempts()
        self.name_clash: str | None = None  # why the verdict is withheld
        self.goodput = GoodputAccount()
        self.liveness = Liveness(now_s, options.window_s)
        self.topology = make_topology({}, self.attempts, options.layout)
        self.audit = Audit([], [], [], [], [])
        self.step_timeline = StepTimeline()
        self._topology_version: tuple[int, ...] = ()
        self._history = StepHistory()
        self._judge = StepJudge(self.tracker, options.window_s)
        self._steps_counted = 0
        self._windows_until_audit = 0
        self._is_audited = False  # since the last summary

    def ingest(self, summary: Summary, now_s: float) -> None:
        if summary.node not in self.senders and len(self.senders) >= MAX_SENDERS:
            raise InputError(f"more than {MAX_SENDERS} senders for one job")
        sender = self.senders.get(summary.node) or Sender()
        self.senders[summary.node] = sender
        last_data_s = sender.last_data_s
        if (accepted := sender.accept(summary)) is None:
            return
        summary, self._is_audited = accepted, False
        if sender.last_data_s != last_data_s:
            self.liveness.data_came(now_s)
        changes = self.members.update(summary, now_s)
        if changes.advanced or changes.restarted:
            self.liveness.advanced(now_s)
        self._follow(changes, now_s)
        ended = [*last_states(changes.ended), *summary.endings]
        self.past_attempts.add(ended, now_s)
        for state in ended:
            self.goodput.attempts.add(state.progress)
        self.attempts.add_groups(summary.groups)
        self._add_steps(summary)
        self.notes.add(summary)
        self.attempts.add_calls(summary, changes, now_s)

    def _follow(self, changes: MemberChanges, now_s: float) -> None:
        for rank in (*changes.recut, *changes.withdrawn):
            self._history.forget(rank)
        if changes.withdrawn:
            self.attempts.withdraw(changes.withdrawn, now_s)
        if changes.restarted:
            self.attempts.restart(self.topology.world_size, now_s)
            self._steps_counted = self._windows_until_audit = 0
            self._judge.end_attempt(now_s * 1e9)

    def _add_steps(self, summary: Summary) -> None:
        steps = summary.steps
        if not len(steps):
            return
        members = self.members.by_rank
        owners = list(zip(steps["rank"].tolist(), steps["generation"].tolist(), strict=True))
        others = {
            (rank, generation)
            for rank, generation in set(owners)
            if (member := members.get(rank)) is None
            or member.sender != summary.node
            or member.progress.generation != generation
        }
        is_other = np.array([owner in others for owner in owners]) if others else None
        if is_other is not None:
            self._history.add_earlier(steps.compress(is_other))
        self._history.add(steps if is_other is None else steps.compress(~is_other))
        calls = self.attempts.calls
        calls.step_ns = calls.step_ns or float(np.median(steps["span_ns"]))
        if self._history.is_full:
            self._history.trim()

    def evaluate(
        self, now_s: float, silent_senders: set[str], late_senders: set[str], *, final: bool
    ) -> tuple[JobView, list[Finding]]:
        calls = self.attempts.calls
        calls.process(now_s)
        topology = self._current_topology()
        calls.all_ranks_seen = topology.all_ranks_seen
        self.attempts.settle(now_s, final=final)
        steps = self._history.compact()
        is_member = np.isin(steps["rank"], list(topology.members))
        steps = steps if is_member.all() else taken(steps, np.flatnonzero(is_member))
        grid = make_grid(steps, calls.lanes.clocks)
        stretch_of = self._comparer(grid)
        step_ns = grid.step_ns()
        calls.step_ns = step_ns or calls.step_ns
        steps_seen = int(steps["serial"].max(initial=-1)) + 1
        calls.close_window(steps_seen - self._steps_counted)
        self._steps_counted = steps_seen
        self._review_algorithms(final)
        over = [member.progress.ended or member.progress.exit for member in topology.members.values()]
        view = JobView(
            members=topology.members,
            groups=topology.groups,
            world_size=topology.world_size,
            stretch=stretch_of(grid),
            end=len(grid.steps),
            past=self._judge.past,
            steps_seen=steps_seen,
            step_ns=step_ns,
            waited_ns=calls.recent_waited_ns(),
            last_arrivals=calls.recent_last_arrivals(),
            lanes=calls.lanes.lanes.values,
            transfers=calls.transfer_history.recent(),
            link_totals=self.notes.links,
            logs=self._logs(now_s),
            now_s=now_s,
            is_over=final or all(over),
            idle_s=now_s - self.liveness.progress_s if self.live else None,
            silent_s=now_s - self.liveness.data_s,
            watched_s=self.liveness.watched_s(now_s),
            silent_senders=silent_senders,
            late_senders=late_senders,
            has_advanced=self.liveness.has_advanced or not self.live,
            usual_pause_s=self.liveness.usual_pause_s(),
            tracker=self.tracker,
        )
        # Files are read one after another, so their steps wait for the other ranks' while there is room.
        if not (self.live or final or self._history.is_crowded):
            return view, []
        self.name_clash = why_not_one_job(topology.members, self.members.claims, now_s) if self.live else None
        if self.name_clash:
            self._history.trim()
            self.tracker.update(self.notes.findings.values(), now_s * 1e9)
            return view, self.tracker.findings()
        ended = self.past_attempts.generations()
        for earlier in self._history.take_earlier_runs(list(topology.members), ended):
            earlier_grid = make_grid(earlier, calls.lanes.clocks)
            self._judge_earlier(view, earlier_grid)
            self.step_timeline = self.step_timeline.extended(earlier_grid)
        self.step_timeline = self.step_timeline.extended(grid)
        if self.live or final:
            ending.explain_past(view, self.past_attempts, self.tracker)
        view = self._judge.catch_up(view, grid, stretch_of, self.goodput.add_steps)
        self._history.trim()
        if final:
            slow_link.judge_past(view, calls.transfer_history, self.tracker)
        found = detect(DETECTORS if self.live or final else STEP_DETECTORS, view)
        now_ns = now_s * 1e9 if self.live else int(grid.end_ns.max(initial=0))
        in_code = distinct(self.notes.findings.values(), self.tracker.episodes)
        self.tracker.update([*found, *self.audit.findings, *in_code], now_ns)
        self._judge.remember(view)
        self.goodput.add_steps(replace(view))  # a copy, which knows the episodes that have just closed
        return view, self.tracker.findings()

    def moments_s(self, now_s: float) -> set[float]:
        """When `evaluate` may see more than it has just seen, though no summary comes."""
        moments_s = self.attempts.moments_s(now_s)
        if self.notes.logs:
            moments_s.add(self.liveness.progress_s + MIN_STALL_S)
        return moments_s if self._is_audited else {now_s}

    def _comparer(self, grid: StepGrid, stated_peers: Peers | None = None) -> Callable[[StepGrid], Stretch]:
        """For any stretch of the grid's columns."""
        topology = self.topology
        peers = stated_peers or find_peers(
            grid, topology.trusted_layout, topology.groups, topology.sending, topology.edges
        )
        stated = (spot for each in topology.members.values() for spot in each.info.blind_spots or ())
        hides_waits = any(spot.hides_waits for spot in stated)
        return lambda part: Stretch(Comparison(part, peers, hides_waits))

    def _judge_earlier(self, view: JobView, grid: StepGrid) -> None:
        """An attempt that was over before the job was first judged."""
        members = {}
        for rank, time_ns in zip(grid.ranks.tolist(), grid.end_ns.max(axis=1).tolist(), strict=True):
            # A restart often moves a slow rank to another card.
            state = self.past_attempts.state_at(rank, time_ns)
            info = state.info if state else RankInfo(rank=rank)
            members[rank] = Member(info=info, sender="", progress=RankProgress(rank=rank))
        if list(members) == list(view.members):
            stretch_of = self._comparer(grid)
        elif {each.info.world_size for each in members.values()} == {len(members)}:
            # The layout and groups that are known are those of the present attempt, which has another size.
            peers = find_peers(grid, None, {}, (), self.topology.edges[:0])
            stretch_of = self._comparer(grid, peers)
        else:
            return
        view = replace(view, members=members, waited_ns=None, is_over=False, steps_seen=len(grid.steps))
        view = self._judge.catch_up(view, grid, stretch_of, self.goodput.add_steps)
        self._judge.judge(view)
        self.goodput.add_steps(replace(view, is_over=True))
        self._judge.end_attempt(int(grid.end_ns.max()), STEP_KINDS)

    def _logs(self, now_s: float) -> list[LoggedRank]:
        """While the job advances, a failure in its log is an old one."""
        advances = self.live and self.topology.members and now_s - self.liveness.progress_s < MIN_STALL_S
        return [] if advances else list(self.notes.logs.values())

    def _current_topology(self) -> JobTopology:
        version = (self.members.version, *self.attempts.version())
        if version != self._topology_version:
            self.topology = make_topology(self.members.current(), self.attempts, self.options.layout)
            self._topology_version = version
        return self.topology

    def _review_algorithms(self, final: bool) -> None:
        self._windows_until_audit -= 1
        if final or (self.live and self._windows_until_audit < 0):
            infos = [member.info for member in self.topology.members.values()]
            calls = self.attempts.calls
            self.audit = audit(infos, self.topology.groups.values(), calls.stats(), self.options.hccl)
            self._windows_until_audit = len(calls.lanes.endpoints) // ENDPOINTS_PER_AUDIT_WINDOW
            self._is_audited = True

    def save(self) -> JobAnalysisState:
        return JobAnalysisState(
            **msgspec.structs.asdict(self.attempts.totals.save()),
            senders=self.senders,
            tracker=self.tracker.save(),
            goodput=self.goodput,
            steps=self._judge.save(),
            link_totals=[(link, size, ns) for link, (size, ns) in self.notes.link_totals.items()],
        )

    def load(self, state: JobAnalysisState) -> None:
        self.senders, self.goodput = state.senders, state.goodput
        self.tracker.load(state.tracker)
        if state.steps:
            self._judge.load(state.steps)
        self.attempts.totals.load(state)
        self.notes.link_totals = {link: [size, ns] for link, size, ns in state.link_totals}
