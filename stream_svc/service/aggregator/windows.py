"""The cluster's half: summaries go in, and once a window a publication comes out."""

import dataclasses
import logging
import time
from collections import Counter
from functools import partial

import msgspec

from stream_svc.analysis.aggregator import Aggregator, AggregatorState, JobResult
from stream_svc.analysis.job_analysis import JobAnalysisState
from stream_svc.model.errors import InputError
from stream_svc.model.options import AnalysisOptions
from stream_svc.model.read_stats import Notice
from stream_svc.model.state import Shape
from stream_svc.model.summary import Summary
from stream_svc.outputs.publication import Publication, publish
from stream_svc.service.log_once import LogOnce
from stream_svc.service.own_metrics import OwnMetrics
from stream_svc.state.history.incidents import IncidentHistory
from stream_svc.state.parts import loss_notice, pack_part, unpack_part
from stream_svc.state.store import INCIDENTS, Changes, Store

log = logging.getLogger(__name__)

_TOTALS, _EXPIRED = "totals/", "expired_jobs"


class ExpiredJobsState(Shape):
    last_data_s: dict[str, float] = {}


class WindowPublisher:
    """`latest` and `history` may be read from any thread; all else belongs to the worker."""

    def __init__(self, options: AnalysisOptions, store: Store) -> None:
        self.aggregator = Aggregator(options, live=True)
        self.history = IncidentHistory(options, on_disk=store.folder is not None)
        self.latest: Publication | None = None
        self.results: list[JobResult] = []
        self.dropped: Counter[str] = Counter()
        self._store = store
        self._stored: dict[str, bytes] = {}
        self._losses: dict[str, Notice] = {}  # by job, until it expires
        self._evaluation_s = 0.0
        self._log_once = LogOnce(log)
        self._load()

    def _load(self) -> None:
        state = AggregatorState(jobs={}, expired={})
        for job, value in self._store.read(_TOTALS).items():
            self._stored[_TOTALS + job] = value
            try:
                state.jobs[job] = unpack_part("job analysis", value, JobAnalysisState)
            except InputError as error:
                consequence = "its totals are those that its sidecars still have, and its waits begin at 0"
                self._losses[job] = self._lost(
                    loss_notice(f"job {job} in the aggregator", error, consequence)
                )
        try:
            if expired := self._store.get(_EXPIRED):
                state.expired = unpack_part("expired jobs", expired, ExpiredJobsState).last_data_s
        except InputError as error:
            self._lost(loss_notice("the aggregator", error, "jobs that had expired may be shown once more"))
        self.aggregator.load(state)
        self._store.load_failures += self.history.load(self._store.read(INCIDENTS), time.time())

    def _lost(self, notice: Notice) -> Notice:
        self._store.load_failures += 1
        self._log_once.notice(notice)
        return notice

    def _changes(self, unchanged: set[str]) -> Changes:
        state, before = self.aggregator.save(unchanged), self._stored
        self._stored = {_TOTALS + job: before[_TOTALS + job] for job in unchanged} | {
            _TOTALS + job: pack_part("job analysis", partial(state.jobs.__getitem__, job), f"job {job}")
            for job in state.jobs
        }
        self._stored[_EXPIRED] = pack_part("expired jobs", partial(ExpiredJobsState, state.expired), _EXPIRED)
        keys = before.keys() | self._stored.keys()
        return {key: self._stored.get(key) for key in keys if self._stored.get(key) != before.get(key)}

    def _add_losses(self, before: list[JobResult]) -> None:
        if not self._losses:
            return
        places = {result.report.job: place for place, result in enumerate(self.results)}
        for job in {result.report.job for result in before} - places.keys():
            self._losses.pop(job, None)
        for job in self._losses.keys() & places.keys():
            result = self.results[places[job]]  # the aggregator may give it again
            report = msgspec.structs.replace(
                result.report, notices=[*result.report.notices, self._losses[job]]
            )
            self.results[places[job]] = dataclasses.replace(result, report=report)

    def ingest(self, summary: Summary, now_s: float) -> bool:
        """False if it was dropped."""
        try:
            self.aggregator.ingest(summary, now_s)
        except InputError as error:
            self.drop("invalid", summary.node, str(error))
        except Exception as error:  # one sender must not end the service
            log.debug("ingesting from %s", summary.node, exc_info=True)
            self.drop("failed", summary.node, repr(error))
        else:
            return True
        return False

    def drop(self, reason: str, sender: str, cause: str, count: int = 1) -> None:
        self.dropped[reason] += count
        self._log_once.log((reason, sender), f"dropped a message from {sender}: {cause}")

    def evaluate(self, now_s: float, other_changes: Changes) -> bool:
        """False if it gave no results. Totals are stored first, so that none dips after a crash."""
        started_s = time.monotonic()
        try:
            before, self.results = self.results, self.aggregator.evaluate(now_s)
            self._add_losses(before)
            self.history.record(self.results, now_s)
            publication = publish(self.results, self.history.cards.recent_device_faults, self.latest)
        except Exception as error:  # serving the last verdict as if it were current would mislead
            log.debug("evaluating", exc_info=True)
            self._log_once.log(type(error).__name__, f"no results in this window: {error!r}", logging.ERROR)
            publication = None
        if self._store.folder is not None:
            repeated = {result.report.job for result in self.results if result.is_repeated and publication}
            self._store.commit(other_changes | self._changes(repeated) | self.history.take_changes())
        self.latest = publication
        self._evaluation_s = time.monotonic() - started_s
        return publication is not None

    def describe(self, metrics: OwnMetrics) -> None:
        metrics.counter_by_reason("messages_dropped", "Messages that could not be used.", self.dropped)
        metrics.gauge(
            "evaluation_duration_seconds",
            "Time taken by the last window's results.",
            lambda: self._evaluation_s,
        )
        metrics.gauge("history_bytes", "Room taken by incidents.", lambda: self.history.bytes)
        metrics.counter(
            "incidents_evicted", "Incidents dropped early, for lack of room.", lambda: self.history.evicted
        )
        metrics.describe_store(self._store)
