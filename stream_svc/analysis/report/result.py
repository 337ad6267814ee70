"""One window's outcome for one job."""

from dataclasses import dataclass

import numpy as np

from stream_svc.analysis.calls.totals import BusKey
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.job.notes import MAX_NOTES
from stream_svc.analysis.job.senders import sum_totals
from stream_svc.analysis.job_analysis import JobAnalysis
from stream_svc.analysis.report.advice import budget_advice
from stream_svc.analysis.report.blind_spots import HOST_CLOCK, blind_spots
from stream_svc.analysis.report.ending import ending
from stream_svc.analysis.report.rank_times import RankHistory, rank_table, vendor_view_of
from stream_svc.analysis.report.status import condition
from stream_svc.analysis.report.unread import allow_for_unread
from stream_svc.analysis.steps.budget import time_budget
from stream_svc.analysis.steps.timeline import StepTimeline
from stream_svc.model.activity import LinkType
from stream_svc.model.columns import Floats
from stream_svc.model.findings import Finding
from stream_svc.model.read_stats import DEVICE_RECORD_KINDS, Notice
from stream_svc.model.report import Counts, LinkRow, NodeRow, Report, WaitedFor
from stream_svc.model.summary import Totals

MAX_WAITED_FOR = 64


@dataclass(frozen=True)
class JobResult:
    report: Report
    history: RankHistory
    totals: Totals
    node_totals: dict[str, Totals]
    waited_seconds: Floats  # by rank
    bus_totals: dict[BusKey, tuple[float, float]]
    unaligned_calls: int
    lost_seconds: dict[str, float]  # as in the goodput, but they never fall
    closed: list[Finding]  # the episodes that have closed since the last result
    alive_ns: int  # the ranks' last sign of life, on their own clocks; 0 for none
    step_timeline: StepTimeline
    is_over: bool  # then it expires
    is_repeated: bool = False  # the last result again, but for the seconds that its verdict may count


def result_of(job: JobAnalysis, view: JobView, findings: list[Finding], now_s: float) -> JobResult:
    node_totals = {node: sender.all_totals() for node, sender in sorted(job.senders.items())}
    totals = sum_totals(node_totals.values())
    patience_s = job.liveness.patience_s(view.step_ns)
    all_down = len(view.silent_senders) == len(job.senders)
    ended = ending(view, findings, all_senders_down=all_down, patience_s=patience_s)
    hiding, stated = blind_spots(view) if view.members or totals.tasks or totals.collectives else ([], [])
    status, verdict = ended or condition(view, findings, totals, hiding)
    budget = time_budget(view.comparison)
    notices = list(job.notes.notices.values())
    if job.name_clash and status != "lost":
        status, verdict = "insufficient_data", job.name_clash
        notices.append(Notice(f"job {job.name}", "name_clash", job.name_clash))
    call_totals = job.attempts.totals
    waited = call_totals.waited_ns / 1e9
    longest = np.argsort(-waited, kind="stable")[:MAX_WAITED_FOR].tolist()
    progress_ns = max((member.progress.progress_ns or 0 for member in view.members.values()), default=0)
    advice = [*job.audit.advice, *job.audit.problems, *job.topology.resolution.contradictions]
    closed = job.tracker.take_closed()
    advice[:0] = budget_advice(budget, view.comparison.grid) if budget else []
    advice[:0] = [f"{HOST_CLOCK.what} {HOST_CLOCK.remedy}"] * view.uses_host_clock
    report = Report(
        job=job.name,
        status=status,
        verdict=verdict,
        world_size=view.world_size or next((log.world_size for log in view.logs if log.world_size), None),
        ranks_seen=len(view.members.keys() | {log.rank for log in view.logs if not log.is_withdrawn}),
        steps_seen=view.steps_seen,
        step_seconds=view.step_ns and view.step_ns / 1e9,
        last_progress_timestamp=(job.liveness.progress_s if job.live else progress_ns / 1e9)
        if progress_ns
        else None,
        counts=_counts(totals),
        waited_for=[WaitedFor(rank, round(float(waited[rank]), 9)) for rank in longest if waited[rank] > 0],
        findings=findings,
        cleared_findings=list(job.tracker.cleared),
        time_budget=budget,
        blind_spots=[*hiding, *stated],
        goodput=job.goodput.update(
            [each.progress for each in view.members.values()],
            [*closed, *findings],
            has_steps=view.steps_seen > 0,
        ),
        layout=job.topology.resolution.as_json(),
        vendor_view=vendor_view_of(view, job.topology, job.attempts.calls),
        ranks=rank_table(view, now_s, patience_s),
        algorithms=job.audit.algorithms,
        bandwidth=job.audit.bandwidth,
        links=[
            LinkRow(link=LinkType(link).name, bytes=size, seconds=time_ns / 1e9, gb_per_second=size / time_ns)
            for link, (size, time_ns) in sorted(job.notes.link_totals.items())
            if time_ns
        ],
        advice=advice,
        nodes=[_node_row(job, view, node, each) for node, each in node_totals.items()],
        inputs=list(job.notes.inputs.values()),
        notices=[*_notices_of_senders(job), *notices],
    )
    allow_for_unread(report)
    history = RankHistory(view.comparison)
    return JobResult(
        report,
        history,
        totals,
        node_totals,
        waited,
        dict(call_totals.bus),
        call_totals.unaligned,
        dict(job.goodput.counters_s),
        closed,
        max((member.progress.alive_ns for member in view.members.values()), default=0),
        job.step_timeline,
        ended is not None,
    )


def _notices_of_senders(job: JobAnalysis) -> list[Notice]:
    return [notice for node, sender in job.senders.items() for notice in sender.notices(node)][:MAX_NOTES]


def _counts(totals: Totals) -> Counts:
    return Counts(
        records=sum(totals.records.get(kind, 0) for kind in DEVICE_RECORD_KINDS),
        tasks=sum(totals.tasks.values()),
        collectives=sum(total.calls for total in totals.collectives),
        unmatched_starts=totals.unmatched.get("start", 0),
        unmatched_ends=totals.unmatched.get("end", 0),
        rejected=sum(totals.rejected.values()),
    )


def _node_row(job: JobAnalysis, view: JobView, node: str, totals: Totals) -> NodeRow:
    return NodeRow(
        node=node,
        up=node not in view.silent_senders,
        last_data_timestamp=job.senders[node].last_data_s,
        records=sum(totals.records.values()),
        rejected=sum(totals.rejected.values()),
        unmatched=sum(totals.unmatched.values()),
        lost_messages=job.senders[node].count_lost(),
        unreadable=len(job.senders[node].unreadable),
    )
