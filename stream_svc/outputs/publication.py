"""A window's results, rendered once, so that a request costs only the sending."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from stream_svc.analysis.aggregator import JobResult
from stream_svc.analysis.report.rank_times import RankHistory
from stream_svc.analysis.steps.timeline import StepTimeline
from stream_svc.model.report import Report, report_json
from stream_svc.outputs.prometheus import Samples, exposition, samples_of
from stream_svc.state.history.cards import CardName

_LISTED_FIELDS = ("job", "status", "verdict", "world_size", "ranks_seen", "step_seconds", "counts", "goodput")
# The list of jobs is polled often, so it carries each job's costliest findings only.
MAX_LISTED_FINDINGS = 16


class _RenderedJob(NamedTuple):
    report: Report
    report_json: bytes
    listing: msgspec.Raw
    samples: Samples


@dataclass(frozen=True)
class Publication:
    metrics: bytes
    jobs: bytes
    reports: dict[str, bytes]
    histories: dict[str, RankHistory]
    step_timelines: dict[str, StepTimeline]
    # For the next window:
    rendered: dict[str, _RenderedJob]
    card_faults: Mapping[CardName, int] | None


def publish(
    results: Sequence[JobResult],
    card_faults: Mapping[CardName, int] | None = None,
    before: Publication | None = None,
) -> Publication:
    """What has not changed since the window `before` is not rendered again."""
    known = before.rendered if before else {}
    rendered = {result.report.job: _rendered(result, known.get(result.report.job)) for result in results}
    is_same = rendered.keys() == known.keys() and all(result.is_repeated for result in results)
    if before and is_same and card_faults == before.card_faults:
        metrics = before.metrics
    else:
        metrics = exposition([each.samples for each in rendered.values()], card_faults)
    return Publication(
        metrics=metrics,
        jobs=msgspec.json.encode({"jobs": [each.listing for each in rendered.values()]}),
        reports={job: each.report_json for job, each in rendered.items()},
        histories={result.report.job: result.history for result in results},
        step_timelines={result.report.job: result.step_timeline for result in results},
        rendered=rendered,
        card_faults=card_faults,
    )


def _rendered(result: JobResult, before: _RenderedJob | None) -> _RenderedJob:
    report = result.report
    if before and before.report is report:
        return before
    listing = {name: getattr(report, name) for name in _LISTED_FIELDS}
    listing["findings"] = report.findings[:MAX_LISTED_FINDINGS]
    if before and result.is_repeated:
        old, new = (msgspec.json.encode(each.verdict) for each in (before.report, report))
        text, samples = before.report_json.replace(old, new, 1), before.samples
    else:
        text, samples = report_json(report), samples_of(result)
    return _RenderedJob(report, text, msgspec.Raw(msgspec.json.encode(listing)), samples)
