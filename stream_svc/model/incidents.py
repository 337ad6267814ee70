"""What the fleet remembers. The field names are those of the JSON routes."""

import msgspec

from stream_svc.model.findings import Finding


class Incident(Finding, kw_only=True):
    """One episode of a finding of high confidence. It is open while it has no `until`."""

    job: str
    last_seen: str  # when the service last reported it, on its own clock; retention counts from here
    world_size: int | None = None
    lost_card_seconds: float | None = None  # all of the job's cards wait, not only the culprit


class CardRecord(msgspec.Struct, frozen=True, kw_only=True):
    node: str
    device: int | None  # None is the node itself
    incidents: int
    jobs: int
    lost_card_seconds: float
    last_seen: str
    open: int
    causes: dict[str, int]
    recent_jobs: list[str]
