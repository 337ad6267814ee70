"""The cluster's half as a service."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from stream_svc.model.options import AnalysisOptions
from stream_svc.outputs.http import make_app
from stream_svc.outputs.publication import Publication
from stream_svc.service.address import Address
from stream_svc.service.aggregator.memory import reuse_memory
from stream_svc.service.aggregator.receiver import MAX_STREAMS, SummaryReceiver
from stream_svc.service.aggregator.windows import WindowPublisher
from stream_svc.service.lifecycle import WorkerThread
from stream_svc.service.listener import listening
from stream_svc.service.log_once import LogOnce
from stream_svc.service.own_metrics import OwnMetrics
from stream_svc.state.store import Store
from stream_svc.transport import messages
from stream_svc.transport.broker import Broker
from stream_svc.transport.inbox import Inbox
from stream_svc.transport.link import BrokerAnswer, BrokerLink, Connection
from stream_svc.transport.tasks import alongside, pause
from stream_svc.transport.topics import JobShare

log = logging.getLogger(__name__)

# Several windows of the largest job that one aggregator serves.
INBOX_BYTES = 192 << 20
# After connecting, results wait this many windows for the sidecars to come back and answer, and up to
# the second number for their answers to be read. Partial totals would look like a counter's reset.
SETTLE_WINDOWS = 1.5
MAX_SETTLE_WINDOWS = 2.5
# Without the broker every job would look lost, so the last results stand for this long, and then none do.
STALE_S = 60.0
# Messages gather for this long between batches.
GATHER_S = 0.05
# While messages wait, they get so many times as long as an evaluation took. Late results beat lost calls.
READING_PER_JUDGING = 3
USERNAME = "aggregator"


@dataclass(frozen=True, kw_only=True)
class AggregateSettings:
    broker: Broker
    share: JobShare
    listen: Address
    analysis: AnalysisOptions
    state_dir: Path | None


class AggregatorService:
    def __init__(self, settings: AggregateSettings, windows: WindowPublisher, thread: WorkerThread) -> None:
        self._settings = settings
        self._windows = windows
        self._thread = thread
        self._window_s = settings.analysis.window_s
        self._topics = settings.broker.topics
        self._inbox = Inbox(INBOX_BYTES)
        self._receiver = SummaryReceiver(windows, self._inbox, self._topics, self._window_s)
        self._outgoing: deque[tuple[str, bytes]] = deque(maxlen=3 * MAX_STREAMS)
        self._has_outgoing = asyncio.Event()
        self._due_s = self._overdue_s = self._evaluated_s = 0.0
        self._log_once = LogOnce(log)
        self.link = BrokerLink(
            settings.broker,
            filters=self._topics.filters(settings.share),
            on_message=self._inbox.put,
            max_backoff_s=self._window_s,
            username=USERNAME,
            listens=True,
        )

    def latest(self) -> Publication | None:
        is_stale = time.monotonic() - self._evaluated_s > STALE_S + (MAX_SETTLE_WINDOWS + 1) * self._window_s
        return None if is_stale else self._windows.latest

    def metrics(self) -> OwnMetrics:
        metrics = OwnMetrics("stream_svc_")
        self._windows.describe(metrics)
        metrics.describe_link(self.link)
        metrics.counter("messages_received", "Messages from the broker.", lambda: self._inbox.received)
        metrics.gauge(
            "inbox_bytes", "Room taken by messages that wait to be read.", lambda: self._inbox.bytes
        )
        return metrics

    def _settle(self) -> None:
        self._due_s = time.monotonic() + SETTLE_WINDOWS * self._window_s
        self._overdue_s = time.monotonic() + MAX_SETTLE_WINDOWS * self._window_s

    async def use(self, connection: Connection) -> None:
        self._settle()
        buckets = self._settings.share.buckets
        hello = messages.Hello(v=messages.VERSION, buckets=buckets, within_s=self._window_s / 2)
        self._outgoing.appendleft((self._topics.hello, messages.encode(hello)))
        while True:
            self._has_outgoing.clear()
            while self._outgoing:
                topic, payload = self._outgoing.popleft()
                if (
                    await connection.send(topic, payload, retain_s=None if payload else 0)
                    is BrokerAnswer.REFUSED
                ):
                    message = (
                        f"the broker refuses messages on {topic}; is this user an aggregator in its ACL?"
                    )
                    self._log_once.log("refused", message, logging.ERROR)
            await self._has_outgoing.wait()

    async def work(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            if self._inbox.bytes:
                await self._thread(self._receiver.take_batch)
            now_s = time.monotonic()
            if not self.link.is_alive:
                self._settle()
            elif now_s >= (self._overdue_s if self._is_behind() else self._due_s):
                await self._evaluate(now_s)
            if not self._is_behind():
                await pause(stop, GATHER_S)

    def _is_behind(self) -> bool:
        return self._inbox.bytes > INBOX_BYTES // 1000

    async def _evaluate(self, now_s: float) -> None:
        self._due_s = self._overdue_s = max(self._due_s + self._window_s, now_s + self._window_s / 2)
        self._outgoing += await self._thread(self._receiver.evaluate)
        self._has_outgoing.set()
        self._evaluated_s = time.monotonic()
        reading_s = max(self._window_s / 2, READING_PER_JUDGING * (self._evaluated_s - now_s))
        self._overdue_s = max(self._overdue_s, self._evaluated_s + reading_s)


async def serve(settings: AggregateSettings, stop: asyncio.Event) -> None:
    reuse_memory()
    with (
        contextlib.closing(Store(settings.state_dir, "aggregate")) as store,
        contextlib.closing(WorkerThread()) as thread,
    ):
        windows = await thread(WindowPublisher, settings.analysis, store)
        service = AggregatorService(settings, windows, thread)
        app = make_app(service.latest, service.metrics().render, windows.history)
        async with listening(app, settings.listen):
            await alongside(service.work(stop), service.link.keep(service.use))
