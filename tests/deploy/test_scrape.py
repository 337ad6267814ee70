from tests.deploy.kit import assert_clean_metrics
from tests.support.needs import eventually
from tests.support.services import Prometheus, Service


def test_prometheus_scrapes_run_on_a_real_job(tmp_path, shared):
    with (
        Service("run", shared / "data/stragglers/slow-worker", "--job", "real", "--window", 0.5) as service,
        Prometheus(tmp_path, service, interval="1s") as prometheus,
    ):
        [slow] = eventually(lambda: prometheus.query("stream_svc_rank_slow == 1"), "a slow rank")
        assert {"rank": "0", "training_job": "real", "job": "stream-svc"}.items() <= slow["metric"].items()
        labels = prometheus.get("/api/v1/labels")
        assert "exported_" not in labels, "a label of ours collides with the scraper's"
        assert_clean_metrics(service)
