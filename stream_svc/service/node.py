"""The node's half: what the watcher reads goes to the summariser of its job."""

import logging
import time
from collections.abc import Container, Coroutine, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from stream_svc.analysis.node.summariser import Summariser
from stream_svc.model.activity import IN_FLIGHT, Activity
from stream_svc.model.communication_kernels import ExtraKernels
from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import Notice, ReadStats
from stream_svc.model.reading import Reading
from stream_svc.model.state import Shape
from stream_svc.model.summary import Summary
from stream_svc.service.clock import steady_time
from stream_svc.service.job_names import JobNaming
from stream_svc.service.log_once import LogOnce
from stream_svc.service.unreadable_jobs import by_job
from stream_svc.sources.files.names import display_path
from stream_svc.sources.kinds import KINDS
from stream_svc.sources.mqtt.source import MqttSource
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.watcher import InputUpdate, Watcher
from stream_svc.state.parts import LOST, STATE_LOST, load_part, loss_notice, pack_part, unpack_part
from stream_svc.state.store import Changes, Store
from stream_svc.transport.broker import Broker

log = logging.getLogger(__name__)

# Jobs that a node remembers. One more displaces the job that has been quiet for longest.
MAX_JOBS = 64
# After a stop, what has been written meanwhile is still read for this long.
LAST_READ_S = 1.0
# A source that goes away concerns the jobs that had data this lately.
RECENT_S = 600.0

_JOB_BEGINS_ANEW = (
    "reading goes on and nothing counts twice, but its groups, its unfinished calls and what was not yet "
    "summarised are lost"
)


@dataclass(frozen=True, kw_only=True)
class NodeSettings:
    paths: tuple[Path, ...]
    brokers: tuple[Broker, ...] = ()  # `mqtt://` sources
    node: str
    naming: JobNaming = field(default_factory=JobNaming)
    rank_map: Mapping[str, int] = field(default_factory=dict)
    communication_kernels: ExtraKernels = ()


class NodeJobState(Shape):
    sender: str
    epoch: int
    sequence: int
    news_s: float


@dataclass(kw_only=True)
class NodeJob:
    summariser: Summariser
    sender: str
    epoch: int
    sequence: int = 0  # of its latest summary
    news_s: float = 0.0
    # Since its latest summary:
    calls: int = 0
    may_be_stuck: bool = False

    def save(self) -> NodeJobState:
        return NodeJobState(self.sender, self.epoch, self.sequence, self.news_s)


