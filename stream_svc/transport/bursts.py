"""Reads a busy connection in bursts, in paho's place.

For each message paho makes four system calls, builds tables of MQTT's properties and acknowledges it alone.
That costs several times what the message's use does. Every packet but PUBLISH is still left to paho.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from paho.mqtt.client import PUBACK, PUBLISH
from paho.mqtt.enums import MQTTErrorCode

READ_BYTES = 1 << 16
# The event loop has other work too.
MAX_BURST_BYTES = 4 << 20
# Messages gather between bursts, but for no longer than this, and only until there are about so many:
# some brokers let no more than 20 wait for their acknowledgement.
MAX_REST_S = 0.05
BURST_MESSAGES = 16

_PUBACK_HEADER = bytes((PUBACK, 2))


class BurstReader:
    def __init__(
        self,
        client: Any,
        on_message: Callable[[str, bytes, bool], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        """`on_message` takes the topic, the payload, and whether it was retained."""
        self._client, self._socket = client, client.socket()
        self._on_message, self._on_failure = on_message, on_failure
        self._unread = bytearray()
        self._rest_s = MAX_REST_S

    def await_data(self) -> None:
        if self._is_open():
            asyncio.get_running_loop().add_reader(self._socket.fileno(), self._wake)

    def _is_open(self) -> bool:
        return self._socket is not None and self._client.socket() is self._socket

    def _wake(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._burst()

    def _burst(self) -> None:
        if not self._is_open():
            return
        try:
            size, is_lost = self._receive()
            count = self._take_packets()
            if is_lost and self._is_open():
                self._client._loop_rc_handle(MQTTErrorCode.MQTT_ERR_CONN_LOST)
        except Exception as error:  # whatever it is, the link must hear of it and connect anew
            self._on_failure(error)
            return
        if count and size < MAX_BURST_BYTES:
            # The floor lets it grow again soon after a flood.
            self._rest_s = min(max(self._rest_s * min(BURST_MESSAGES / count, 2), 1e-4), MAX_REST_S)
            asyncio.get_running_loop().call_later(self._rest_s, self._burst)
        else:
            self.await_data()

    def _receive(self) -> tuple[int, bool]:
        """How many bytes have come, and whether the connection has ended."""
        size = 0
        try:
            while size < MAX_BURST_BYTES:
                if not (data := self._client._sock_recv(READ_BYTES)):
                    return size, True
                self._unread += data
                size += len(data)
                self._client._last_bytes_received = time.monotonic()
        except OSError as error:
            return size, not isinstance(error, BlockingIOError)
        return size, False

    def _take_packets(self) -> int:
        """Those that are whole. Gives the number of messages among them."""
        unread, start, count, answers = self._unread, 0, 0, bytearray()
        while (body := _counted(unread, start + 1)) and self._is_open():
            header, (first, start) = unread[start], body
            if header & 0xF0 == PUBLISH:
                answers += self._take_message(header, first, start)
                count += 1
            else:
                packet = {"command": header, "packet": unread[first:start], "remaining_length": start - first}
                self._client._in_packet |= packet
                self._client._loop_rc_handle(self._client._packet_handle())
        del unread[:start]
        if answers and self._is_open():
            self._client._packet_queue(PUBACK, answers, 0, 1)
        return count

    def _take_message(self, header: int, first: int, end: int) -> bytes:
        """Gives its acknowledgement. We subscribe at QoS 1 and allow no topic aliases."""
        unread, qos = self._unread, header >> 1 & 3
        topic_end = first + 2 + int.from_bytes(unread[first : first + 2])
        properties = _counted(unread, topic_end + 2 * qos)
        if qos > 1 or properties is None or properties[1] > end:
            raise ValueError("the broker sent a malformed message")
        topic = unread[first + 2 : topic_end].decode()
        self._on_message(topic, bytes(unread[properties[1] : end]), bool(header & 1))
        return _PUBACK_HEADER + unread[topic_end : topic_end + 2] if qos else b""


def _counted(data: bytearray, at: int) -> tuple[int, int] | None:
    """The bounds of the bytes that follow their count, in MQTT's variable width. None until all have come."""
    count = 0
    for place, byte in enumerate(data[at : at + 4]):
        count |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            first = at + place + 1
            return (first, first + count) if first + count <= len(data) else None
    if at + 4 <= len(data):
        raise ValueError("the broker sent a malformed length")
    return None
