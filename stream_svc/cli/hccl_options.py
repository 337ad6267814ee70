"""The options that tell the algorithm audit what the data may not."""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import click

from stream_svc.formats.text import decode_text
from stream_svc.model.errors import InputError
from stream_svc.model.options import HcclOptions
from stream_svc.topology.hccl.chips import parse_chip
from stream_svc.topology.hccl.rank_table import parse_rank_table
from stream_svc.topology.hccl.requests import parse_hccl_algo

log = logging.getLogger(__name__)
_T = TypeVar("_T")

# Bytes of a rank table or a list of cases. A table takes about 250 for each rank.
MAX_FILE_BYTES = 64 << 20

_OPTIONS = (
    click.option(
        "--chip",
        metavar="NAME",
        help="910, 910B (A2), 910_93 (A3) or 310P3. Profiles cannot tell A2 from A3.",
    ),
    click.option("--hccl-algo", metavar="VALUE", help="The job's HCCL_ALGO; '' or `unset` if it has none."),
    click.option("--rank-table", metavar="FILE", help="The job's HCCL rank table, version 1.0 or 1.2."),
)


def hccl_options(command: Callable[..., _T]) -> Callable[..., _T]:
    """Adds the options to a command, which receives them checked, as `hccl: HcclOptions`."""

    @functools.wraps(command)
    def with_options(*arguments: Any, **options: Any) -> _T:
        given = {name: options.pop(name) for name in ("chip", "hccl_algo", "rank_table")}
        return command(*arguments, hccl=_checked(**given), **options)

    for option in reversed(_OPTIONS):
        option(with_options)
    return with_options


def read_text(path: str) -> str:
    """A whole file, or standard input for `-`."""
    try:
        with click.open_file(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return decode_text(data)


def _checked(chip: str | None, hccl_algo: str | None, rank_table: str | None) -> HcclOptions:
    chips = () if chip is None else parse_chip(chip)
    # An empty environment variable counts as not given, so the empty value needs a word too.
    hccl_algo = "" if hccl_algo == "unset" else hccl_algo
    parse_hccl_algo(hccl_algo or "")
    text = None if rank_table is None else read_text(rank_table)
    if text is not None:
        try:
            table = parse_rank_table(text, chips[0] if len(chips) == 1 else None)
        except InputError as error:
            raise InputError(f"{rank_table}: {error}") from error
        for warning in (
            table.warnings if table.ready else ("the status is not `completed`, so it is not used yet",)
        ):
            log.warning("%s: %s", rank_table, warning)
    return HcclOptions(chip=chip, hccl_algo=hccl_algo, rank_table=text)
