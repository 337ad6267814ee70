"""The manual's links, and its walk-through."""

import functools
import re
import shlex

import pytest

from tests.support.needs import ROOT
from tests.support.services import stream_svc

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), ROOT / "proto/README.md"]
# Users' copies of the released rules link to these, whatever becomes of the alerts.
RELEASED_ALERTS = """AggregatorMissing BrokerUnreachable CollectiveAlgorithm DataLoss JobStalled KernelErrors
SidecarSilent SlowLink SlowRank SlowStage UnevenLoad"""


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@functools.cache
def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, folder):
    path, _, anchor = link.partition("#")
    return (folder / path).exists() and (not anchor or anchor in anchors(folder / path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    links = [page.name + link if link.startswith("#") else link for link in links]
    assert [link for link in links if not leads_somewhere(link, page.parent)] == []


def test_pages_that_code_and_deployment_files_name_exist():
    folders = ("stream_svc", "deploy", "proto", "fuzz", "benchmarks", "examples", "tests")
    suffixes = (".py", ".js", ".json", ".yml", ".yaml", ".conf", ".sh", ".service")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in suffixes]
    pattern = re.compile(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?")
    links = {link for file in files for link in pattern.findall(file.read_text(errors="replace"))}
    assert links
    assert [link for link in links if not leads_somewhere(link, ROOT)] == []


def test_the_runbook_links_of_released_alerts_still_lead_to_their_entries():
    assert {f"streamsvc{name.lower()}" for name in RELEASED_ALERTS.split()} <= anchors(
        ROOT / "docs/alerts.md"
    )


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_walk_through_finds_the_card_that_it_shows(tmp_path):
    page = (ROOT / "docs/start.md").read_text()
    commands, shown = re.search(
        r"```sh\n(stream-svc simulate.*?)```\s*```\n(.*?)```", page, re.DOTALL
    ).groups()
    for command in commands.replace("\\\n", "").replace("/tmp", str(tmp_path)).splitlines():
        result = stream_svc(*shlex.split(command)[1:])
        assert result.returncode == 0, result.stderr
    assert re.search(r"^1\. Rank .*?\)", shown, re.MULTILINE)[0] in result.stdout
