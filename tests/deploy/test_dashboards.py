import json
import re

import pytest

from deploy.generate import generated_files
from tests.deploy import panels
from tests.deploy.exporters import dcgm_scrape, exporter
from tests.deploy.kit import DEPLOY, assert_clean_metrics, load, shipped_prometheus
from tests.support.needs import eventually
from tests.support.services import Service

DASHBOARDS = panels.dashboards()
DEMO_JOB = "pretrain"


def test_generated_files_are_current():
    files = generated_files()
    stale = [path.name for path, text in files.items() if path.read_text() != text]
    assert not stale, "run `make generate`"
    assert set(DEPLOY.glob("grafana/dashboards/*")) <= files.keys()


def test_kustomize_takes_every_dashboard():
    [generator] = load("grafana/kustomization.yaml")["configMapGenerator"]
    assert generator["files"] == [f"dashboards/{name}.json" for name in DASHBOARDS]


@pytest.mark.parametrize("name", DASHBOARDS)
def test_variables_and_links_lead_somewhere(name):
    text, variables = json.dumps(DASHBOARDS[name]), DASHBOARDS[name]["templating"]["list"]
    assert set(re.findall(r"\$\{?([a-z]\w+)", text)) == {variable["name"] for variable in variables}
    others = {dashboard["uid"] for other, dashboard in DASHBOARDS.items() if other != name}
    assert set(re.findall(r"/d/([\w-]+)", text)) == others
    # Grafana writes a choice of several as a regular expression, and a single one as it is.
    assert set(re.findall(r'=~\\"\$(\w+)', text)) == {each["name"] for each in variables if each["multi"]}


@pytest.mark.parametrize("name", DASHBOARDS)
def test_panels_fill_the_grid_without_overlap(name):
    places = [panel["gridPos"] for panel in DASHBOARDS[name]["panels"]]
    cells = [
        (x, y)
        for at in places
        for x in range(at["x"], at["x"] + at["w"])
        for y in range(at["y"], at["y"] + at["h"])
    ]
    height = max(y for _, y in cells) + 1
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(height)]


def test_every_panel_has_data_from_the_demo(tmp_path):
    """The demo has no broker; the end-to-end test asks the panels about that."""
    with (
        Service("demo") as demo,
        exporter(dcgm_scrape("node1", hot=5)) as cards,
        shipped_prometheus(tmp_path, aggregators=[demo.ready()], exporters=[cards]) as prometheus,
    ):
        eventually(
            lambda: prometheus.query("stream_svc_rank_slow == 1"), "the demo's slow rank", timeout_s=90
        )
        wanted = [query for query in panels.queries() if not query.needs_sidecars]
        panels.await_data(prometheus, wanted, DEMO_JOB)

        variables = [each for board in DASHBOARDS.values() for each in board["templating"]["list"][1:]]
        for variable in variables:
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            found = prometheus.query(panels.interpolated(series, DEMO_JOB))
            assert any(label in each["metric"] for each in found), variable["query"]
        groups = json.loads(prometheus.get("/api/v1/rules"))["data"]["groups"]
        assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}
        assert_clean_metrics(demo)
