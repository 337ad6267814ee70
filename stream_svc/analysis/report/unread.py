"""What a verdict is worth while some of the job's files cannot be read."""

from stream_svc.model.report import Report

_REASONS = ("unreadable", "source_away", "reader_failed")


def allow_for_unread(report: Report) -> None:
    """Where ranks are missing too, the file may well be theirs, so the job is not known to be healthy."""
    cause = next((notice for notice in report.notices if notice.reason in _REASONS), None)
    if cause is None:
        return
    heard = sum(state != "silent" for state in report.ranks.state)
    expected = report.world_size or report.ranks_seen
    if report.status == "healthy" and heard < expected:
        report.status = "insufficient_data"
        report.verdict = f"Nothing stands out, but only {heard} of {expected} ranks are read."
    if report.status in ("lost", "no_data", "insufficient_data"):
        report.verdict += f" {cause.path}: {cause.message}."
