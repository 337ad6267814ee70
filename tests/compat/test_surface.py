import json
import re

import pytest

from tests.compat import surface
from tests.support.mosquitto import Mosquitto
from tests.support.needs import eventually
from tests.support.services import Service

RECORDED = json.loads(surface.RECORD.read_text())


@pytest.mark.parametrize("part", sorted(surface.current()))
def test_no_released_name_is_removed_and_each_new_one_is_recorded(part):
    now, released = set(surface.current()[part]), set(RECORDED[part])
    assert not released - now, "users rely on these"
    assert not now - released, "run `make generate`"


def test_the_reference_is_that_of_the_code():
    assert surface.REFERENCE.read_text() == surface.reference(), "run `make generate`"


def test_each_service_keeps_its_own_metrics_and_the_docs_list_them(tmp_path):
    documented = surface.REFERENCE.read_text()
    with (
        Mosquitto(tmp_path) as broker,
        Service("run", tmp_path / "input") as run,
        Service("sidecar", tmp_path / "input", "--broker", broker.url) as sidecar,
        Service("aggregate", "--broker", broker.url) as aggregate,
    ):
        for name, service in {"run": run, "sidecar": sidecar, "aggregate": aggregate}.items():
            text = eventually(lambda service=service: service.get("/metrics"), f"{name} to serve")
            served = set(re.findall(r"^# TYPE (stream_svc_\w+)", text, re.MULTILINE))
            assert served == set(RECORDED[f"own_metrics_of_{name}"])
            short = {re.sub("^stream_svc_(sidecar_)?", "", metric) for metric in served}
            assert [metric for metric in short if f"`{metric}" not in documented] == []
