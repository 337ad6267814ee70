from pathlib import Path
from typing import Any

import click

from stream_svc.cli.listing import RowListing, listing_options
from stream_svc.outputs.rows import TASK_COLUMNS, RowTables
from stream_svc.sources.reader import ReadOptions


@click.command("tasks")
@listing_options
def command(paths: tuple[Path, ...], follow: bool, output_format: str, **reading: Any) -> None:
    """Print device tasks, in no promised order. Folders are searched, and files recognised by content."""
    RowListing(TASK_COLUMNS, RowTables.tasks, output_format).print(
        paths, ReadOptions(**reading), follow=follow
    )
