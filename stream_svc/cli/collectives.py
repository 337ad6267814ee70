from pathlib import Path
from typing import Any

import click

from stream_svc.cli.listing import RowListing, listing_options
from stream_svc.outputs.rows import COLLECTIVE_COLUMNS, RowTables
from stream_svc.sources.reader import ReadOptions


@click.command("collectives")
@listing_options
def command(paths: tuple[Path, ...], follow: bool, output_format: str, **reading: Any) -> None:
    """Print collective operations, a row for each rank of a call, in no promised order."""
    RowListing(COLLECTIVE_COLUMNS, RowTables.collectives, output_format).print(
        paths, ReadOptions(**reading), follow=follow
    )
