import re
import time

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from stream_svc.analysis.aggregator import Aggregator
from stream_svc.analysis.node.summariser import Summariser
from stream_svc.model.options import AnalysisOptions
from stream_svc.service.analyze import analyze
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.kernels import FAULTS, write_canary
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job, Lifecycle
from stream_svc.sources.kinds import KINDS
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.watcher import Watcher
from tests.support.browser import opened_from_disk, visit
from tests.support.site import changed


def test_it_says_who_why_since_when_at_what_cost_and_what_to_do(browser, site, slow, healthy):
    site.show(healthy, slow)
    [finding] = slow.report.findings
    with visit(browser, site.url) as page:
        expect(page.locator("nav bdi")).to_have_text(["llama", "a-healthy-one"])
        expect(page.locator("#verdict")).to_have_text(slow.report.verdict)
        text = page.locator("#findings").inner_text()
        for part in (
            "rank 5 node0, device 5",
            f"{finding.lost_ratio:.{int(finding.lost_ratio < 0.1)}%} of step time",
            finding.since[11:19],
            finding.action,
        ):
            assert part in text
        expect(page.locator("#rank h2")).to_contain_text("Rank 5")
        assert page.locator("#rank path.own").count() == page.locator("#rank path.peers").count() == 3
        expect(page.locator("#collectives")).to_contain_text(slow.report.algorithms[0].reported_algorithm)
        assert not re.search(r"undefined|null|NaN|\[object", page.locator("main").inner_html())

        page.get_by_role("link", name="a-healthy-one").click()
        expect(page.locator(".headline .badge")).to_have_text("✓Healthy")
        expect(page.locator("#findings")).to_be_hidden()


def test_a_mismatch_shows_its_sides_and_stacks_and_a_crash_its_error(browser, site, played):
    def ended(kind):
        faults, lifecycle = (Fault(kind, rank=2, onset=3),), Lifecycle(timeout_s=60)
        return played(Job(name=kind, dp=4, steps=5, layers=1, faults=faults, lifecycle=lifecycle))

    mismatch, crash = ended("other_op"), ended("exception")
    [stall] = mismatch.report.findings
    inner = ["/venv/lib/python3.11/site-packages/torch/c10d.py:31 in call"] * 6
    stacks = [
        {"count": 1, "ranks": [2], "frames": [*inner, "train.py:9 in save"]},
        {"count": 40, "ranks": [0, 1, 3], "frames": [*inner, "train.py:5 in step"]},
    ]
    site.show(
        changed(mismatch, findings=[replace(stall, evidence=stall.evidence | {"stack_groups": stacks})]),
        crash,
    )
    with visit(browser, site.at(job="other_op")) as page:
        sides = [
            r"1 rank \(to blame\) in .*rank 2",
            "3 ranks in all_reduce .*rank 0, 1, 3",
            "1 rank",
            "and 37 more",
        ]
        expect(page.locator(".side")).to_contain_text(list(map(re.compile, sides)))
        assert "…/torch/c10d.py:31 in call\ntrain.py:9 in save" in page.locator(".odd").last.inner_text()
        page.get_by_text("Evidence", exact=True).click()
        expect(page.locator(".evidence [data-key='Waiting']")).to_have_text("Waiting3 ranks")

        page.get_by_role("link", name="exception").click()
        expect(page.locator("#findings .error")).to_have_text(crash.report.findings[0].evidence["error"])
        expect(page.locator("#steps .incident.bad text")).to_have_text("crash: rank 2")


def test_a_ring_that_a_finding_condemns_is_not_green_and_its_group_has_one_name(browser, played, tmp_path):
    result = played(Job(dp=12, cards=(8, 4), steps=4, microbatches=1, layers=1))
    finding = result.report.findings[-1]
    with opened_from_disk(browser, result, tmp_path) as page:
        name = page.locator("#findings .large [data-key='Group'] dd").last.inner_text()
        assert finding.group in name and name in finding.summary
        row = page.locator("#collectives table").first.locator("tr", has_text=name)
        expect(row.locator(".badge.warn")).to_have_text("▲as configured")
        row.get_by_role("link").click()
        expect(page.locator("#findings")).to_be_focused()


def test_slices_that_aged_away_give_no_impossible_bandwidth(browser, tmp_path):
    job = Job(tp=2, dp=1, steps=12, microbatches=2, layers=1, kernels=2)
    write_job(
        job, tmp_path / "job", CaptureFormat(burst_bytes=0, slice_bytes=4096, rank_id=True, metadata=True)
    )
    best = max(row.best_bus_gb_per_second for row in analyze([tmp_path / "job"]).report.bandwidth)
    for path in list((tmp_path / "job").rglob("stars_soc.data.*")):
        if int(re.search(r"slice_(\d+)", path.name)[1]) % 4 == 2:
            path.unlink()
    with opened_from_disk(browser, analyze([tmp_path / "job"]), tmp_path) as page:
        cells = page.locator("td[data-label='Best seen']")
        expect(cells.first).to_be_visible()
        seen = [float(re.sub(r"[^\d.]", "", text)) for text in cells.all_inner_texts()]
        assert max(seen) == pytest.approx(best, rel=0.1)


def test_a_record_log_after_its_report_adds_nothing_and_the_errors_stay_open(browser, site, slow, tmp_path):
    canary, now_s = write_canary(tmp_path, FAULTS), time.time()
    summariser, aggregator = Summariser("canary", "node", 1), Aggregator(AnalysisOptions(), live=True)
    for path in (canary.report, canary.record_log, canary.buffer, canary.graph):
        for update in Watcher([path], KINDS, ReadOptions(), live=False).follow():
            summariser.add(update.result, now_s)
        aggregator.ingest(summariser.summary(), now_s)
        aggregator.evaluate(now_s)
    site.show(*aggregator.evaluate(now_s + 300), changed(slow, status="finished"))
    with visit(browser, site.at(job="canary")) as page:
        expect(page.locator("#kernels article")).to_contain_text(
            ["canary.cpp:14", "canary.cpp:15", "Assemble overlap"]
        )
        assert page.locator("article").count() == 3
        expect(page.locator("nav .badge")).to_have_text(["▲Degraded", "▲Finished, with findings"])
        expect(page.locator("#layout")).to_be_hidden()
    assert aggregator.evaluate(now_s + 1000) == []
