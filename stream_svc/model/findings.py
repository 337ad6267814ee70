"""What the product has concluded. The field names are those of the JSON report."""

from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

Kind = Literal[
    "slow_rank",
    "slow_stage",
    "uneven_load",
    "slow_link",
    "job_slowdown",
    "stall",
    "crash",
    "algorithm",
    "kernel_error",
    "assemble_overlap",
]
# Faults of the program's code, which do not end with its run.
CODE_KINDS: tuple[Kind, ...] = ("kernel_error", "assemble_overlap")
Cause = Literal[
    "device",
    "host",
    "unknown",
    "unreachable",
    "network",
    "exited",
    "mismatch",
    "deadlock",
    "exception",
    "killed",
]
Detail = Literal["data_loader", "garbage_collection", "checkpoint", "batches", "experts", "context", "pauses"]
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
    detail: Detail | None = None
    since: str | None = None  # RFC 3339, UTC
    until: str | None = None  # when the fault itself ended
    lost_ratio: float | None = None
    lost_seconds: float | None = None  # of the job's time, since it began
    stage: int | None = None
    group: str | None = None


def timestamp(unix_ns: float) -> str | None:
    if not 0 < unix_ns < 2**63:
        return None
    return datetime.fromtimestamp(unix_ns // 10**9, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def unix_seconds(time: str | None) -> float | None:
    """The reverse of `timestamp`. A sender's findings may hold any text."""
    try:
        return datetime.fromisoformat(time).timestamp() if time else None
    except (ValueError, OverflowError):
        return None
