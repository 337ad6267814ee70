from msgspec.structs import replace
from playwright.sync_api import expect

from tests.support.browser import update, visit
from tests.support.site import changed


def test_it_updates_itself_and_says_when_the_server_is_lost(browser, site, slow):
    with visit(browser, site.url) as page:
        expect(page.locator("main")).to_contain_text("No jobs")
        site.show(slow)
        update(page)
        page.get_by_text("Evidence", exact=True).click()
        site.down = True
        update(page)
        expect(page.get_by_role("alert")).to_contain_text("No answer from the server")
        expect(page.locator("#verdict")).to_have_text(slow.report.verdict)
        site.show(changed(slow, verdict="Something new."))
        site.down = False
        update(page)
        expect(page.locator("#verdict")).to_have_text("Something new.")
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(page.locator("#findings .evidence").first).to_be_visible()


def test_many_jobs_can_be_filtered(browser, site, slow):
    site.show(*(changed(slow, job=f"job-{number}") for number in range(12)))
    with visit(browser, site.at(job="gone")) as page:
        expect(page.locator("main")).to_contain_text("gone is not known")
        page.get_by_label("Filter jobs").press_sequentially("b-11")
        expect(page.locator("nav bdi")).to_have_text(["job-11"])


def with_highest(result, rank):
    slowdown = [1.01 if each == rank else 1.0 for each in result.report.ranks.rank]
    return changed(
        result, verdict=f"{rank} is highest.", ranks=replace(result.report.ranks, slowdown=slowdown)
    )


def test_back_and_a_copied_address_show_the_same_rank(browser, site, healthy, slow):
    site.show(with_highest(healthy, 3))
    with visit(browser, site.url) as page:
        expect(page.locator("#rank h2")).to_contain_text("Rank 3 ")
        copied = page.url
        site.show(with_highest(healthy, 9))
        page.get_by_label("Go to rank").fill("7")
        page.keyboard.press("Enter")
        expect(page.locator("#rank h2")).to_contain_text("Rank 7 ")
        page.go_back()
        expect(page.locator("#rank h2")).to_contain_text("Rank 3 ")
        expect(page.get_by_label("Go to rank")).to_have_value("3")
        other_tab = page.context.new_page()
        other_tab.goto(copied)
        expect(other_tab.locator("#rank h2")).to_contain_text("Rank 3 ")
        other_tab.close()

        # Nobody asked for rank 3, so a culprit takes its place.
        site.show(changed(slow, job=healthy.report.job))
        update(page)
        expect(page.locator("#rank h2")).to_contain_text("Rank 5 ")
        assert page.url.endswith("rank=5")


def test_the_job_and_the_focus_stay_when_the_list_is_sorted_anew(browser, site, healthy, slow):
    site.show(*(changed(healthy, job=name) for name in "abc"))
    with visit(browser, site.url) as page:
        expect(page.locator("h1")).to_have_text("a")
        for name in "cb":
            link = page.locator(f"nav a[href='#job={name}']")
            link.focus()
            site.show(*(changed(slow if each == name else healthy, job=each) for each in "abc"))
            update(page)
            expect(page.locator("nav bdi").first).to_have_text(name)
            expect(link).to_be_focused()
            assert page.locator("h1").inner_text() == "a"
        site.show(slow)
        update(page)
        expect(page.locator("h1")).to_have_text("llama")


def test_a_rank_link_brings_its_chart_into_view_and_a_missing_rank_has_none(browser, site, slow):
    site.show(slow)
    with visit(browser, site.url, viewport={"width": 1360, "height": 500}) as page:
        chart, link = page.locator("#rank svg").first, page.locator("#findings a", has_text="rank 5")
        expect(chart).not_to_be_in_viewport()
        link.press("Enter")
        expect(chart).to_be_in_viewport()
        expect(page.locator("#rank")).to_be_focused()

        page.keyboard.press("Tab")
        page.keyboard.type("999\n")
        expect(page.locator("#rank")).to_contain_text("This job has no rank 999: its highest is 15.")
        assert (chart.count(), page.locator("output").inner_text()) == (0, "")
        link.click()
        expect(chart).to_be_in_viewport()

        page.locator("canvas").press("ArrowDown")
        expect(page.locator("#rank h2")).to_contain_text("Rank 13")
        expect(page.locator("canvas")).to_be_focused()
