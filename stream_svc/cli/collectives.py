from pathlib import Path

import click

from stream_svc.cli.listing import Listing, listing_options
from stream_svc.outputs.rows import COLLECTIVE_COLUMNS, Tables


@click.command("collectives")
@listing_options
def command(paths: tuple[Path, ...], follow: bool, output_format: str, rank_map: dict[str, int]) -> None:
    """Print collective operations, a row for each rank of a call, in no promised order."""
    Listing(COLLECTIVE_COLUMNS, Tables.collectives, output_format).print(
        paths, follow=follow, rank_map=rank_map
    )
