"""The kinds of panel. Every query takes the maximum over aggregators, so that a pair counts once."""

from collections.abc import Mapping
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as common_model
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from deploy.grafana.source.layout import DATASOURCE

HEIGHT = 8
NUMBER_HEIGHT = 4
# Lines in a graph of ranks or nodes, of which there can be thousands.
TOP = 10

_HEADINGS = {
    "training_job": "Job",
    "training_node": "Node",
    "alertname": "Alert",
    "alertstate": "State",
    "group_role": "Group",
    "expected_algorithm": "Expected",
    "reported_algorithm": "Reported",
    "predicted_algorithm": "Predicted",
}
_JOB_LINK = (
    "/d/stream-svc-ranks?var-training_job=${__value.raw:percentencode}"
    "&${datasource:queryparam}&${__url_time_range}"
)


def per_second(counter: str, by: str) -> str:
    """A counter's rate. It is summed within each aggregator, and only then are they compared."""
    return f"max by ({by}) (sum by (instance, {by}) (rate({counter}[$__rate_interval])))"


def top(by: str, series: str) -> str:
    """The highest over the whole range. A plain topk would choose anew at every point."""
    highest = f"topk({TOP}, max by ({by}) (avg_over_time({series}[$__range] @ end())))"
    return f"max by ({by}) ({series}) and on ({by}) {highest}"


def _query(expression: str, number: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATASOURCE).expr(expression).ref_id(chr(ord("A") + number))


def number(
    title: str, description: str, expression: str, unit: str = "none", *, bad_above_zero: bool = False
) -> stat.Panel:
    steps = [model.Threshold(color="text")]
    steps += [model.Threshold(value=1e-9, color="red")] if bad_above_zero else []
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .height(NUMBER_HEIGHT)
        .unit(unit)
        .no_value("unknown")
        .graph_mode(common_model.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .with_target(_query(expression).instant().legend_format("{{status}}"))
    )


def status(title: str, description: str, expression: str) -> stat.Panel:
    return number(title, description, expression).text_mode(common_model.BigValueTextMode.NAME)


def graph(title: str, description: str, unit: str, queries: Mapping[str, str]) -> timeseries.Panel:
    """`queries` has an expression for each legend."""
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(common_model.LegendDisplayMode.LIST)
        .placement(common_model.LegendPlacement.BOTTOM)
    )
    tooltip = (
        common.VizTooltipOptions()
        .mode(common_model.TooltipDisplayMode.MULTI)
        .sort(common_model.SortOrder.DESCENDING)
    )
    panel = timeseries.Panel().title(title).description(description).height(HEIGHT).unit(unit)
    for index, (name, expression) in enumerate(queries.items()):
        panel.with_target(_query(expression, index).range().legend_format(name))
    return (
        panel.axis_soft_min(0).show_points(common_model.VisibilityMode.NEVER).legend(legend).tooltip(tooltip)
    )


def listing(
    title: str,
    description: str,
    expression: str,
    columns: str,
    *,
    value: tuple[str, str] | None = None,
    empty: str = "None",
) -> table.Panel:
    """A column for each label in `columns`. With `value`, a heading and a unit, the highest come first."""
    labels = columns.split()
    headings = {label: _HEADINGS.get(label, label.capitalize()) for label in labels}
    organize: dict[str, Any] = {
        "excludeByName": {"Time": True, "Value": value is None},
        "indexByName": {name: index for index, name in enumerate([*labels, "Value"])},
        "renameByName": headings | ({"Value": value[0]} if value else {}),
    }
    panel = (
        table.Panel()
        .title(title)
        .description(description)
        .height(HEIGHT)
        .no_value(empty)
        .filterable(True)
        .with_target(_query(expression).instant().format(PromQueryFormat.TABLE))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=organize))
        # The text for an empty table would otherwise stand in each empty cell too.
        .override_by_regexp(".*", [model.DynamicConfigValue(id_val="noValue", value="-")])
    )
    if value:
        panel.override_by_name(value[0], [model.DynamicConfigValue(id_val="unit", value=value[1])])
        panel.sort_by([common.TableSortByFieldState().display_name(value[0]).desc(True)])
    if "training_job" in labels:
        link = [{"title": "The job's ranks", "url": _JOB_LINK}]
        panel.override_by_name("Job", [model.DynamicConfigValue(id_val="links", value=link)])
    return panel


def durations(title: str, description: str, buckets: str) -> heatmap.Panel:
    return (
        heatmap.Panel()
        .title(title)
        .description(description)
        .height(HEIGHT)
        .calculate(False)
        .color(heatmap.HeatmapColorOptions().scheme("Blues").steps(64))
        .y_axis(heatmap.YAxisConfig().unit("s"))
        .with_target(_query(buckets).range().format(PromQueryFormat.HEATMAP).legend_format("{{le}}"))
    )
