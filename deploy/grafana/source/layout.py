"""What all dashboards share: variables, links to each other, and the grid."""

import json
from collections.abc import Sequence

from grafana_foundation_sdk.builders import dashboard, heatmap, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model

Row = Sequence[heatmap.Panel | stat.Panel | table.Panel | timeseries.Panel]

TITLES = {
    "fleet": "Fleet",
    "ranks": "Ranks",
    "collectives": "Collectives",
    "kernels": "Kernel findings",
    "pipeline": "Pipeline health",
}
DATASOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
GRID_COLUMNS = 24

# Grafana escapes a variable's value as a regular expression only where several can be chosen.
ONE_JOB = 'training_job="$training_job"'
JOB = 'training_job=~"$training_job"'
NODE = 'training_node=~"$training_node"'


def variable(label: str, title: str, series: str, *, many: bool) -> dashboard.QueryVariable:
    choice = (
        dashboard.QueryVariable(label)
        .label(title)
        .datasource(DATASOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )
    if not many:
        return choice
    everything = model.VariableOption(text="All", value="$__all")
    return choice.multi(True).include_all(True).all_value(".*").current(everything)


def job_variable(*, many: bool) -> dashboard.QueryVariable:
    return variable("training_job", "Job", "stream_svc_job_status", many=many)


def board(
    name: str, description: str, variables: list[dashboard.QueryVariable], rows: list[Row]
) -> dashboard.Dashboard:
    """The first variable is the job. The panels of each row share its width equally."""
    result = (
        dashboard.Dashboard(f"stream-svc / {TITLES[name]}")
        .uid(f"stream-svc-{name}")
        .description(description)
        .tags(["stream-svc"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Prometheus").type("prometheus"))
    )
    # A choice of several jobs would mean nothing to a dashboard of one.
    carried = "" if variables[0].build().multi else "&${training_job:queryparam}"
    for other, title in TITLES.items():
        if other != name:
            url = f"/d/stream-svc-{other}?${{datasource:queryparam}}{carried}"
            link = dashboard.DashboardLink(title).type(model.DashboardLinkType.LINK).icon("dashboard")
            result.link(link.url(url).keep_time(True))
    for each in variables:
        result.with_variable(each)
    sized = (panel.span(GRID_COLUMNS // len(row)) for row in rows for panel in row)
    for number, panel in enumerate(sized, start=1):
        result.with_panel(panel.id(number).datasource(DATASOURCE))
    return result


def as_json(built: dashboard.Dashboard) -> str:
    return json.dumps(built.build(), cls=JSONEncoder, indent=2, sort_keys=True) + "\n"
