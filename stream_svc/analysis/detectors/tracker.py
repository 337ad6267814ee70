"""Raises and clears all findings. Each spell of a finding is an episode, with its own start, end and cost.

Detectors keep nothing. In each window they return what they see, and find their notes in the open episodes.
An episode opens when its id is first returned. It closes when the id is no longer returned, or is returned
with `until`, which is also how a fault that is already over is reported.
"""

from collections import deque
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
    level: float = 0.0  # of the signal. This and the following are sums over `steps`
    excess: float = 0.0
    lost_ns: float = 0.0
    alone_ns: float = 0.0  # what would have been lost with no other finding to hide it
    span_ns: float = 0.0
    booked_until_ns: int = 0  # for a link, which is followed by the clock and not by steps


class Episode(Shape):
    finding: Finding
    course: Course | None = None
    baseline: dict[str, float] = {}  # what was known when it was raised, such as the usual times before it


class FindingTrackerState(Shape):
    episodes: list[Episode] = []
    last_steps: dict[str, int] = {}


class FindingTracker:
    def __init__(self, *, live: bool) -> None:
        self.episodes: dict[str, Episode] = {}  # the open ones, by id
        self.cleared: deque[Finding] = deque(maxlen=MAX_CLEARED_LIVE if live else MAX_CLEARED)  # newest first
        # By id: where the last episode of this attempt ended. Earlier steps cannot raise another.
        self.last_steps = BoundedDict[str, int](MAX_CLEARED)
        self._untaken: deque[Finding] = deque(maxlen=MAX_CLEARED)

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
        absent = {key for key, each in self.episodes.items() if kinds is None or each.finding.kind in kinds}
        for each in seen:
            episode = each if isinstance(each, Episode) else Episode(each)
            before = self.episodes.get(episode.finding.id)
            finding = _continued(episode.finding, before, now_ns)
            if finding.until and not before and self._is_cleared(finding):
                continue
            self.episodes[finding.id] = replace(episode, finding=finding)
            absent.discard(finding.id)
            if finding.until:
                self._close(finding.id, now_ns)
        for key in sorted(absent):
            self._close(key, now_ns)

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
        return FindingTrackerState(list(self.episodes.values()), dict(self.last_steps))

    def load(self, state: FindingTrackerState) -> None:
        self.episodes = {episode.finding.id: episode for episode in state.episodes}
        self.last_steps.update(state.last_steps)


def _continued(finding: Finding, before: Episode | None, now_ns: float) -> Finding:
    """What an alert is keyed by stays as it was first found."""
    if before is None:
        return replace(finding, since=finding.since or timestamp(now_ns))
    return replace(finding, since=before.finding.since or finding.since, subject=before.finding.subject)
