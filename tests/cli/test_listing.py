import csv
import io
import json
import signal
import subprocess

import pytest
from click.testing import CliRunner

from stream_svc.cli.main import main
from tests.support.captures import EPOCH_NS, Capture
from tests.support.needs import STREAM_SVC


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def table(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout)))


def assert_rows(found, path):
    def order(row):
        return [row.get(name) for name in ("device", "stream_id", "task_id", "context_id")], int(
            row["start_ns"]
        )

    expected = list(csv.DictReader(io.StringIO(path.read_text())))
    for row, wanted in zip(sorted(found, key=order), sorted(expected, key=order), strict=True):
        for name in (name for name in wanted if name in row and wanted[name]):
            if name.endswith("_ns"):
                assert abs(int(row[name]) - int(wanted[name])) <= 2, (name, wanted)
            else:
                assert row[name] == wanted[name], (name, wanted)


@pytest.mark.parametrize("name", ["eye-2025", "rebuilt-hccl-2of8", "v4-div-l1", "v4-pypto-ffts"])
def test_tasks_are_the_vendors(shared, name):
    folder = shared / "data/captures" / name
    assert_rows(table("tasks", folder), folder / "expected_tasks.csv")


def test_collectives_are_the_vendors(shared):
    folder = shared / "data/captures/rebuilt-hccl-2of8"
    found = table("collectives", folder)
    assert ",".join(found[0]).startswith(
        "device,rank,op_name,op_type,group_name,count,data_type,alg_type,start_ns"
    )
    assert_rows(found, folder / "expected_collectives.csv")


def test_a_run_in_two_forms_is_listed_once(shared):
    forms = shared / "data/captures/rebuilt-hccl-2of8", shared / "data/exports/ddp-2rank-db/level1"
    assert len(table("collectives", *forms)) == 8


def kernels(names):
    capture = Capture()
    for task, name in enumerate(names):
        capture.launch(name, 1, task, 100 * task)
        capture.run(1, task, 100 * task + 10, 100 * task + 50)
    return capture


def test_names_stay_text(tmp_path):
    kernels(["=cmd()", "@x", 'a,"b"', "\x1b[2J", "矩阵"]).write(tmp_path / "任务 1")
    names = [row["op_name"] for row in table("tasks", tmp_path)]
    assert names == ["'=cmd()", "'@x", 'a,"b"', "\\x1b[2J", "矩阵"]


def test_a_trace_keeps_its_nanoseconds(tmp_path):
    kernels(['a"b']).write(tmp_path, begin_ns=EPOCH_NS + 1000)
    events = json.loads(run("tasks", tmp_path, "--format", "trace").stdout, parse_float=str)["traceEvents"]
    [task] = [event for event in events if event["ph"] == "X"]
    assert (task["name"], task["ts"], task["dur"]) == ('a"b', f"{EPOCH_NS // 1000 + 11}.000", "40.000")


def test_event_lines_are_listed_too(tmp_path):
    call = {"kind": "collective", "rank": 2, "group": "dp", "op": "all_reduce", "seq": 0, "start_ns": 5}
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(call)}\n{json.dumps(call | {'end_ns': 9})}\n")
    [row] = table("collectives", tmp_path)
    assert [row[name] for name in ("rank", "op", "group_name", "end_ns", "count")] == [
        "2",
        "all_reduce",
        "dp",
        "9",
        "",
    ]


def test_nothing_readable_is_refused_in_one_line(tmp_path):
    kernels(["op"]).write(tmp_path, platform_version="9")
    result = run("tasks", tmp_path)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "info.json.0: unsupported chip" in result.stderr


def start(*arguments):
    command = [*STREAM_SVC, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_follow_prints_a_capture_that_appears_later(tmp_path):
    with start("tasks", tmp_path, "--follow") as process:
        try:
            assert process.stdout.readline().startswith("device,stream_id,task_id,batch_id,context_id,")
            kernels(["first", "second"]).write(tmp_path / "PROF_1", ended=False, rank_id=0)
            assert [process.stdout.readline().split(",")[8] for _ in range(2)] == ["first", "second"]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_a_closed_pipe_is_no_error(tmp_path):
    kernels(["op"] * 5000).write(tmp_path, rank_id=0)
    with start("tasks", tmp_path) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == ""
    assert process.returncode == 0
