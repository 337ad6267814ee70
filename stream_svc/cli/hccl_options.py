"""The options that tell the algorithm audit what the data may not."""

import functools
from collections.abc import Callable
from typing import Any

import click

from stream_svc.cli.options import together
from stream_svc.model.options import HcclOptions
from stream_svc.sources.files.small import RankTableFile
from stream_svc.topology.hccl.chips import parse_chip
from stream_svc.topology.hccl.cost import parse_link_speeds
from stream_svc.topology.hccl.requests import parse_hccl_algo

_add_options = together(
    click.option(
        "--chip",
        metavar="NAME",
        help="910, 910B (A2), 910_93 (A3) or 310P3. Profiles cannot tell A2 from A3.",
    ),
    click.option("--hccl-algo", metavar="VALUE", help="The job's HCCL_ALGO; '' or `unset` if it has none."),
    click.option("--rank-table", metavar="FILE", help="The job's HCCL rank table, version 1.0 or 1.2."),
    click.option(
        "--link-speeds", metavar="SPEEDS", help="GB/s of one link for the cost model, as hccs=28,rdma=25."
    ),
)


def hccl_options(command: Callable[..., Any], *, live: bool = False) -> Callable[..., Any]:
    """Gives `hccl`, checked. A `live` command may start before its rank table is there."""

    @_add_options
    @functools.wraps(command)
    def with_hccl(
        *,
        chip: str | None,
        hccl_algo: str | None,
        rank_table: str | None,
        link_speeds: str | None,
        **values: Any,
    ) -> Any:
        chips = () if chip is None else parse_chip(chip)
        # An empty environment variable counts as not given, so the empty value needs a word too.
        hccl_algo = "" if hccl_algo == "unset" else hccl_algo
        parse_hccl_algo(hccl_algo or "")
        hccl = HcclOptions(
            chip=chip,
            hccl_algo=hccl_algo,
            link_speeds=parse_link_speeds(link_speeds or ""),
            rank_table=None if rank_table is None else RankTableFile(rank_table, chips, may_come_later=live),
        )
        return command(hccl=hccl, **values)

    return with_hccl
