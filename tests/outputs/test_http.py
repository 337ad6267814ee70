from urllib.parse import quote

import pytest
from aiohttp.test_utils import TestClient, TestServer
from yarl import URL

from stream_svc.outputs.http import make_app
from stream_svc.outputs.publication import publish
from stream_svc.service.analyze import analyze
from tests.support.plain_job import write_plain_job


def client_of(publication):
    return TestClient(TestServer(make_app(lambda: publication, lambda: b"own 1\n")))


@pytest.mark.parametrize("job", ["llama", "team/训练 #1+{x}?", "a/ranks/1", "100%25", "two\nlines\r\n"])
async def test_a_job_of_any_name_has_its_report_and_ranks(tmp_path, job):
    path = "/api/v1/jobs/" + quote(job, safe="")
    async with client_of(publish([analyze([write_plain_job(tmp_path)], job=job)])) as client:
        listed = await (await client.get("/api/v1/jobs")).json()
        report = await (await client.get(URL(path, encoded=True))).json()
        rank = await (await client.get(URL(path + "/ranks/2", encoded=True))).json()
        absent = await client.get(URL(path + "/ranks/4", encoded=True))
    assert [(each["job"], each["status"]) for each in listed["jobs"]] == [(job, "degraded")]
    assert report["findings"][0]["culprits"] == [{"rank": 2, "node": "node0", "device": 6}]
    assert (rank["device_seconds"], rank["peers"]["wait_seconds"]) == ([0.15] * 6, [0.06] * 6)
    assert absent.status == 404


async def test_before_the_first_results_it_is_alive_but_not_ready():
    async with client_of(None) as client:
        statuses = [(await client.get(path)).status for path in ("/healthz", "/readyz", "/api/v1/jobs/llama")]
        assert statuses == [200, 503, 404]
        assert await (await client.get("/metrics")).text() == "own 1\n"
        assert (await client.post("/api/v1/jobs")).status == 405
