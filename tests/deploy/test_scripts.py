"""The shell in deploy/, run for real."""

import getpass
import os
import subprocess
import sys
from pathlib import Path

import yaml

from tests.deploy.kit import DEPLOY
from tests.support.mosquitto import Mosquitto
from tests.support.needs import eventually, free_port, program
from tests.support.services import Server, Service, clean_environment, stream_svc

# It ends once the aggregator has heard of it, as a real job outlasts the sidecar's start.
TRAINING = """
stream-svc simulate --format events --out "$TRAINING_PROFILE_DIR/events"
read -r _
exit 3
"""


def test_the_slurm_wrapper_reports_the_job_and_passes_its_status_on(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with (
        Mosquitto(tmp_path / "broker") as broker,
        Service("aggregate", "--broker", broker.url, "--window", 0.25) as aggregator,
    ):
        environment = clean_environment(
            PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            TMPDIR=str(scratch),
            SLURMD_NODENAME="npu07",
            STREAM_SVC_BROKER=broker.url,
            STREAM_SVC_JOB="llama-42",
            STREAM_SVC_WINDOW="0.25",
        )
        command = [DEPLOY / "slurm/with-sidecar.sh", "sh", "-c", TRAINING]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as step:
            eventually(lambda: aggregator.report("llama-42")["ranks_seen"] == 8, "the job's ranks")
        assert step.returncode == 3
        assert not list(scratch.iterdir())
        eventually(lambda: aggregator.metrics().by("node_up", "training_node") == {"npu07": 0}, "its end")


def test_the_kubernetes_broker_starts_and_wants_its_password(tmp_path):
    mosquitto, port = Path(program("mosquitto", "mosquitto")), free_port()
    _, broker = yaml.safe_load_all((DEPLOY / "kubernetes/base/broker.yaml").read_text())
    [container] = broker["spec"]["template"]["spec"]["containers"]
    for mount in container["volumeMounts"]:
        (tmp_path / mount["mountPath"].lstrip("/")).mkdir(parents=True)

    def moved(text):
        return text.replace("/mosquitto/", f"{tmp_path}/mosquitto/")

    config = moved((DEPLOY / "kubernetes/base/mosquitto.conf").read_text())
    config = config.replace("listener 1883", f"user {getpass.getuser()}\nlistener {port} 127.0.0.1")
    (tmp_path / "mosquitto/config/mosquitto.conf").write_text(config)
    password = "a/b+c=%s $x"
    environment = {"PASSWORD": password, "PATH": f"{mosquitto.parent}:{os.environ['PATH']}"}
    with Server(map(moved, container["command"]), port, environment) as server:
        eventually(lambda: " running" in server.log, "Mosquitto to start")
        doctor = ("doctor", "--broker", f"mqtt://stream-svc@127.0.0.1:{port}", "--listen", "127.0.0.1:0")
        assert stream_svc(*doctor, STREAM_SVC_PASSWORD=password).returncode == 0
        assert "Not authorized" in stream_svc(*doctor, STREAM_SVC_PASSWORD="wrong").stdout
