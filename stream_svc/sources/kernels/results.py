"""Hands what the sanitizer checks have found to a poll."""

from pathlib import Path

from stream_svc.kernels.defects import MAX_PLACES, Ledger
from stream_svc.kernels.findings import kernel_findings
from stream_svc.model.findings import Finding
from stream_svc.model.tally import Notice
from stream_svc.model.text import clipped
from stream_svc.sources.reader import Poll
from stream_svc.sources.walker import shown


def findings_in(ledger: Ledger, path: Path) -> list[Finding]:
    return list(kernel_findings(ledger, shown(path), clipped(path.name)))


def move_counts(ledger: Ledger, path: Path, poll: Poll) -> None:
    news, tally = ledger.take_news(), poll.tally
    tally.kernel_errors.update(news.errors)
    tally.kernel_checks.update(news.launches)
    if news.records:
        tally.records["kernel"] += news.records
    if news.gaps:
        tally.reject(shown(path), "incomplete_check", "; ".join(news.gaps), len(news.gaps))
    if news.unlisted:
        message = f"only the first {MAX_PLACES} places of each kind of error are listed; all are counted"
        tally.notices.append(Notice(shown(path), "findings_left_out", message, "advice"))
