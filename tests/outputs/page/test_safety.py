import contextlib
import dataclasses

from msgspec.structs import replace
from playwright.sync_api import expect

from stream_svc.model.findings import Culprit
from stream_svc.model.read_stats import Notice
from stream_svc.model.report import BlindSpot
from tests.support.browser import opened_from_disk, visit
from tests.support.site import changed

HOSTILE = "</script><img src=x onerror=document.title=1>\"'&$main/../?a=%41#训练<!--"


def test_hostile_names_stay_text_served_and_saved(browser, site, slow, tmp_path):
    report = slow.report
    finding = replace(
        report.findings[0],
        culprits=[Culprit(5, HOSTILE, 5)],
        **dict.fromkeys(("summary", "action", "group"), HOSTILE),
        evidence={
            HOSTILE: [{HOSTILE: HOSTILE}],
            "stack_groups": [{"count": 1, "ranks": [5], "frames": [HOSTILE]}],
            "sides": [{"count": 1, "ranks": [5], "op": HOSTILE, "group": HOSTILE, "stack": []}],
        },
    )
    result = changed(
        slow,
        job=HOSTILE,
        verdict=HOSTILE,
        findings=[finding],
        advice=[HOSTILE],
        blind_spots=[BlindSpot(HOSTILE, HOSTILE)],
        ranks=replace(report.ranks, node=[HOSTILE] * len(report.ranks.rank)),
        nodes=[replace(report.nodes[0], node=HOSTILE)],
        notices=[Notice(HOSTILE, "bad", HOSTILE)],
    )
    site.show(dataclasses.replace(result, node_totals={HOSTILE: slow.totals}))
    for opening in (visit(browser, site.at(job=HOSTILE)), opened_from_disk(browser, result, tmp_path)):
        with opening as page:
            expect(page.locator("h1")).to_have_text(HOSTILE)
            parts = ("#verdict", ".odd .code", "#steps", "#layout output", "#rank", "#blind-spots", "#advice")
            for part in (*parts, "#ingest"):
                assert HOSTILE in page.locator(part).text_content()
            assert page.locator("#rank path.own").count() == 3
            if page.url.startswith("http"):
                page.get_by_role("link", name="1 incident in 1 job").click()
                expect(page.locator("#incidents .episode bdi")).to_have_text([HOSTILE])
                expect(page.get_by_label("Node", exact=True)).to_have_value(HOSTILE)
                page.get_by_role("link", name="Cards").click()
                expect(page.locator("#cards bdi")).to_have_text([HOSTILE, HOSTILE])
            assert page.locator("img").count() == 0


def test_the_policy_forbids_inline_scripts(browser, site):
    with browser.new_page() as page:
        policy = page.goto(site.url).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        with contextlib.suppress(Exception):
            page.add_script_tag(content="window.ran = true")
        assert page.evaluate("window.ran") is None
