"""Finds the job of a file that cannot be read, and so cannot name it."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from stream_svc.model.read_stats import Notice
from stream_svc.service.job_names import JobNaming
from stream_svc.sources.watcher import path_of


def by_job(
    notices: Iterable[Notice], naming: JobNaming, job_of_input: Mapping[str, str], watched: set[str]
) -> dict[str, list[Notice]]:
    """A source that has gone is news only to `watched` jobs, since old ones' files are deleted."""
    shares: defaultdict[str, list[Notice]] = defaultdict(list)
    for notice in notices:
        names: Collection[str]
        if notice.reason == "source_away":
            names = watched & (_nearest(notice.path, job_of_input) or watched)
        elif named := naming.fixed or naming.by_path(Path(notice.path)):
            names = [named]
        else:
            names = _nearest(notice.path, job_of_input) or [naming.by_data(None)]
        for name in names:
            shares[name].append(notice)
    return shares


def _nearest(path: str, job_of_input: Mapping[str, str]) -> set[str]:
    """The jobs of the inputs that share most of the path."""
    real, jobs = os.path.realpath(path), defaultdict(set)
    for key, name in job_of_input.items():
        with contextlib.suppress(ValueError):  # a damaged key
            jobs[len(os.path.commonpath([real, path_of(key)]))].add(name)
    return jobs[max(jobs, default=0)]
