"""The filters of a list of incidents."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from operator import attrgetter
from typing import Annotated

import msgspec

from stream_svc.model.errors import InputError
from stream_svc.model.findings import timestamp
from stream_svc.state.history.entries import HistoryEntry

DEFAULT_LIMIT = 1000

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


class IncidentQuery(msgspec.Struct, kw_only=True):
    job: str | None = None
    kind: str | None = None
    node: str | None = None  # of a culprit
    device: int | None = None  # of the same culprit
    since: str | None = None  # as `timestamp` writes it: they began then or later
    limit: Annotated[int, msgspec.Meta(ge=0)] = DEFAULT_LIMIT

    def matches(self, entries: list[HistoryEntry]) -> list[HistoryEntry]:
        """All of them, newest first."""
        if self.job is not None:
            entries = [entry for entry in entries if entry.job == self.job]
        if self.kind is not None:
            entries = [entry for entry in entries if entry.kind == self.kind]
        if self.since is not None:
            entries = [entry for entry in entries if entry.since >= self.since]
        if self.node is not None or self.device is not None:
            entries = list(filter(self._names_culprit, entries))
        return sorted(entries, key=attrgetter("since"))[::-1]

    def _names_culprit(self, entry: HistoryEntry) -> bool:
        for culprit in entry.culprits:
            if self.node in (None, culprit.node) and self.device in (None, culprit.device):
                return True
        return False


def parse_query(filters: Mapping[str, str], now_s: float) -> IncidentQuery:
    """An empty filter is none, as a form sends it."""
    try:
        given = {name: value for name, value in filters.items() if value}
        query = msgspec.convert(given, IncidentQuery, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"a bad filter: {error}") from error
    if query.since is not None:
        query.since = timestamp(min(max(_unix_seconds(query.since, now_s) * 1e9, 1), 9e18))
    return query


def _unix_seconds(text: str, now_s: float) -> float:
    if match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhdw]?)", text):
        return now_s - float(match[1]) * _UNIT_SECONDS[match[2]] if match[2] else float(match[1])
    try:
        # In an address, the plus of an offset arrives as a space.
        time = datetime.fromisoformat(re.sub(r"(:\S+) (?=\d\d:\d\d$)", r"\1+", text.upper()))
    except ValueError as error:
        forms = "a time such as 2026-12-01T12:00:00Z, Unix seconds, or an age such as 7d"
        raise InputError(f"`since` is {forms}, not `{text[:80]}`") from error
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
