import pytest

from stream_svc.service.analyze import analyze
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job
from tests.support.browser import chromium
from tests.support.site import changed, served


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def site():
    with served() as site:
        yield site


@pytest.fixture(scope="package")
def slow_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    fault = Fault("device", rank=5, factor=1.4, onset=4)
    job = Job(name="llama", steps=14, tp=2, dp=4, pp=2, microbatches=2, layers=1, faults=(fault,))
    write_job(job, folder, EventFormat())
    return folder


@pytest.fixture(scope="package")
def slow(slow_job):
    return analyze([slow_job])


@pytest.fixture(scope="package")
def healthy(slow):
    return changed(slow, job="a-healthy-one", status="healthy", findings=[])


@pytest.fixture
def played(tmp_path):
    """The result of a simulated job."""

    def play(job):
        write_job(job, tmp_path / job.name, EventFormat())
        return analyze([tmp_path / job.name], job=job.name)

    return play
