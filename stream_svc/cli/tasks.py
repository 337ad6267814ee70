from pathlib import Path

import click

from stream_svc.cli.listing import Listing, listing_options
from stream_svc.outputs.rows import TASK_COLUMNS, Tables


@click.command("tasks")
@listing_options
def command(paths: tuple[Path, ...], follow: bool, output_format: str, rank_map: dict[str, int]) -> None:
    """Print device tasks, in no promised order. Folders are searched, and files recognised by content."""
    Listing(TASK_COLUMNS, Tables.tasks, output_format).print(paths, follow=follow, rank_map=rank_map)
