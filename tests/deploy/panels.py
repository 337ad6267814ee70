"""The committed dashboards' queries, asked as Grafana would ask them."""

import json
import re
import time
import urllib.parse
from typing import NamedTuple

from tests.deploy.kit import DEPLOY
from tests.support.needs import eventually

RANGE_S = 120


class Query(NamedTuple):
    dashboard: str
    panel: str
    expression: str
    is_instant: bool

    @property
    def needs_sidecars(self):
        return self.dashboard == "pipeline" and self.panel.startswith(("Sidecars'", "Broker"))


def dashboards():
    return {path.stem: json.loads(path.read_text()) for path in sorted(DEPLOY.glob("grafana/dashboards/*"))}


def queries():
    return [
        Query(name, panel["title"], target["expr"], target["instant"])
        for name, dashboard in dashboards().items()
        for panel in dashboard["panels"]
        for target in panel["targets"]
    ]


def interpolated(expression, job):
    """With `job` chosen where only one can be, and All everywhere else."""
    expression = expression.replace('training_job="$training_job"', f"training_job={json.dumps(job)}")
    expression = expression.replace("$__rate_interval", "6s").replace("$__range", f"{RANGE_S}s")
    return re.sub(r'=~"\$\w+"', '=~".*"', expression)


def has_data(prometheus, query, job):
    expression = interpolated(query.expression, job)
    if query.is_instant:
        values = [series["value"][1] for series in prometheus.query(expression)]
    else:
        now = time.time()
        span = urllib.parse.urlencode({"query": expression, "start": now - RANGE_S, "end": now, "step": 2})
        result = json.loads(prometheus.get(f"/api/v1/query_range?{span}"))["data"]["result"]
        values = [value for series in result for _, value in series["values"]]
    return any(value != "NaN" for value in values)


def await_data(prometheus, wanted, job, timeout_s=60):
    """Until each query has given data once."""
    empty = list(wanted)

    def all_answered():
        empty[:] = [query for query in empty if not has_data(prometheus, query, job)]
        time.sleep(1 if empty else 0)
        return not empty

    try:
        eventually(all_answered, "every panel to have data", timeout_s)
    except BaseException as failure:
        failure.add_note("\n".join(map(str, empty)))
        raise
