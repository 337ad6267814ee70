import json
import os
import shutil
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme
from click.testing import CliRunner

from stream_svc.cli.main import main
from stream_svc.service.doctor import broker as doctor_broker
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Job
from tests.deploy.kit import DEPLOY
from tests.support.mosquitto import Client, Mosquitto
from tests.support.needs import STREAM_SVC, eventually, free_port, program
from tests.support.services import Service

JOB = Job(dp=2, steps=3, microbatches=1)


def invoke(*arguments, **environment):
    return CliRunner().invoke(main, ["doctor", "--listen=127.0.0.1:0", *map(str, arguments)], env=environment)


def problems(*arguments, **environment):
    """Each check that is not ok, as one line."""
    result = invoke("--json", *arguments, **environment)
    checks = json.loads(result.stdout)["checks"]
    failed = [check for check in checks if check["result"] == "failed"]
    assert result.exit_code == bool(failed) and all(check["remedy"] for check in failed)
    return ["{result} {area}: {message} {remedy}".format(**each) for each in checks if each["result"] != "ok"]


def assert_problem(found, *words):
    [problem] = found
    assert all(word in problem for word in words), problem


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_sound_set_up_passes_and_is_left_untouched(tmp_path):
    write_job(JOB, tmp_path / "data/job", CaptureFormat())
    before = contents(tmp_path / "data")
    with Mosquitto(tmp_path / "broker") as broker:
        result = invoke(tmp_path / "data/job", "--broker", broker.url, "--state-dir", tmp_path / "data/state")
    lines = [line.split()[:2] for line in result.stdout.splitlines()]
    assert lines == [["ok", area] for area in [*["source"] * 4, "broker", "state", "port"]]
    assert result.exit_code == 0 and "level 1" in result.stdout
    assert contents(tmp_path / "data") == before


def test_it_says_what_it_was_not_given():
    assert "not checked: SOURCE, --broker, --state-dir" in invoke().stdout


def test_sources_that_hold_no_input(tmp_path):
    assert_problem(problems(tmp_path / "absent"), "failed source", "No such file")
    assert_problem(problems(tmp_path), "failed source", "holds no files")
    (tmp_path / "train\x1b[2J.log").write_text("loss 1.5\n")
    assert_problem(problems(tmp_path), "failed source", r"train\x1b[2J.log: not a format")


def test_old_files_are_a_warning(tmp_path):
    write_job(JOB, tmp_path, EventFormat())
    for path in tmp_path.glob("*/*.jsonl"):
        os.utime(path, (0, path.stat().st_mtime - 2 * 86_400))
    assert_problem(problems(tmp_path), "warning source", "2 days")


def test_files_that_are_being_written_are_not_taken_for_damaged(tmp_path):
    write_job(JOB, tmp_path / "lines", EventFormat(exit_lines=False))
    write_job(JOB, tmp_path / "raw", CaptureFormat(burst_bytes=0, finish=False))
    for path in [*tmp_path.rglob("*.jsonl"), *tmp_path.rglob("stars_soc.data.*slice_0")]:
        os.truncate(path, path.stat().st_size - 9)
    assert problems(tmp_path / "lines", tmp_path / "raw") == []


def test_level_0_and_unknown_ranks_come_with_their_settings(tmp_path):
    write_job(JOB, tmp_path, CaptureFormat(level=0))
    rank, level = problems(tmp_path)
    assert "--rank-map" in rank and "ProfilerLevel.Level1" in level
    assert problems(tmp_path, "--rank-map", "0=0,1=1") == [level]


def test_captures_that_cannot_be_read_fail(tmp_path):
    write_job(JOB, tmp_path, CaptureFormat())
    for path in tmp_path.rglob("info.json*"):
        path.write_text("{")
    assert_problem(problems(tmp_path), "failed source", "info.json")


