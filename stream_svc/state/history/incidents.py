"""Every finding of high confidence, kept after its job has gone.

The finding tracker says when an episode begins and ends. Its job, id and `since` are the key here, so an
episode that is reported again, as after a restart, stays one incident. Those that the tracker cannot end,
because their job is over or gone, are ended here.
"""

import logging
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping

import msgspec

from stream_svc.analysis.aggregator import JobResult
from stream_svc.model.findings import Finding, timestamp
from stream_svc.model.incidents import Incident
from stream_svc.model.options import AnalysisOptions
from stream_svc.model.report import ENDED_STATUSES
from stream_svc.state.history.cards import CardRecords
from stream_svc.state.history.entries import HistoryEntry, entry_of, key_of, read_entry
from stream_svc.state.history.query import IncidentQuery
from stream_svc.state.store import INCIDENTS, Changes

log = logging.getLogger(__name__)

DAY_S = 86_400
# Of JSON in all, which is also held in memory. Beyond it, those that were seen longest ago go first.
MAX_HISTORY_BYTES = 128 << 20
# `card_incidents` looks so far back, from the last full hour.
RECENT_S = 30 * DAY_S
# An open incident that does not change is written this often, for its `last_seen`.
REWRITE_S = 60


class IncidentHistory:
    """`incidents_json`, `cards_json` and the fields of `cards` may be read from any thread."""

    def __init__(self, options: AnalysisOptions, *, on_disk: bool) -> None:
        self.cards = CardRecords()
        self.bytes = 0
        self.evicted = 0  # for lack of room, before their time
        self._options, self._on_disk = options, on_disk
        self._entries: OrderedDict[str, HistoryEntry] = OrderedDict()  # in the order of `last_seen`
        self._open: dict[str, float | None] = {}  # since when each has waited to be reported again
        self._reported: dict[str, Finding] = {}  # by the last window
        self._changes: Changes = {}
        self._mutex = threading.Lock()

    def load(self, stored: Mapping[str, bytes], now_s: float) -> int:
        """Gives the number of damaged values. Each is lost alone."""
        entries, damaged = {}, []
        for key, value in stored.items():
            try:
                entry = read_entry(value)
                entry.incident()  # a fault found later would stop every window that tries to end it
                entries[key] = entry
            except (ValueError, RecursionError):
                damaged.append(key)
        for key in sorted(entries, key=lambda key: entries[key].last_seen):
            self._put(key, entries[key])
        self._changes = {INCIDENTS + key: None for key in damaged}
        if damaged:
            log.error("%d stored incidents are damaged, and are left out", len(damaged))
        self._refresh_cards(now_s)
        return len(damaged)

    def record(self, results: Iterable[JobResult], now_s: float) -> None:
        now, rewrite_before = _time(now_s), _time(now_s - REWRITE_S)
        before, self._reported, jobs = self._reported, {}, set()
        for result in results:
            report = result.report
            jobs.add(report.job)
            is_over = report.status in ENDED_STATUSES
            for finding in (*result.closed, *report.findings):
                if finding.confidence != "high":
                    continue
                key = key_of(report.job, finding.id, finding.since)
                known = self._entries.get(key)
                if is_over or finding.until:
                    # The first end stands: the tracker closes an ended job's findings only when it restarts.
                    until = (known and known.until) or finding.until or timestamp(result.alive_ns) or now
                    finding = msgspec.structs.replace(finding, until=until)
                self._reported[key] = finding
                is_due = not finding.until and (known is None or known.last_seen <= rewrite_before)
                if is_due or finding != before.get(key):
                    self._put(key, entry_of(_incident(finding, result, known, now)))
        self._end_unreported(jobs, now_s)
        self._drop_old(now_s)
        self._refresh_cards(now_s)

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, {}
        return changes

    def incidents_json(self, query: IncidentQuery) -> bytes:
        with self._mutex:
            entries = list(dict.values(self._entries))  # their order takes much longer to follow
        matches = query.matches(entries)
        listed = [msgspec.Raw(entry.json) for entry in matches[: query.limit]]
        return msgspec.json.encode({"incidents": listed, "total": len(matches), **self._keeping()})

    def cards_json(self) -> bytes:
        return msgspec.json.encode({"cards": self.cards.costliest_first, **self._keeping()})

    def _keeping(self) -> dict[str, object]:
        return {
            "storage": "disk" if self._on_disk else "memory",
            "retention_days": self._options.retention_days,
        }

    def _end_unreported(self, jobs: set[str], now_s: float) -> None:
        """After a restart, a job has as long to be heard of again as it would have had to expire."""
        for key, waiting_s in list(self._open.items()):
            entry = self._entries[key]
            if key in self._reported:
                self._open[key] = None
            elif entry.job in jobs or now_s - (waiting_s or now_s) > self._options.expire_s:
                until = max(entry.last_seen, entry.since)
                self._put(key, entry_of(msgspec.structs.replace(entry.incident(), until=until)))
            else:
                self._open[key] = waiting_s or now_s

    def _drop_old(self, now_s: float) -> None:
        kept_from = _time(now_s - self._options.retention_days * DAY_S)
        excess, gone = self.bytes - MAX_HISTORY_BYTES, []
        for key, entry in self._entries.items():
            is_old = entry.last_seen < kept_from
            if not is_old and excess <= 0:
                break
            if not is_old or key not in self._reported:
                gone.append(key)
                excess -= len(entry.json)
                self.evicted += not is_old
        for key in gone:
            self._put(key, None)

    def _refresh_cards(self, now_s: float) -> None:
        self.cards.refresh(_time(now_s // 3600 * 3600 - RECENT_S))

    def _put(self, key: str, entry: HistoryEntry | None) -> None:
        with self._mutex:
            former = self._entries.get(key)
            if former and not (entry and entry.last_seen == former.last_seen):
                del self._entries[key]
            if entry:
                self._entries[key] = entry
        if former:
            self.cards.remove(key, former)
            self.bytes -= len(former.json)
            self._open.pop(key, None)
        if entry:
            self.cards.add(key, entry)
            self.bytes += len(entry.json)
            if not entry.until:
                self._open[key] = None
        if self._on_disk:
            self._changes[INCIDENTS + key] = entry.json if entry else None


def _time(unix_s: float) -> str:
    return timestamp(unix_s * 1e9) or ""


def _incident(finding: Finding, result: JobResult, known: HistoryEntry | None, now: str) -> Incident:
    # An episode that a restart has closed belongs to the attempt before, which may have had another size.
    size = known.world_size if known and finding.until else None
    size = size or result.report.world_size or result.report.ranks_seen or None
    lost_s, since = finding.lost_seconds, finding.since or now
    until = finding.until and max(finding.until, since)  # they may be of two clocks
    return Incident(
        **msgspec.structs.asdict(msgspec.structs.replace(finding, since=since, until=until)),
        job=result.report.job,
        last_seen=now,
        world_size=size,
        lost_card_seconds=None if lost_s is None or size is None else round(lost_s * size, 3),
    )
