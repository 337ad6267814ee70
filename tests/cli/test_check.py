import json

import pytest
from click.testing import CliRunner

from stream_svc.cli.main import main
from stream_svc.simulator.kernels import FAULTS, write_canary


def check(*arguments):
    return CliRunner().invoke(main, ["check", *map(str, arguments)], catch_exceptions=False)


def test_a_clean_run_exits_0(tmp_path):
    write_canary(tmp_path)
    result = check(tmp_path, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["status"], report["findings"]) == (0, "clean", [])
    assert report["checks"] == {"clean": 4, "faulty": 0, "incomplete": 0}
    assert report["functions"][0]["compiler"] == {"ok": True}


def test_faults_exit_1_and_one_seen_in_log_and_report_is_one_finding(tmp_path):
    write_canary(tmp_path, FAULTS).buffer.unlink()
    result = check(tmp_path, "--json")
    assert result.exit_code == 1
    assert sorted(finding["id"] for finding in json.loads(result.stdout)["findings"]) == [
        "assemble_overlap/TENSOR_canary/0",
        "kernel_error/canary_copy/illegal_write/0x1c0",
        "kernel_error/canary_copy/unpaired_flag/0x1e0",
    ]
    assert (
        "at [0, 256] (canary.py:23) and [16, 128] at [0, 383] (canary.py:24) overlap"
        in check(tmp_path).stdout
    )


@pytest.mark.parametrize("form", ["buffer", "record_log", "report", "graph"])
def test_what_was_not_fully_read_is_not_clean(tmp_path, form):
    path = getattr(write_canary(tmp_path), form)
    path.write_bytes(path.read_bytes()[:-60])
    result = check(tmp_path, "--json")
    assert (result.exit_code, json.loads(result.stdout)["status"]) == (2, "incomplete")
    assert path.name in result.stderr


def test_a_missing_path_beside_a_clean_one_is_not_clean(tmp_path):
    assert check(write_canary(tmp_path).report, tmp_path / "typo.log").exit_code == 2


@pytest.mark.parametrize("content", [None, "", "hello\n", "[mssanitizer] logging to file: x\n"])
def test_nothing_to_check_exits_2_with_one_line(tmp_path, content):
    if content is not None:
        (tmp_path / "run.log").write_text(content)
    for path in (tmp_path, tmp_path / "run.log"):
        result = check(path)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_a_name_cannot_drive_the_terminal(tmp_path):
    report = write_canary(tmp_path, FAULTS).report
    report.write_text(report.read_text().replace("canary_copy", "k\x1b]0;x\x07"))
    output = check(report).stdout
    assert "k\\x1b]0;x" in output
    assert "\x1b" not in output


def test_the_moved_offset_in_a_real_graph_is_a_sure_finding(shared):
    (finding,) = json.loads(check(shared / "data/graphs", "--json").stdout)["findings"]
    assert (finding["id"], finding["confidence"]) == ("assemble_overlap/attention_loop/27867", "high")
