"""The lists of cards and incidents for a person."""

from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from stream_svc.model.incidents import CardRecord, Incident
from stream_svc.model.text import printable

MAX_CARDS = 20

_CARD_HEAD = ("node", "device", "incidents", "jobs", "card-hours lost", "last seen", "causes")
_INCIDENT_HEAD = ("since", "until", "job", "kind", "card-hours lost", "summary")


class HistoryLists(msgspec.Struct):
    cards: list[CardRecord]
    incidents: list[Incident]
    total: int
    storage: Literal["disk", "memory"]


def history_lines(lists: HistoryLists) -> Iterator[str]:
    yield "Cards and nodes, costliest first" if lists.cards else "No card or node has been a culprit."
    yield from _table(_CARD_HEAD, [_card_row(card) for card in lists.cards[:MAX_CARDS]])
    if len(lists.cards) > MAX_CARDS:
        yield f"  ... and {len(lists.cards) - MAX_CARDS:,} more; --json has them all"
    yield ""
    yield "Incidents, newest first" if lists.total else "No incidents."
    yield from _table(_INCIDENT_HEAD, [_incident_row(incident) for incident in lists.incidents])
    if lists.total > len(lists.incidents):
        yield f"  ... and {lists.total - len(lists.incidents):,} more; raise --limit"
    if lists.storage == "memory":
        yield "\nThis service has no --state-dir, so its history ends with it."


def _card_row(card: CardRecord) -> tuple[object, ...]:
    device = "(node)" if card.device is None else card.device
    causes = ", ".join(f"{cause} {count}" for cause, count in sorted(card.causes.items()))
    return (
        card.node,
        device,
        card.incidents,
        card.jobs,
        _hours(card.lost_card_seconds),
        card.last_seen,
        causes,
    )


def _incident_row(each: Incident) -> tuple[object, ...]:
    return each.since, each.until or "open", each.job, each.kind, _hours(each.lost_card_seconds), each.summary


def _hours(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds / 3600:,.2f}"


def _table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """One line for each row, however long, so that it can be searched."""
    cells = [[printable(str(cell)) for cell in row] for row in (head, *rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
