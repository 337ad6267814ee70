import logging

import click

from stream_svc.cli import options
from stream_svc.service.address import Address
from stream_svc.service.demo.story import play
from stream_svc.service.lifecycle import run_until_signalled


@click.command("demo")
@options.listen_option()
@click.option(
    "--window", type=options.Seconds(0.05, 3600), default=1.0, help="How often results are published."
)
@click.option("--once", is_flag=True, help="Stop when the story is over.")
@click.option("--duration", type=options.Seconds(0, 10**9), help="Stop after this long.")
def command(listen: Address, window: float, once: bool, duration: float | None) -> None:
    """Play a simulated cluster through the real pipeline: a card that is slow in two jobs, and a stall.

    It serves the status page and the metrics until it is interrupted, and leaves no files behind.
    """
    logging.getLogger("stream_svc").setLevel(logging.WARNING)
    run_until_signalled(
        lambda stop: play(
            stop, listen=listen, window_s=window, once=once, duration_s=duration, say=click.echo
        ),
        must_clean_up=True,
    )
