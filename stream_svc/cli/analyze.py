import logging
import os
import sys
from pathlib import Path

import click

from stream_svc.analysis.aggregator import JobResult
from stream_svc.cli import options
from stream_svc.cli.hccl_options import hccl_options
from stream_svc.cli.progress import progress
from stream_svc.model.communication_kernels import ExtraKernels
from stream_svc.model.errors import InputError
from stream_svc.model.job import LayoutHint
from stream_svc.model.options import AnalysisOptions, HcclOptions
from stream_svc.model.report import Report, report_json
from stream_svc.service.analyze import analyze
from stream_svc.service.log_once import LogOnce
from stream_svc.service.machine import usable_cores
from stream_svc.sources.reader import ReadOptions

log = logging.getLogger(__name__)


def _page_path(path: Path) -> Path:
    """With its value forgotten, `--html` takes the first input, which must not be overwritten."""
    if os.path.isfile(path) and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} exists, and only a file named *.html is replaced")
    return path


@click.command("analyze")
@click.argument(
    "paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=options.parsed_by(_page_path),
    help="Also save the status page, as one file that needs no server.",
)
@click.option(
    "--fail-on-findings",
    is_flag=True,
    help="Exit with status 1 if there is a finding, or an earlier attempt crashed or hung.",
)
@click.option(
    "--cores",
    type=click.IntRange(1),
    help="Parse at most so many exports or traces at once. The default is all cores that it may use.",
)
@options.job_option
@options.node_option
@options.rank_map_option
@options.communication_kernels_option
@options.layout_option
@hccl_options
def command(
    paths: tuple[Path, ...],
    as_json: bool,
    html: Path | None,
    fail_on_findings: bool,
    cores: int | None,
    job: str | None,
    node: str | None,
    rank_map: dict[str, int],
    communication_kernels: ExtraKernels,
    layout: LayoutHint | None,
    hccl: HcclOptions,
) -> None:
    """Report on finished files, taken as one job. Folders are searched, and files recognised by content."""
    with progress() as on_round:
        result = analyze(
            paths,
            job=job,
            reading=ReadOptions(rank_map=rank_map, communication_kernels=communication_kernels, node=node),
            options=AnalysisOptions(layout=layout, hccl=hccl),
            on_round=on_round,
            cores=cores or usable_cores(),
        )
    report = result.report
    try:
        _print(report, as_json)
    finally:  # also when a reader such as `head` has closed the pipe
        if html:
            _save_page(result, html)
    broke_before = any(each.kind in ("stall", "crash") for each in report.cleared_findings)
    if fail_on_findings and (report.findings or broke_before):
        sys.exit(1)


def _print(report: Report, as_json: bool) -> None:
    if as_json:
        log_once = LogOnce(log)
        for notice in report.notices:
            log_once.notice(notice)
        click.echo(report_json(report).rstrip())
    else:
        from stream_svc.outputs.terminal import print_report  # loads rich, which JSON need not wait for

        print_report(report)


def _save_page(result: JobResult, path: Path) -> None:
    from stream_svc.outputs.page import saved_page  # loads aiohttp, which other runs need not wait for

    try:
        path.write_bytes(saved_page(result))
    except OSError as error:
        raise InputError(f"{path}: cannot write the page: {error.strerror}") from error
