import dataclasses
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from stream_svc.analysis.steps.timeline import MAX_POINTS, StepTimeline
from stream_svc.service.analyze import analyze
from stream_svc.simulator.spec import Fault, Job
from tests.support.browser import opened_from_disk
from tests.support.jobs import event, simulated

# Where the step time's line is nearer its top than its bottom, and where each incident is marked.
SPANS = """() => {
    const line = document.querySelector("#steps .mean");
    const { y, height } = line.getBBox();
    const stride = line.getTotalLength() / 400;
    const points = Array.from({ length: 400 }, (_, index) => line.getPointAtLength(index * stride));
    const high = points.filter((point) => point.y < y + height / 2).map((point) => point.x);
    const marks = [...document.querySelectorAll("#steps .incident rect")].map((mark) => mark.getBBox());
    return [[Math.min(...high), Math.max(...high)], ...marks.map(({ x, width }) => [x, x + width])];
}"""


def shares(page, part):
    items = page.locator(f"#{part} li")
    names = items.evaluate_all("(items) => items.map((item) => item.childNodes[1].data)")
    return dict(
        zip(names, (float(text[:-1]) / 100 for text in items.locator("b").all_inner_texts()), strict=True)
    )


def test_a_slowdown_that_is_over_is_marked_where_it_was_and_has_its_cost(browser, played, tmp_path):
    fault = Fault("device", whole_job=True, factor=1.6, onset=50, end=90)
    result = played(Job(dp=4, steps=140, microbatches=1, layers=1, compute_ms=2000, faults=(fault,)))
    report = result.report
    with opened_from_disk(browser, result, tmp_path) as page:
        expect(page.locator("#steps .incident text")).to_have_text(["job slowdown"])
        high, marked = page.evaluate(SPANS)
        assert marked == pytest.approx(high, abs=20)

        budget = report.time_budget
        assert list(shares(page, "budget").values()) == pytest.approx(
            [budget[part] for part in ("compute", "host", "communication", "waiting")], abs=0.005
        )
        goodput = {"Goodput": report.goodput.ratio, "Job slowdown": 1 - report.goodput.ratio}
        assert shares(page, "goodput") == pytest.approx(goodput, abs=0.006)

        page.get_by_role("link", name="1 incident").click()
        page.get_by_text("Details").click()
        expect(page.locator("#cleared [data-key='Until']")).to_contain_text(
            report.cleared_findings[0].until[11:19]
        )
        expect(page.locator("#cleared [data-key='Cause']")).to_have_text("Causedevice")


def test_an_input_without_kernels_charts_own_time_and_names_its_blind_spots(browser, tmp_path):
    lines = simulated(Job(dp=4, steps=8, microbatches=1, layers=1))
    lines.append(event(0, "blind_spot", rank=0, what="Sends are not recorded.", remedy="Record them."))
    (tmp_path / "job.jsonl").write_text("".join(line.text for line in lines if '"task"' not in line.text))
    result = analyze([tmp_path / "job.jsonl"])
    with opened_from_disk(browser, result, tmp_path) as page:
        expect(page.locator("#rank figcaption")).to_contain_text(["Own time", "Waiting for others"])
        expect(page.get_by_role("group", name="Show").locator("a")).to_have_text(
            ["Slowdown", "Own", "Waiting"]
        )
        expect(page.locator("#blind-spots li")).to_have_text(
            re.compile("Sends are not recorded.*Record them")
        )
        assert "Own work" in shares(page, "budget")


def test_a_long_job_shows_its_whole_course_or_its_latest_steps(browser, slow, tmp_path):
    points = np.repeat(slow.step_timeline.latest[:1], 4 * MAX_POINTS)
    points["step"] = np.arange(len(points))
    points["total_s"] = points["longest_s"] = np.where(points["step"] == 0, 90, 1)
    points["end_s"] += np.cumsum(points["total_s"])
    points["start_s"] = points["end_s"] - points["total_s"]
    timeline = StepTimeline(points[:-MAX_POINTS], points[-MAX_POINTS:])
    with opened_from_disk(browser, dataclasses.replace(slow, step_timeline=timeline), tmp_path) as page:
        expect(page.locator("#steps figure")).to_contain_text(re.compile("90 s.*the mean of 4 steps"))
        assert page.locator("#steps .beyond").count() == 1
        page.get_by_role("link", name="Latest steps").click()
        expect(page.locator("#steps")).to_contain_text("longest 1 s")
