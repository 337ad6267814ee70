import logging
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.needs import shared_path

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _own_logging():
    """A command that runs in this process sets up logging, which must not reach the next test."""
    yield
    logger = logging.getLogger("stream_svc")
    logger.handlers = []
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def shared():
    return shared_path()
