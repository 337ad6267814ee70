import dataclasses

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from stream_svc.model.findings import Culprit
from stream_svc.service.analyze import analyze
from stream_svc.simulator.kernels import FAULTS, write_canary
from tests.support.browser import PHONE, visit
from tests.support.site import changed, served


@pytest.fixture
def two_jobs(slow):
    """One card is slow in both, and in the first a host was slow before that."""
    [card] = slow.report.findings
    name = "npu-a2-train-prod-017.dc4.cluster.example.org"
    host = replace(
        card,
        id="slow_rank/9",
        cause="host",
        detail="data_loader",
        until=card.since,
        lost_seconds=90.0,
        culprits=[Culprit(9, name, 1)],
        summary=f"Rank 9 ({name}, device 1) waits for its data loader.",
    )
    findings = [replace(card, lost_seconds=450.0)]
    first = dataclasses.replace(changed(slow, findings=findings, cleared_findings=[host]), closed=[host])
    return first, changed(slow, job="mistral", findings=findings)


def test_a_finding_leads_to_its_card_s_record_and_incidents(browser, site, two_jobs):
    site.show(*two_jobs)
    site.show(changed(two_jobs[0], status="finished"), two_jobs[1])
    with visit(browser, site.url) as page:
        page.get_by_role("link", name="2 incidents in 2 jobs").press("Enter")
        expect(page.locator(".episode")).to_have_count(2)
        expect(page.locator(".episode", has_text="still open")).to_contain_text("mistral2 card-hours lost")
        expect(page.locator("#storage")).to_contain_text("In memory only")

        page.get_by_role("link", name="Clear the filters").press("Enter")
        expect(page.get_by_label("Node", exact=True)).to_have_value("")
        page.get_by_label("Job", exact=True).press_sequentially("llama\n")
        expect(page.locator("#total")).to_contain_text("2 incidents")
        page.locator(".episode", has_text="Rank 9").get_by_text("Details").press("Enter")
        expect(page.locator(".episode [data-key='Cause']")).to_have_text("Causehost: data loader")
        expect(page.locator(".episode [data-key='Until']")).to_be_visible()
        page.get_by_label("Kind").select_option("crash")
        expect(page.locator("#total")).to_contain_text("No incidents")
        page.goto(site.at(view="incidents", since="yesterday"))
        expect(page.locator("#incidents")).to_contain_text("not `yesterday`")

        page.get_by_role("link", name="Cards").press("Enter")
        expect(page.locator("#cards td[data-label='Device']")).to_have_text(["5", "the node itself"])
        expect(page.locator("#cards td[data-label='Card-hours lost']")).to_have_text(["4", "0.4"])
        expect(page.locator("#cards tbody tr").first).to_contain_text("in several jobs")
        expect(page.locator("#storage")).to_be_visible()


# Texts that are squeezed to less than a dozen letters a line, or that reach beyond the screen.
UNREADABLE = """() => {
    const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    const found = [];
    for (const range = new Range(); texts.nextNode(); ) {
        range.selectNode(texts.currentNode);
        const [lines, text] = [[...range.getClientRects()], texts.currentNode.data];
        const isSqueezed = lines.length > 2 && text.length / lines.length < 12;
        if (isSqueezed || lines.some((line) => line.right > innerWidth)) found.push(text);
    }
    return found;
}"""


def test_evidence_and_history_read_on_a_phone(browser, two_jobs, tmp_path):
    write_canary(tmp_path, FAULTS)
    with served(on_disk=True) as site, visit(browser, site.url, viewport=PHONE) as page:
        site.show(*two_jobs, analyze([tmp_path], job="canary"))
        for choices, part in (
            ({"job": "llama"}, "#cleared"),
            ({"job": "canary"}, "#kernels"),
            ({"view": "incidents"}, "#incidents"),
            ({"view": "cards"}, "#cards"),
        ):
            page.goto(site.at(**choices))
            expect(page.locator(part)).to_be_visible()
            page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
            expect(page.locator(".episode > details:not(:has(.evidence))")).to_have_count(0)
            assert page.evaluate(UNREADABLE) == []
            assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        expect(page.locator("#cards")).to_contain_text("kept on disk for 90 days")
