"""The report on one job. Field names are the keys of its JSON; None means unknown."""

from typing import Any, Literal

import msgspec

from stream_svc.model.findings import Finding
from stream_svc.model.read_stats import InputNote, Notice

Status = Literal[
    "healthy", "degraded", "stalled", "insufficient_data", "no_data", "finished", "failed", "lost"
]
ENDED_STATUSES: tuple[Status, ...] = ("finished", "failed", "lost")
RankState = Literal["reporting", "silent", "exited"]


class Counts(msgspec.Struct, kw_only=True):
    records: int
    tasks: int
    collectives: int
    unmatched_starts: int
    unmatched_ends: int
    rejected: int


class WaitedFor(msgspec.Struct):
    rank: int
    seconds: float


class AlgorithmRow(msgspec.Struct, frozen=True, kw_only=True):
    """The audit of one op in the groups of one role. An algorithm that is not known reads `unknown`."""

    op: str
    group_role: str
    expected_algorithm: str
    reported_algorithm: str
    predicted_algorithm: str
    result: Literal["match", "mismatch", "runtime_override", "unknown"]
    groups: int
    reason: str
    group_names: list[str] = []  # of the first few
    finding: str | None = None  # the id of one about these calls: what was configured may itself be the fault


class BandwidthRow(msgspec.Struct, frozen=True, kw_only=True):
    """From the shortest duration of each call. GB is 10^9 bytes."""

    op: str
    group_role: str
    reported_algorithm: str
    size_class: str
    calls: int
    bytes: int
    bus_bytes: float
    transfer_seconds: float
    algorithm_gb_per_second: float
    bus_gb_per_second: float
    best_bus_gb_per_second: float | None = None
    model_seconds: float | None = None  # an estimate of `transfer_seconds`


class LinkRow(msgspec.Struct, frozen=True, kw_only=True):
    link: str
    bytes: int
    seconds: float
    gb_per_second: float  # of one link


class NodeRow(msgspec.Struct, kw_only=True):
    node: str
    up: bool
    last_data_timestamp: float | None
    records: int
    rejected: int
    unmatched: int
    lost_messages: int
    unreadable: int = 0  # files and sources that it cannot read now


class RankTable(msgspec.Struct, kw_only=True):
    """One list for each column, one item for each rank. Times are medians over recent steps."""

    rank: list[int] = []
    node: list[str | None] = []
    device: list[int | None] = []
    stage: list[int | None] = []
    state: list[RankState] = []
    slowdown: list[float | None] = []
    device_seconds: list[float | None] = []
    host_seconds: list[float | None] = []
    own_seconds: list[float | None] = []  # the two together, which is all that is known without kernels
    wait_seconds: list[float | None] = []


class BlindSpot(msgspec.Struct, frozen=True):
    what: str  # the faults that this input could not have shown, and why
    remedy: str


class Goodput(msgspec.Struct, frozen=True, kw_only=True):
    ratio: float  # the share of `seconds` that trained
    seconds: float  # from the job's first record to its last, over all attempts
    lost_seconds: dict[str, float]  # by kind of finding, `startup`, `checkpoint` and `restart`


class Report(msgspec.Struct, kw_only=True):
    schema: int = 1
    job: str
    status: Status
    verdict: str  # the status in a sentence
    world_size: int | None
    ranks_seen: int
    steps_seen: int
    step_seconds: float | None
    last_progress_timestamp: float | None
    counts: Counts
    waited_for: list[WaitedFor]
    findings: list[Finding]
    cleared_findings: list[Finding]  # recent ones that have ended, newest first
    # Mean shares of recent steps, which add up to 1: `compute`, `host`, `communication` and `waiting`.
    # Without kernels, `own` stands for the first two.
    time_budget: dict[str, float] | None = None
    goodput: Goodput | None = None
    blind_spots: list[BlindSpot] = []
    layout: dict[str, Any] | None
    vendor_view: dict[str, Any] | None  # folded statistics and the drill-down, as evidence
    ranks: RankTable
    algorithms: list[AlgorithmRow]
    bandwidth: list[BandwidthRow]
    links: list[LinkRow]
    advice: list[str]
    nodes: list[NodeRow]
    inputs: list[InputNote]
    notices: list[Notice]


def report_json(report: Report) -> bytes:
    return msgspec.json.encode(report)
