"""Each card's record across jobs.

A slow rank stands against its card, unless the cause is its host: then it stands against the node.
Load stands against nobody. Nor does a stall or a crash, which is most often the program's doing and would
outweigh all else, unless the card has hung or the node has gone.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from operator import attrgetter

from stream_svc.model.incidents import CardRecord
from stream_svc.state.history.entries import HistoryEntry

MAX_RECENT_JOBS = 8

CardName = tuple[str, int | None]  # a node and a device; without a device, the node itself

# Kinds and causes.
_AGAINST_CARD = {("slow_rank", "device"), ("slow_rank", "unknown"), ("stall", "device")}
_AGAINST_NODE = {("slow_rank", "host"), ("stall", "unreachable")}


class CardRecords:
    """`refresh` adds up only the cards whose incidents have changed, and replaces the public fields."""

    def __init__(self) -> None:
        self.costliest_first: list[CardRecord] = []
        self.recent_device_faults: dict[CardName, int] = {}
        self._entries: defaultdict[CardName, dict[str, HistoryEntry]] = defaultdict(dict)
        self._records: dict[CardName, CardRecord] = {}
        self._changed: set[CardName] = set()
        self._recent_from = ""

    def add(self, key: str, entry: HistoryEntry) -> None:
        for card in set(_charged(entry)):
            self._entries[card][key] = entry
            self._changed.add(card)

    def remove(self, key: str, entry: HistoryEntry) -> None:
        for card in set(_charged(entry)):
            del self._entries[card][key]
            self._changed.add(card)

    def refresh(self, recent_from: str) -> None:
        if recent_from != self._recent_from:
            self._changed.update(self.recent_device_faults)
            self._recent_from = recent_from
        if not self._changed:
            return
        faults = dict(self.recent_device_faults)
        for card in self._changed:
            faults.pop(card, None)
            self._records.pop(card, None)
            if not (entries := self._entries[card].values()):
                del self._entries[card]
                continue
            self._records[card] = _record(card, entries)
            count = sum(each.cause == "device" and each.last_seen >= recent_from for each in entries)
            if count and card[1] is not None:
                faults[card] = count
        self._changed.clear()
        self.recent_device_faults = faults
        order = attrgetter("lost_card_seconds", "jobs", "incidents", "last_seen", "node")
        self.costliest_first = sorted(self._records.values(), key=order, reverse=True)


def _charged(entry: HistoryEntry) -> list[CardName]:
    is_card = (entry.kind, entry.cause) in _AGAINST_CARD
    if not is_card and (entry.kind, entry.cause) not in _AGAINST_NODE:
        return []
    return [(each.node, each.device if is_card else None) for each in entry.culprits if each.node]


def _record(card: CardName, entries: Collection[HistoryEntry]) -> CardRecord:
    latest_first = sorted(entries, key=attrgetter("last_seen"), reverse=True)
    jobs = list(dict.fromkeys(entry.job for entry in latest_first))
    return CardRecord(
        node=card[0],
        device=card[1],
        incidents=len(entries),
        jobs=len(jobs),
        lost_card_seconds=round(sum(_share(card, entry) for entry in entries), 3),
        last_seen=latest_first[0].last_seen,
        open=sum(not entry.until for entry in entries),
        causes=dict(Counter(str(entry.cause) for entry in entries)),
        recent_jobs=jobs[:MAX_RECENT_JOBS],
    )


def _share(card: CardName, entry: HistoryEntry) -> float:
    """Several culprits share an incident's cost equally."""
    if len(entry.culprits) == 1:
        return entry.lost_card_seconds
    return entry.lost_card_seconds * _charged(entry).count(card) / len(entry.culprits)
