"""An `mqtt://` source: events and chunks of raw captures that any producer publishes."""

import asyncio
import contextlib
import hashlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from stream_svc.formats.lines.events import EventParser
from stream_svc.model.bounded import BoundedDict
from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import Notice, ReadStats
from stream_svc.sources.capture.reader import KIND as CAPTURES
from stream_svc.sources.communication import mark_communication
from stream_svc.sources.files.names import display_path
from stream_svc.sources.mqtt.spool import Spool
from stream_svc.sources.reader import ReadOptions, ReadResult
from stream_svc.sources.watcher import ROUND_S, InputUpdate, Watcher
from stream_svc.state.parts import load_part, loss_notice, pack_part
from stream_svc.state.store import Changes
from stream_svc.transport import messages
from stream_svc.transport.broker import Broker
from stream_svc.transport.inbox import Inbox
from stream_svc.transport.link import BrokerLink, Connection, Message

INBOX_BYTES = 64 << 20
MAX_BACKOFF_S = 2.0
# Pairs of a node and a job whose events are followed. The one heard from longest ago is forgotten.
MAX_SENDERS = 4096

_EVENTS = "events:"
_Sender = tuple[str, str]  # node and job


class MqttSource:
    """`subscribe` runs on the event loop; the rest is used as a `Watcher` is, by the worker thread."""

    def __init__(self, broker: Broker, options: ReadOptions, state_dir: Path | None) -> None:
        self.name = "mqtt-" + _digest(f"{broker} {broker.node}")
        self._broker = broker
        self._inbox = Inbox(INBOX_BYTES)
        self._temporary = None if state_dir else tempfile.TemporaryDirectory(prefix="stream-svc-")
        folder = Path(self._temporary.name if self._temporary else state_dir or "").absolute() / self.name
        folder.mkdir(exist_ok=True)
        self._spool = Spool(folder)
        # The files are rebuilt here, but their processes run elsewhere.
        self._communication_kernels = options.communication_kernels
        spooled = replace(options, node=None, job_of=self._job_of)
        self._watcher = Watcher([folder], [CAPTURES], spooled, live=True)
        self._changed: set[_Sender] = set()
        self._parsers = BoundedDict[_Sender, EventParser](
            MAX_SENDERS, on_evict=lambda sender, _: self._changed.add(sender)
        )
        self._stats: defaultdict[_Sender | None, ReadStats] = defaultdict(ReadStats)  # for the next round
        self.link = BrokerLink(
            broker,
            filters=[broker.topics.records(broker.node)],
            on_message=self._inbox.put,
            max_backoff_s=MAX_BACKOFF_S,
            username=options.node,
            listens=True,
            session=_digest(f"{options.node} {folder}") if state_dir else None,
        )

    async def subscribe(self) -> None:
        async def listen(_connection: Connection) -> None:
            await asyncio.Event().wait()

        await self.link.keep(listen)

    @property
    def busy(self) -> bool:
        return self._inbox.bytes > 0 or self._watcher.busy

    @property
    def outage(self) -> Notice | None:
        if self.link.connected or not self.link.has_connected:
            return None
        return Notice(str(self._broker), "source_away", "the connection to this broker is lost")

    def hurry(self) -> None:
        self._watcher.hurry()

    def round(self) -> Iterator[InputUpdate]:
        self._take_messages()
        holding = {sender for sender, parser in self._parsers.items() if parser.buffer.held_rows}
        for sender in self._stats.keys() | holding:
            result = ReadResult(stats=self._stats.pop(sender, ReadStats()))
            if sender and sender in self._parsers:
                reading = self._parsers[sender].release(now_ns=time.time_ns())
                for activity in reading.activities:
                    mark_communication(activity, self._communication_kernels)
                result.activities, result.groups = reading.activities, reading.groups
                result.stats.add(reading.stats)
                self._changed.add(sender)
            yield _from(sender, InputUpdate(None, None, result))
        for update in self._watcher.round():
            yield _from(self._spool.sender_of(update.path) if update.path else None, update)

    def take_changes(self, *, pack: bool = True) -> Changes:
        changes = self._watcher.take_changes(pack=pack)
        for sender in self._changed if pack else ():
            key, parser = _EVENTS + msgspec.json.encode(sender).decode(), self._parsers.get(sender)
            changes[key] = pack_part("mqtt events", parser.save, self._origin(sender)) if parser else None
        self._changed.clear()
        return changes

    def load(self, saved: Mapping[str, bytes]) -> None:
        self._watcher.load({key: state for key, state in saved.items() if not key.startswith(_EVENTS)})
        for key in saved:
            with contextlib.suppress(msgspec.DecodeError):  # a capture's key, or one that is damaged
                self._load_parser(msgspec.json.decode(key.removeprefix(_EVENTS), type=_Sender), saved[key])

    def _load_parser(self, sender: _Sender, state: bytes) -> None:
        try:
            load_part("mqtt events", state, self._parser(sender))
        except InputError as error:
            del self._parsers[sender]
            self._changed.add(sender)
            consequence = "events that were held back are lost, as is what `rank` and `group` events had said"
            self._stats[sender].notices.append(loss_notice(self._origin(sender), error, consequence))

    def _take_messages(self) -> None:
        if dropped := self._inbox.take_dropped():
            cause = "messages come faster than they can be read"
            self._stats[None].reject(str(self._broker), "overload", cause, dropped)
        deadline_s = time.monotonic() + ROUND_S
        for message in self._inbox.drain():
            sender = None
            try:
                node, job, levels = self._broker.topics.parse_records_topic(message.topic)
                sender = node, job
                self._take(message, sender, levels, self._stats[sender])
            except Exception as error:  # one message must not end the service
                reason = "unreadable" if isinstance(error, OSError) else "bad_message"
                cause = str(error) if isinstance(error, InputError | OSError) else repr(error)
                self._stats[sender].reject(display_path(message.topic), reason, display_path(cause))
            if time.monotonic() > deadline_s:
                break

    def _take(self, message: Message, sender: _Sender, levels: list[str], stats: ReadStats) -> None:
        if not message.payload:
            return  # a retained message is being cleared
        topic = display_path(message.topic)
        if levels[0] == "capture":
            chunk = messages.decode(message.payload, messages.Chunk)
            if missing := self._spool.write(*sender, "/".join(levels[1:]), chunk):
                stats.reject(
                    topic, "chunk_lost", f"{missing} bytes before offset {chunk.offset} have not come"
                )
        elif levels[0] != "events":
            raise InputError("after the job, the topic must go on with `events` or `capture`")
        elif message.retained:
            raise InputError("events must not be retained: they would count again at every connection")
        elif len(message.payload) > messages.MAX_MESSAGE_BYTES:
            raise InputError(f"a message may have {messages.MAX_MESSAGE_BYTES >> 20} MiB")
        else:
            self._parser(sender).feed_packed(topic, message.payload, stats)

    def _parser(self, sender: _Sender) -> EventParser:
        parser = self._parsers.get(sender) or EventParser(self._origin(sender))
        self._parsers.renew(sender, parser)
        return parser

    def _origin(self, sender: _Sender) -> str:
        return f"{self._broker} {sender[0]}"

    def _job_of(self, path: Path) -> str | None:
        sender = self._spool.sender_of(path)
        return sender[1] if sender else None


def _from(sender: _Sender | None, update: InputUpdate) -> InputUpdate:
    """The topic says whose data it is, whatever the data says."""
    if sender is None:
        return update
    for activity in update.result.activities:
        activity.info = msgspec.structs.replace(activity.info, node=sender[0])
    return replace(update, job=sender[1])


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:12]
