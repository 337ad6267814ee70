"""Hands what the sanitizer checks have found to the result of a read."""

from pathlib import Path

from stream_svc.kernels.defects import MAX_PLACES, DefectLog
from stream_svc.kernels.findings import kernel_findings
from stream_svc.model.findings import Finding
from stream_svc.model.read_stats import Notice, ReadStats
from stream_svc.model.text import clipped
from stream_svc.sources.files.names import display_path


def findings_in(defects: DefectLog, path: Path) -> list[Finding]:
    return list(kernel_findings(defects, display_path(path), clipped(path.name)))


def move_counts(defects: DefectLog, path: Path, stats: ReadStats) -> None:
    """Each count is handed over once."""
    counts = defects.take_counts()
    stats.kernel_errors.update(counts.errors)
    stats.kernel_checks.update(counts.launches)
    if counts.records:
        stats.records["kernel"] += counts.records
    if counts.gaps:
        stats.reject(display_path(path), "incomplete_check", "; ".join(counts.gaps), len(counts.gaps))
    if counts.unlisted:
        message = f"only the first {MAX_PLACES} places of each kind of error are listed; all are counted"
        stats.notices.append(Notice(display_path(path), "findings_left_out", message, "advice"))
