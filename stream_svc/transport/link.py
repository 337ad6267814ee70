"""A connection to the broker that is made again whenever it breaks. The only user of aiomqtt."""

import asyncio
import enum
import logging
import random
import secrets
import socket
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

import aiomqtt
from paho.mqtt.client import MQTTMessage
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from stream_svc.model.errors import InputError
from stream_svc.transport.broker import Broker
from stream_svc.transport.bursts import BurstReader
from stream_svc.transport.messages import MAX_MESSAGE_BYTES
from stream_svc.transport.tasks import alongside

log = logging.getLogger(__name__)

KEEPALIVE_S = 15
ANSWER_TIMEOUT_S = 20.0
FIRST_BACKOFF_S = 0.1
# A link that mostly listens cannot tell a silent cluster from a half-open connection. So after the first
# time of silence it asks the broker, after the second it is in doubt, and after the third it connects anew.
ASK_AFTER_S = 1.0
DOUBT_AFTER_S = 3.0
GIVE_UP_AFTER_S = 10.0
# How long a broker queues messages for a lasting session that is away.
SESSION_EXPIRY_S = 3600
# Unacknowledged messages that the broker may have on their way to us. With its default of 20, the rest
# would wait in a queue that drops them, just when thousands of retained messages come at once.
RECEIVE_MAXIMUM = 65_535
# A packet's lengths, number and properties.
HEADER_BYTES = 32

_NO_SUBSCRIBERS = 0x10
_NO_TOPIC = "none"
_client_log = logging.getLogger(__name__ + ".client")
_client_log.setLevel(logging.CRITICAL)  # its errors reach us as exceptions


class BrokerAnswer(enum.Enum):
    TAKEN = enum.auto()
    UNHEARD = enum.auto()  # nobody subscribes; a retained message is kept all the same
    REFUSED = enum.auto()
    TOO_LARGE = enum.auto()


@dataclass(frozen=True, slots=True)
class Message:
    topic: str
    payload: bytes
    retained: bool  # from the broker's store, not fresh from its sender


class Connection(aiomqtt.Client):
    """aiomqtt drops the broker's reason codes and limits, so its callbacks are extended to keep them.

    They are private, which is why pyproject.toml pins its minor version, and paho's.
    """

    on_message: Callable[[Message], None]
    reads_in_bursts = False
    heard_s = 0.0  # when the broker last sent anything
    _max_packet_bytes = 1 << 28
    _reason: ReasonCode | None = None

    async def send(self, topic: str, payload: bytes, *, retain_s: int | None = None) -> BrokerAnswer:
        """Publish at QoS 1 and wait for the answer. One call at a time.

        With `retain_s` the broker keeps it for that long; 0 sets no limit.
        """
        if HEADER_BYTES + len(topic.encode()) + len(payload) > self._max_packet_bytes:
            return BrokerAnswer.TOO_LARGE
        properties = _properties(PacketTypes.PUBLISH, MessageExpiryInterval=retain_s) if retain_s else None
        await self.publish(topic, payload, qos=1, retain=retain_s is not None, properties=properties)
        assert self._reason is not None
        if self._reason.is_failure:
            return BrokerAnswer.REFUSED
        return BrokerAnswer.UNHEARD if self._reason.value == _NO_SUBSCRIBERS else BrokerAnswer.TAKEN

    def _on_connect(self, client: Any, data: Any, flags: Any, reason: Any, properties: Any = None) -> None:
        self._max_packet_bytes = getattr(properties, "MaximumPacketSize", self._max_packet_bytes)
        super()._on_connect(client, data, flags, reason, properties)

    def _on_disconnect(self, client: Any, data: Any, flags: Any, reason: Any, properties: Any = None) -> None:
        if not self._connected.done():
            # With TLS 1.3 this is how a refused certificate looks; aiomqtt would wait for its timeout.
            self._connected.set_exception(aiomqtt.MqttError("the broker closed the connection"))
        super()._on_disconnect(client, data, flags, reason, properties)

    def _on_publish(self, client: Any, data: Any, mid: int, reason: Any, properties: Any) -> None:
        self._reason = reason
        super()._on_publish(client, data, mid, reason, properties)

    def _on_message(self, client: Any, data: Any, message: MQTTMessage) -> None:
        self._take(message.topic, bytes(message.payload), bool(message.retain))

    def _take(self, topic: str, payload: bytes, retained: bool) -> None:
        self.heard_s = time.monotonic()
        self.on_message(Message(topic, payload, retained))

    def _on_socket_open(self, client: Any, data: Any, sock: Any) -> None:
        super()._on_socket_open(client, data, sock)
        if self.reads_in_bursts:  # its reader replaces the one that aiomqtt has just asked for
            self._loop.call_soon_threadsafe(BurstReader(client, self._take, self._fail).await_data)

    def _fail(self, error: Exception) -> None:
        if not self._disconnected.done():
            self._disconnected.set_exception(error)

    async def until_silent(self) -> None:
        while True:
            await asyncio.sleep(self.heard_s + ASK_AFTER_S - time.monotonic())
            if time.monotonic() - self.heard_s >= ASK_AFTER_S:
                asked_s = time.monotonic()
                try:  # any broker answers this, whatever its ACL, and nobody else hears of it
                    await self.unsubscribe(_NO_TOPIC, timeout=GIVE_UP_AFTER_S - ASK_AFTER_S)
                except aiomqtt.MqttError:
                    if self.heard_s < asked_s:
                        raise aiomqtt.MqttError("the broker has stopped answering") from None
                self.heard_s = time.monotonic()

    async def until_broken(self) -> None:
        await asyncio.shield(self._disconnected)
        raise aiomqtt.MqttError("the broker closed the connection")

    def abandon(self) -> None:
        """Close a socket that a failed or cancelled exchange has left open."""
        self._client._sock_close()
        for outcome in (self._connected, self._disconnected):
            if outcome.done() and not outcome.cancelled():
                outcome.exception()


