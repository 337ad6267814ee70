"""The aggregator's blocking part: it decodes messages, and works out what to ask of their senders."""

import time
from dataclasses import dataclass

from stream_svc.model.errors import InputError
from stream_svc.service.aggregator.windows import WindowPublisher
from stream_svc.service.clock import steady_time
from stream_svc.transport import messages
from stream_svc.transport.codec import decode_summary
from stream_svc.transport.inbox import Inbox
from stream_svc.transport.link import Message
from stream_svc.transport.messages import VERSION, Heartbeat, Packed, Request, Versioned
from stream_svc.transport.topics import MessageKind, NodeTopic, Topics

# Pairs of a job and a node that are tracked: several jobs on each node of a very large cluster.
MAX_STREAMS = 100_000
# The worker returns to the event loop at least this often, so that windows close on time.
BATCH_S = 0.1
# A snapshot is asked for again after this many windows. Sooner would add to an overload.
ASK_AGAIN_WINDOWS = 3


@dataclass(slots=True)
class _JobStream:
    """One node's messages about one job."""

    epoch: int
    sequence: int = 0
    # Messages up to this number were missed, and no snapshot has made up for them.
    missed: int = 0
    asked_s: float | None = None
    is_whole: bool = False  # a snapshot has been taken, and no message has been dropped since
    summary_s: float = 0.0  # when the last came
    offers_settling: bool = False  # and has not been answered


class SummaryReceiver:
    def __init__(self, windows: WindowPublisher, inbox: Inbox, topics: Topics, window_s: float) -> None:
        self._windows = windows
        self._inbox = inbox
        self._topics = topics
        self._window_s = window_s
        self._streams: dict[str, dict[str, _JobStream]] = {}  # by node, then job
        self._stream_count = 0
        self._heard: set[str] = set()  # nodes known to be up; a retained message does not show that

    def take_batch(self) -> None:
        deadline_s = time.monotonic() + BATCH_S
        if dropped := self._inbox.take_dropped():
            self._windows.drop(
                "overload", "the broker", "messages come faster than they can be used", dropped
            )
        for message in self._inbox.drain():
            self._take(message, steady_time())
            if time.monotonic() > deadline_s:
                return

    def evaluate(self) -> list[tuple[str, bytes]]:
        """Close a window. Gives the messages to publish; an empty one clears a retained message."""
        now_s = steady_time()
        for node in self._streams.keys() - self._heard:
            self._windows.aggregator.node_alive(node, False, now_s)
        if not self._windows.evaluate(now_s, {}):
            return []
        current = {result.report.job for result in self._windows.results}
        outgoing = []
        for node, streams in list(self._streams.items()):
            for job, stream in list(streams.items()):
                is_due = stream.asked_s is None or now_s - stream.asked_s > ASK_AGAIN_WINDOWS * self._window_s
                # A job known only by its heartbeats is missing from the results without having expired.
                if job not in current and (not stream.missed or node not in self._heard):
                    outgoing += self._expire(node, job, stream)
                elif stream.missed and is_due and node in self._heard:
                    stream.asked_s = now_s
                    outgoing.append(self._request("snapshot", node, job, stream))
                elif stream.offers_settling:
                    stream.offers_settling = False
                    outgoing.append(self._request("settle", node, job, stream))
        return outgoing

    def _take(self, message: Message, now_s: float) -> None:
        if not message.payload:
            return  # a retained message is being cleared
        sender = "an unknown node"
        try:
            topic = self._topics.parse_node_topic(message.topic)
            sender = topic.node
            if topic.kind == MessageKind.OFFLINE:
                messages.decode(message.payload, Versioned)
                self._heard.discard(sender)
            elif topic.kind == MessageKind.HEARTBEAT:
                self._take_heartbeat(topic, messages.decode(message.payload, Heartbeat))
            else:
                self._take_summary(topic, message, now_s)
        except InputError as error:
            cause = str(error) if error.reason else f"{message.topic[:200]}: {error}"
            self._windows.drop(error.reason or "bad_topic", sender, cause)
        else:
            if topic.kind != MessageKind.OFFLINE and not message.retained:
                self._heard.add(sender)
                self._windows.aggregator.node_alive(sender, True, now_s)

    def _take_heartbeat(self, topic: NodeTopic, beat: Heartbeat) -> None:
        stream = self._stream(topic, beat.epoch)
        if stream.epoch == beat.epoch and beat.sequence > stream.sequence:
            stream.sequence = stream.missed = beat.sequence

    def _take_summary(self, topic: NodeTopic, message: Message, now_s: float) -> None:
        is_known = topic.kind == MessageKind.SNAPSHOT and self._has_its_steps(topic, message, now_s)
        summary = decode_summary(topic, message.payload, ["steps"] if is_known else [])
        stream = self._stream(topic, summary.epoch)
        if message.retained and topic.kind == MessageKind.SUMMARY:
            # Its totals are the latest. Its calls may have been counted before a restart.
            summary = summary.without_increments()
            summary.is_snapshot = True
        is_taken = self._windows.ingest(summary, now_s)
        if stream.epoch != summary.epoch:
            return
        stream.is_whole &= is_taken
        if topic.kind == MessageKind.SNAPSHOT:
            if summary.sequence >= stream.missed:
                stream.missed, stream.is_whole = 0, is_taken
        else:
            stream.summary_s, stream.offers_settling = now_s, summary.offers_settling
            if summary.sequence > stream.sequence + 1:
                stream.missed = summary.sequence - 1
        stream.sequence = max(stream.sequence, summary.sequence)

    def _has_its_steps(self, topic: NodeTopic, snapshot: Message, now_s: float) -> bool:
        """They cost as much as a minute of summaries. Those of a job that has gone quiet are always read."""
        stream = self._streams.get(topic.node, {}).get(topic.job)
        if not stream or stream.missed or not stream.is_whole or now_s - stream.summary_s >= self._window_s:
            return False
        packed = messages.decode(snapshot.payload, Packed)
        return (packed.epoch, packed.sequence) == (stream.epoch, stream.sequence)

    def _stream(self, topic: NodeTopic, epoch: int) -> _JobStream:
        stream = self._streams.get(topic.node, {}).get(topic.job)
        if stream is None:
            if self._stream_count >= MAX_STREAMS:
                raise InputError(f"over {MAX_STREAMS} pairs of a job and a node", "too_many_senders")
            self._stream_count += 1
        if stream is None or epoch > stream.epoch:
            stream = self._streams.setdefault(topic.node, {})[topic.job] = _JobStream(epoch)
        return stream

    def _expire(self, node: str, job: str, stream: _JobStream) -> list[tuple[str, bytes]]:
        del self._streams[node][job]
        self._stream_count -= 1
        if not self._streams[node]:
            del self._streams[node]
            self._heard.discard(node)
        cleared = [
            (self._topics.of_job(kind, node, job), b"")
            for kind in (MessageKind.SUMMARY, MessageKind.SNAPSHOT)
        ]
        return [*cleared, self._request("expire", node, job, stream)]

    def _request(self, action: str, node: str, job: str, stream: _JobStream) -> tuple[str, bytes]:
        request = Request(v=VERSION, action=action, job=job, epoch=stream.epoch, sequence=stream.sequence)
        return self._topics.requests(node), messages.encode(request)
