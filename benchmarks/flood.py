"""Publishes for thousands of sidecars. A client library would take more CPU than the aggregator does."""

import contextlib
import socket
import threading
import time

from stream_svc.service.sidecar.publisher import RETAIN_S
from stream_svc.transport.topics import MessageKind

# MQTT 5, with a clean start, no keep-alive and no name.
_CONNECT = b"\x10\x0d\x00\x04MQTT\x05\x02\x00\x00\x00\x00\x00"
_PUBLISH_AT_QOS_1, _RETAIN = 0x32, 0x01
_EXPIRY = b"\x05\x02" + RETAIN_S.to_bytes(4)


class Flood:
    def __init__(self, broker):
        self._socket = socket.create_connection(("127.0.0.1", broker.port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(_CONNECT)
        self._sent = 0
        threading.Thread(target=self._discard_answers, daemon=True).start()

    def publish(self, messages, within_s):
        """Topics and payloads, spread evenly. All but heartbeats are retained, as a sidecar's are."""
        started_s = time.monotonic()
        for index, (topic, payload) in enumerate(messages, 1):
            self._socket.sendall(self._packet(topic, payload))
            if (early_s := started_s + within_s * index / len(messages) - time.monotonic()) > 0:
                time.sleep(early_s)

    def close(self):
        self._socket.close()

    def _packet(self, topic, payload):
        self._sent += 1
        is_retained, name = not topic.endswith(MessageKind.HEARTBEAT), topic.encode()
        number, properties = (self._sent % 0xFFFF + 1).to_bytes(2), _EXPIRY if is_retained else b"\0"
        body = len(name).to_bytes(2) + name + number + properties + payload
        header, length = [_PUBLISH_AT_QOS_1 | _RETAIN * is_retained], len(body)
        while length:
            length, low = divmod(length, 128)
            header.append(low | 0x80 * bool(length))
        return bytes(header) + body

    def _discard_answers(self):
        with contextlib.suppress(OSError):
            while self._socket.recv(1 << 16):
                time.sleep(0.05)
