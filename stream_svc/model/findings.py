"""What the product has concluded. The field names are those of the JSON report."""

from typing import Any, Literal

import msgspec

Kind = Literal[
    "slow_rank",
    "slow_stage",
    "uneven_load",
    "slow_link",
    "stall",
    "algorithm",
    "kernel_error",
    "assemble_overlap",
]
Cause = Literal["device", "host", "unknown", "unreachable"]
Confidence = Literal["low", "high"]


class Culprit(msgspec.Struct, frozen=True):
    rank: int
    node: str | None = None
    device: int | None = None


class Finding(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str  # `<kind>/<subject>`, perhaps with more after it; stable while the finding lasts
    kind: Kind
    subject: str  # its rank, stage, group or kernel: the label of `finding_active`
    culprits: list[Culprit]
    confidence: Confidence
    summary: str  # one sentence: what, where, what it costs
    evidence: dict[str, Any]  # plain JSON values
    action: str = ""  # what to check next
    cause: Cause | None = None
    since: str | None = None  # RFC 3339, UTC
    lost_ratio: float | None = None
    stage: int | None = None
    group: str | None = None
