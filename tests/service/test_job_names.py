import socket
from pathlib import Path

import pytest

from stream_svc.cli.options import parse_rank_map
from stream_svc.model.errors import InputError
from stream_svc.service.address import parse_address
from stream_svc.service.job_names import JobNaming, job_from_environment, node_from_environment, path_pattern

POD = {"KUBERNETES_SERVICE_HOST": "x"}


@pytest.mark.parametrize(
    ("environ", "job"),
    [
        ({}, "default"),
        ({"TORCHELASTIC_RUN_ID": "none"}, "default"),
        ({"TORCHELASTIC_RUN_ID": "r7"}, "r7"),
        ({"SLURM_JOB_ID": "42", "SLURM_JOB_NAME": "llama", "TORCHELASTIC_RUN_ID": "r7"}, "llama-42"),
        (POD | {"HOSTNAME": "llama-7b-worker-12"}, "llama-7b"),
        (POD | {"HOSTNAME": "llama-7b-master-0"}, "llama-7b"),
        (POD | {"HOSTNAME": "stream-svc-x7k2p"}, "default"),
        (POD | {"HOSTNAME": "a-worker-0", "JOB_NAME": "b"}, "b"),
    ],
)
def test_the_job_is_named_by_the_launcher(environ, job):
    assert job_from_environment(environ) == job


def test_the_node_is_named_by_the_scheduler_or_the_host():
    assert node_from_environment({"SLURMD_NODENAME": "n3"}) == "n3"
    assert node_from_environment({"NODE_NAME": ""}) == socket.gethostname()


@pytest.mark.parametrize(
    ("pattern", "job"),
    [("/logs/{job}/", "team.a"), ("/logs/*/{job}", "训练+1"), ("team.{job}", "a"), ("/{job}/node0", None)],
)
def test_a_pattern_takes_the_job_from_the_path(pattern, job):
    assert JobNaming(pattern=path_pattern(pattern)).by_path(Path("/logs/team.a/训练+1/node0")) == job


@pytest.mark.parametrize(
    "text", ["0=8, n1:3=11", "# cards\r\n0 = 8\r\nn1:3=11\r\n\r\n", '{"0": 8, "n1:3": "11"}']
)
@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_a_rank_map_reads_alike_in_every_form(tmp_path, text, encoding):
    if encoding:
        (tmp_path / "map").write_bytes(text.encode(encoding))
    assert parse_rank_map(str(tmp_path / "map") if encoding else text) == {"0": 8, "n1:3": 11}


@pytest.mark.parametrize(
    "text", ["0=-1", "0=x", "=3", "0=1,0=2", "0=999999", "no-such-file", '{"0": [1]}', "{"]
)
def test_a_bad_rank_map_is_refused(text):
    with pytest.raises(InputError):
        parse_rank_map(text)


def test_addresses():
    shown = [str(parse_address(text)) for text in ("9847", ":1", "[::1]:2", "h:0")]
    assert shown == ["127.0.0.1:9847", "0.0.0.0:1", "[::1]:2", "h:0"]
    with pytest.raises(InputError):
        parse_address("h:70000")
