from pathlib import Path

import click

from stream_svc.cli import options, service_options
from stream_svc.service.address import Address
from stream_svc.service.lifecycle import run_until_signalled
from stream_svc.service.node import NodeSettings
from stream_svc.service.sidecar.service import SidecarSettings, serve
from stream_svc.transport.broker import Broker, Credentials


@click.command("sidecar")
@service_options.broker_option
@options.listen_option(9848)
@options.window_option
@options.state_dir_option
@click.option(
    "--outbox-limit",
    metavar="MIB",
    type=click.IntRange(0),
    default=64,
    help="Room for summaries that wait for the broker. Past it, the oldest are shed.",
)
@service_options.credential_options
@service_options.node_options
def command(
    node: NodeSettings,
    broker_url: str,
    credentials: Credentials,
    listen: Address,
    window: float,
    state_dir: Path | None,
    outbox_limit: int,
) -> None:
    """Follow each SOURCE on this node, and send summaries to the broker.

    A source is a file, a folder or an mqtt:// URL. It need not exist yet.
    """
    settings = SidecarSettings(
        node=node,
        broker=Broker(broker_url, credentials),
        listen=listen,
        window_s=window,
        outbox_bytes=outbox_limit << 20,
        state_dir=state_dir,
    )
    run_until_signalled(lambda stop: serve(settings, stop))
