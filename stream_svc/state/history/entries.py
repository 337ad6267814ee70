"""An incident as it is kept: the JSON that is stored and served, beside the few fields that are searched.

That JSON is public and only ever gains keys, so it needs no upgrades.
"""

import msgspec

from stream_svc.model.findings import Culprit
from stream_svc.model.incidents import Incident

# A stall of thousands of ranks must not push other incidents out. Its largest evidence goes first.
MAX_INCIDENT_BYTES = 64 << 10


class HistoryEntry(msgspec.Struct, kw_only=True, gc=False):
    job: str
    id: str
    kind: str
    since: str
    last_seen: str
    culprits: tuple[Culprit, ...]
    until: str | None = None
    cause: str | None = None
    world_size: int | None = None
    lost_card_seconds: float = 0.0
    json: bytes = b""

    def incident(self) -> Incident:
        return msgspec.json.decode(self.json, type=Incident)


_decode = msgspec.json.Decoder(HistoryEntry).decode


def key_of(job: str, finding_id: str, since: str | None) -> str:
    return msgspec.json.encode((job, finding_id, since)).decode()


def read_entry(json: bytes) -> HistoryEntry:
    """Raises `msgspec.DecodeError`."""
    entry = _decode(json)
    entry.json = json
    return entry


def entry_of(incident: Incident) -> HistoryEntry:
    json = msgspec.json.encode(incident)
    if (excess := len(json) - MAX_INCIDENT_BYTES) > 0:
        evidence, left_out = dict(incident.evidence), []
        sizes = {key: len(msgspec.json.encode(value)) for key, value in evidence.items()}
        for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if excess > 0:
                del evidence[key]
                left_out.append(key)
                excess -= sizes[key]
        json = msgspec.json.encode(
            msgspec.structs.replace(incident, evidence=evidence | {"left_out": left_out})
        )
    return read_entry(json)
