"""A simulated fault, through sidecars, Mosquitto, a pair of aggregators, Prometheus and Alertmanager."""

import contextlib
import json
import threading

from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job
from tests.deploy import panels
from tests.deploy.kit import Alertmanager, assert_clean_metrics, shipped_prometheus
from tests.support.mosquitto import Mosquitto
from tests.support.needs import eventually
from tests.support.services import Service

JOB = 'llama "70b"'


@contextlib.contextmanager
def training(folder, fault):
    """Raw captures of 8 ranks on 2 nodes, written live."""
    job = Job(steps=None, tp=2, dp=4, cards=(4,), microbatches=1, faults=(fault,))
    stop = threading.Event()
    arguments = (job, folder, CaptureFormat(burst_bytes=4096))
    writer = threading.Thread(target=write_job, args=arguments, kwargs={"live": True, "stop": stop})
    writer.start()
    try:
        yield
    finally:
        stop.set()
        writer.join()


def alerts(prometheus):
    return json.loads(prometheus.get("/api/v1/alerts"))["data"]["alerts"]


def test_a_slow_card_becomes_one_alert_that_names_it(tmp_path):
    with contextlib.ExitStack() as stack:
        start = stack.enter_context
        common = ("--broker", start(Mosquitto(tmp_path / "broker")).url, "--window", 0.5)
        pair = [start(Service("aggregate", *common)) for _ in range(2)]
        sidecars = {
            node: start(Service("sidecar", tmp_path / "job" / node, "--node", node, "--job", JOB, *common))
            for node in ("node0", "node1")
        }
        alertmanager = start(Alertmanager(tmp_path / "alertmanager"))
        for service in (*pair, *sidecars.values()):
            service.ready()
        targets = {"aggregators": pair, "sidecars": sidecars, "alertmanagers": [alertmanager]}
        prometheus = start(shipped_prometheus(tmp_path / "prometheus", **targets))
        # At 1.5 times, goodput would come near the threshold of its own alert.
        start(training(tmp_path / "job", Fault("device", rank=5, factor=1.25, onset=5)))

        def slow_rank_notices():
            sent = alertmanager.notifications
            return [each for each in sent if each["groupLabels"]["alertname"] == "StreamSvcSlowRank"]

        [notice] = eventually(slow_rank_notices, "a notification", timeout_s=90)
        [alert] = notice["alerts"]
        assert alert["status"] == "firing"
        assert alert["labels"] == {
            "alertname": "StreamSvcSlowRank",
            "severity": "warning",
            "training_job": JOB,
            "rank": "5",
            "training_node": "node1",
            "device": "1",
        }
        description = alert["annotations"]["description"]
        assert description.startswith("Rank 5 on node1, device 1, is slower than its peers. Cause: device.")
        assert description.endswith("% of its step time.")

        eventually(lambda: prometheus.value("sum(stream_svc_rank_slow)") == 2, "both aggregators to agree")
        for service in (pair[0], sidecars["node0"]):
            assert_clean_metrics(service)
        panels.await_data(prometheus, [query for query in panels.queries() if query.needs_sidecars], JOB)

        def only_alert():
            active = alerts(prometheus)
            print([each["labels"]["alertname"] for each in active])
            return len(active) == 1 and active[0]

        before = eventually(only_alert, "that alert to be the only one")
        pair[0].kill()
        alone = "max_over_time(count(stream_svc_job_status == 1)[4s:1s])"
        eventually(lambda: prometheus.value(alone) == 1, "rules to have run with one aggregator")
        [after] = [each for each in alerts(prometheus) if each["labels"]["alertname"] == "StreamSvcSlowRank"]
        assert (after["state"], after["activeAt"]) == ("firing", before["activeAt"])
        assert len(slow_rank_notices()) == 1
