import json

import click
from click.testing import CliRunner

from stream_svc.cli.main import main
from stream_svc.cli.options import layout_option


def layout(*arguments):
    return CliRunner().invoke(main, ["layout", *arguments])


def test_the_grid_has_a_row_for_each_replica():
    lines = layout("tp=2,dp=2,pp=2").stdout.splitlines()
    assert "dp1 | 2 3 | 6 7" in lines
    assert any(line.split()[:6] == ["pp", "4", "x", "2", "[0", "4]"] for line in lines)


def test_json_of_a_folded_level():
    document = json.loads(
        layout("--layout", "tp=4,pp=2", "--world-size", "16", "--level", "dp", "--json").stdout
    )
    assert [cell["formatted_ranks"] for cell in document["elements"]] == ["0-3,8-11", "4-7,12-15"]


def test_one_rank_and_its_groups():
    document = json.loads(layout("tp=4", "dp=2", "pp=2", "--rank", "13", "--json").stdout)
    assert [cell["name"] for cell in document["elements"]] == ["dp1-pp1-tp1"]
    assert document["groups"]["pp"] == [[5, 13]]


def test_a_bad_layout_exits_2_with_one_line():
    result = layout("dp=4,ep=3")
    assert (result.exit_code, result.stderr) == (2, "Error: ep (3) must divide dp (4)\n")


def test_the_option_leaves_dp_to_the_job():
    @click.command()
    @layout_option
    def probe(layout):
        click.echo(f"{layout.tp} {layout.dp}")

    assert CliRunner().invoke(probe, ["--layout", "tp=8,pp=4"]).stdout == "8 None\n"
    assert "'--layout': tp must be" in CliRunner().invoke(probe, ["--layout", "tp=x"]).stderr
