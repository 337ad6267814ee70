from pathlib import Path

import click

from stream_svc.cli import options, service_options
from stream_svc.model.options import AnalysisOptions
from stream_svc.service.address import Address
from stream_svc.service.lifecycle import run_until_signalled
from stream_svc.service.node import NodeSettings
from stream_svc.service.run import RunSettings, serve
from stream_svc.transport.broker import Credentials


@click.command("run")
@options.listen_option()
@options.state_dir_option
@service_options.credential_options
@service_options.node_options
@service_options.analysis_options
def command(
    node: NodeSettings, analysis: AnalysisOptions, listen: Address, state_dir: Path | None, **_: Credentials
) -> None:
    """Read what is under each SOURCE, then follow it, and serve metrics, reports and the page.

    A source is a file, a folder or an mqtt:// URL. It need not exist yet.
    """
    settings = RunSettings(node=node, listen=listen, analysis=analysis, state_dir=state_dir)
    run_until_signalled(lambda stop: serve(settings, stop))
