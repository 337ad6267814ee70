import asyncio
import contextlib
import dataclasses
import json
import re
import threading
import urllib.parse

import pytest
from aiohttp import web
from click.testing import CliRunner
from msgspec.structs import replace
from playwright.sync_api import expect

from stream_svc.cli.main import main
from stream_svc.model.findings import Culprit
from stream_svc.model.options import AnalysisOptions
from stream_svc.model.read_stats import Notice
from stream_svc.model.report import RankTable
from stream_svc.outputs.http import make_app
from stream_svc.outputs.page import MAX_SAVED_RANKS, saved_page
from stream_svc.outputs.publication import publish
from stream_svc.service.address import Address
from stream_svc.service.analyze import analyze
from stream_svc.service.listener import listening
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.kernels import FAULTS, write_canary
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job
from stream_svc.sources.reader import ReadOptions
from stream_svc.topology.parallel.layout import Algorithm, Layout
from stream_svc.topology.parallel.resolve import Resolution
from tests.support.browser import chromium, visit

HOSTILE = "</script><img src=x onerror=document.title=1>\"'&$main/../?a=%41#训练<!--"


class Site:
    """The service's routes below a prefix, as a proxy would put them."""

    def __init__(self):
        self.publication, self.down = None, False

    def show(self, *results):
        self.publication = publish(results)

    def at(self, **choices):
        return f"{self.url}#{urllib.parse.urlencode(choices)}"

    async def serve(self, started):
        @web.middleware
        async def gateway(request, handler):
            return web.Response(status=502) if self.down else await handler(request)

        proxy = web.Application(middlewares=[gateway])
        proxy.add_subapp("/behind/proxy/", make_app(lambda: self.publication, bytes))
        self.loop, self.stop = asyncio.get_running_loop(), asyncio.Event()
        async with listening(proxy, Address("127.0.0.1", 0)) as address:
            self.url = f"http://{address}/behind/proxy/"
            started.set()
            await self.stop.wait()


@pytest.fixture
def site():
    site, started = Site(), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=[site.serve(started)])
    thread.start()
    assert started.wait(60)
    yield site
    site.loop.call_soon_threadsafe(site.stop.set)
    thread.join()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def slow_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    fault = Fault("device", rank=5, factor=1.4, onset=2)
    job = Job(name="llama", tp=2, dp=4, pp=2, microbatches=2, layers=1, faults=(fault,))
    write_job(job, folder, EventFormat())
    return folder


@pytest.fixture(scope="module")
def slow(slow_job):
    return analyzed(slow_job)


def analyzed(folder):
    return analyze([folder], job=None, reading=ReadOptions(), options=AnalysisOptions())


def changed(result, **fields):
    return dataclasses.replace(result, report=replace(result.report, **fields))


def widened(result, layout, culprit):
    """The same finding, in a job of another shape."""
    size = layout.world_size
    ranks = RankTable(
        rank=list(range(size)),
        node=[f"node{rank // 8}" for rank in range(size)],
        device=[rank % 8 for rank in range(size)],
        stage=layout.coordinates(range(size)).pp.tolist(),
        state=["reporting"] * size,
        slowdown=[1.4 if rank == culprit else 1.0 for rank in range(size)],
        device_seconds=[0.2] * size,
        host_seconds=[None] * size,
        wait_seconds=[0.1] * size,
    )
    finding = replace(
        result.report.findings[0], culprits=[Culprit(culprit, f"node{culprit // 8}", culprit % 8)]
    )
    shape = Resolution(layout, "options").as_json()
    return changed(result, world_size=size, ranks_seen=size, ranks=ranks, layout=shape, findings=[finding])


@contextlib.contextmanager
def opened_from_disk(browser, result, folder):
    (folder / "page.html").write_bytes(saved_page(result))
    with visit(browser, (folder / "page.html").as_uri(), offline=True) as page:
        yield page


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


def test_it_says_who_why_since_when_at_what_cost_and_what_to_do(browser, site, slow):
    site.show(changed(slow, job="a-healthy-one", status="healthy", findings=[]), slow)
    [finding] = slow.report.findings
    with visit(browser, site.url, timezone_id="UTC") as page:
        expect(page.locator("nav bdi")).to_have_text(["llama", "a-healthy-one"])
        expect(page.locator("#verdict")).to_have_text(slow.report.verdict)
        text = page.locator("#findings").inner_text()
        for part in (
            "rank 5 node0, device 5",
            f"{finding.lost_ratio:.0%}",
            finding.since[11:19],
            finding.action,
        ):
            assert part in text
        expect(page.locator("#rank h2")).to_contain_text("Rank 5")
        assert page.locator("#rank path.own").count() == page.locator("#rank path.peers").count() == 3
        expect(page.locator("#collectives")).to_contain_text(slow.report.algorithms[0].reported_algorithm)
        assert not re.search(r"undefined|null|NaN|\[object", page.locator("main").inner_html())

        page.locator("canvas").press("ArrowDown")
        expect(page.locator("#rank h2")).to_contain_text("Rank 13")
        page.get_by_label("Go to rank").fill("99")
        page.keyboard.press("Enter")
        expect(page.locator("#rank")).to_contain_text("No steps of this rank")
        page.get_by_role("link", name="a-healthy-one").click()
        expect(page.locator(".headline .badge")).to_have_text("✓Healthy")
        expect(page.locator("#findings")).to_be_hidden()


