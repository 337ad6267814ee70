import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from stream_svc.cli import options, service_options
from stream_svc.model.errors import InputError
from stream_svc.model.text import printable
from stream_svc.service.address import Address, parse_address
from stream_svc.service.doctor.broker import check_broker
from stream_svc.service.doctor.local import Check, check_port, check_state
from stream_svc.service.doctor.sources import check_source
from stream_svc.service.job_names import node_from_environment
from stream_svc.sources.reader import ReadOptions
from stream_svc.transport.broker import Credentials

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command("doctor")
@click.argument("sources", metavar="[SOURCE]...", nargs=-1)
@click.option("--broker", "broker_url", metavar="URL", help="The broker to check, as for `sidecar`.")
@click.option(
    "--listen",
    metavar="HOST:PORT",
    callback=options.parsed_by(parse_address),
    help="The port to check. By default a sidecar's, given a source and a broker; else an aggregator's.",
)
@click.option("--state-dir", type=click.Path(path_type=Path), help="The state folder to check.")
@options.node_option
@options.rank_map_option
@click.option("--json", "as_json", is_flag=True, help="Print the checks as JSON.")
@service_options.credential_options
def command(
    sources: tuple[str, ...],
    broker_url: str | None,
    listen: Address | None,
    state_dir: Path | None,
    node: str | None,
    rank_map: dict[str, int],
    as_json: bool,
    credentials: Credentials,
) -> None:
    """Check each SOURCE, the broker, the state folder and the port, and say how to mend what fails.

    Run it as the service's user, with the service's settings. It exits with 1 if a check fails.
    """
    if "" in sources:
        raise InputError("a source is a file, a folder, or an mqtt:// or mqtts:// URL")
    logging.getLogger("stream_svc").setLevel(logging.ERROR)
    name = node or node_from_environment(os.environ)

    def run_checks() -> Iterator[Check]:
        for source in dict.fromkeys(sources):
            if "://" in source:
                yield check_broker(source, credentials, name, is_source=True)
            else:
                yield from check_source(Path(source), ReadOptions(rank_map=rank_map, node=name))
        if broker_url:
            yield check_broker(broker_url, credentials, name)
        if state_dir:
            yield from check_state(state_dir)
        yield check_port(listen or Address("127.0.0.1", 9848 if sources and broker_url else 9847))

    checks = []
    for check in run_checks():
        checks.append(Check(check.result, check.area, printable(check.message), printable(check.remedy)))
        if not as_json:
            _show(checks[-1])
    given = {"SOURCE": sources, "--broker": broker_url, "--state-dir": state_dir}
    if as_json:
        click.echo(msgspec.json.encode({"schema": 1, "checks": checks}))
    elif not all(given.values()):
        click.echo("Not given, so not checked: " + ", ".join(key for key in given if not given[key]))
    sys.exit(1 if any(check.result == "failed" for check in checks) else 0)


def _show(check: Check) -> None:
    result = click.style(f"{check.result:<8}", fg=_COLOURS[check.result])
    click.echo(f"{result}{check.area:<7}{check.message}")
    if check.remedy:
        click.echo(f"{'':<15}{check.remedy}")
