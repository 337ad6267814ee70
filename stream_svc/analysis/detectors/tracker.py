"""Findings over time: which are open, since when, and which have ended."""

from collections import deque

import msgspec

from stream_svc.model.findings import Finding

MAX_CLEARED = 32


class FindingTracker:
    def __init__(self) -> None:
        self.open: dict[str, Finding] = {}
        self.cleared: deque[Finding] = deque(maxlen=MAX_CLEARED)

    def update(self, found: list[Finding], now: str | None) -> list[Finding]:
        """The open findings, costliest first. What an alert is keyed by stays as it was first found."""
        current = {}
        for finding in found:
            before = self.open.get(finding.id)
            if before is not None:
                since = before.since or finding.since
                finding = msgspec.structs.replace(finding, since=since, subject=before.subject)
            current[finding.id] = finding if finding.since else msgspec.structs.replace(finding, since=now)
        for ended in self.open.values():
            if ended.id not in current and ended.confidence == "high":
                self.cleared.appendleft(
                    msgspec.structs.replace(ended, evidence=ended.evidence | {"cleared": now})
                )
        self.open = current
        return sorted(current.values(), key=lambda finding: (-(finding.lost_ratio or 0), finding.confidence))
