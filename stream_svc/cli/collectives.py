from pathlib import Path

import click

from stream_svc.cli.listing import RowListing, listing_options
from stream_svc.outputs.rows import COLLECTIVE_COLUMNS, RowTables


@click.command("collectives")
@listing_options
def command(paths: tuple[Path, ...], follow: bool, output_format: str, rank_map: dict[str, int]) -> None:
    """Print collective operations, a row for each rank of a call, in no promised order."""
    RowListing(COLLECTIVE_COLUMNS, RowTables.collectives, output_format).print(
        paths, follow=follow, rank_map=rank_map
    )
