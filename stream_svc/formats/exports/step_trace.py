"""The step trace: the profiler's own sums for each step, of one rank or of a cluster."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from stream_svc.formats.exports.builder import OPTIONAL_TOTAL_COLUMNS, TOTAL_COLUMNS, Builders
from stream_svc.formats.exports.numbers import counter
from stream_svc.formats.exports.parts import Contents, ParseContext
from stream_svc.formats.exports.sheets import Sheet
from stream_svc.formats.values import rank_list, rank_number
from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_RANKS, Group, group_key
from stream_svc.model.text import clipped

COLUMNS = dict(zip(TOTAL_COLUMNS, ("Computing", "Communication(Not Overlapped)", "Free"), strict=True))
CLUSTER_COLUMNS = {"type": "Type", "index": "Index"} | COLUMNS
OPTIONAL_COLUMNS = ("step", "deviceid", "ppindex", *OPTIONAL_TOTAL_COLUMNS)


class ClusterSteps:
    """Takes the rows of a cluster's step trace, from its file or its table."""

    def __init__(self, builders: Builders) -> None:
        self._builders = builders
        self._listed_stages: set[tuple[int, ...]] = set()
        self._indexed_stages: dict[int, set[int]] = defaultdict(set)

    def add(self, row: Mapping[str, Any]) -> None:
        kind = str(row["type"]).strip().lower()
        if kind == "rank":
            rank = counter(row["index"], MAX_RANKS)
            self._builders[rank].add_totals(row)
            if (stage := rank_number(row.get("ppindex"))) is not None:
                self._indexed_stages[stage].add(rank)
        elif kind == "stage" and (ranks := rank_list(str(row["index"]))):
            self._listed_stages.add(tuple(sorted(ranks)))  # its times are maxima over these ranks
        else:
            raise InputError(f"{clipped(kind, 40)!r} is neither a rank nor a stage with its ranks")

    def stages(self) -> list[Group]:
        # The index comes from the stated layout, whereas stage rows are the vendor's guess from sends.
        stages = {tuple(sorted(ranks)) for ranks in self._indexed_stages.values()} or self._listed_stages
        return [
            Group(
                key=group_key(f"stage {ranks}"),
                name=f"stage of rank {ranks[0]}",
                role="stage",
                ranks=ranks,
                size=len(ranks),
            )
            for ranks in sorted(stages)
        ]


def parse_step_trace(data: bytes, context: ParseContext) -> Contents:
    sheet = Sheet(data, COLUMNS, OPTIONAL_COLUMNS)
    builders = Builders(context.strings)
    sheet.each_row(context, builders.add_device_totals)
    return Contents(builders.parts())


def parse_cluster_step_trace(data: bytes, context: ParseContext) -> Contents:
    sheet = Sheet(data, CLUSTER_COLUMNS, OPTIONAL_COLUMNS)
    builders = Builders(context.strings, of_cluster=True)
    steps = ClusterSteps(builders)
    sheet.each_row(context, steps.add)
    return Contents(builders.parts(), steps.stages())
