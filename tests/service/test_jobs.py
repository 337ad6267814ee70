"""Several jobs and aggregators on one broker."""

import contextlib
import json

import pytest

from stream_svc.transport.topics import bucket
from tests.support.cluster import WINDOW_S, await_outcome, simulate
from tests.support.mosquitto import Client, Mosquitto
from tests.support.needs import eventually
from tests.support.services import Service


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path / "broker") as broker:
        yield broker


def service(broker, command, *arguments):
    return Service(command, *arguments, "--broker", broker.url, "--window", WINDOW_S)


def jobs_of(aggregator):
    return {sample.labels["training_job"] for sample in aggregator.metrics().series("job_status")}


def test_shards_split_the_jobs_and_a_pair_agrees(tmp_path, broker):
    names = ("team/a", "team/d")
    assert [bucket(name) % 2 for name in names] in ([0, 1], [1, 0])
    expected = {name: simulate(tmp_path / f"in/{n}", name=name, slow_rank=n) for n, name in enumerate(names)}
    shares = [("--shard", f"{bucket(name) % 2}/2") for name in names] + [("--job", names[0])]
    with contextlib.ExitStack() as stack:
        aggregators = [stack.enter_context(service(broker, "aggregate", *share)) for share in shares]
        stack.enter_context(service(broker, "sidecar", tmp_path / "in"))
        for aggregator, name in zip(aggregators, (*names, names[0]), strict=True):
            await_outcome(aggregator, name, expected[name])
            assert jobs_of(aggregator) == {name}


def test_calls_wait_for_the_first_aggregator_and_leave_the_broker_when_the_job_expires(tmp_path, broker):
    expected = simulate(tmp_path / "in")
    with service(broker, "sidecar", tmp_path / "in") as sidecar:
        eventually(lambda: sidecar.metrics().total("sidecar_outbox_messages"), "a held summary")
        with service(broker, "aggregate", "--expire", 3) as aggregator:
            await_outcome(aggregator, "sim", expected)
            leader = pytest.approx(expected["waited_for"][0])
            eventually(lambda: aggregator.report("sim")["waited_for"][:1] == [leader], "the waits")
            eventually(lambda: json.loads(aggregator.get("/api/v1/jobs"))["jobs"] == [], "the job to expire")

            def retained():
                with Client(broker) as client:
                    client.subscribe("stream-svc/v1/nodes/#")
                    client.publish("elsewhere", b"answered after the retained messages")
                    return [message.topic for message in client.messages if message.retain]

            eventually(lambda: not retained(), "the retained messages to be cleared")


def test_totals_and_verdict_survive_a_shed_outbox(tmp_path, broker):
    expected = simulate(tmp_path / "staged")
    files = {tmp_path / path.name: path.read_bytes() for path in (tmp_path / "staged").rglob("*.jsonl")}
    broker.kill()
    with service(broker, "sidecar", *files, "--outbox-limit", 0) as sidecar:
        for path, data in files.items():
            path.write_bytes(data[: len(data) // 2])
        eventually(lambda: sidecar.metrics().total("sidecar_outbox_messages"), "a stored summary")
        for path, data in files.items():
            with path.open("ab") as file:
                file.write(data[len(data) // 2 :])
        eventually(
            lambda: sidecar.metrics().total("sidecar_messages_shed_total", reason="outbox_full"), "shedding"
        )
        assert sidecar.status("/readyz") == 503 and "the outbox is full" in sidecar.log
        broker.start()
        with service(broker, "aggregate") as aggregator:
            await_outcome(aggregator, "sim", expected)
