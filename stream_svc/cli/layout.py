"""`stream-svc layout`: a parallel layout as a grid or as JSON."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import click

from stream_svc.model.errors import InputError
from stream_svc.topology.parallel.dimensions import Dimension, Element, dimensions_of, element_of, elements
from stream_svc.topology.parallel.groups import communication_groups
from stream_svc.topology.parallel.hints import parse_layout
from stream_svc.topology.parallel.layout import Ints, Layout

# The text shows this much of each type of group; JSON has it all.
SHOWN_GROUPS = 3
SHOWN_MEMBERS = 8
_LEVELS = {dimension.level: dimension for dimension in Dimension}


@click.command("layout")
@click.argument("sizes", nargs=-1)
@click.option("--layout", "stated", metavar="SIZES", help="The layout, if it is not given as an argument.")
@click.option("--world-size", type=click.IntRange(1), help="The number of ranks, which dp fills if left out.")
@click.option(
    "--level",
    type=click.Choice(list(_LEVELS)),
    default="tp",
    help="What a cell is. tp: a rank; cp: a tensor-parallel group; pp: a stage of a replica; dp: a replica.",
)
@click.option("--rank", type=click.IntRange(0), help="Show only this rank's cell and groups.")
@click.option("--json", "as_json", is_flag=True, help="Print every cell and group as JSON.")
def command(
    sizes: tuple[str, ...],
    stated: str | None,
    world_size: int | None,
    level: str,
    rank: int | None,
    as_json: bool,
) -> None:
    """Print a parallel layout and its communication groups.

    SIZES is such as tp=2,dp=4,pp=2. The keys are tp, cp, dp, pp, ep and order; moe_tp for MindIE; and
    cp_algo, ulysses, window, tp2d, nd1 and nd2 for MindSpeed. The order is one of megatron (the default),
    tp-cp-pp-ep-dp, mindspeed, mindie and vllm.
    """
    layout = parse_layout(",".join(sizes) or stated or "", world_size)
    dimension = _LEVELS[level]
    if dimension not in dimensions_of(layout):
        raise InputError(f"{layout.algorithm.framework} has no {level} level")
    if rank is not None and rank >= layout.world_size:
        raise InputError(f"there is no rank {rank} in a layout of {layout.world_size} ranks")
    cells = dict(enumerate(elements(layout, dimension)))
    groups = communication_groups(layout, dimension)
    if rank is not None:
        index = int(element_of(layout, dimension, rank))
        cells = {index: cells[index]}
        groups = {name: rows[(rows == index).any(axis=1)] for name, rows in groups.items()}
    if as_json:
        click.echo(json.dumps(_document(layout, dimension, cells, groups)))
        return
    click.echo(f"{layout} in the order {layout.algorithm}: {layout.world_size} ranks\n")
    click.echo("\n".join([*_grid(cells, dimension), *_group_lines(groups, dimension)]))


def _document(
    layout: Layout, dimension: Dimension, cells: dict[int, Element], groups: dict[str, Ints]
) -> dict[str, Any]:
    return {
        "layout": dataclasses.asdict(layout),
        "world_size": layout.world_size,
        "dimension": dimension.value,
        "elements": [{"index": index, **cell._asdict()} for index, cell in cells.items()],
        "groups": {name: rows.tolist() for name, rows in groups.items()},
    }


def _grid(cells: dict[int, Element], dimension: Dimension) -> Iterator[str]:
    """Stages across and replicas down, so that a large job grows the way a terminal scrolls."""
    rows: dict[str, dict[int, list[str]]] = {}
    for cell in sorted(cells.values(), key=lambda cell: cell.x):
        label = "-".join(part for part in cell.name.split("-") if part[:2] in ("dp", "cp")) or "dp0"
        rows.setdefault(label, {}).setdefault(cell.y, []).append(cell.formatted_ranks or "0")
    width = max(len(cell.formatted_ranks) for cell in cells.values())
    stages = sorted({cell.y for cell in cells.values()})
    table = [["", *("all stages" if dimension is Dimension.DP else f"pp{stage}" for stage in stages)]]
    table += [
        [label, *(" ".join(text.rjust(width) for text in row[stage]) for stage in stages)]
        for label, row in rows.items()
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        yield " | ".join(text.ljust(size) for text, size in zip(line, widths, strict=True)).rstrip()


def _group_lines(groups: dict[str, Ints], dimension: Dimension) -> Iterator[str]:
    if groups:
        yield "\nGroups of " + ("ranks" if dimension is Dimension.TP else "cells, by index")
    width = max(map(len, groups), default=0)
    for name, rows in groups.items():
        count, size = rows.shape
        shown = (
            "[" + " ".join(map(str, row[:SHOWN_MEMBERS])) + " ..." * (size > SHOWN_MEMBERS) + "]"
            for row in rows[:SHOWN_GROUPS]
        )
        yield f"{name:{width}}  {count} x {size}  {' '.join(shown)}{' ...' * (count > SHOWN_GROUPS)}"
