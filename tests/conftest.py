import pytest
from hypothesis import HealthCheck, settings

from tests.support.needs import shared_path

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    return shared_path()
