"""The cluster's half: summaries go in, and once a window a publication comes out."""

import logging
import time
from collections import Counter
from collections.abc import Mapping

from stream_svc.analysis.aggregator import Aggregator, JobResult
from stream_svc.model.errors import InputError
from stream_svc.model.options import AnalysisOptions
from stream_svc.model.state import load_state, pack_state, unpack_state
from stream_svc.model.summary import Summary
from stream_svc.outputs.publication import Publication, publish
from stream_svc.service.log_once import LogOnce
from stream_svc.service.own_metrics import OwnMetrics
from stream_svc.state.store import Changes, Store

log = logging.getLogger(__name__)

_STATE_KEY = "aggregator"


class WindowPublisher:
    """`latest` may be read from any thread; all else belongs to the worker."""

    def __init__(self, options: AnalysisOptions, store: Store, saved: Mapping[str, bytes]) -> None:
        self.aggregator = Aggregator(options, live=True)
        self.latest: Publication | None = None
        self.results: list[JobResult] = []
        self.dropped: Counter[str] = Counter()
        self._store = store
        self._stored = saved.get(_STATE_KEY)
        self._evaluation_s = 0.0
        self._log_once = LogOnce(log)
        if self._stored is not None:
            load_state(self.aggregator, unpack_state(self._stored))

    def ingest(self, summary: Summary, now_s: float) -> None:
        try:
            self.aggregator.ingest(summary, now_s)
        except InputError as error:
            self.drop("invalid", summary.node, str(error))
        except Exception as error:  # one sender must not end the service
            log.debug("ingesting from %s", summary.node, exc_info=True)
            self.drop("failed", summary.node, repr(error))

    def drop(self, reason: str, sender: str, cause: str, count: int = 1) -> None:
        self.dropped[reason] += count
        self._log_once.log((reason, sender), f"dropped a message from {sender}: {cause}")

    def evaluate(self, now_s: float, other_changes: Changes) -> bool:
        """False if it gave no results. Totals are stored first, so that none dips after a crash."""
        started_s = time.monotonic()
        try:
            self.results = self.aggregator.evaluate(now_s)
            publication = publish(self.results)
        except Exception as error:  # serving the last verdict as if it were current would mislead
            log.debug("evaluating", exc_info=True)
            self._log_once.log(type(error).__name__, f"no results in this window: {error!r}", logging.ERROR)
            publication = None
        if self._store.folder is not None:
            state = pack_state(self.aggregator.save())
            self._store.commit(other_changes | ({} if state == self._stored else {_STATE_KEY: state}))
            self._stored = state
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
        metrics.describe_store(self._store)
