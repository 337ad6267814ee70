"""`stream-svc algo`: HCCL's choice of algorithm, before a job starts."""

import json
import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import click
import msgspec

from stream_svc.cli.hccl_options import hccl_options
from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_RANKS
from stream_svc.model.options import HcclOptions
from stream_svc.sources.files.small import read_text
from stream_svc.topology.hccl.cases import outcome, parse_cases
from stream_svc.topology.hccl.chips import IN_SCOPE, parse_chip
from stream_svc.topology.hccl.communicator import Place, Setting
from stream_svc.topology.hccl.names import COLLECTIVES, Device
from stream_svc.topology.hccl.plan import GroupPlan, plan_job
from stream_svc.topology.hccl.rank_table import parse_rank_table
from stream_svc.topology.hccl.requests import parse_hccl_algo
from stream_svc.topology.parallel.groups import communication_groups
from stream_svc.topology.parallel.hints import parse_layout

log = logging.getLogger(__name__)

_OPS = {op.label: op for op in COLLECTIVES}
_USUAL_OPS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "scatter", "all_to_all")


@click.command("algo")
@hccl_options
@click.option(
    "--servers", type=click.IntRange(1, MAX_RANKS), help="The number of servers, without a rank table."
)
@click.option(
    "--devices", metavar="N[,N...]", help="Cards in each server: 8, or 8,4 where they differ.  [default: 8]"
)
@click.option("--super-pods", type=click.IntRange(1), help="Equal super pods that the servers form (910_93).")
@click.option(
    "--layout", metavar="SIZES", help="The parallel layout, such as tp=8,pp=2; without it, one group."
)
@click.option(
    "--op", "ops", type=click.Choice(list(_OPS)), multiple=True, help="Show only this op. Repeatable."
)
@click.option("--size", default="64MiB", metavar="BYTES", help="The full buffer of the call to predict.")
@click.option("--graph-mode", is_flag=True, help="Calls come from a compiled graph, not eagerly.")
@click.option(
    "--deterministic", type=click.IntRange(0, 2), default=0, help="HCCL_DETERMINISTIC: 1 true, 2 strict."
)
@click.option("--aiv", is_flag=True, help="HCCL_OP_EXPANSION_MODE is AIV.")
@click.option("--buffer-mib", type=click.IntRange(1, 1 << 20), default=200, help="HCCL_BUFFSIZE.")
@click.option("--pcie-cards", is_flag=True, help="The cards of a server have no HCCS between them.")
@click.option("--mixed-devices", is_flag=True, help="The job has other chips beside --chip.")
@click.option(
    "--input", "cases", metavar="FILE", help="A JSON list of raw configurator inputs to answer instead."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    hccl: HcclOptions,
    servers: int | None,
    devices: str | None,
    super_pods: int | None,
    layout: str | None,
    ops: tuple[str, ...],
    size: str,
    graph_mode: bool,
    cases: str | None,
    as_json: bool,
    **more: Any,
) -> None:
    """Show which algorithm HCCL configures and runs for each group and op, and why.

    Describe the cluster with --rank-table, or with --servers and --devices. Without --hccl-algo,
    this shell's HCCL_ALGO applies.
    """
    if cases is not None:
        _answer_cases(cases, as_json)
        return
    if hccl.rank_table is not None and (servers or devices or super_pods):
        raise click.UsageError("give either --rank-table or --servers, --devices and --super-pods")
    setting = Setting(
        device=parse_chip(hccl.chip or Device.A2)[0],
        requests=parse_hccl_algo(
            os.environ.get("HCCL_ALGO", "") if hccl.hccl_algo is None else hccl.hccl_algo
        ),
        op_base=not graph_mode,
        link_speeds=hccl.link_speeds,
        **more,
    )
    if super_pods and setting.device is not Device.A3:
        raise click.UsageError("--super-pods applies only to --chip 910_93")
    full_bytes = _parse_size(size)
    places = (
        _places(servers, devices, super_pods)
        if hccl.rank_table is None
        else parse_rank_table(hccl.rank_table() or "").places
    )
    plans, note = [], None
    if not places:
        note = "Not yet: the rank table's status is not `completed`."
    elif setting.device not in IN_SCOPE:
        note = f"No expectation: the {setting.device} uses another selector, which is not modelled."
    else:
        plans = plan_job(
            places, _groups(layout, len(places)), setting, [_OPS[op] for op in ops or _USUAL_OPS], full_bytes
        )
    if hccl.chip is None:
        log.warning("no --chip given; taking it to be 910B")
    about = {
        "chip": setting.device,
        "hccl_algo": str(setting.requests),
        "ranks": len(places),
        "bytes": full_bytes,
    }
    if as_json:
        click.echo(msgspec.json.encode({**about, "note": note, "groups": plans}))
        return
    asked = f'HCCL_ALGO="{setting.requests}"' if about["hccl_algo"] else "HCCL_ALGO unset"
    click.echo(note or f"{len(places)} ranks of {setting.device}, {asked}, predicted for a buffer of {size}")
    for plan in plans:
        click.echo("\n".join(_lines(plan)))


