"""What the aggregator passes on from a job's nodes without judging it."""

from stream_svc.analysis.node.totals import saturated
from stream_svc.kernels.accounts import fuller
from stream_svc.model.activity import LinkType
from stream_svc.model.bounded import BoundedDict
from stream_svc.model.findings import Finding
from stream_svc.model.job import MAX_RANKS
from stream_svc.model.logs import LoggedRank
from stream_svc.model.read_stats import InputNote, Notice
from stream_svc.model.summary import Summary

MAX_NOTES = 512
# Pairs of ranks whose link is followed: every pair within each node of a 4,096-rank job.
MAX_LINKS = 32_768


class Notes:
    def __init__(self) -> None:
        self.findings = BoundedDict[str, Finding](MAX_NOTES)
        self.notices = BoundedDict[tuple[str, str], Notice](MAX_NOTES)
        self.inputs = BoundedDict[str, InputNote](MAX_NOTES)
        self.logs = BoundedDict[tuple[str, int], LoggedRank](MAX_RANKS)  # by path and rank
        self.links: dict[tuple[int, int, int], list[int]] = {}  # bytes and ns
        self.link_totals: dict[int, list[int]] = {}

    def add(self, summary: Summary) -> None:
        for finding in summary.findings:
            self.findings[finding.id] = fuller(self.findings.get(finding.id), finding)
        for notice in summary.notices:
            self.notices[notice.path, notice.reason] = notice
        for note in summary.inputs:
            self.inputs[note.path] = note
        for log in summary.logs:
            self.logs[log.path, log.rank] = log
        for source, target, size, time_ns, link in summary.transfers.tolist():
            link = link if link < len(LinkType) else LinkType.OTHER.value
            totals = [self.link_totals.setdefault(link, [0, 0])]
            if (source, target, link) in self.links or (
                min(source, target) >= 0 and len(self.links) < MAX_LINKS
            ):
                totals.append(self.links.setdefault((source, target, link), [0, 0]))
            for total in totals:
                total[:] = saturated(total[0] + max(size, 0)), saturated(total[1] + max(time_ns, 0))
