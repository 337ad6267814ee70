import json

import pytest
from click.testing import CliRunner

from stream_svc.cli.main import main
from tests.support.rank_tables import rank_table


def algo(*arguments, hccl_algo=None):
    return CliRunner().invoke(main, ["algo", *map(str, arguments)], env={"HCCL_ALGO": hccl_algo})


def all_reduces(*arguments, **environment):
    groups = json.loads(algo(*arguments, "--op", "all_reduce", "--json", **environment).stdout)["groups"]
    return {group["role"]: group["ops"][0] for group in groups}


def test_every_case_of_the_vendors_configurator(shared, tmp_path):
    document = json.loads((shared / "vectors/hccl_select.json").read_text())
    path = tmp_path / "cases.json"
    path.write_text(json.dumps([case["in"] for case in document["vectors"]]))
    outcomes = json.loads(algo("--input", path, "--json").stdout)
    for case, outcome in zip(document["vectors"], outcomes, strict=True):
        expected = case["out"]
        if "ops" in expected:
            named = {op: row for ops, row in expected["ops"].items() for op in ops.split()}
            expected["ops"] = {op: named.get(op, named.get("*")) for op in document["ops"]}
        assert outcome == expected, case["in"]
    assert algo("--input", path).stdout.startswith("case 0: topology NP_MESH\n")


def test_each_group_has_its_own_answer():
    found = all_reduces("--chip", "910B", "--servers", 4, "--layout", "tp=8")
    assert {role: found[role]["configured"] for role in ("world", "tp", "dp")} == {
        "world": "MESH-HD-NHR",
        "tp": "MESH-RING-NHR",
        "dp": "RING-HD-NHR",
    }
    assert found["dp"]["predicted"] == "RING-NHR-NHR"


def test_the_shells_hccl_algo_applies_unless_one_is_given():
    assert all_reduces("--servers", 2, hccl_algo="level1:NB")["world"]["configured"] == "MESH-NB-NHR"
    unset = all_reduces("--servers", 2, "--hccl-algo", "unset", hccl_algo="level1:NB")
    assert unset["world"]["configured"] == "MESH-HD-NHR"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_uneven_rank_table_shows_the_flat_ring_and_the_dropped_request(tmp_path, encoding):
    path = tmp_path / "table.json"
    path.write_text(rank_table([8, 4]), encoding)
    text = algo("--chip", "A2", "--rank-table", path, "--hccl-algo", "level1:NHR").stdout
    assert all(
        part in text for part in ("8 + 4", "RING-RING-RING", "forces one flat ring", "Request dropped")
    )


def test_not_yet_and_out_of_scope_are_no_errors(tmp_path):
    path = tmp_path / "table.json"
    path.write_text('{"status": "initializing"}')
    waiting, other = algo("--rank-table", path), algo("--chip", "950", "--servers", 2)
    assert (waiting.exit_code, waiting.stdout[:7]) == (0, "Not yet")
    assert (other.exit_code, other.stdout[:14]) == (0, "No expectation")


def test_a_group_that_hccl_refuses():
    assert "HCCL refuses this group" in algo("--chip", "910", "--servers", 2, "--devices", 6).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "describe the cluster"),
        (["--servers", 2, "--hccl-algo", "level1:Ring"], "`Ring`"),
        (["--servers", 3, "--devices", "8,4"], "--servers is 3"),
        (["--servers", 2, "--layout", "tp=8,dp=4"], "there are 16 ranks"),
        (["--servers", 2, "--size", "big"], "--size"),
        (["--servers", 2, "--link-speeds", "hccs=0"], "`hccs=0`"),
        (["--rank-table", "absent.json"], "absent.json"),
        (["--input", __file__], "not a JSON list"),
    ],
)
def test_bad_usage_exits_2_with_its_cause(arguments, cause):
    result = algo("--chip", "910B", *arguments)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr
