import json

import pytest
from click.testing import CliRunner

from stream_svc.cli.main import main


def simulate(out, arguments):
    return CliRunner().invoke(main, ["simulate", "--out", str(out), *arguments.split()])


def test_captures_are_the_default_and_the_truth_lies_beside_them(tmp_path):
    faults = "--fault device:rank=5,factor=1.5,onset=1 --fault loader:rank=2"
    result = simulate(tmp_path, f"--dp 12 --cards 8,4 --steps 2 {faults}")
    assert result.exit_code == 0, result.output
    assert [len(list(tmp_path.glob(f"node{node}/PROF_*"))) for node in (0, 1)] == [8, 4]
    culprits = json.loads((tmp_path / "truth.json").read_text())["slow_ranks"]
    assert [(each["rank"], each["cause"], each["onset"]) for each in culprits] == [
        (5, "device", 1),
        (2, "host", 0),
    ]
    assert culprits[0]["excess"] == pytest.approx(0.5, abs=0.08)


def test_event_lines_can_be_written_live(tmp_path):
    result = simulate(tmp_path, "--format events --dp 2 --steps 2 --compute-ms 10 --live --no-exit-lines")
    assert result.exit_code == 0, result.output
    last = (tmp_path / "node0" / "rank-1.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["step"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--fault melt:rank=1", "kind must be one of device, host"),
        ("--fault device", "needs one target: rank= or node="),
        ("--fault device:rank=1,node=0", "needs one target"),
        ("--fault device:rank=1,rank=2", "rank is given twice"),
        ("--fault device:rank=five", "rank must be a whole number, not 'five'"),
        ("--fault device:rank=8", "rank must be between 0 and 7, not 8"),
        ("--fault device:rank=1,factor=nan", "factor must be between 1 and 1000"),
        ("--fault device:rank=1,onset=10", "onset must be between 0 and 9"),
        ("--fault stall:rank=1,factor=2", "a key must be one of rank, node, role, onset, seconds"),
        ("--fault link:rank=1,role=tp", "no such group"),
        ("--fault device:all,rank=1", "no other target"),
        ("--fault throttle:rank=1,every=2,lasts=3", "lasts must be between 1 and 2"),
        ("--fault deadlock:rank=0", "a later pipeline stage"),
        ("--hot-expert 1", "hot_expert needs ep of 2 or more"),
        ("--early-wait", "needs aicpu dispatch"),
        ("--ep 3", "ep (3) must divide dp (8)"),
        ("--dp 100000", "the number of ranks must be between"),
        ("--layers 1000000", "over the limit"),
        ("--cards eight", "whole numbers"),
        ("--dp 2 --missing-ranks 0,1", "all ranks are missing"),
        ("--hccl-algo level1:fast", "fast"),
        ("--steps 0", "needs --live"),
        ("--stars v6 --dispatch ffts", "only for V4"),
        ("--format events --step-marks", "--step-marks does not apply to --format events"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(tmp_path, arguments, message):
    result = simulate(tmp_path / "out", arguments)
    assert result.exit_code == 2
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    result = simulate(tmp_path, "")
    assert result.exit_code == 2 and "not empty" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