class BrokerLink:
    def __init__(
        self,
        broker: Broker,
        *,
        filters: Sequence[str],
        on_message: Callable[[Message], None],
        max_backoff_s: float,
        username: str | None = None,
        will: tuple[str, bytes] | None = None,
        session: str | None = None,
        listens: bool = False,
    ) -> None:
        """`username` is for a password that comes without one. With `session`, the broker queues for us."""
        self.connected = False
        self.reconnects = 0
        self._broker = broker
        self._filters = filters
        self._on_message = on_message
        self._max_backoff_s = max_backoff_s
        self._username = username
        self._will = aiomqtt.Will(*will, qos=1) if will else None
        self._session = session
        self._listens = listens
        self._connection: Connection | None = None
        self.has_connected = False
        self._problem: str | None = None

    @property
    def is_alive(self) -> bool:
        """Of a link that `listens`: the silence of others is theirs, not this link's."""
        heard_s = self._connection.heard_s if self._connection else 0.0
        return self.connected and time.monotonic() - heard_s < DOUBT_AFTER_S

    async def keep(self, use: Callable[[Connection], Coroutine[Any, Any, None]]) -> None:
        """Call `use` on each new connection, until it returns."""
        backoff_s = FIRST_BACKOFF_S
        loop = asyncio.get_running_loop()
        while True:
            started_s = loop.time()
            try:
                return await self._connect_and(use)
            except (aiomqtt.MqttError, OSError, ValueError) as error:
                self._report(error)
            if loop.time() - started_s > self._max_backoff_s:
                backoff_s = FIRST_BACKOFF_S
            # Jitter keeps thousands of nodes from coming back in the same instant.
            await asyncio.sleep(random.uniform(backoff_s / 2, backoff_s))
            backoff_s = min(2 * backoff_s, self._max_backoff_s)

    async def _connect_and(self, use: Callable[[Connection], Coroutine[Any, Any, None]]) -> None:
        connection = self._new_connection()
        try:
            await connection.__aenter__()
            await alongside(self._subscribe_and(use, connection), connection.until_broken())
            await connection.__aexit__(None, None, None)
        finally:
            self.connected = False
            connection.abandon()

    async def _subscribe_and(
        self, use: Callable[[Connection], Coroutine[Any, Any, None]], connection: Connection
    ) -> None:
        answers = await connection.subscribe([(topic, 1) for topic in self._filters])
        for topic, answer in zip(self._filters, answers, strict=False):
            if isinstance(answer, ReasonCode) and answer.is_failure:
                raise InputError(f"the subscription to {topic} was refused: {answer}")
        self.reconnects += self.has_connected
        self.connected = self.has_connected = True
        self._problem = None
        log.info("connected to %s", self._broker)
        self._connection, connection.heard_s = connection, time.monotonic()
        await (alongside(use(connection), connection.until_silent()) if self._listens else use(connection))

    def _new_connection(self) -> Connection:
        broker, password = self._broker, self._broker.password()
        properties = _properties(
            PacketTypes.CONNECT,
            ReceiveMaximum=RECEIVE_MAXIMUM,
            # Above our limit, so that a message somewhat too large still arrives and is counted.
            MaximumPacketSize=2 * MAX_MESSAGE_BYTES,
            SessionExpiryInterval=SESSION_EXPIRY_S if self._session else 0,
        )
        connection = Connection(
            broker.host,
            broker.port,
            username=broker.username or (self._username if password is not None else None),
            password=password,
            identifier=f"stream-svc-{self._session or secrets.token_hex(6)}",
            clean_start=self._session is None,
            protocol=aiomqtt.ProtocolVersion.V5,
            properties=properties,
            will=self._will,
            tls_context=broker.tls_context(),
            keepalive=KEEPALIVE_S,
            timeout=ANSWER_TIMEOUT_S,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
            logger=_client_log,
        )
        connection.on_message, connection.reads_in_bursts = self._on_message, self._listens
        return connection

    def _report(self, error: Exception) -> None:
        # paho's words for a socket that was closed.
        problem = "it was lost" if "Unspecified error" in str(error) else str(error)
        if problem != self._problem:
            self._problem = problem
            log.warning("no connection to %s: %s; trying again", self._broker, problem)


def _properties(packet: int, **values: int) -> Properties:
    properties = Properties(packet)  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(properties, name, value)
    return properties
