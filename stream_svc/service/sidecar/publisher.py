"""The sidecar's part on the event loop: it takes what the worker has stored to the broker."""

import asyncio
import logging
import time

from stream_svc.model.errors import InputError
from stream_svc.service.log_once import LogOnce
from stream_svc.service.sidecar.worker import SidecarWorker
from stream_svc.transport import messages
from stream_svc.transport.broker import Broker
from stream_svc.transport.link import BrokerAnswer, BrokerLink, Connection, Message
from stream_svc.transport.messages import VERSION, Heartbeat, Hello, Request, Versioned
from stream_svc.transport.outbox import OutboxEntry
from stream_svc.transport.tasks import pause
from stream_svc.transport.topics import BUCKETS, MessageKind

log = logging.getLogger(__name__)

# An aggregator takes a node for dead after 5 s at the least, whatever its own window.
MAX_HEARTBEAT_S = 4.0
# How long summaries wait for an aggregator. Any longer, and thousands of nodes would flood a new one.
HOLD_S = 60.0
# The broker keeps a dead sidecar's last summary and snapshot this long, if no aggregator clears it.
RETAIN_S = 24 * 3600
# A message during which this many connections broke is taken to be the cause.
MAX_ATTEMPTS = 8

_OFFLINE = messages.encode(Versioned(v=VERSION))


class Publisher:
    def __init__(self, worker: SidecarWorker, broker: Broker, node: str, window_s: float) -> None:
        self.sent = 0
        self.refused = False
        self._worker = worker
        self._topics = broker.topics
        self._node = node
        self._window_s = window_s
        self._heartbeat_s = min(window_s, MAX_HEARTBEAT_S)
        self._wake = asyncio.Event()
        self._closing = False
        self._spoke_s: dict[str, float] = {}
        self._unheard_since_s: dict[str, float] = {}
        self._retry_s: dict[str, float] = {}
        self._log_once = LogOnce(log)
        self.link = BrokerLink(
            broker,
            filters=[self._topics.hello, self._topics.requests(node)],
            on_message=self._on_message,
            max_backoff_s=window_s,
            username=node,
            will=(self._topics.offline(node), _OFFLINE),
        )

    def wake(self) -> None:
        self._wake.set()

    def close(self) -> None:
        """Make `run` return once all that can be sent has been."""
        self._closing = True
        self._wake.set()

    async def run(self) -> None:
        await self.link.keep(self._use)

    def _on_message(self, message: Message) -> None:
        shape: type[Hello | Request] = Hello if message.topic == self._topics.hello else Request
        try:
            self._worker.requests.append(messages.decode(message.payload, shape))
        except InputError as error:
            self._log_once.log(error.reason, f"ignored a message on {message.topic}: {error}")
        self._retry_s.clear()
        self._wake.set()

    async def _use(self, connection: Connection) -> None:
        # The broker may have lost its retained messages.
        self._worker.requests.append(Hello(v=VERSION, buckets=list(range(BUCKETS)), within_s=0))
        self._retry_s.clear()
        self._unheard_since_s.clear()
        was_healthy = True
        while True:
            self._wake.clear()
            closing = self._closing
            await self._send_summaries(connection)
            await self._send_snapshots(connection)
            is_healthy = self._worker.healthy and not closing
            if is_healthy:
                await self._send_heartbeats(connection)
            elif was_healthy:
                # Otherwise our ranks' silence would look like a stall of theirs.
                await connection.send(self._topics.offline(self._node), _OFFLINE)
            if closing:
                return
            was_healthy = is_healthy
            await pause(self._wake, self._heartbeat_s / 2)

    async def _send_summaries(self, connection: Connection) -> None:
        held = {job for job, retry_s in self._retry_s.items() if time.monotonic() < retry_s}
        for entry in self._worker.outbox.waiting():
            if entry.job not in held and not await self._send_summary(connection, entry):
                held.add(entry.job)
                self._retry_s[entry.job] = time.monotonic() + 2 * self._window_s

    async def _send_summary(self, connection: Connection, entry: OutboxEntry) -> bool:
        """False if it must be tried again later."""
        outbox = self._worker.outbox
        if entry.attempts >= MAX_ATTEMPTS:
            outbox.give_up(entry, "undeliverable")
        payload = await asyncio.to_thread(outbox.payload, entry)
        if payload is None:
            return True
        entry.attempts += 1
        outcome = await self._send(connection, MessageKind.SUMMARY, entry.job, payload)
        entry.attempts = 0
        if outcome is BrokerAnswer.TAKEN:
            self._unheard_since_s.pop(entry.job, None)
            outbox.delivered(entry)
        elif outcome is BrokerAnswer.TOO_LARGE:
            outbox.give_up(entry, "too_large")
        elif outcome is BrokerAnswer.UNHEARD and self._has_waited_enough(entry):
            outbox.give_up(entry, "no_aggregator")
        else:
            return False
        return True

    def _has_waited_enough(self, entry: OutboxEntry) -> bool:
        now_s = time.monotonic()
        return now_s - max(entry.queued_s, self._unheard_since_s.setdefault(entry.job, now_s)) > HOLD_S

    async def _send_snapshots(self, connection: Connection) -> None:
        snapshots = self._worker.snapshots
        for job in list(snapshots):
            if (
                await self._send(connection, MessageKind.SNAPSHOT, job, snapshots.pop(job))
                is BrokerAnswer.TOO_LARGE
            ):
                self._worker.outbox.count_shed("too_large")

    async def _send_heartbeats(self, connection: Connection) -> None:
        positions = self._worker.positions
        self._spoke_s = {job: spoke_s for job, spoke_s in self._spoke_s.items() if job in positions}
        # A heartbeat names the last summary, so it must not overtake that.
        behind = {entry.job for entry in self._worker.outbox.waiting()}
        for job in positions.keys() - behind:
            if time.monotonic() - self._spoke_s.get(job, 0) >= self._heartbeat_s:
                beat = Heartbeat(v=VERSION, epoch=positions[job].epoch, sequence=positions[job].sequence)
                await self._send(connection, MessageKind.HEARTBEAT, job, messages.encode(beat))

    async def _send(
        self, connection: Connection, kind: MessageKind, job: str, payload: bytes
    ) -> BrokerAnswer:
        topic = self._topics.of_job(kind, self._node, job)
        outcome = await connection.send(
            topic, payload, retain_s=None if kind == MessageKind.HEARTBEAT else RETAIN_S
        )
        self._spoke_s[job] = time.monotonic()
        self.sent += outcome is BrokerAnswer.TAKEN
        self.refused = outcome is BrokerAnswer.REFUSED
        if self.refused:
            message = f"the broker refuses messages on {topic}; does its ACL let this user be {self._node}?"
            self._log_once.log("refused", message, logging.ERROR)
        return outcome