class Node:
    def __init__(self, settings: NodeSettings, store: Store | None, *, rests: bool = False) -> None:
        """It goes on from what `store` holds. With `rests`, call `wake` before results are published."""
        self._store = store or Store(None, "")
        naming, state_dir = settings.naming, self._store.folder
        options = ReadOptions(
            rank_map=settings.rank_map,
            communication_kernels=settings.communication_kernels,
            node=settings.node,
            job_of=lambda path: naming.fixed or naming.by_path(path),
        )
        self.watcher = Watcher(settings.paths, KINDS, options, live=True, rests=rests)
        self._subscribed = [MqttSource(broker, options, state_dir) for broker in settings.brokers]
        self._feeds: dict[str, Watcher | MqttSource] = {"input": self.watcher}
        self._feeds |= {source.name: source for source in self._subscribed}
        self.jobs: dict[str, NodeJob] = {}
        self._settings = settings
        self._job_of_input: dict[str, str] = {}
        self._changed_jobs: set[str] = set()
        self._shared_unreadable: object = None
        self._last_epoch = 0
        self._log_once = LogOnce(log)
        self._load(self._store)

    @property
    def busy(self) -> bool:
        return any(feed.busy for feed in self._feeds.values())

    @property
    def has_changes(self) -> bool:
        return bool(self._changed_jobs) or self.watcher.has_changes or self.watcher.has_resting

    @property
    def sources_unconnected(self) -> int:
        return sum(not source.link.connected for source in self._subscribed)

    def subscriptions(self) -> list[Coroutine[Any, Any, None]]:
        """To be run on the event loop for as long as the node reads."""
        return [source.subscribe() for source in self._subscribed]

    def read(self, now_s: float) -> None:
        """One round of each source."""
        for feed in self._feeds.values():
            for update in feed.round():
                self._take(update, now_s)
        self._share_unreadable(now_s)

    def wake(self, now_s: float) -> None:
        for update in self.watcher.wake():
            self._take(update, now_s)

    def _share_unreadable(self, now_s: float) -> None:
        """Tell each job which of its files and sources cannot be read."""
        files = self.watcher.unreadable
        brokers = [notice for source in self._subscribed if (notice := source.outage)]
        state = files, brokers, len(self._job_of_input), len(self.jobs)
        # At a start, the inputs that are yet to be polled may hold the file's job, or more such files.
        if state == self._shared_unreadable or (self.busy and (not self.jobs or not self._shared_unreadable)):
            return
        self._shared_unreadable = state
        for notice in (*files, *brokers):
            self._log_once.notice(notice)
        watched = {
            name
            for name, job in self.jobs.items()
            if now_s - job.news_s < RECENT_S or job.summariser.unreadable
        }
        shares = by_job(files, self._settings.naming, self._job_of_input, watched)
        for name in shares.keys() - self.jobs.keys():
            self._open_job(name, now_s)
        for name, job in self.jobs.items():
            job.summariser.note_unreadable(shares.get(name, []) + (brokers if name in watched else []))
            if job.summariser.has_news:
                self._changed_jobs.add(name)

    def read_what_is_left(self) -> None:
        deadline_s = time.monotonic() + LAST_READ_S
        for feed in self._feeds.values():
            feed.hurry()
        self.read(steady_time())
        while self.busy and time.monotonic() < deadline_s:
            self.read(steady_time())

    def _take(self, update: InputUpdate, now_s: float) -> None:
        for notice in update.result.stats.notices:
            self._log_once.notice(notice)
            self._store.load_failures += notice.reason == STATE_LOST
        for name, reading in self._by_job(update).items():
            job = self.jobs.get(name) or self._open_job(name, now_s)
            self._add(job, reading, update, now_s)
            job.news_s = now_s
            job.calls += sum(len(activity.collectives) for activity in reading.activities)
            job.may_be_stuck |= any(map(_may_be_stuck, reading.activities))
            self._changed_jobs.add(name)

    def summaries(self, settling: Container[str] | None = None) -> list[Summary]:
        """One for each job that has news. Only the jobs in `settling` may settle calls; by default, all."""
        summaries = []
        for name, job in self.jobs.items():
            if job.summariser.has_news:
                summaries.append(
                    job.summariser.settled_summary(is_asked=settling is None or name in settling)
                )
                job.sequence = summaries[-1].sequence
                self._changed_jobs.add(name)
            job.calls, job.may_be_stuck = 0, False
        return summaries

    def take_changes(self) -> Changes:
        """What must be stored, all at once, to go on from here."""
        changes: Changes = {}
        is_stored = self._store.folder is not None
        for prefix, feed in self._feeds.items():
            for key, state in feed.take_changes(pack=is_stored).items():
                if state is None:
                    self._job_of_input.pop(key, None)
                owner = self._job_of_input.get(key)
                changes[f"{prefix}/{key}"] = state
                changes[f"job_of/{key}"] = owner.encode() if owner else None
        for name in self._changed_jobs if is_stored else ():
            changes[f"job/{name}"] = changes[f"summariser/{name}"] = None
            if job := self.jobs.get(name):
                changes[f"job/{name}"] = pack_part("node job", job.save, f"job {name}")
                changes[f"summariser/{name}"] = pack_part("summariser", job.summariser.save, f"job {name}")
        self._changed_jobs.clear()
        return changes if is_stored else {}

    def _load(self, store: Store) -> None:
        for prefix, feed in self._feeds.items():
            feed.load(store.read(f"{prefix}/"))
        owners = store.read("job_of/")
        self._job_of_input = {key: name.decode() for key, name in owners.items() if not name.startswith(LOST)}
        lost = {}
        for name, value in store.read("job/").items():
            try:
                state = unpack_part("node job", value, NodeJobState)
                self._last_epoch = max(self._last_epoch, state.epoch)
                summariser = Summariser(name, state.sender, state.epoch)
                load_part(
                    "summariser", store.get(f"summariser/{name}") or LOST + b"it is missing", summariser
                )
                self.jobs[name] = NodeJob(summariser=summariser, **msgspec.structs.asdict(state))
            except InputError as error:
                lost[name] = loss_notice(f"job {name} on {self._settings.node}", error, _JOB_BEGINS_ANEW)
        # The aggregator adds up a sender's epochs, and the inputs keep their places: nothing counts twice.
        for name, notice in lost.items():
            self._store.load_failures += 1
            self._log_once.notice(notice)
            self._open_job(name, steady_time()).summariser.add(
                Reading(stats=ReadStats(notices=[notice])), steady_time()
            )
            self._changed_jobs.add(name)

    def _by_job(self, update: InputUpdate) -> dict[str, Reading]:
        """Activities may name their job. The rest goes to the job that their input had last."""
        result, naming = update.result, self._settings.naming
        chosen = naming.fixed or update.job or naming.by_path(update.path)
        owner = chosen or self._job_of_input.get(update.key or "")
        readings: dict[str, Reading] = {}
        for activity in result.activities:
            owner = chosen or naming.by_data(activity.info.job)
            readings.setdefault(owner, Reading()).activities.append(activity)
        if (result.activities or chosen) and update.key and owner:
            self._job_of_input[update.key] = owner
        if owner is None and result.logs and update.path:
            owner = self._job_beside(update.path)
        if owner is None and len(self.jobs) == 1:
            [owner] = self.jobs
        stats = result.stats
        if owner is None and (result.groups or result.findings or result.logs or _counts_anything(stats)):
            owner = naming.by_data(None)
        if owner is not None and (
            result.groups or result.findings or result.logs or any(vars(stats).values())
        ):
            reading = readings.setdefault(owner, Reading())
            reading.groups, reading.findings, reading.stats = result.groups, result.findings, stats
            reading.logs = result.logs
        return readings

    def _job_beside(self, log: Path) -> str | None:
        """A log names no job. It is that of the inputs in or below its folder, if they agree."""
        jobs = {job for key, job in self._job_of_input.items() if f"{log.parent}/" in f"{key}/"}
        return jobs.pop() if len(jobs) == 1 else None

    def _add(self, job: NodeJob, reading: Reading, update: InputUpdate, now_s: float) -> None:
        try:
            job.summariser.add(reading, now_s)
        except Exception as error:  # one input must not end the service
            log.debug("%s: summarising", update.path, exc_info=True)
            notice = Notice(
                display_path(update.path or ""), "summary_failed", f"skipped after an error: {error!r}"
            )
            self._log_once.notice(notice)
            failure = Reading()
            failure.stats.reject(notice.path, notice.reason, notice.message)
            job.summariser.add(failure, now_s)

    def _open_job(self, name: str, now_s: float) -> NodeJob:
        if len(self.jobs) >= MAX_JOBS:
            quietest = min(self.jobs, key=lambda other: self.jobs[other].news_s)
            del self.jobs[quietest]
            self._changed_jobs.add(quietest)
        # Each job has its own epoch, since one that was displaced comes back without its totals.
        epoch = self._last_epoch = max(int(now_s * 1000), self._last_epoch + 1)
        sender = self._settings.node
        self.jobs[name] = NodeJob(summariser=Summariser(name, sender, epoch), sender=sender, epoch=epoch)
        log.info("following job %s", name)
        return self.jobs[name]


def _counts_anything(stats: ReadStats) -> bool:
    return bool(stats.records or stats.rejected or stats.mishaps or stats.unmatched or stats.kernel_checks)


def _may_be_stuck(activity: Activity) -> bool:
    unfinished = (activity.collectives["end_ns"] == IN_FLIGHT).any()
    return bool(unfinished or activity.is_dump or activity.exit or activity.stack)
