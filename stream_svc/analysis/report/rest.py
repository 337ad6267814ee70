"""A job without news is not judged again until the clock can change its result.

Whatever makes a result depend on the time must have its moment in `_moments_s`.
"""

import dataclasses
import math
from collections.abc import Iterator

import msgspec

from stream_svc.analysis import thresholds
from stream_svc.analysis.detectors import ending
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.job_analysis import JobAnalysis
from stream_svc.analysis.report.ending import silence_sentence, standstill_s
from stream_svc.analysis.report.result import JobResult
from stream_svc.model.report import Report

# A result rests once it has been the same for this long. One that counts seconds has changed by then.
UNCHANGED_S = 1.5

# A job's silent senders, and its late ones.
Absences = tuple[set[str], set[str]]


class Rest:
    """Of one job, since its last summary."""

    def __init__(self) -> None:
        self._result: JobResult | None = None
        self._absences: Absences = (set(), set())
        self._since_s = self._until_s = self._data_s = 0.0
        self._sentence = ""  # in the verdict of a lost job, the one part that goes on changing

    def note(self, job: JobAnalysis, view: JobView, result: JobResult) -> None:
        """After the job has been judged."""
        absences = set(view.silent_senders), set(view.late_senders)
        before = self._result and self._report_at(self._result.report, view.now_s)
        if result.closed or absences != self._absences or result.report != before:
            self._since_s = view.now_s
        self._result, self._absences, self._until_s = result, absences, view.now_s
        self._data_s, self._sentence = job.liveness.data_s, silence_sentence(view.silent_s)
        if view.now_s - self._since_s >= UNCHANGED_S and not job.name_clash:
            moments_s = _moments_s(job, view, result.is_over)
            self._until_s = min((each for each in moments_s if each >= view.now_s), default=math.inf)

    def repeated(self, now_s: float, absences: Absences) -> JobResult | None:
        """None if the job must be judged."""
        if self._result is None or now_s >= self._until_s or absences != self._absences:
            return None
        report = self._report_at(self._result.report, now_s)
        if report is not self._result.report or not self._result.is_repeated:
            self._result = dataclasses.replace(self._result, report=report, is_repeated=True)
            self._sentence = silence_sentence(now_s - self._data_s)
        return self._result

    def _report_at(self, report: Report, now_s: float) -> Report:
        if not report.verdict.startswith(self._sentence):
            return report
        verdict = silence_sentence(now_s - self._data_s) + report.verdict.removeprefix(self._sentence)
        return msgspec.structs.replace(report, verdict=verdict)


def _moments_s(job: JobAnalysis, view: JobView, is_over: bool) -> Iterator[float]:
    """When the result may change though nothing comes. Some are past; the present means at any time."""
    liveness, patience_s = job.liveness, job.liveness.patience_s(view.step_ns)
    yield from {each.heard_s + patience_s for each in view.members.values() if not each.progress.exit}
    if not is_over:
        yield from (liveness.data_s + patience_s, liveness.data_s + thresholds.LONGEST_EXCUSE_S)
        yield liveness.progress_s + standstill_s(view)
    yield from job.moments_s(view.now_s)
    yield from ending.moments_s(view, job.past_attempts)
