"""The names of jobs and nodes, where the user gives none."""

import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from stream_svc.model.errors import InputError
from stream_svc.model.text import clipped

DEFAULT_JOB = "default"

# What Volcano and the Kubeflow operators append to a job's name to name its pods.
_POD_SUFFIX = re.compile(r"-(master|worker|launcher|node)(-\d+)*$")


def job_from_environment(environ: Mapping[str, str]) -> str:
    if name := environ.get("JOB_NAME"):
        return name
    if number := environ.get("SLURM_JOB_ID"):
        return "-".join(filter(None, (environ.get("SLURM_JOB_NAME"), number)))
    pod = environ.get("POD_NAME") or environ.get("HOSTNAME", "")
    if "KUBERNETES_SERVICE_HOST" in environ and (suffix := _POD_SUFFIX.search(pod)):
        return pod[: suffix.start()]
    run = environ.get("TORCHELASTIC_RUN_ID")
    return run if run and run != "none" else DEFAULT_JOB


def node_from_environment(environ: Mapping[str, str]) -> str:
    named = (environ.get(variable) for variable in ("NODE_NAME", "K8S_NODE_NAME", "SLURMD_NODENAME"))
    return clipped(next(filter(None, named), None) or socket.gethostname())


def path_pattern(template: str) -> re.Pattern[str]:
    """`{job}` and `*` each stand for part of one name in a path, as in `/logs/*/{job}/`."""
    if template.count("{job}") != 1:
        raise InputError(f"the pattern `{template}` needs `{{job}}` once, as in /logs/{{job}}/")
    body = re.escape(template.strip("/")).replace(r"\*", "[^/]*").replace(r"\{job\}", "(?P<job>[^/]+)")
    return re.compile(("^/" if template.startswith("/") else "/") + body + "(/|$)")


@dataclass(frozen=True, kw_only=True)
class JobNaming:
    fixed: str | None = None
    pattern: re.Pattern[str] | None = None
    fallback: str = DEFAULT_JOB

    def by_path(self, path: Path | None) -> str | None:
        match = self.pattern.search(str(path)) if self.pattern and path else None
        return clipped(match["job"]) if match else None

    def by_data(self, stated: str | None) -> str:
        return clipped(stated or self.fallback)
