"""Exports through the `analyze` command."""

import csv
import json
import shutil

import pytest
from click.testing import CliRunner

from stream_svc.cli.main import main
from stream_svc.simulator.spec import Fault, Job
from tests.support.databases import write_databases
from tests.support.exports import joined, read


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def analyze(*paths):
    return json.loads(run("analyze", *paths, "--json"))


def slow_ranks(report):
    slow = [finding for finding in report["findings"] if finding["kind"] == "slow_rank"]
    return [culprit["rank"] for finding in slow for culprit in finding["culprits"]]


@pytest.fixture
def two_forms(shared):
    return shared / "data/exports/ddp-2rank-db/level1", shared / "data/captures/rebuilt-hccl-2of8"


def test_two_forms_of_one_run_list_the_same_collectives(two_forms):
    exported, raw = (
        {(row["rank"], row["op_name"]): row for row in csv.DictReader(run("collectives", path).splitlines())}
        for path in two_forms
    )
    assert len(exported) == 8 and exported.keys() == raw.keys()
    for key, row in exported.items():
        assert all(abs(int(row[name]) - int(raw[key][name])) <= 1000 for name in ("start_ns", "end_ns"))
        assert all(row[name] == raw[key][name] for name in ("op_type", "group_name", "count", "alg_type"))


def test_two_forms_of_one_run_waited_for_the_same_ranks(two_forms):
    exported, raw = ([entry["rank"] for entry in analyze(path)["waited_for"]] for path in two_forms)
    assert exported == raw and exported[0] == 6


def test_two_forms_together_count_once(two_forms):
    alone, together = analyze(two_forms[0]), analyze(*two_forms)
    assert together["counts"]["collectives"] == alone["counts"]["collectives"] == 8
    assert together["steps_seen"] == alone["steps_seen"]


def test_the_clusters_files_give_only_what_the_ranks_own_lack(shared):
    folder = shared / "data/exports/tp8-pp2-16rank"
    report, own = analyze(folder), read(*folder.glob("test_rank_*"))
    assert report["ranks_seen"] == 16
    assert report["counts"]["collectives"] == len(joined(own, "collectives"))
    assert sum(link["bytes"] for link in report["links"]) == joined(own, "transfers")["bytes"].sum()


def test_a_copy_of_a_folder_counts_once(shared, tmp_path):
    folder = shared / "data/exports/ddp-2rank-text/level1"
    shutil.copytree(folder, tmp_path / "副本")
    assert analyze(folder, tmp_path)["counts"] == analyze(folder)["counts"]


def test_a_slow_card_is_named_from_level_0_databases(tmp_path):
    write_databases(Job(tp=2, dp=4, steps=20, faults=(Fault("device", rank=5),)), tmp_path)
    assert slow_ranks(analyze(tmp_path)) == [5]
