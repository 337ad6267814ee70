"""What `tasks` and `collectives` share."""

import contextlib
import dataclasses
import logging
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import numpy as np

from stream_svc.analysis.node.coverage import Coverage
from stream_svc.cli import options
from stream_svc.cli.main import discard_output
from stream_svc.cli.progress import progress
from stream_svc.model.activity import Activity
from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import ReadStats
from stream_svc.outputs.rows import Cells, CsvWriter, RowTables
from stream_svc.outputs.trace import TraceWriter
from stream_svc.service.log_once import LogOnce
from stream_svc.sources.kinds import KINDS
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.unread import nothing_readable
from stream_svc.sources.watcher import Watcher

log = logging.getLogger(__name__)

_WRITERS: dict[str, type[CsvWriter | TraceWriter]] = {"csv": CsvWriter, "trace": TraceWriter}

listing_options = options.together(
    click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path)),
    click.option(
        "--follow", is_flag=True, help="Go on printing rows as they are matched, until interrupted."
    ),
    click.option(
        "--format",
        "output_format",
        type=click.Choice(list(_WRITERS)),
        default="csv",
        help="`trace` is JSON for Perfetto.",
    ),
    options.rank_map_option,
    options.communication_kernels_option,
)


class Repeats:
    """Leaves out what another recording of the same rank has given, as when a capture lies by its export."""

    def __init__(self) -> None:
        self._coverage: defaultdict[tuple[int | None, str], Coverage] = defaultdict(Coverage)

    def without(self, activity: Activity) -> Activity:
        if activity.info.rank is None:
            return activity
        activity = dataclasses.replace(activity)
        for kind in ("tasks", "collectives"):
            rows, coverage = getattr(activity, kind), self._coverage[activity.info.rank, kind]
            fresh = coverage.claim(
                activity.origin, rows["start_ns"], np.maximum(rows["end_ns"], rows["start_ns"])
            )
            if fresh is not None:
                setattr(activity, kind, rows[fresh])
        return activity


class RowListing:
    def __init__(
        self, columns: Sequence[str], table: Callable[[RowTables, Activity], Cells], output_format: str
    ) -> None:
        self._table = table
        self._writer = _WRITERS[output_format](sys.stdout, columns)
        self._begun = False

    def print(self, paths: Sequence[Path], reading: ReadOptions, *, follow: bool) -> None:
        watcher = Watcher(paths, KINDS, reading, live=follow)
        try:
            if follow:
                signal.signal(signal.SIGTERM, signal.default_int_handler)
                self._begin()
                with contextlib.suppress(KeyboardInterrupt):
                    self._print_rows(watcher)
            else:
                problems = self._print_rows(watcher)
                if not self._begun:
                    raise InputError(nothing_readable(paths, problems))
            self._writer.end()
            sys.stdout.flush()
        except BrokenPipeError:  # the reader has all it wants
            discard_output()

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._writer.begin()
            sys.stdout.flush()

    def _print_rows(self, watcher: Watcher) -> ReadStats:
        """Returns what explains it if there was nothing to read."""
        tables, log_once, repeats = RowTables(), LogOnce(log), Repeats()
        held = ReadStats()  # until something is read: a refusal is one line
        with progress() as show_progress:
            for update in watcher.follow():
                tables.learn(update.result)
                for activity in update.result.activities:
                    self._begin()
                    self._writer.write(self._table(tables, repeats.without(activity)))
                sys.stdout.flush()
                held.add(update.result.stats)
                if self._begun:
                    for notice in held.notices:
                        log_once.notice(notice)
                    held = ReadStats()
                show_progress(watcher)
        return held
