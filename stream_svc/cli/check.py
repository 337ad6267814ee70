"""`stream-svc check`: the kernel checks, once, for a CI job."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal

import click
import msgspec

from stream_svc.kernels.accounts import distinct, fuller
from stream_svc.model.errors import InputError
from stream_svc.model.findings import Finding
from stream_svc.model.read_stats import InputNote, Notice, ReadStats
from stream_svc.model.text import printable
from stream_svc.sources.kernels.files import GraphResult
from stream_svc.sources.kernels.recognise import KIND
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.watcher import Watcher


class CheckReport(msgspec.Struct, kw_only=True):
    schema: int = 1
    status: Literal["clean", "findings", "incomplete"]
    checks: dict[str, int]  # launches and graph functions, by result
    errors: dict[str, int]  # occurrences, by kind
    findings: list[Finding]
    functions: list[dict[str, Any]]
    inputs: list[InputNote]
    notices: list[Notice]


@click.command("check")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(paths: tuple[Path, ...], as_json: bool) -> None:
    """Check msSanitizer's logs, reports and buffers, and PyPTO's graph dumps.

    Folders are searched recursively. The exit status is 0 when all is clean, 1 when there are findings, and
    2 when there are none but something could not be read, or there was nothing to check.
    """
    report = _check(paths)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(report)))
    else:
        click.echo("\n".join(map(printable, _lines(report))))
    if report.status == "incomplete":
        raise InputError(
            f"not known to be clean: {_first_warning(report.notices) or 'a check is incomplete'}"
        )
    if report.findings:
        click.get_current_context().exit(1)


def _check(paths: tuple[Path, ...]) -> CheckReport:
    stats, functions = ReadStats(), []
    findings: dict[str, Finding] = {}
    for update in Watcher(paths, [KIND], ReadOptions(), live=False).follow():
        stats.add(update.result.stats)
        for finding in update.result.findings:
            findings[finding.id] = fuller(findings.get(finding.id), finding)
        if isinstance(update.result, GraphResult):
            functions += update.result.functions
    warning = _first_warning(stats.notices)
    if not findings and not stats.kernel_checks:
        raise InputError(warning or f"no sanitizer run and no graph dump in {', '.join(map(str, paths))}")
    is_whole = not warning and not stats.kernel_checks["incomplete"]
    return CheckReport(
        status="findings" if findings else "clean" if is_whole else "incomplete",
        checks={result: stats.kernel_checks[result] for result in ("clean", "faulty", "incomplete")},
        errors=dict(stats.kernel_errors),
        findings=sorted(distinct(findings.values()), key=lambda finding: finding.confidence == "low"),
        functions=functions,
        inputs=stats.inputs,
        notices=list({(notice.path, notice.reason): notice for notice in reversed(stats.notices)}.values())[
            ::-1
        ],
    )


def _first_warning(notices: list[Notice]) -> str | None:
    return next((f"{each.path}: {each.message}" for each in notices if each.level == "warning"), None)


def _lines(report: CheckReport) -> list[str]:
    lines = []
    for finding in report.findings:
        count = finding.evidence.get("count", 1)
        remarks = [", uncertain"] * (finding.confidence == "low") + [f", {count} times"] * (count > 1)
        lines.append(f"{finding.evidence.get('error', finding.kind)}{''.join(remarks)}: {finding.summary}")
        lines += [f"  {finding.action}", f"  From {finding.evidence['path']}", ""]
    lines += [f"{notice.level}: {notice.path}: {notice.message}" for notice in report.notices]
    unjudged: Counter[str] = Counter()
    for function in report.functions:
        unjudged["are skipped by the compiler's rule"] += function["skipped_tensors"]
        unjudged["have a symbolic offset or a partial valid shape"] += function["uncertain_tensors"]
    lines += [
        f"note: {count} assembled tensors {why}; --json names them" for why, count in (+unjudged).items()
    ]
    results = ", ".join(f"{count} {result}" for result, count in report.checks.items())
    return [*lines, f"Findings: {len(report.findings)}. Launches and graphs checked: {results}."]
