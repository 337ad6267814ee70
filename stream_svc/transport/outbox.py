"""Summaries that wait for the broker, stored together with the state that produced them."""

import contextlib
import logging
import re
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from stream_svc.state.parts import LOST
from stream_svc.state.store import OUTBOX, Changes, Store

log = logging.getLogger(__name__)

# What a stored message costs beyond its payload; it also bounds their number.
OVERHEAD_BYTES = 512

_KEY = re.compile(OUTBOX + "(?P<number>[0-9a-f]{16})/(?P<job>.*)", re.DOTALL)
_WHY = {
    "outbox_full": "the outbox is full",
    "no_aggregator": "no aggregator is subscribed",
    "too_large": "a message is too large",
    "undeliverable": "the broker disconnects on a message",
    "damaged": "a stored message is damaged",
}


@dataclass(eq=False)
class OutboxEntry:
    number: int
    job: str
    size: int
    queued_s: float = field(default_factory=time.monotonic)
    attempts: int = 0

    @property
    def key(self) -> str:
        return f"{OUTBOX}{self.number:016x}/{self.job}"


class Outbox:
    """The worker thread adds, and the event loop takes. A message is offered only once it is stored."""

    def __init__(self, store: Store, limit_bytes: int) -> None:
        self.shed: Counter[str] = Counter()
        self._store = store
        self._limit_bytes = limit_bytes
        self._entries: dict[int, OutboxEntry] = {}
        self._unstored: list[OutboxEntry] = []
        self._removed: list[str] = []  # keys, to be deleted with the next commit
        self._said: set[str] = set()
        self._mutex = threading.RLock()
        for key, size in store.sizes(OUTBOX).items():
            if match := _KEY.fullmatch(str(key)):
                number = int(match["number"], 16)
                self._entries[number] = OutboxEntry(number, match["job"], size + OVERHEAD_BYTES)
            else:
                self._removed.append(key)
                self.count_shed("damaged")
        self._next_number = max(self._entries, default=0) + 1
        self.bytes = sum(entry.size for entry in self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def commit(self, changes: Changes, messages: Iterable[tuple[str, bytes]] = ()) -> bool:
        """Store `changes` and each `(job, payload)`, all or nothing. What fails joins the next commit."""
        changes = dict(changes)
        for job, payload in messages:
            self._unstored.append(OutboxEntry(self._next_number, job, len(payload) + OVERHEAD_BYTES))
            changes[self._unstored[-1].key] = payload
            self._next_number += 1
        needed = sum(entry.size for entry in self._unstored)
        with self._mutex:
            while self._entries and self.bytes + needed > self._limit_bytes:
                self.give_up(next(iter(self._entries.values())), "outbox_full")
            changes |= dict.fromkeys(self._removed)
            self._removed.clear()
        if not self._store.commit(changes):
            return False
        with self._mutex:
            self._entries |= {entry.number: entry for entry in self._unstored}
            self.bytes += needed
        self._unstored.clear()
        return True

    def waiting(self) -> list[OutboxEntry]:
        """Oldest first."""
        with self._mutex:
            return list(self._entries.values())

    def payload(self, entry: OutboxEntry) -> bytes | None:
        """None if it has been shed meanwhile, or is damaged."""
        with contextlib.suppress(sqlite3.Error):
            payload = self._store.get(entry.key) if entry.number in self._entries else None
            if payload is not None and not payload.startswith(LOST):
                return payload
        self.give_up(entry, "damaged")
        return None

    def delivered(self, entry: OutboxEntry) -> None:
        self._remove(entry)
        self._said.clear()

    def give_up(self, entry: OutboxEntry, reason: str) -> None:
        if self._remove(entry):
            self.count_shed(reason)

    def count_shed(self, reason: str) -> None:
        self.shed[reason] += 1
        if reason not in self._said:
            self._said.add(reason)
            log.warning("%s: shedding the detail of single calls; totals are kept", _WHY[reason])

    def _remove(self, entry: OutboxEntry) -> bool:
        with self._mutex:
            if self._entries.pop(entry.number, None) is None:
                return False
            self.bytes -= entry.size
            self._removed.append(entry.key)
            return True
