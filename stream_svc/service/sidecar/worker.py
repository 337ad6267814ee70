"""The sidecar's blocking part: it reads, stores its state with each summary, and prepares snapshots.

Nothing is offered to the broker until the state that produced it is stored. So after a crash a
sequence number is either sent again with the same content or was never seen.
"""

import random
import time
from collections import deque
from dataclasses import dataclass

import msgspec

from stream_svc.model.summary import CALLS, Summary
from stream_svc.service.node import Node, NodeJob, NodeSettings
from stream_svc.sources.watcher import TICK_S
from stream_svc.state.store import Changes, Store
from stream_svc.transport import topics
from stream_svc.transport.codec import encode_summary
from stream_svc.transport.messages import Hello, Request, Unusable
from stream_svc.transport.outbox import Outbox

# A summary goes early once it holds this many calls, so that a backlog makes no huge message.
CALLS_PER_SUMMARY = 50_000
# It also goes early when a call is unfinished and nothing has followed for this long: perhaps a hang.
STUCK_S = 1.5
# Snapshots follow a busy job this often, and a quiet one after two windows.
SNAPSHOT_S = 60.0
# They are renewed this often, well before the broker lets them lapse.
RENEW_S = 3600.0
# A sidecar whose reading has hung for this long, as on a dead network disk, stops claiming to be alive.
HUNG_S = 60.0
# Requests that wait for the worker.
MAX_ORDERS = 1024


@dataclass(frozen=True)
class Position:
    epoch: int
    sequence: int


class SidecarWorker:
    """The event loop may read `positions`, pop `snapshots` and append to `orders`."""

    def __init__(self, settings: NodeSettings, store: Store, *, window_s: float, outbox_bytes: int) -> None:
        self.node = Node(settings, store)
        self.outbox = Outbox(store, outbox_bytes)
        self.orders: deque[Hello | Request] = deque(maxlen=MAX_ORDERS)
        self.snapshots: dict[str, bytes] = {}
        self.positions: dict[str, Position] = {}  # as stored, of the jobs that have not expired
        self._store = store
        self._window_s = window_s
        self._expired = set(store.read("expired/"))
        self._changes: Changes = {}
        self._wanted_s: dict[str, float] = {}
        self._snapped: dict[str, tuple[int, float]] = {}  # the sequence and time of the last snapshot
        self._flushed_s = -window_s
        self._stepped_s = time.monotonic()
        self._note_positions()

    @property
    def healthy(self) -> bool:
        return not self._store.failing and time.monotonic() - self._stepped_s < HUNG_S

    def idle_s(self) -> float:
        return 0 if self.node.busy and not self._store.failing else min(TICK_S, self._window_s)

    def step(self) -> None:
        self._stepped_s = now_s = time.monotonic()
        # Until the state can be stored again, the records wait in their files.
        if self._store.failing:
            if not self.outbox.commit({}):
                return
            self._note_positions()
        self.node.read(time.time())
        while self.orders:
            self._obey(self.orders.popleft(), now_s)
        wanted = [name for name, job in self.node.jobs.items() if self._wants_snapshot(name, job, now_s)]
        if wanted or self._changes or self._is_due(now_s):
            self._flush(wanted, now_s)

    def finish(self) -> None:
        if not self._store.failing:
            self.node.read_what_is_left()
        self._flush(list(self.node.jobs), time.monotonic())

    def _obey(self, order: Hello | Request, now_s: float) -> None:
        if isinstance(order, Hello):
            for name in self.positions:
                if topics.bucket(name) in order.buckets:
                    self._want(name, now_s + random.uniform(0, order.within_s))
        elif order.action == "snapshot" and order.job in self.positions:
            self._want(order.job, now_s)
        elif order.action == "expire" and self.positions.get(order.job) == Position(
            order.epoch, order.sequence
        ):
            self._expired.add(order.job)
            self._changes[f"expired/{order.job}"] = b""

    def _want(self, name: str, due_s: float) -> None:
        self._wanted_s[name] = min(due_s, self._wanted_s.get(name, due_s))

    def _wants_snapshot(self, name: str, job: NodeJob, now_s: float) -> bool:
        if name not in self.positions:
            return False
        sequence, snapped_s = self._snapped.setdefault(name, (0, now_s))
        if self._wanted_s.get(name, snapped_s + RENEW_S) <= now_s:
            return True
        is_quiet = time.time() - job.news_s >= max(2 * self._window_s, STUCK_S)
        return sequence != job.sequence and (is_quiet or now_s - snapped_s >= SNAPSHOT_S)

    def _is_due(self, now_s: float) -> bool:
        if now_s - self._flushed_s >= self._window_s:
            return self.node.has_changes
        return any(
            job.calls >= CALLS_PER_SUMMARY or (job.may_be_stuck and time.time() - job.news_s >= STUCK_S)
            for job in self.node.jobs.values()
        )

    def _flush(self, wanted: list[str], now_s: float) -> None:
        summaries = self.node.summaries()
        revived = self._expired & {summary.job for summary in summaries}
        for name in revived | (self._expired - self.node.jobs.keys()):
            self._expired.remove(name)
            self._changes[f"expired/{name}"] = None
        changes, self._changes = self.node.take_changes() | self._changes, {}
        self._flushed_s = now_s
        encoded = [(summary.job, self._encode(summary)) for summary in summaries]
        if not self.outbox.commit(changes, [(name, payload) for name, payload in encoded if payload]):
            return
        self._note_positions()
        for name in {*wanted, *revived} & self.positions.keys():
            job = self.node.jobs[name]
            self._wanted_s.pop(name, None)
            self._snapped[name] = job.sequence, now_s
            if payload := self._encode(job.summariser.snapshot()):
                self.snapshots[name] = payload

    def _note_positions(self) -> None:
        self.positions = {
            name: Position(job.epoch, job.sequence)
            for name, job in self.node.jobs.items()
            if job.sequence and name not in self._expired
        }
        self._snapped = {name: each for name, each in self._snapped.items() if name in self.positions}
        self._wanted_s = {name: each for name, each in self._wanted_s.items() if name in self.positions}

    def _encode(self, summary: Summary) -> bytes | None:
        """Too large a summary is cut down, at worst to its totals."""
        totals_only = Summary(
            job=summary.job,
            node=summary.node,
            epoch=summary.epoch,
            sequence=summary.sequence,
            totals=summary.totals,
        )
        for version in (summary, msgspec.structs.replace(summary, calls=CALLS.rows()), totals_only):
            try:
                return encode_summary(version)
            except (Unusable, OverflowError, UnicodeError):
                self.outbox.count_shed("too_large")
        return None
