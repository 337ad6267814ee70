"""Hands what the sanitizer checks have found to a poll."""

from pathlib import Path

from stream_svc.kernels.defects import MAX_PLACES, DefectLog
from stream_svc.kernels.findings import kernel_findings
from stream_svc.model.findings import Finding
from stream_svc.model.read_stats import Notice
from stream_svc.model.text import clipped
from stream_svc.sources.files.names import display_path
from stream_svc.sources.reader import ReadResult


def findings_in(ledger: DefectLog, path: Path) -> list[Finding]:
    return list(kernel_findings(ledger, display_path(path), clipped(path.name)))


def move_counts(ledger: DefectLog, path: Path, poll: ReadResult) -> None:
    news, stats = ledger.take_counts(), poll.stats
    stats.kernel_errors.update(news.errors)
    stats.kernel_checks.update(news.launches)
    if news.records:
        stats.records["kernel"] += news.records
    if news.gaps:
        stats.reject(display_path(path), "incomplete_check", "; ".join(news.gaps), len(news.gaps))
    if news.unlisted:
        message = f"only the first {MAX_PLACES} places of each kind of error are listed; all are counted"
        stats.notices.append(Notice(display_path(path), "findings_left_out", message, "advice"))
