"""The shipped Mosquitto configuration and ACL, with our own certificates and passwords."""

import re
import subprocess
from pathlib import Path

import pytest
import trustme

from stream_svc.transport.topics import MessageKind, Topics
from tests.support.cluster import WINDOW_S, await_outcome, simulate
from tests.support.documented_broker import documented_broker
from tests.support.mosquitto import Client, Mosquitto
from tests.support.needs import ROOT, eventually, program
from tests.support.services import Service

SHIPPED = ROOT / "deploy/mosquitto"
PASSWORDS = {"aggregator": "sesame-agg", "node0": "sesame-0"}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    ours, other = trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(folder / "ca.pem")
    other.cert_pem.write_to_path(folder / "other-ca.pem")
    broker = ours.issue_cert("127.0.0.1")
    broker.cert_chain_pems[0].write_to_path(folder / "broker.pem")
    broker.private_key_pem.write_to_path(folder / "broker.key")
    for file, authority, name in [("node0", ours, "node0"), ("unknown", other, "node0")]:
        issued = authority.issue_cert(name, common_name=name)
        issued.private_key_and_cert_chain_pem.write_to_path(folder / f"{file}.pem")
    (folder / "acl").write_text((SHIPPED / "acl").read_text())
    (folder / "passwords").write_text("".join(f"{user}:{word}\n" for user, word in PASSWORDS.items()))
    subprocess.run([program("mosquitto_passwd", "mosquitto"), "-U", folder / "passwords"], check=True)
    return folder


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return folder, simulate(folder)


def shipped_broker(folder, keys, *, certificates=False, tls=True):
    settings = (SHIPPED / "mosquitto.conf").read_text().replace("listener 8883", "")
    settings = f"persistence_location {folder}/\n" + settings.replace("/etc/mosquitto/stream-svc", str(keys))
    if certificates:
        settings = re.sub(r"(?m)^#(?=\w)", "", settings)
    if not tls:
        settings = re.sub(r"(?m)^(certfile|keyfile) .*", "", settings)
    return Mosquitto(folder, settings, "mqtts" if tls else "mqtt")


def sidecar(broker, source, *arguments, node="node0", password=None):
    environment = {"STREAM_SVC_PASSWORD": password} if password else {}
    common = ("--broker", broker.url, "--node", node, "--window", WINDOW_S)
    return Service("sidecar", source, *common, *arguments, environment=environment)


def await_refusal(service, words):
    eventually(lambda: re.search(words, service.log), f"the log to say {words}")
    assert service.status("/readyz") == 503
    assert service.metrics().total("sidecar_messages_sent_total") == 0
    assert "sesame" not in service.log


def test_the_documented_broker_takes_passwords_over_tls_and_refuses_a_wrong_one(tmp_path, keys, job):
    trust = ("--ca-file", keys / "ca.pem")
    (tmp_path / "password").write_text(PASSWORDS["aggregator"] + "\n")
    login = ("--password-file", tmp_path / "password", "--window", WINDOW_S)
    with (
        documented_broker(keys, PASSWORDS.values()) as broker,
        Service("aggregate", "--broker", broker.url, *trust, *login) as aggregator,
        sidecar(broker, job[0], *trust, password=PASSWORDS["node0"]) as good,
        sidecar(broker, job[0], *trust, password="sesame-wrong") as wrong,
    ):
        await_outcome(aggregator, "sim", job[1])
        await_refusal(wrong, "Not authorized")
        assert not re.search("sesame|refuses", aggregator.log + good.log)
        assert Path(f"/proc/{broker.process.pid}").owner() == "mosquitto"


def test_an_unknown_certificate_is_refused_at_either_end(tmp_path, keys):
    def with_files(authority, identity):
        return sidecar(
            broker, tmp_path / "none", "--ca-file", keys / authority, "--cert-file", keys / identity
        )

    with (
        shipped_broker(tmp_path, keys, certificates=True) as broker,
        with_files("ca.pem", "node0.pem") as good,
        with_files("ca.pem", "unknown.pem") as unknown,
        with_files("other-ca.pem", "node0.pem") as distrustful,
    ):
        good.ready()
        await_refusal(unknown, "no connection to")
        await_refusal(distrustful, "certificate verify failed")


def test_a_node_can_publish_only_as_itself(tmp_path, keys, job):
    topics = Topics()
    with (
        shipped_broker(tmp_path, keys, tls=False) as broker,
        Client(broker, "node0", PASSWORDS["node0"]) as client,
    ):
        assert (
            client.publish(topics.of_job(MessageKind.HEARTBEAT, "node0", "j"), b"x")
            == "No matching subscribers"
        )
        others = [
            topics.of_job(MessageKind.SUMMARY, "node1", "j"),
            topics.offline("node1"),
            topics.requests("node1"),
        ]
        for topic in (*others, topics.hello, "stream-svc/v1/records/node1/j/events"):
            assert client.publish(topic, b"x") == "Not authorized"
        with sidecar(
            broker, job[0], "--username", "node0", node="node1", password=PASSWORDS["node0"]
        ) as poser:
            await_refusal(poser, "refuses messages|Not authorized")
