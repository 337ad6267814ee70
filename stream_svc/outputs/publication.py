"""A window's results, rendered once, so that a request costs only the sending."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from stream_svc.analysis.aggregator import JobResult
from stream_svc.analysis.report.rank_times import RankHistory
from stream_svc.analysis.steps.timeline import StepTimeline
from stream_svc.model.report import report_json
from stream_svc.outputs.prometheus import render_metrics
from stream_svc.state.history.cards import CardName

_LISTED_FIELDS = ("job", "status", "verdict", "world_size", "ranks_seen", "step_seconds", "counts", "goodput")
# The list of jobs is polled often, so it carries each job's costliest findings only.
MAX_LISTED_FINDINGS = 16


@dataclass(frozen=True)
class Publication:
    metrics: bytes
    jobs: bytes
    reports: dict[str, bytes]
    histories: dict[str, RankHistory]
    step_timelines: dict[str, StepTimeline]


def publish(results: Sequence[JobResult], card_faults: Mapping[CardName, int] | None = None) -> Publication:
    reports = [result.report for result in results]
    listed = [
        {name: getattr(report, name) for name in _LISTED_FIELDS}
        | {"findings": report.findings[:MAX_LISTED_FINDINGS]}
        for report in reports
    ]
    return Publication(
        metrics=render_metrics(results, card_faults),
        jobs=msgspec.json.encode({"jobs": listed}),
        reports={report.job: report_json(report) for report in reports},
        histories={result.report.job: result.history for result in results},
        step_timelines={result.report.job: result.step_timeline for result in results},
    )
