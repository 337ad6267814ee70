"""Messages on their way from the event loop to the worker thread."""

import threading
from collections import deque
from collections.abc import Iterator

from stream_svc.transport.link import Message

# What a queued message costs beyond its topic and payload.
OVERHEAD_BYTES = 256


class Inbox:
    """When full it drops the oldest messages, since the newest matter most and repair the totals."""

    def __init__(self, limit_bytes: int) -> None:
        self.bytes = 0
        self.received = 0
        self._limit_bytes = limit_bytes
        self._messages: deque[Message] = deque()
        self._dropped = 0
        self._mutex = threading.Lock()

    def put(self, message: Message) -> None:
        with self._mutex:
            self.received += 1
            self._messages.append(message)
            self.bytes += _cost(message)
            while self.bytes > self._limit_bytes:
                self.bytes -= _cost(self._messages.popleft())
                self._dropped += 1

    def drain(self) -> Iterator[Message]:
        while True:
            with self._mutex:
                if not self._messages:
                    return
                message = self._messages.popleft()
                self.bytes -= _cost(message)
            yield message

    def take_dropped(self) -> int:
        with self._mutex:
            dropped, self._dropped = self._dropped, 0
        return dropped


def _cost(message: Message) -> int:
    return len(message.topic) + len(message.payload) + OVERHEAD_BYTES
