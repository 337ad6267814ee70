from pathlib import Path

import click

from stream_svc.cli import options, service_options
from stream_svc.model.options import AnalysisOptions
from stream_svc.service.address import Address
from stream_svc.service.aggregator.service import AggregateSettings, serve
from stream_svc.service.lifecycle import run_until_signalled
from stream_svc.transport.broker import Broker, Credentials
from stream_svc.transport.topics import JobShare, parse_shard


@click.command("aggregate")
@service_options.broker_option
@options.listen_option()
@options.state_dir_option
@click.option(
    "--job",
    "jobs",
    metavar="NAME",
    multiple=True,
    callback=options.parsed_by(lambda names: tuple(map(options.parse_name, names))),
    help="Serve only this job. May be repeated.",
)
@click.option(
    "--shard",
    metavar="I/N",
    default="0/1",
    callback=options.parsed_by(parse_shard),
    help="Serve share I of N, counted from 0. Jobs are shared out by their names.",
)
@service_options.analysis_options
@service_options.credential_options
def command(
    broker_url: str,
    credentials: Credentials,
    listen: Address,
    state_dir: Path | None,
    jobs: tuple[str, ...],
    shard: tuple[int, int],
    analysis: AnalysisOptions,
) -> None:
    """Turn the sidecars' summaries into verdicts, and serve metrics, reports and the page."""
    settings = AggregateSettings(
        broker=Broker(broker_url, credentials),
        share=JobShare(jobs, *shard),
        listen=listen,
        analysis=analysis,
        state_dir=state_dir,
    )
    run_until_signalled(lambda stop: serve(settings, stop))
