"""What a broker sends, read in bursts from one end of a socket pair. It connects to nothing."""

import asyncio
import socket
from collections.abc import Iterator

from paho.mqtt.client import Client, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion

from fuzz.case import Case
from stream_svc.transport.bursts import BurstReader

_PLAIN = b"\x30\x08\x00\x03a/b\x00hi"
_RETAINED = b"\x33\xd4\x01\x00\x03a/b\x00\x07\x05\x02\x00\x00\x00\x3c" + bytes(
    199
)  # at QoS 1, with an expiry
_ANSWERS = b"\x90\x04\x00\x01\x00\x01" + b"\x40\x02\x00\x02" + b"\xd0\x00"  # to a subscription, message, ping


def cases() -> Iterator[Case]:
    seed = _PLAIN + _RETAINED + _ANSWERS + _PLAIN
    assert len(asyncio.run(_messages([seed]))) == 3
    yield Case("stream", seed, _feed)


def _feed(data: bytes) -> None:
    size = len(data) // 7 + 1
    pieces = [data[first : first + size] for first in range(0, len(data), size)]
    assert asyncio.run(_messages(pieces)) == asyncio.run(_messages([data])), "the cuts changed the messages"


async def _messages(pieces: list[bytes]) -> list[tuple[str, bytes, bool]]:
    """Up to the first failure, after which the link would connect anew."""
    messages: list[tuple[str, bytes, bool]] = []
    failures: list[Exception] = []
    ours, brokers = socket.socketpair()
    with ours, brokers:
        ours.setblocking(False)
        client = Client(CallbackAPIVersion.VERSION2, protocol=MQTTv5, reconnect_on_failure=False)
        client._sock = ours
        reader = BurstReader(client, lambda *message: messages.append(message), failures.append)
        for piece in pieces:
            if not failures and client.socket():
                brokers.sendall(piece)
                reader._burst()
    return messages