def _answer_cases(path: str, as_json: bool) -> None:
    text = read_text(path)
    try:
        outcomes = [outcome(inputs) for inputs in parse_cases(text)]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if as_json:
        click.echo(json.dumps(outcomes))
        return
    for position, each in enumerate(outcomes):
        if "error" in each:
            click.echo(f"case {position}: error {each['error']}")
            continue
        click.echo(
            f"case {position}: topology {each['topo']}" + "".join(f", {name}" for name in each["warnings"])
        )
        for op, (*levels, auto) in ((op, row[:4]) for op, row in each["ops"].items()):
            click.echo(f"  {op:14}  {' / '.join(levels)}{' (level 1 automatic)' * auto}")


def _parse_size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([kmgt])(i?))?(b?)", text.lower())
    if found is None:
        raise click.UsageError(f"--size: expected a size such as 4096, 512KiB or 25MB, not `{text}`")
    number, prefix, binary, unit = found.groups()
    base = 1000 if unit and not binary else 1024
    return round(float(number) * math.pow(base, " kmgt".index(prefix or " ")))


def _places(servers: int | None, devices: str | None, super_pods: int | None) -> Sequence[Place]:
    if servers is None and devices is None:
        raise click.UsageError("describe the cluster: give --rank-table, or --servers and --devices")
    pieces = re.split("[,+]", (devices or "8").replace(" ", ""))
    if not all(re.fullmatch("[1-9][0-9]?", piece) for piece in pieces):
        raise click.UsageError(f"--devices: expected counts from 1 to 99, such as 8 or 8,4, not `{devices}`")
    counts = [int(piece) for piece in pieces] * ((servers or 1) if len(pieces) == 1 else 1)
    if servers not in (None, len(counts)):
        raise click.UsageError(f"--devices lists {len(counts)} servers, but --servers is {servers}")
    if sum(counts) > MAX_RANKS:
        raise click.UsageError(f"{sum(counts)} ranks are more than the limit of {MAX_RANKS}")
    if len(counts) % (super_pods or 1):
        raise click.UsageError(f"{len(counts)} servers do not make {super_pods} equal super pods")
    return [
        Place(str(server), device, str(server * super_pods // len(counts)) if super_pods else None)
        for server, count in enumerate(counts)
        for device in range(count)
    ]


def _groups(layout: str | None, world_size: int) -> dict[str, Sequence[Sequence[int]]]:
    groups: dict[str, Sequence[Sequence[int]]] = {"world": [range(world_size)]}
    if layout is not None:
        for role, rows in communication_groups(parse_layout(layout, world_size)).items():
            groups[role] = rows.tolist()
    return groups


def _lines(plan: GroupPlan) -> Iterator[str]:
    pods = f", {plan.super_pods} super pods" if plan.super_pods > 1 else ""
    yield (
        f"\n{plan.role}: {plan.groups} group{'s' * (plan.groups > 1)} of {plan.size} ranks, the first with "
        f"rank {plan.first_rank}; placed {plan.placement} (servers x cards){pods}"
    )
    if plan.error:
        yield f"  HCCL refuses this group: {plan.error}"
        return
    usual = plan.ops[0].why_configured
    yield f"  Configured so because {usual}."
    table = [("op", "configured", "predicted", "estimate", "why")]
    for each in plan.ops:
        estimate = "" if each.model_seconds is None else f"{each.model_seconds * 1e3:.2f} ms"
        why = f"{each.why_configured}; " * (each.why_configured != usual) + each.why_predicted
        table.append((each.op, each.configured, each.predicted, estimate, why))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        yield "  " + "  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip()
    for warning in dict.fromkeys(warning for each in plan.ops for warning in each.warnings):
        yield f"  Request dropped: {warning}."
