"""The sidecar's blocking part: it reads, stores its state with each summary, and prepares snapshots.

Nothing is offered to the broker until the state that produced it is stored. So after a crash a
sequence number is either sent again with the same content or was never seen.
"""

import random
import time
from collections import deque
from dataclasses import dataclass

from stream_svc.model.errors import InputError
from stream_svc.model.summary import Summary
from stream_svc.service.clock import steady_time
from stream_svc.service.node import Node, NodeJob, NodeSettings
from stream_svc.sources.watcher import TICK_S
from stream_svc.state.store import Changes, Store
from stream_svc.transport import topics
from stream_svc.transport.codec import encode_summary
from stream_svc.transport.messages import Hello, Request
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
# Aggregators' requests that wait for the worker.
MAX_REQUESTS = 1024


@dataclass(frozen=True)
class Position:
    epoch: int
    sequence: int


class SidecarWorker:
    """The event loop may read `positions`, pop `snapshots` and append to `requests`."""

    def __init__(self, settings: NodeSettings, store: Store, *, window_s: float, outbox_bytes: int) -> None:
        self.node = Node(settings, store, rests=True)
        self.outbox = Outbox(store, outbox_bytes)
        self.requests: deque[Hello | Request] = deque(maxlen=MAX_REQUESTS)
        self.snapshots: dict[str, bytes] = {}
        self.positions: dict[str, Position] = {}  # as stored, of the jobs that have not expired
        self._store = store
        self._window_s = window_s
        self._expired = set(store.read("expired/"))
        self._settling: set[str] = set()  # jobs whose aggregator has asked for settled calls
        self._changes: Changes = {}
        self._snapshot_due_s: dict[str, float] = {}
        self._last_snapshot: dict[str, tuple[int, float]] = {}  # its sequence and time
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
        self.node.read(steady_time())
        while self.requests:
            self._answer(self.requests.popleft(), now_s)
        wanted = [name for name, job in self.node.jobs.items() if self._wants_snapshot(name, job, now_s)]
        if wanted or self._changes or self._is_due(now_s):
            self.node.wake(steady_time())
            self._flush(wanted, now_s)

    def finish(self) -> None:
        if not self._store.failing:
            self.node.read_what_is_left()
        self._flush(list(self.node.jobs), time.monotonic())

    def _answer(self, request: Hello | Request, now_s: float) -> None:
        if isinstance(request, Hello):
            # The new aggregator may be of an earlier release.
            self._settling = {name for name in self._settling if topics.bucket(name) not in request.buckets}
            for name in self.positions:
                if topics.bucket(name) in request.buckets:
                    self._schedule_snapshot(name, now_s + random.uniform(0, request.within_s))
        elif request.action == "snapshot" and request.job in self.positions:
            self._schedule_snapshot(request.job, now_s)
        elif request.action == "settle" and request.job in self.positions:
            self._settling.add(request.job)
        elif request.action == "expire" and self.positions.get(request.job) == Position(
            request.epoch, request.sequence
        ):
            self._expired.add(request.job)
            self._changes[f"expired/{request.job}"] = b""

    def _schedule_snapshot(self, name: str, due_s: float) -> None:
        self._snapshot_due_s[name] = min(due_s, self._snapshot_due_s.get(name, due_s))

    def _wants_snapshot(self, name: str, job: NodeJob, now_s: float) -> bool:
        if name not in self.positions:
            return False
        sequence, last_s = self._last_snapshot.setdefault(name, (0, now_s))
        if self._snapshot_due_s.get(name, last_s + RENEW_S) <= now_s:
            return True
        is_quiet = steady_time() - job.news_s >= max(2 * self._window_s, STUCK_S)
        return sequence != job.sequence and (is_quiet or now_s - last_s >= SNAPSHOT_S)

    def _is_due(self, now_s: float) -> bool:
        if now_s - self._flushed_s >= self._window_s:
            return self.node.has_changes
        return any(
            job.calls >= CALLS_PER_SUMMARY or (job.may_be_stuck and steady_time() - job.news_s >= STUCK_S)
            for job in self.node.jobs.values()
        )

    def _flush(self, wanted: list[str], now_s: float) -> None:
        summaries = self.node.summaries(self._settling)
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
            self._snapshot_due_s.pop(name, None)
            self._last_snapshot[name] = job.sequence, now_s
            if payload := self._encode(job.summariser.snapshot()):
                self.snapshots[name] = payload

    def _note_positions(self) -> None:
        self.positions = {
            name: Position(job.epoch, job.sequence)
            for name, job in self.node.jobs.items()
            if job.sequence and name not in self._expired
        }
        self._settling &= self.positions.keys()
        for by_job in (self._last_snapshot, self._snapshot_due_s):
            for name in by_job.keys() - self.positions.keys():
                del by_job[name]

    def _encode(self, summary: Summary) -> bytes | None:
        """Too large a summary is cut down, at worst to its totals."""
        totals_only = Summary(
            job=summary.job,
            node=summary.node,
            epoch=summary.epoch,
            sequence=summary.sequence,
            totals=summary.totals,
        )
        for version in (summary, summary.without_increments(), totals_only):
            try:
                return encode_summary(version)
            except (InputError, OverflowError, UnicodeError):
                self.outbox.count_shed("too_large")
        return None