def test_it_updates_itself_and_says_when_the_server_is_lost(browser, site, slow):
    with visit(browser, site.url) as page:
        expect(page.locator("main")).to_contain_text("No jobs")
        site.show(slow)
        page.get_by_text("Evidence", exact=True).click()
        site.down = True
        expect(page.get_by_role("alert")).to_contain_text("No answer from the server")
        expect(page.locator("#verdict")).to_have_text(slow.report.verdict)
        site.show(changed(slow, verdict="Something new."))
        site.down = False
        expect(page.locator("#verdict")).to_have_text("Something new.")
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(page.locator("#findings .evidence").first).to_be_visible()


def test_hostile_names_stay_text_served_and_saved(browser, site, slow, tmp_path):
    report = slow.report
    finding = replace(
        report.findings[0],
        culprits=[Culprit(5, HOSTILE, 5)],
        **dict.fromkeys(("summary", "action", "group", "since"), HOSTILE),
        evidence={HOSTILE: [{HOSTILE: HOSTILE}], "stacks": {"5": [HOSTILE]}},
    )
    result = changed(
        slow,
        job=HOSTILE,
        verdict=HOSTILE,
        findings=[finding],
        advice=[HOSTILE],
        ranks=replace(report.ranks, node=[HOSTILE] * len(report.ranks.rank)),
        nodes=[replace(report.nodes[0], node=HOSTILE)],
        notices=[Notice(HOSTILE, "bad", HOSTILE)],
    )
    site.show(dataclasses.replace(result, node_totals={HOSTILE: slow.totals}))
    for opening in (visit(browser, site.at(job=HOSTILE)), opened_from_disk(browser, result, tmp_path)):
        with opening as page:
            expect(page.locator("h1")).to_have_text(HOSTILE)
            for part in ("#verdict", "#findings", "#layout output", "#rank", "#advice", "#ingest"):
                expect(page.locator(part)).to_contain_text(HOSTILE)
            assert page.locator("#rank path.own").count() == 3
            assert page.locator("img").count() == 0


def test_the_policy_forbids_inline_scripts(browser, site):
    with browser.new_page() as page:
        policy = page.goto(site.url).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        with contextlib.suppress(Exception):
            page.add_script_tag(content="window.ran = true")
        assert page.evaluate("window.ran") is None


@pytest.mark.parametrize(
    ("algorithm", "scheme"), [(Algorithm.MEGATRON, "light"), (Algorithm.MEGATRON_DP_LAST, "dark")]
)
def test_one_slow_rank_of_16384_is_found_at_every_fold(browser, site, slow, algorithm, scheme):
    layout, culprit = Layout(algorithm=algorithm, tp=8, cp=2, dp=64, pp=16), 9_877
    site.show(widened(slow, layout, culprit))
    tp, cp, dp, pp = (int(axis[0]) for axis in layout.coordinates([culprit]))
    folds = {
        "Ranks": f"dp {dp} · pp {pp} · cp {cp} · tp {tp}:",
        "TP groups": f"dp {dp} · pp {pp} · cp {cp}: worst of 8 is",
        "Stages": f"dp {dp} · pp {pp}: worst of 16 is",
        "Replicas": f"dp {dp}: worst of 256 is",
        "Nodes": "node1234: worst of 8 is",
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


def test_many_jobs_can_be_filtered(browser, site, slow):
    site.show(*(changed(slow, job=f"job-{number}") for number in range(12)))
    with visit(browser, site.at(job="gone")) as page:
        expect(page.locator("main")).to_contain_text("gone is not known")
        page.get_by_label("Filter jobs").press_sequentially("b-11")
        expect(page.locator("nav bdi")).to_have_text(["job-11"])


def test_kernel_findings_need_no_ranks(browser, tmp_path):
    write_canary(tmp_path / "canary", FAULTS)
    result = analyzed(tmp_path / "canary")
    with opened_from_disk(browser, result, tmp_path) as page:
        expect(page.locator("#kernels article")).to_have_count(len(result.report.findings))
        expect(page.locator("#kernels")).to_contain_text("Assemble overlap")
        expect(page.locator("#layout")).to_be_hidden()


def test_analyze_saves_the_page_beside_its_json(browser, slow_job, tmp_path):
    path = tmp_path / "report.html"
    path.write_text("an earlier one")
    done = CliRunner().invoke(main, ["analyze", str(slow_job), "--json", "--html", str(path)])
    with visit(browser, path.as_uri(), offline=True) as page:
        expect(page.locator("#verdict")).to_have_text(json.loads(done.stdout)["verdict"])
        expect(page.locator("#freshness")).to_have_text("Saved report")
        page.locator("canvas").press("ArrowLeft")
        expect(page.locator("#rank h2")).to_contain_text("Rank 4")
        assert page.locator("#rank path.own").count() == 3


def test_a_saved_page_keeps_a_bounded_number_of_ranks_culprits_first(tmp_path):
    size = MAX_SAVED_RANKS + 8
    fault = Fault("device", rank=size - 1, factor=1.5)
    write_job(Job(dp=size, steps=5, microbatches=1, layers=1, faults=(fault,)), tmp_path, EventFormat())
    data = re.search(r'id="saved">(.*?)</script>', saved_page(analyzed(tmp_path)).decode())[1]
    ranks = [history["rank"] for history in json.loads(data)["histories"]]
    assert (ranks[0], len(set(ranks))) == (size - 1, MAX_SAVED_RANKS)


@pytest.mark.parametrize("name", ["no-folder/page.html", "rank-0.jsonl"])
def test_html_names_a_file_that_it_cannot_or_must_not_write(slow_job, tmp_path, name):
    (tmp_path / "rank-0.jsonl").write_text("{}\n")
    done = CliRunner().invoke(main, ["analyze", "--html", str(tmp_path / name), str(slow_job)])
    assert done.exit_code == 2
    assert name in done.stderr.splitlines()[-1]
    assert (tmp_path / "rank-0.jsonl").read_text() == "{}\n"
