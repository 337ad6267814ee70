"""Writes the files of deploy/ that are made from others: `python -m deploy.generate`."""

import textwrap
from pathlib import Path

from deploy.grafana.source import collectives, fleet, kernels, pipeline, ranks
from deploy.grafana.source.layout import as_json

DEPLOY = Path(__file__).parent

_RULE_HEAD = """\
# Made from deploy/prometheus by `python -m deploy.generate`. Make changes there.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: stream-svc
spec:
  groups:
"""


def prometheus_rule() -> str:
    """The groups are taken as text, so that their comments stay."""
    files = (DEPLOY / "prometheus" / name for name in ("recording.yml", "alerts.yml"))
    groups = (file.read_text(encoding="utf-8").partition("\ngroups:\n")[2] for file in files)
    return _RULE_HEAD + textwrap.indent("\n".join(groups), "  ")


def generated_files() -> dict[Path, str]:
    files = {DEPLOY / "kubernetes/monitoring/prometheus-rule.yaml": prometheus_rule()}
    for module in (fleet, ranks, collectives, kernels, pipeline):
        name = module.__name__.rpartition(".")[2]
        files[DEPLOY / f"grafana/dashboards/{name}.json"] = as_json(module.build())
    return files


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")
