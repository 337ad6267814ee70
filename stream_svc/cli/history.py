from pathlib import Path
from typing import get_args

import click
import msgspec

from stream_svc.model.errors import InputError
from stream_svc.model.findings import Kind
from stream_svc.outputs.history import HistoryLists, history_lines
from stream_svc.service.history import history_at, history_in
from stream_svc.state.history.query import DEFAULT_LIMIT

LOCAL_SERVICE = "http://127.0.0.1:9847"
LISTED_FOR_A_PERSON = 20


@click.command("history")
@click.argument("source", required=False)
@click.option("--state-dir", metavar="DIRECTORY", help="The state folder, where there is no SOURCE.")
@click.option("--job", metavar="NAME", help="Only this job's incidents.")
@click.option("--node", metavar="NAME", help="Only incidents with a culprit on this node.")
@click.option("--device", type=int, help="Only incidents with a culprit on this device.")
@click.option(
    "--kind", metavar="KIND", type=click.Choice(get_args(Kind)), help="Only incidents of this kind."
)
@click.option(
    "--since", metavar="TIME", help="Only those that began since: 2026-12-01, or an age such as 7d."
)
@click.option(
    "--limit",
    type=click.IntRange(0),
    help=f"At most so many incidents: {LISTED_FOR_A_PERSON}, or {DEFAULT_LIMIT} with --json.",
)
@click.option("--json", "as_json", is_flag=True, help="Print both lists as one JSON object.")
def command(source: str | None, state_dir: str | None, as_json: bool, **given: str | int | None) -> None:
    """List the cards that were culprits, and the incidents.

    SOURCE is a state folder, which its service may be using, or the http:// address of a running service.
    The default is the service on this machine.
    """
    source = source or state_dir or LOCAL_SERVICE
    filters = {} if as_json else {"limit": str(LISTED_FOR_A_PERSON)}
    filters |= {name: str(value) for name, value in given.items() if value is not None}
    is_url = source.startswith(("http://", "https://"))
    lists = history_at(source, filters) if is_url else history_in(Path(source), filters)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(lists)))
        return
    try:
        click.echo("\n".join(history_lines(msgspec.convert(lists, HistoryLists))))
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: gives a history that this release cannot list: {error}") from error
