import json
import re

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from stream_svc.cli.main import main
from stream_svc.outputs.page import MAX_SAVED_RANKS, saved_page
from stream_svc.service.analyze import analyze
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job
from tests.support.browser import visit


def test_analyze_saves_the_page_beside_its_json(browser, slow_job, tmp_path):
    path = tmp_path / "report.html"
    path.write_text("an earlier one")
    done = CliRunner().invoke(main, ["analyze", str(slow_job), "--json", "--html", str(path)])
    with visit(browser, path.as_uri()) as page:
        expect(page.locator("#verdict")).to_have_text(json.loads(done.stdout)["verdict"])
        expect(page.locator("#freshness")).to_have_text("Saved report")
        expect(page.locator("#steps .incident text")).to_have_text("slow rank 5")
        expect(page.get_by_role("link", name="Cards")).to_be_hidden()
        page.locator("canvas").press("ArrowLeft")
        expect(page.locator("#rank h2")).to_contain_text("Rank 4")
        assert page.locator("#rank path.own").count() == 3


def test_a_saved_page_keeps_a_bounded_number_of_ranks_culprits_first(tmp_path):
    size = MAX_SAVED_RANKS + 8
    fault = Fault("device", rank=size - 1, factor=1.5)
    write_job(Job(dp=size, steps=5, microbatches=1, layers=1, faults=(fault,)), tmp_path, EventFormat())
    data = re.search(r'id="saved">(.*?)</script>', saved_page(analyze([tmp_path])).decode())[1]
    ranks = [history["rank"] for history in json.loads(data)["histories"]]
    assert (ranks[0], len(set(ranks))) == (size - 1, MAX_SAVED_RANKS)


@pytest.mark.parametrize("name", ["no-folder/page.html", "rank-0.jsonl"])
def test_html_names_a_file_that_it_cannot_or_must_not_write(slow_job, tmp_path, name):
    (tmp_path / "rank-0.jsonl").write_text("{}\n")
    done = CliRunner().invoke(main, ["analyze", "--html", str(tmp_path / name), str(slow_job)])
    assert done.exit_code == 2
    assert name in done.stderr.splitlines()[-1]
    assert (tmp_path / "rank-0.jsonl").read_text() == "{}\n"
