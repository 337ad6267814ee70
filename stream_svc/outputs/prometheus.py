"""A window's results as Prometheus metrics."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from heapq import nlargest
from itertools import accumulate, chain
from operator import itemgetter

import numpy as np
from prometheus_client.utils import floatToGoString

from stream_svc.analysis.aggregator import JobResult
from stream_svc.model.findings import Culprit, Finding, timestamp
from stream_svc.model.report import Report
from stream_svc.model.summary import DURATION_BUCKETS_NS
from stream_svc.model.text import clipped
from stream_svc.outputs.metric_names import (
    FINDING_KINDS,
    FLEET_METRICS,
    LOSS_KINDS,
    METRICS,
    PREFIX,
    RANK_STATES,
    STATUSES,
)
from stream_svc.state.history.cards import CardName

# In a larger job, series for each rank are kept for suspects only.
MAX_RANKS_WITH_SERIES = 4096
MAX_SUSPECTS = 512
# A launcher can restart a job between two scrapes, so its crash stays in the metrics this much longer.
CRASH_SHOWN_S = 300
MAX_COLLECTIVE_KINDS = 256
# Cards with a series of incidents; those that have the most.
MAX_CARDS = 4096

# A metric's name, the values of its labels in the order of `METRICS`, and its value.
_Point = tuple[str, Sequence[object], float | None]
# One job's lines of text, by metric.
Samples = dict[str, bytes]

_HISTOGRAM = "collective_duration_seconds"


def render_metrics(results: Iterable[JobResult], card_faults: Mapping[CardName, int] | None = None) -> bytes:
    return exposition([samples_of(result) for result in results], card_faults)


def samples_of(result: JobResult) -> Samples:
    """Written here, since the client library takes ten times as long, and can only write all jobs at once."""
    job, lines = _escaped(result.report.job), defaultdict[str, list[str]](list)
    for part in (
        _node_points,
        _job_points,
        _rank_points,
        _collective_points,
        _evidence_points,
        _duration_points,
    ):
        for name, values, value in part(result):
            if value is not None:
                family, template = _LINES[name]
                lines[family].append(template.format(_number(value), *map(_label, values), job))
    return {family: "".join(each).encode() for family, each in lines.items()}


def exposition(jobs: Iterable[Samples], card_faults: Mapping[CardName, int] | None) -> bytes:
    parts: dict[str, list[bytes]] = {name: [header] for name, header in _HEADERS.items()}
    for samples in jobs:
        for name, text in samples.items():
            parts[name].append(text)
    template = _template("card_incidents", FLEET_METRICS["card_incidents"].labels)
    for card, count in nlargest(MAX_CARDS, (card_faults or {}).items(), key=itemgetter(1)):
        parts["card_incidents"].append(template.format(_number(count), *map(_label, card)).encode())
    return b"".join(chain.from_iterable(each for each in parts.values() if len(each) > 1))


def _template(name: str, labels: Sequence[str]) -> str:
    """Of a line. It takes the value, and then those of the labels."""
    pairs = (f'{label}="{{{labels.index(label) + 1}}}"' for label in sorted(labels))
    return PREFIX + name + "{{" + ",".join(pairs) + "}} {0}\n"


def _line_templates() -> dict[str, tuple[str, str]]:
    """By the name of a series: its metric, and the template."""
    series = {name: (name, spec.labels) for name, spec in METRICS.items()}
    _, labels = series.pop(_HISTOGRAM)
    for suffix, more in (("_bucket", ("le",)), ("_count", ()), ("_sum", ())):
        series[_HISTOGRAM + suffix] = _HISTOGRAM, (*labels, *more)
    return {
        name: (family, _template(name, (*each, "training_job"))) for name, (family, each) in series.items()
    }


_LINES = _line_templates()
_HEADERS = {
    name: f"# HELP {PREFIX}{name} {spec.help}\n# TYPE {PREFIX}{name} {spec.type}\n".encode()
    for name, spec in (METRICS | FLEET_METRICS).items()
}
_number: Callable[[float], str] = functools.lru_cache(256)(floatToGoString)  # most are 0 or 1


@functools.lru_cache(maxsize=1 << 15, typed=True)
def _label(value: object) -> str:
    return "" if value is None else _escaped(clipped(value)) if isinstance(value, str) else str(value)


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


def _alerting(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if finding.confidence == "high"]


def _crashed(report: Report) -> list[Culprit]:
    recently = timestamp(((report.last_progress_timestamp or 0) - CRASH_SHOWN_S) * 1e9) or ""
    findings = [*_alerting(report), *(f for f in report.cleared_findings if (f.until or "") > recently)]
    return list(dict.fromkeys(each for f in findings if f.kind == "crash" for each in f.culprits))


def _node_points(result: JobResult) -> Iterator[_Point]:
    for row in result.report.nodes:
        node, totals = row.node, result.node_totals[row.node]
        counters: dict[str, Mapping[str, float]] = {
            "records_total": totals.records,
            "records_rejected_total": totals.rejected,
            "unmatched_records_total": {"start": 0, "end": 0} | totals.unmatched,
            "device_tasks_total": totals.tasks,
            "device_task_seconds_total": {key: time / 1e9 for key, time in totals.task_ns.items()},
            "kernel_checks_total": totals.kernel_checks,
            "kernel_errors_total": totals.kernel_errors,
            "mishaps_total": totals.mishaps,
        }
        for name, counter in counters.items():
            for key, value in counter.items():
                yield name, (node, key), value
        yield "inputs_unreadable", (node,), row.unreadable
        yield "node_up", (node,), row.up
        yield "last_data_timestamp_seconds", (node,), row.last_data_timestamp
        yield "messages_lost_total", (node,), row.lost_messages


def _job_points(result: JobResult) -> Iterator[_Point]:
    report = result.report
    for status in STATUSES:
        yield "job_status", (status,), status == report.status
    for state in RANK_STATES:
        yield "job_ranks", (state,), report.ranks.state.count(state)
    yield "job_step_duration_seconds", (), report.step_seconds
    yield "job_last_progress_timestamp_seconds", (), report.last_progress_timestamp
    findings = _alerting(report)
    for kind in FINDING_KINDS:
        ratios = [finding.lost_ratio for finding in findings if finding.kind == kind]
        known = [ratio for ratio in ratios if ratio is not None]
        # Ranks wait for the slowest, so the costs of several culprits do not add up.
        if known or (not ratios and report.status in ("healthy", "degraded")):
            yield "job_lost_time_ratio", (kind,), max(known, default=0)
    for kind, seconds in (dict.fromkeys(LOSS_KINDS, 0.0) | result.lost_seconds).items():
        yield "job_lost_seconds_total", (kind,), seconds
    yield "job_goodput_ratio", (), report.goodput.ratio if report.goodput else None
    for part, share in (report.time_budget or {}).items():
        yield "job_time_ratio", (part,), share
    for kind_and_subject in dict.fromkeys((finding.kind, clipped(finding.subject)) for finding in findings):
        yield "finding_active", kind_and_subject, 1


def _rank_points(result: JobResult) -> Iterator[_Point]:
    report, table = result.report, result.report.ranks
    slow = {f.culprits[0].rank: f for f in _alerting(report) if f.kind == "slow_rank" and f.culprits}
    stalled = {culprit.rank for f in _alerting(report) if f.kind == "stall" for culprit in f.culprits}
    rows = {rank: row for row, rank in enumerate(table.rank)}
    ranks = {*rows, *stalled, *np.flatnonzero(result.waited_seconds).tolist()}
    if max(len(ranks), report.world_size or 0) > MAX_RANKS_WITH_SERIES:
        named = [culprit.rank for finding in report.findings for culprit in finding.culprits]
        ranks = set([*named, *(each.rank for each in report.waited_for[:16])][:MAX_SUSPECTS])
    for each in _crashed(report)[:MAX_SUSPECTS]:
        yield "rank_crashed", (each.rank, each.node, each.device), 1
    for rank in sorted(ranks):
        row = rows.get(rank)
        place = (rank, None, None) if row is None else (rank, table.node[row], table.device[row])
        waited = result.waited_seconds[rank] if rank < len(result.waited_seconds) else 0
        yield "rank_waited_for_seconds_total", (rank,), float(waited)
        if row is not None or rank in stalled:
            yield "rank_stalled", place, rank in stalled
        if row is not None:
            yield "rank_info", (*place, table.stage[row]), 1
            yield "rank_slow", place, rank in slow
            yield "rank_slowdown_ratio", (rank,), table.slowdown[row]
            yield "rank_device_seconds", (rank,), table.device_seconds[row]
            yield "rank_host_seconds", (rank,), table.host_seconds[row]
            yield "rank_wait_seconds", (rank,), table.wait_seconds[row]
        if rank in slow:
            yield "rank_slow_info", (rank, slow[rank].cause), 1
            yield "rank_lost_time_ratio", (rank,), slow[rank].lost_ratio


def _collective_points(result: JobResult) -> Iterator[_Point]:
    for total in result.totals.collectives[:MAX_COLLECTIVE_KINDS]:
        labels = (total.op, total.algorithm, total.role)
        yield "collectives_total", labels, total.calls
        yield "collective_bytes_total", labels, total.bytes or None
    for key, (bus_bytes, seconds) in list(result.bus_totals.items())[: 5 * MAX_COLLECTIVE_KINDS]:
        yield "collective_bus_bytes_total", key, bus_bytes
        yield "collective_transfer_seconds_total", key, seconds
    yield "collectives_unaligned_total", (), result.unaligned_calls
    rows = result.report.algorithms
    fields = ("op", "group_role", "expected_algorithm", "reported_algorithm", "predicted_algorithm", "result")
    for values in dict.fromkeys(tuple(getattr(row, field) for field in fields) for row in rows):
        yield "collective_algorithm_info", values, 1
    for link in result.report.links:
        yield "link_bytes_total", (link.link,), link.bytes
        yield "link_transfer_seconds_total", (link.link,), link.seconds


def _duration_points(result: JobResult) -> Iterator[_Point]:
    bounds = [*(_number(bound / 1e9) for bound in DURATION_BUCKETS_NS), "+Inf"]
    for total in result.totals.collectives[:MAX_COLLECTIVE_KINDS]:
        if any(total.buckets):
            labels = (total.op, total.algorithm, total.role)
            for bound, count in zip(bounds, accumulate(total.buckets), strict=True):
                yield _HISTOGRAM + "_bucket", (*labels, bound), count
            yield _HISTOGRAM + "_count", labels, sum(total.buckets)
            yield _HISTOGRAM + "_sum", labels, total.duration_ns / 1e9


def _evidence_points(result: JobResult) -> Iterator[_Point]:
    table = result.report.ranks
    for part in ("device", "host", "wait") if set(table.stage) - {None} else ():
        slowest: dict[int, float] = {}
        for stage, seconds in zip(table.stage, getattr(table, f"{part}_seconds"), strict=True):
            if stage is not None and seconds is not None:
                slowest[stage] = max(slowest.get(stage, 0), seconds)
        for stage, seconds in slowest.items():
            yield "stage_step_seconds", (stage, part), seconds
    levels = (result.report.vendor_view or {}).get("levels", {})
    for suspect in levels.get("tp", {}).get("drill_down", {}).get("top", []):
        for axis, microseconds in suspect["synchronize_us"].items():
            yield "drill_down_synchronize_seconds", (suspect["element"], axis), microseconds / 1e6
