import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from stream_svc.cli.main import COMMANDS, main
from tests.support.needs import STREAM_SVC
from tests.support.plain_job import write_plain_job
from tests.support.services import stream_svc


def job_name(folder, *arguments, **environment):
    result = CliRunner().invoke(main, ["analyze", str(folder), "--json", *arguments], env=environment)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["job"]


def test_a_flag_wins_then_the_variable_then_the_file(tmp_path):
    folder, config = write_plain_job(tmp_path), tmp_path / "settings.toml"
    config.write_bytes(b'\xef\xbb\xbfjob = "shared"\r\nbroker = "mqtt://b"\r\n[analyze]\r\njob = 7\r\n')
    assert job_name(folder, "--config", str(config)) == "7"
    assert job_name(folder, STREAM_SVC_CONFIG=str(config), STREAM_SVC_JOB="variable") == "variable"
    assert job_name(folder, "--config", str(config), "--job", "flag", STREAM_SVC_JOB="variable") == "flag"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("job = ", "not valid TOML"),
        ("[analyze]\nrank_mapp = 1", "did you mean `rank-map`"),
        ("job = [1, 2]", "takes one value"),
        ('html = "a\\u0000"', "holds a NUL"),
    ],
)
def test_a_bad_settings_file_is_named_in_one_line(tmp_path, text, cause):
    config = tmp_path / "settings.toml"
    if text is not None:
        config.write_text(text)
    result = CliRunner().invoke(main, ["analyze", str(tmp_path), "--config", str(config)])
    [line] = result.stderr.splitlines()
    assert result.exit_code == 2
    assert "settings.toml" in line
    assert cause in line


def test_a_shared_setting_is_questioned_only_if_no_command_has_it(tmp_path):
    config = tmp_path / "settings.toml"
    config.write_text('window = 5\nbroker = "mqtt://b"\nwindoe = 5\n')
    result = CliRunner().invoke(main, ["layout", "dp=2", "--config", str(config)])
    [line] = result.stderr.splitlines()
    assert result.exit_code == 0
    assert "`windoe`" in line


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("command", ["analyze", "tasks"])
def test_a_full_disk_is_not_taken_for_findings(tmp_path, command):
    with open("/dev/full", "w") as full:
        words = [*STREAM_SVC, command, write_plain_job(tmp_path)]
        result = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 2
    assert result.stderr == "Error: cannot write the output: No space left on device\n"


def test_an_interruption_is_not_taken_for_findings(tmp_path, monkeypatch):
    monkeypatch.setattr("stream_svc.cli.analyze.analyze", Mock(side_effect=KeyboardInterrupt))
    assert CliRunner().invoke(main, ["analyze", str(tmp_path), "--fail-on-findings"]).exit_code == 130


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    result = stream_svc("tasks", write_plain_job(tmp_path, node="节点"), PYTHONIOENCODING="latin-1")
    assert result.returncode == 0, result.stderr
    assert r"\u8282\u70b9" in result.stdout


def test_help_lists_every_command_without_loading_numpy():
    script = (
        "import sys; from stream_svc.cli.main import main\n"
        "main(['-h'], standalone_mode=False); print(*sys.modules)"
    )
    words = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert set(COMMANDS) <= set(words)
    assert "numpy" not in words


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_settings_file_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "events.jsonl").write_text('{"kind": "exit", "rank": 0}\n')
    config = tmp_path / "settings.toml"
    config.write_bytes('# 设置\r\njob = "训练"\r\n'.encode(encoding))
    result = CliRunner().invoke(main, ["analyze", str(tmp_path / "events.jsonl"), "--config", str(config)])
    assert "训练" in result.stdout
