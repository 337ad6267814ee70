import subprocess
from pathlib import Path

import pytest

from stream_svc.outputs import prometheus
from stream_svc.outputs.prometheus import render_metrics
from stream_svc.service.analyze import analyze
from tests.support.needs import program
from tests.support.plain_job import write_plain_job
from tests.support.services import Metrics

GOLDEN = Path(__file__).with_name("scrape.txt")


def scrape(folder, job="llama"):
    return Metrics(render_metrics([analyze([folder], job=job)]).decode())


def test_figures_are_those_worked_out_by_hand(tmp_path):
    metrics = scrape(write_plain_job(tmp_path))
    assert metrics.by("rank_slow", "rank") == {"0": 0, "1": 0, "2": 1, "3": 0}
    assert metrics.total("rank_slow", training_node="node0", device="6") == 1
    assert metrics.total("rank_slowdown_ratio", rank="2") == 1.5
    assert metrics.total("rank_lost_time_ratio", rank="2") == 50 / 160
    assert metrics.total("rank_waited_for_seconds_total", rank="2") == pytest.approx(6 * 3 * 0.05)
    assert metrics.total("collectives_total", op="all_reduce", group_role="dp") == 24
    assert metrics.total("collective_bus_bytes_total", size_class="256MiB") == 6 * 1.5e8
    assert metrics.total("collective_transfer_seconds_total") == pytest.approx(0.06)
    assert metrics.total("collective_duration_seconds_bucket", le="0.01") == 6
    assert metrics.total("collective_duration_seconds_bucket", le="+Inf") == 24


def test_the_scrape_is_the_one_checked_in(tmp_path):
    lines = scrape(write_plain_job(tmp_path)).text.splitlines()
    steady = [line for line in lines if not line.startswith("stream_svc_last_data_timestamp")]
    assert steady == GOLDEN.read_text().splitlines()


def test_any_name_stays_a_label_that_promtool_accepts(tmp_path):
    name = '训练 "a"\\\n{x="y"} # +/'
    metrics = scrape(write_plain_job(tmp_path, node=name), job=name)
    assert {sample.labels["training_job"] for sample in metrics.samples} == {name}
    command = [program("promtool", "prometheus"), "check", "metrics"]
    checked = subprocess.run(command, input=metrics.text, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_a_finding_of_low_confidence_reaches_no_alerting_gauge(tmp_path):
    result = analyze([write_plain_job(tmp_path, steps=1)])
    assert [finding.confidence for finding in result.report.findings] == ["low"]
    metrics = Metrics(render_metrics([result]).decode())
    assert metrics.total("rank_slow") == 0
    assert not metrics.series("finding_active")


def test_a_large_job_has_series_for_suspects_only(tmp_path, monkeypatch):
    monkeypatch.setattr(prometheus, "MAX_RANKS_WITH_SERIES", 3)
    metrics = scrape(write_plain_job(tmp_path))
    assert {sample.labels["rank"] for sample in metrics.samples if "rank" in sample.labels} == {"2"}
    assert metrics.total("job_ranks") == 4
