"""The `--layout` option."""

import click

from stream_svc.model.errors import InputError
from stream_svc.model.job import LayoutHint
from stream_svc.topology.parallel.hints import parse_hint


def _to_hint(_ctx: click.Context, _parameter: click.Parameter, text: str | None) -> LayoutHint | None:
    try:
        return None if text is None else parse_hint(text)
    except InputError as error:
        raise click.BadParameter(str(error)) from error


layout_option = click.option(
    "--layout",
    metavar="SIZES",
    callback=_to_hint,
    help="The parallel layout, such as tp=8,pp=4,dp=16 or tp=8,pp=4,order=tp-cp-pp-ep-dp. "
    "Without dp, it fills the job. It wins over the job's metadata.",
)
