from pathlib import Path

import click

from stream_svc.cli.listing import RowListing, listing_options
from stream_svc.outputs.rows import TASK_COLUMNS, RowTables


@click.command("tasks")
@listing_options
def command(paths: tuple[Path, ...], follow: bool, output_format: str, rank_map: dict[str, int]) -> None:
    """Print device tasks, in no promised order. Folders are searched, and files recognised by content."""
    RowListing(TASK_COLUMNS, RowTables.tasks, output_format).print(paths, follow=follow, rank_map=rank_map)
