from dataclasses import dataclass, field

from stream_svc.model.activity import Activity
from stream_svc.model.findings import Finding
from stream_svc.model.job import Group
from stream_svc.model.logs import LoggedRank
from stream_svc.model.read_stats import ReadStats


@dataclass(kw_only=True)
class Reading:
    """All that one look at an input gave."""

    activities: list[Activity] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)  # from a file that belongs to no one rank
    findings: list[Finding] = field(default_factory=list)  # of kernel checks; each replaces one with its id
    logs: list[LoggedRank] = field(default_factory=list)
    stats: ReadStats = field(default_factory=ReadStats)
