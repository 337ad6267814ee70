"""Sidecars, Mosquitto, an aggregator and Prometheus, as real processes."""

import random

import pytest

from stream_svc.transport.topics import MessageKind, Topics
from tests.support.cluster import NODES, Cluster, await_outcome, dips, simulate
from tests.support.mosquitto import Client
from tests.support.needs import eventually
from tests.support.rounds import Round
from tests.support.services import Prometheus, stream_svc

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def prometheus(cluster):
    with Prometheus(cluster.folder / "prometheus", cluster.aggregator, *cluster.sidecars) as prometheus:
        yield prometheus


def play(cluster, job, **how):
    staged = cluster.folder / "staged" / job
    expected = simulate(staged, **how)
    list(cluster.feed(staged, job, 3, random.Random(0)))
    await_outcome(cluster.aggregator, job, expected)
    return expected


def test_prometheus_gets_the_totals_and_the_verdict_of_analyze(cluster, prometheus):
    job = '训练 "a"+#'
    expected = play(cluster, job, raw=True)
    label = 'training_job="训练 \\"a\\"+#"'
    for name, count in [("device_tasks_total", "tasks"), ("collectives_total", "collectives")]:
        query = f"sum(stream_svc_{name}{{{label}}})"
        eventually(lambda q=query, c=count: prometheus.value(q) == expected["counts"][c], query)
    slow = eventually(lambda: prometheus.query(f"stream_svc_rank_slow{{{label}}} == 1"), "the slow rank")
    assert [(each["metric"]["rank"], each["metric"]["training_node"]) for each in slow] == [("5", "node1")]
    eventually(lambda: prometheus.value("sum(stream_svc_sidecar_connected)") == len(NODES), "both sidecars")


@pytest.mark.parametrize(
    ("seed", "fault"), [*enumerate(("sidecar", "broker", "aggregator", "outage", "full_disk", "restore"))]
)
def test_totals_and_verdict_survive(cluster, prometheus, seed, fault):
    Round(cluster, seed).play(fault)
    scraped = f'sum(stream_svc_collectives_total{{training_job="round-{seed}"}})'
    eventually(lambda: prometheus.value(scraped), "a scrape")
    assert dips(prometheus) == []


def test_a_dead_sidecar_is_down_and_its_totals_outlive_the_aggregator(cluster):
    expected = play(cluster, "orphan")
    aggregator, dead = cluster.aggregator, cluster.sidecars[0]

    def up():
        return aggregator.metrics().by("node_up", "training_node", training_job="orphan")

    assert dead.stop() == 0
    eventually(lambda: up() == {"node0": 0, "node1": 1}, "the node to be down")
    aggregator.kill()
    aggregator.start()
    await_outcome(aggregator, "orphan", expected)
    eventually(lambda: up() == {"node0": 0, "node1": 1}, "the node to stay down")
    dead.start()
    eventually(lambda: up() == {"node0": 1, "node1": 1}, "the node to be up")
    dead.kill()
    eventually(lambda: up() == {"node0": 0, "node1": 1}, "the last will")
    dead.start()


def test_unusable_messages_are_counted_and_dropped(cluster):
    topic = Topics().of_job(MessageKind.SUMMARY, "stranger", "junk")
    with Client(cluster.broker) as client:
        cluster.aggregator.ready()
        for payload in (b"hello", b"\x81\xa1v\x02", bytes(17 << 20)):
            client.publish(topic, payload)
        client.publish("stream-svc/v1/nodes/stranger/999/junk/summary", b"\x80")
    dropped = {"malformed": 1, "unknown_version": 1, "oversized": 1, "bad_topic": 1}
    metrics = cluster.aggregator.metrics
    eventually(lambda: metrics().by("messages_dropped_total", "reason") == dropped, "the drops to be counted")
    assert 'training_job="junk"' not in metrics().text


def test_a_second_sidecar_on_one_state_folder_is_refused(cluster):
    cluster.sidecars[0].ready()
    state = cluster.folder / NODES[0]
    second = stream_svc("sidecar", "x", "--broker", cluster.broker.url, "--state-dir", state)
    assert second.returncode == 2 and "another stream-svc is using it" in second.stderr
