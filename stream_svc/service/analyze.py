"""Both halves over finished files, at full speed."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from stream_svc.analysis.aggregator import Aggregator, JobResult
from stream_svc.analysis.node.summariser import Summariser
from stream_svc.model.errors import InputError
from stream_svc.model.options import AnalysisOptions
from stream_svc.model.read_stats import ReadStats
from stream_svc.model.reading import Reading
from stream_svc.model.text import clipped
from stream_svc.service.job_names import DEFAULT_JOB
from stream_svc.service.machine import usable_memory_bytes
from stream_svc.sources.kinds import KINDS
from stream_svc.sources.read_ahead import ReadAhead
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.unread import nothing_readable
from stream_svc.sources.watcher import Watcher
from stream_svc.sources.workers import may_fork

LOCAL_SENDER = "local"
# Evaluating after this many calls and steps keeps the aggregator's memory flat on long input.
ROWS_PER_EVALUATION = 200_000


def analyze(
    paths: Sequence[Path],
    *,
    job: str | None = None,
    reading: ReadOptions | None = None,
    options: AnalysisOptions | None = None,
    on_round: Callable[[Watcher], None] = lambda watcher: None,
    cores: int = 1,
) -> JobResult:
    """All that lies under `paths`, as one job. Raises `InputError` when nothing there is readable.

    With several `cores` it forks, where that is safe.
    """
    cores = cores if may_fork() else 1
    with contextlib.closing(ReadAhead(cores, usable_memory_bytes() if cores > 1 else 0)) as read_ahead:
        reading = replace(reading or ReadOptions(), read_ahead=read_ahead, task_details=False)
        return _analyze(paths, job, reading, options or AnalysisOptions(), on_round)


def _analyze(
    paths: Sequence[Path],
    job: str | None,
    reading: ReadOptions,
    options: AnalysisOptions,
    on_round: Callable[[Watcher], None],
) -> JobResult:
    watcher = Watcher(paths, KINDS, reading, live=False)
    summariser = Summariser(clipped(job or DEFAULT_JOB), reading.node or LOCAL_SENDER, 1)
    aggregator = Aggregator(options, live=False)
    problems = ReadStats()
    has_data = False
    rows = 0
    now_s = time.time()
    while watcher.busy:
        for update in watcher.round():
            summariser.add(update.result, now_s)
            job = job or next((each.info.job for each in update.result.activities if each.info.job), None)
            has_data = has_data or _has_data(update.result)
            if not has_data:
                problems.add(update.result.stats)
        summary = summariser.summary()
        aggregator.ingest(summary, now_s)
        rows += len(summary.calls) + len(summary.steps)
        if rows >= ROWS_PER_EVALUATION:
            aggregator.evaluate(now_s)
            rows = 0
        on_round(watcher)
    if not has_data:
        raise InputError(nothing_readable(paths, problems))
    aggregator.ingest(summariser.summary(final=True), now_s)
    [result] = aggregator.evaluate(now_s, final=True)
    result.report.job = clipped(job or DEFAULT_JOB)
    return result


def _has_data(reading: Reading) -> bool:
    stats = reading.stats
    if reading.groups or reading.findings or stats.kernel_checks or (+stats.records).keys() - {"skipped"}:
        return True
    return any(
        each.groups or each.is_dump or len(each.tasks) or len(each.collectives) or len(each.step_totals)
        for each in reading.activities
    )
