import json

from tests.deploy.exporters import dcgm_scrape, exporter
from tests.deploy.kit import shipped_prometheus
from tests.support.needs import eventually
from tests.support.plain_job import write_plain_job
from tests.support.services import Service


def test_a_slow_ranks_alert_has_its_cards_health_from_either_exporter(tmp_path, shared):
    npu_scrape = (shared / "data/exporters/npu-exporter.txt").read_text()
    for node in ("npu", "gpu", "older", "bare"):
        (tmp_path / "jobs" / node).mkdir(parents=True)
        write_plain_job(tmp_path / "jobs" / node, steps=12, node=node)
    with (
        Service("run", tmp_path / "jobs", "--job-pattern", "jobs/{job}", "--window", 30) as run,
        exporter(npu_scrape, training_node="npu") as npu,
        exporter(dcgm_scrape("gpu", hot=6)) as gpu,
        exporter(dcgm_scrape("older", hot=6, node_label="Hostname")) as older,
        shipped_prometheus(tmp_path / "prom", aggregators=[run], exporters=[npu, gpu, older]) as prometheus,
    ):

        def health_texts():
            alerts = json.loads(prometheus.get("/api/v1/alerts"))["data"]["alerts"]
            return {
                each["labels"]["training_node"]: each["annotations"]["description"].partition("step time.")[2]
                for each in alerts
                if each["labels"]["alertname"] == "StreamSvcSlowRank" and each["state"] == "firing"
            }

        hot = " Temperature: 88 °C, against 60 on the node's other cards. Clock: 1110 MHz, against 1980."
        expected = {
            "npu": " Temperature: 0 °C, against 0 on the node's other cards. Clock: 0 MHz, against 0.",
            "gpu": hot + " Error code: 63.",
            "older": hot + " Error code: 63.",
            "bare": "",
        }
        eventually(lambda: health_texts() == expected, "the alerts' texts")
