"""The cluster's half of the analysis: summaries in, a result for each job out, once a window."""

import logging
from collections.abc import Container

from stream_svc.analysis.job_analysis import JobAnalysis, JobAnalysisState
from stream_svc.analysis.report.rest import Absences, Rest
from stream_svc.analysis.report.result import JobResult, result_of
from stream_svc.analysis.validation import validate
from stream_svc.model.arrays import keep_freed_memory
from stream_svc.model.bounded import BoundedDict
from stream_svc.model.errors import InputError
from stream_svc.model.options import AnalysisOptions
from stream_svc.model.state import Shape
from stream_svc.model.summary import Summary

__all__ = ["Aggregator", "JobResult"]

log = logging.getLogger(__name__)

MAX_JOBS = 2048
MAX_NODES = 65_536
# Expired jobs that are remembered, so that an old message does not bring one back.
MAX_EXPIRED = 256
# A stalled job gives no data, yet is not over. Nobody lets one hang for longer than this.
LONGEST_STALL_S = 24 * 3600


class AggregatorState(Shape):
    jobs: dict[str, JobAnalysisState]
    expired: dict[str, float]


class Aggregator:
    def __init__(self, options: AnalysisOptions, *, live: bool) -> None:
        keep_freed_memory()
        self._options, self._live = options, live
        self._jobs: dict[str, JobAnalysis] = {}
        self._rests: dict[str, Rest] = {}  # of the jobs that have had no summary since they were last judged
        self._up_until_s: dict[str, float] = {}
        self._expired = BoundedDict[str, float](MAX_EXPIRED)  # the time of each job's last data
        self._saved: dict[str, JobAnalysisState] = {}  # of jobs that have not been heard of since a restart
        self._saved_since_s: dict[str, float] = {}

    def ingest(self, summary: Summary, now_s: float) -> None:
        """Raises `InputError` for a summary that breaks a limit."""
        validate(summary)
        job = self._jobs.get(summary.job)
        if job is None:
            if summary.job in self._expired and (summary.last_data_s or 0) <= self._expired[summary.job]:
                return
            if len(self._jobs) >= MAX_JOBS:
                raise InputError(f"more than {MAX_JOBS} jobs")
            job = self._jobs[summary.job] = JobAnalysis(summary.job, self._options, now_s, live=self._live)
            if summary.job in self._saved:
                job.load(self._saved.pop(summary.job))
        self.node_alive(summary.node, True, now_s)
        self._rests.pop(summary.job, None)
        job.ingest(summary, now_s)

    def node_alive(self, node: str, alive: bool, now_s: float) -> None:
        if node in self._up_until_s or len(self._up_until_s) < MAX_NODES:
            self._up_until_s[node] = now_s + 3 * self._options.window_s + 5 if alive else -1.0

    def evaluate(self, now_s: float, *, final: bool = False) -> list[JobResult]:
        """`final` says that no more data will come."""
        self._up_until_s = {node: until_s for node, until_s in self._up_until_s.items() if until_s >= now_s}
        # Heard within a window and a second; see `node_alive`.
        punctual_s = now_s + 2 * self._options.window_s + 4
        self._expire_saved(now_s)
        results = []
        for _, job in sorted(self._jobs.items()):
            late = {node for node in job.senders if self._up_until_s.get(node, -1) < punctual_s}
            silent = {node for node in late if node not in self._up_until_s}
            try:
                result = self._result(job, now_s, (silent, late), final=final)
            except Exception:
                if not self._live:
                    raise
                log.exception("job %s could not be evaluated, and begins anew", job.name)
                self._saved[job.name] = self._jobs.pop(job.name).save()
                self._rests.pop(job.name, None)
                continue
            if not self._expire(job, result, now_s):
                results.append(result)
        return results

    def _result(self, job: JobAnalysis, now_s: float, absences: Absences, *, final: bool) -> JobResult:
        may_rest = self._live and not final
        rest = self._rests.get(job.name) or Rest()
        if may_rest and (result := rest.repeated(now_s, absences)):
            return result
        view, findings = job.evaluate(now_s, *absences, final=final)
        result = result_of(job, view, findings, now_s)
        if may_rest:
            rest.note(job, view, result)
            self._rests[job.name] = rest
        return result

    def _expire(self, job: JobAnalysis, result: JobResult, now_s: float) -> bool:
        liveness = job.liveness
        if result.is_over:
            liveness.over_since_s = liveness.over_since_s or now_s
        else:
            liveness.over_since_s = None
        over_s = now_s - (liveness.over_since_s or now_s)
        if (
            not over_s > self._options.expire_s
            and now_s - liveness.data_s < LONGEST_STALL_S + self._options.expire_s
        ):
            return False
        del self._jobs[job.name]
        self._rests.pop(job.name, None)
        last_data_s = max((sender.last_data_s or 0 for sender in job.senders.values()), default=0)
        # A sender whose clock is far ahead must not keep the others from ever returning.
        self._expired[job.name] = min(last_data_s, now_s)
        return True

    def _expire_saved(self, now_s: float) -> None:
        since_s = {name: self._saved_since_s.get(name, now_s) for name in self._saved}
        self._saved_since_s = {name: s for name, s in since_s.items() if now_s - s <= self._options.expire_s}
        self._saved = {name: self._saved[name] for name in self._saved_since_s}

    def save(self, unchanged: Container[str] = ()) -> AggregatorState:
        """The totals that no sender can repeat, but for those of the `unchanged` jobs."""
        jobs = self._saved | {name: job.save() for name, job in self._jobs.items() if name not in unchanged}
        return AggregatorState(jobs, self._expired)

    def load(self, state: AggregatorState) -> None:
        """Each job takes its totals back when it is next heard of."""
        self._saved = state.jobs
        self._expired.update(state.expired)