def test_permissions_are_explained(tmp_path):
    write_job(JOB, tmp_path / "job", CaptureFormat())
    next(tmp_path.rglob("stars_soc.data.*slice_0")).chmod(0o040)
    (tmp_path / "state").mkdir(mode=0o500)
    # Root passes every check of permissions, unless it gives up its capabilities.
    plain_user = []
    if os.getuid() == 0:
        plain_user = [program("setpriv", "util-linux"), "--bounding-set=-dac_override,-dac_read_search"]
    arguments = ["doctor", tmp_path / "job", "--state-dir", tmp_path / "state", "--listen", "127.0.0.1:0"]
    result = subprocess.run([*plain_user, *STREAM_SVC, *arguments], capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert "(mode 0040)" in result.stdout and "Add group" in result.stdout
    assert "state cannot be written: Permission denied" in result.stdout


def test_a_state_folder_that_is_a_file_or_nearly_full(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert_problem(problems("--state-dir", tmp_path / "file/state"), "failed state", "Not a directory")
    usage = shutil.disk_usage(tmp_path)._replace(free=5 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert_problem(problems("--state-dir", tmp_path), "warning state", "--outbox-limit")


def test_a_port_of_another_program():
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        found = problems("--listen", f"127.0.0.1:{server.server_port}")
    assert_problem(found, "failed port", "another program", "--listen")


def test_a_running_service_is_recognised_and_not_disturbed(tmp_path):
    with Mosquitto(tmp_path / "broker") as broker, Client(broker) as listener:
        settings = ("--broker", broker.url, "--state-dir", tmp_path / "state")
        with Service("aggregate", *settings, "--window", 0.2) as aggregator:
            aggregator.ready()
            listener.subscribe("stream-svc/v1/nodes/#")
            state, port = problems(*settings, "--node", "n1", "--listen", f"127.0.0.1:{aggregator.port}")
            assert state.startswith("warning state") and "in use" in state
            assert port.startswith("warning port") and "is ready" in port
            [message] = eventually(lambda: listener.messages, "the test message")
            assert message.topic == "stream-svc/v1/nodes/n1/doctor"
            assert aggregator.metrics().total("messages_received_total") == 0


def test_a_broker_that_is_down_silent_or_misspelt(monkeypatch):
    assert_problem(
        problems("--broker", f"mqtt://127.0.0.1:{free_port()}"), "failed broker", "Start the broker"
    )
    assert_problem(problems("--broker", "broker:1883"), "failed broker", "mqtt://HOST")
    monkeypatch.setattr(doctor_broker, "TIMEOUT_S", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        found = problems("--broker", f"mqtt://127.0.0.1:{silent.getsockname()[1]}")
    assert_problem(found, "failed broker", "no answer", "firewall")


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """A broker with TLS, a password for node0, and the shipped ACL; and the option that trusts it."""
    folder, authority = tmp_path_factory.mktemp("secured"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "broker.pem")
    make_password = [program("mosquitto_passwd", "mosquitto"), "-b", "-c", folder / "passwords"]
    subprocess.run([*make_password, "node0", "s3cret"], check=True)
    settings = (
        f"certfile {folder}/broker.pem\nkeyfile {folder}/broker.pem\n"
        f"password_file {folder}/passwords\nacl_file {DEPLOY}/mosquitto/acl"
    )
    with Mosquitto(folder, settings, scheme="mqtts") as broker:
        yield broker.url, f"--ca-file={folder}/ca.pem"


def test_each_refusal_of_a_secured_broker_has_its_remedy(secured):
    url, trust = secured

    def check(*arguments, password="s3cret"):
        found = problems("--node=node0", *arguments, STREAM_SVC_PASSWORD=password)
        assert password not in str(found)
        return found

    assert check("--broker", url, trust) == []
    assert check(url, trust) == []
    assert_problem(check("--broker", url), "failed broker", "--ca-file")
    assert_problem(check("--broker", url.replace("mqtts", "mqtt")), "failed broker", "mqtts://")
    assert_problem(check("--broker", url, trust, password="m1stake"), "failed broker", "--password-file")
    assert_problem(check("--broker", url, trust, "--node=node1", "--username=node0"), "refuses", "ACL")
