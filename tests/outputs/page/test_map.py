import re

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from stream_svc.model.findings import Culprit
from stream_svc.model.report import RankTable
from stream_svc.service.analyze import analyze
from stream_svc.topology.parallel.layout import Algorithm, Layout
from stream_svc.topology.parallel.resolve import Resolution
from tests.support.browser import opened_from_disk, visit
from tests.support.needs import shared_path
from tests.support.site import changed


def widened(result, layout, culprit, host="node{}"):
    """The same finding, in a job of another shape."""
    size = layout.world_size
    ranks = RankTable(
        rank=list(range(size)),
        node=[host.format(rank // 8) for rank in range(size)],
        device=[rank % 8 for rank in range(size)],
        stage=layout.coordinates(range(size)).pp.tolist(),
        state=["reporting"] * size,
        slowdown=[1.4 if rank == culprit else 1.0 for rank in range(size)],
        device_seconds=[0.2] * size,
        host_seconds=[None] * size,
        wait_seconds=[0.1] * size,
    )
    finding = replace(
        result.report.findings[0], culprits=[Culprit(culprit, host.format(culprit // 8), culprit % 8)]
    )
    shape = Resolution(layout, "options").as_json()
    return changed(result, world_size=size, ranks_seen=size, ranks=ranks, layout=shape, findings=[finding])


def hottest_point(page):
    """Where on the canvas the top of the colour scale is drawn."""
    return page.locator("canvas").evaluate("""(canvas) => {
        const wanted = getComputedStyle(canvas).getPropertyValue("--heat6").match(/\\w\\w/g);
        const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        for (let at = 0; at < data.length; at += 4) {
            if (wanted.every((hex, part) => data[at + part] === parseInt(hex, 16))) {
                return { x: (at / 4) % width + 1, y: Math.floor(at / 4 / width) + 1 };
            }
        }
    }""")


def texts_drawn(page):
    """Each text on the canvas, with its left and right end and its height."""
    return page.evaluate("""() => {
        const [pen, texts] = [document.querySelector("canvas").getContext("2d"), []];
        pen.fillText = (text, left, y) =>
            texts.push({ text, left, y, right: left + pen.measureText(text).width });
        dispatchEvent(new Event("resize"));
        delete pen.fillText;
        return texts;
    }""")


@pytest.mark.parametrize(
    ("algorithm", "scheme"), [(Algorithm.MEGATRON, "light"), (Algorithm.MEGATRON_DP_LAST, "dark")]
)
def test_one_slow_rank_of_16384_is_found_at_every_fold(browser, site, slow, algorithm, scheme):
    layout, culprit = Layout(algorithm=algorithm, tp=8, cp=2, dp=64, pp=16), 9_877
    site.show(widened(slow, layout, culprit))
    tp, cp, dp, pp = (int(axis[0]) for axis in layout.coordinates([culprit]))
    folds = {
        "Ranks": f"dp {dp} · pp {pp} · cp {cp} · tp {tp}:",
        "TP groups": f"dp {dp} · pp {pp} · cp {cp}: highest of 8 is",
        "Stages": f"dp {dp} · pp {pp}: highest of 16 is",
        "Replicas": f"dp {dp}: highest of 256 is",
        "Nodes": "node1234: highest of 8 is",
    }
    with visit(browser, site.at(rank=0), color_scheme=scheme) as page:
        for fold, cell in folds.items():
            link = page.get_by_role("link", name=fold, exact=True)
            link.click()
            expect(link).to_have_attribute("aria-current", "true")
            page.locator("canvas").hover(position=hottest_point(page))
            expect(page.locator("output")).to_have_text(
                f"{cell} rank 9877 (node1234, device 5): +40%, culprit"
            )
            assert page.locator("canvas").bounding_box()["height"] < 600
        page.locator("canvas").click(position=hottest_point(page))
        expect(page.locator("#rank h2")).to_contain_text("Rank 9877")
        assert page.locator("main *").count() < 2000
        red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
        assert (red < 64) == (scheme == "dark")


def test_a_culprit_that_sent_nothing_has_a_cell_without_a_layout(browser, site, slow):
    finding = replace(slow.report.findings[0], culprits=[Culprit(40)])
    site.show(changed(slow, layout=None, findings=[finding]))
    with visit(browser, site.url, viewport={"width": 400, "height": 800}) as page:
        expect(page.locator("output")).to_have_text("rank 40: –, culprit")
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        # As in a frame that is folded away, there is no room for a single cell.
        page.set_viewport_size({"width": 1, "height": 800})
        assert "rank 0" not in [each["text"] for each in texts_drawn(page)]


def test_in_a_folded_cell_each_value_stands_beside_its_own_rank(browser, tmp_path):
    result = analyze([shared_path("data", "stragglers", "slow-worker")])
    ranks = result.report.ranks
    waits = dict(zip(ranks.rank, ranks.wait_seconds, strict=True))
    with opened_from_disk(browser, result, tmp_path) as page:
        page.get_by_role("link", name="Replicas").click()
        expect(page.locator("output")).to_contain_text("highest of 4")
        page.get_by_role("link", name="Waiting").click()
        expect(page.locator("output")).to_contain_text(f"rank 0: {waits[0]:.3g} s, culprit")
        (highest, seconds), _ = re.findall(r"rank (\d+): ([\d.]+) s", page.locator("output").inner_text())
        assert float(seconds) == pytest.approx(waits[int(highest)], rel=0.01) and float(seconds) > 20


def test_a_slow_stage_is_hot_marked_and_charted_against_the_others(browser, tmp_path):
    result = analyze([shared_path("data", "stragglers", "heavy-stage")])
    with opened_from_disk(browser, result, tmp_path) as page:
        expect(page.locator("#rank h2")).to_have_text("Rank 6 against the other stages")
        expect(page.locator("#rank figcaption").first).to_contain_text(
            re.compile(r"1\.4\d s other stages 8\d\d ms")
        )
        page.locator("canvas").hover(position=hottest_point(page))
        expect(page.locator("output")).to_contain_text(re.compile(r"pp 3: rank 6: \+[56]\d%, slow stage"))


def test_the_name_above_a_culprit_is_its_own_node_s(browser, site, slow):
    host = "npu-a2-train-prod-{:03}.dc4.cluster.example.org"
    cases = [
        (4, 1360, host.format(3)),
        (64, 1360, "…043…"),
        (12, 360, "…011…"),
        (1024, 1360, host.format(43)),
    ]
    site.show(
        *(changed(widened(slow, Layout(tp=8, dp=n), 8 * min(n - 1, 43), host), job=str(n)) for n, *_ in cases)
    )
    with visit(browser, site.url) as page:
        for nodes, width, name in cases:
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(site.at(job=nodes, fold="node"))
            expect(page.locator("h1")).to_have_text(str(nodes))
            texts, cell = texts_drawn(page), hottest_point(page)
            above = [each for each in texts if 0 < cell["y"] - each["y"] < 20]
            assert [each["text"] for each in above if each["left"] - 4 <= cell["x"] <= each["right"]] == [
                name
            ]
