"""Raises and clears all findings. Each spell of a finding is an episode, with its own start, end and cost.

Detectors keep nothing. In each window they return what they see, and find their notes in the open episodes.
An episode opens when its id is first returned. It closes when the id is no longer returned, or is returned
with `until`, which is also how a fault that is already over is reported.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from stream_svc.model.bounded import BoundedDict
from stream_svc.model.findings import Finding, timestamp
from stream_svc.model.state import Shape

# Closed episodes in a live report. Finished files have no history of incidents, so theirs lists more.
MAX_CLEARED_LIVE = 32
MAX_CLEARED = 4096


class Course(Shape, kw_only=True):
    """The steps of an episode, added up as they pass: the first of them soon leave the history."""

    signal: str  # the measure that raised it, and so the one that ends it
    first_step: int
    last_step: int  # the latest that showed the fault
    steps: int = 0
    high_steps: int = 0
    longest_lull: int = 0  # in steps; a fault that has come back before is given longer to come again
    excess: float = 0.0  # this and the following are sums over `steps`
    lost_ns: float = 0.0
    span_ns: float = 0.0


class Episode(Shape):
    finding: Finding
    course: Course | None = None
    baseline: dict[str, float] = {}  # what was usual before it, where the job's own past is the measure


class FindingTrackerState(Shape):
    episodes: list[Episode] = []
    lost_s: dict[str, float] = {}
    last_steps: dict[str, int] = {}


class FindingTracker:
    def __init__(self, *, live: bool) -> None:
        self.episodes: dict[str, Episode] = {}  # the open ones, by id
        self.cleared: deque[Finding] = deque(maxlen=MAX_CLEARED_LIVE if live else MAX_CLEARED)  # newest first
        self.lost_s: dict[str, float] = defaultdict(float)  # by kind, of high confidence; it never falls
        # By id: where the last episode of this attempt ended. Earlier steps cannot raise another.
        self.last_steps = BoundedDict[str, int](MAX_CLEARED)
        self._untaken: deque[Finding] = deque(maxlen=MAX_CLEARED)
        self._updated_ns: float | None = None

    @property
    def open(self) -> dict[str, Finding]:
        return {key: episode.finding for key, episode in self.episodes.items()}

    def findings(self) -> list[Finding]:
        """The open ones, costliest first."""
        return sorted(self.open.values(), key=lambda each: (-(each.lost_ratio or 0), each.confidence))

    def update(
        self, seen: Iterable[Finding | Episode], now_ns: float, kinds: Collection[str] | None = None
    ) -> None:
        """With `kinds`, only those were looked for, and episodes of other kinds stay as they are."""
        elapsed_s = 0.0
        if kinds is None:
            elapsed_s, self._updated_ns = max(now_ns - (self._updated_ns or now_ns), 0) / 1e9, now_ns
        absent = {key for key, each in self.episodes.items() if kinds is None or each.finding.kind in kinds}
        newly_lost_s: dict[str, float] = defaultdict(float)
        for each in seen:
            episode = each if isinstance(each, Episode) else Episode(each)
            before = self.episodes.get(episode.finding.id)
            finding = _continued(episode.finding, before.finding if before else None, now_ns, elapsed_s)
            if finding.until and not before and self._is_cleared(finding):
                continue
            # Ranks wait for the slowest, so the costs of several culprits do not add up.
            added_s = _counted_s(finding) - (_counted_s(before.finding) if before else 0)
            newly_lost_s[finding.kind] = max(newly_lost_s[finding.kind], added_s)
            self.episodes[finding.id] = replace(episode, finding=finding)
            absent.discard(finding.id)
            if finding.until:
                self._close(finding.id, now_ns)
        for key in sorted(absent):
            self._close(key, now_ns)
        for kind, seconds in newly_lost_s.items():
            if seconds:
                self.lost_s[kind] += seconds

    def end_attempt(self, now_ns: float, kinds: Collection[str] | None = None) -> None:
        """The next one numbers its steps anew."""
        self.update([], now_ns, kinds)
        self.last_steps.clear()

    def take_closed(self) -> list[Finding]:
        """Each closed episode of high confidence once, oldest first."""
        closed = list(self._untaken)
        self._untaken.clear()
        return closed

    def _is_cleared(self, finding: Finding) -> bool:
        return any((each.id, each.since) == (finding.id, finding.since) for each in self.cleared)

    def _close(self, key: str, now_ns: float) -> None:
        episode = self.episodes.pop(key)
        finding, now = episode.finding, timestamp(now_ns)
        if episode.course:
            self.last_steps.renew(key, episode.course.last_step)
        if finding.confidence == "high":
            finding = replace(
                finding, until=finding.until or now, evidence=finding.evidence | {"cleared": now}
            )
            self.cleared.appendleft(finding)
            self._untaken.append(finding)

    def save(self) -> FindingTrackerState:
        return FindingTrackerState(list(self.episodes.values()), dict(self.lost_s), dict(self.last_steps))

    def load(self, state: FindingTrackerState) -> None:
        self.episodes = {episode.finding.id: episode for episode in state.episodes}
        self.lost_s.update(state.lost_s)
        self.last_steps.update(state.last_steps)


def _continued(finding: Finding, before: Finding | None, now_ns: float, elapsed_s: float) -> Finding:
    """What an alert is keyed by stays as it was first found. A cost that is not stated grows with time."""
    if before is None:
        return replace(finding, since=finding.since or timestamp(now_ns))
    lost_s = finding.lost_seconds
    if lost_s is None and finding.lost_ratio is not None:
        lost_s = round((before.lost_seconds or 0) + finding.lost_ratio * elapsed_s, 6)
    return replace(finding, since=before.since or finding.since, subject=before.subject, lost_seconds=lost_s)


def _counted_s(finding: Finding) -> float:
    return (finding.lost_seconds or 0) if finding.confidence == "high" else 0
