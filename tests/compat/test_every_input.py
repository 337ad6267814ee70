"""States that each release stored in mid-stream go on to the totals of its undisturbed run.

If one of these fails, write an upgrade. Never record an archive again.
"""

import contextlib
import json
import logging
import logging.handlers
import tarfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.compat import every_input, make

JOBS = [
    "capture", "capture-aicpu", "capture-v6-no-ranks", "events", "events-gzip", "msmonitor",
    "export-db", "export-text", "export-cluster", "kineto", "flight-recorder",
    "sanitizer-log", "sanitizer-report", "sanitizer-buffer", "graph", "mqtt-events", "mqtt-capture",
]  # fmt: skip
SERVICES = ["sidecar", "run"]


def unpack(path):
    """Into the working folder."""
    with tarfile.open(path) as archive:
        archive.extractall(filter="data")
    facts = json.loads(Path("facts.json").read_text())
    for service in SERVICES:
        make.move_state(Path(service), facts["folder"])
    every_input.grow_files("first")
    return facts


def differences(expected, found):
    """Series and findings that have been added since do not count."""
    return {key: (value, found.get(key)) for key, value in expected.items() if found.get(key) != value}


def read_on(sidecar, run):
    sidecar.finish()
    run.finish()
    return {"sidecar": every_input.results_of_outbox(sidecar), "run": run.windows.results}


@pytest.fixture(scope="module", params=every_input.ARCHIVES, ids=lambda path: path.name.split("-")[1])
def resumed(request, tmp_path_factory):
    """Restarts twice, so that what today's code stores of an old state is loaded too."""
    errors = logging.handlers.BufferingHandler(1000)
    errors.setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(tmp_path_factory.mktemp("every-input")))
        logging.getLogger("stream_svc").addHandler(errors)
        stack.callback(logging.getLogger("stream_svc").removeHandler, errors)
        facts = unpack(request.param)
        # msMonitor's last rows are held until their file is old, which it must be whatever the date.
        later_ns = Path("facts.json").stat().st_mtime_ns + 60 * 10**9
        stack.enter_context(mock.patch("time.time_ns", lambda now=time.time_ns: max(now(), later_ns)))
        with every_input.sidecar() as sidecar, every_input.run() as run:
            unsent = every_input.totals(every_input.results_of_outbox(sidecar))
            incidents = every_input.incidents(run)
            loaded = {"sidecar": set(sidecar.node.jobs), "run": set(run.node.jobs)}
            for service in (sidecar, run):  # totals would not show it: this sender had no events held back
                assert list(service.node._subscribed[0]._parsers) == [("node1", "mqtt-events")]
            read_on(sidecar, run)
        with every_input.sidecar() as sidecar, every_input.run() as run:
            every_input.grow_files("whole")
            for service in (sidecar, run):
                every_input.send_messages("whole", service)
            for _ in range(10):
                for _ in range(7):
                    for service in (sidecar, run):
                        service.node.read(time.time())
                    time.sleep(0.3)
                results = read_on(sidecar, run)
                totals = {service: every_input.totals(results[service]) for service in SERVICES}
                if not any(
                    differences(facts["undisturbed"][service][job], totals[service].get(job, {}))
                    for service in SERVICES
                    for job in JOBS
                ):
                    break
        trouble = [record.getMessage() for record in errors.buffer] + list(Path().glob("*/damaged-*"))
    return SimpleNamespace(
        facts=facts,
        unsent=unsent,
        loaded=loaded,
        incidents=incidents,
        results=results,
        totals=totals,
        trouble=trouble,
    )


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("service", SERVICES)
def test_an_input_goes_on_to_the_totals_of_an_undisturbed_run(resumed, service, job):
    expected = resumed.facts["undisturbed"][service][job]
    assert resumed.facts["stopped"][service][job] != expected, "the sample was not stopped in mid-stream"
    assert differences(expected, resumed.totals[service][job]) == {}


def test_unsent_summaries_are_kept(resumed):
    for job, expected in resumed.facts["stopped"]["sidecar"].items():
        assert differences(expected, resumed.unsent[job]) == {}, job


def test_incidents_are_kept_whole(resumed):
    assert resumed.incidents == resumed.facts.get("incidents", [])  # version 1 had no history


@pytest.mark.parametrize("service", SERVICES)
def test_no_state_is_dropped_or_found_unloadable(resumed, service):
    assert resumed.trouble == []
    assert resumed.loaded[service] >= set(JOBS)
    reasons = {notice.reason for result in resumed.results[service] for notice in result.report.notices}
    assert not reasons & {"state_lost", "reader_failed", "summary_failed", "unreadable", "file_replaced"}
