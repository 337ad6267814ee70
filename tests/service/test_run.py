import json
import os
import random
import socket
import subprocess
import sys
import time

import msgspec
import pytest

from stream_svc.model.options import AnalysisOptions
from stream_svc.service.analyze import analyze
from stream_svc.service.node import NodeSettings
from stream_svc.service.run import Pipeline, RunSettings
from stream_svc.state.store import Store
from tests.support.cluster import WINDOW_S, await_outcome, copy_in_pieces, simulate
from tests.support.mosquitto import Client, Mosquitto
from tests.support.needs import ROOT, STREAM_SVC, eventually
from tests.support.plain_job import write_plain_job
from tests.support.services import Service, stream_svc


@pytest.mark.parametrize("raw", [False, True], ids=["events", "captures"])
def test_run_resumes_after_a_kill_and_agrees_with_analyze(tmp_path, raw):
    expected = simulate(tmp_path / "staged", raw=raw)
    settings = ("--job", "j", "--window", WINDOW_S, "--state-dir", tmp_path / "state")
    with Service("run", tmp_path / "live", *settings) as run:
        for piece in copy_in_pieces(tmp_path / "staged", tmp_path / "live", 4, random.Random(1)):
            if piece == 2:
                before = eventually(lambda: run.metrics().total("records_total"), "the first records")
                run.kill()
                run.start()
                assert run.ready().metrics().total("records_total") >= before
        await_outcome(run, "j", expected)
        assert run.stop() == 0


def test_a_port_in_use_is_refused_in_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = stream_svc("run", tmp_path, "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
    assert result.returncode == 2 and result.stderr.count("\n") == 1 and "in use" in result.stderr


def test_analyze_fails_on_findings_only_when_asked(tmp_path):
    assert simulate(tmp_path, name="llama")["job"] == "llama"
    result = stream_svc("analyze", tmp_path, "--fail-on-findings")
    assert result.returncode == 1 and "rank 5" in result.stdout.lower()


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "does not exist"), (b"", "empty"), (b"hello\n", "nothing readable")]
)
def test_analyze_names_the_cause_when_nothing_is_readable(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "notes.md").write_bytes(content)
    result = stream_svc("analyze", tmp_path / "notes.md", "--json")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "notes.md" in result.stderr and cause in result.stderr


def produce(broker, *arguments):
    script = ROOT / "examples/mqtt_producer.py"
    subprocess.run([sys.executable, script, "--port", str(broker.port), *arguments], check=True)


def test_records_come_in_over_mqtt(tmp_path):
    simulate(tmp_path / "staged", raw=True)
    capture = min((tmp_path / "staged").rglob("PROF_*"))
    expected = json.loads(stream_svc("analyze", capture, "--json").stdout)["counts"]
    with Mosquitto(tmp_path) as broker, Service("run", broker.url, "--window", WINDOW_S) as run:
        eventually(lambda: "connected to" in run.log, "the subscription")
        produce(broker, "--job", "a/b", "--node", "n7")
        for _ in range(2):  # chunks that come again change nothing
            produce(broker, "--job", "raw", "--capture", capture)
        with Client(broker) as client:
            client.publish(
                "stream-svc/v1/records/n7/junk/capture/../host/x", b"\x83\xa1v\x01\xa6offset\0\xa4data\xc4\0"
            )
        eventually(
            lambda: run.metrics().total("records_rejected_total", training_job="junk") == 1, "a refusal"
        )
        eventually(lambda: run.report("raw")["counts"] == expected, "the capture's counts")
        [finding] = eventually(lambda: run.report("a/b")["findings"], "a finding")
        assert finding["culprits"] == [{"rank": 2, "node": "n7", "device": 2}]


def test_real_captures_in_odd_pieces_give_the_totals_of_analyze(tmp_path, shared):
    captures = sorted((shared / "data/captures").iterdir())
    with Service("run", tmp_path, "--job-pattern", f"{tmp_path}/{{job}}", "--window", WINDOW_S) as run:
        run.ready()
        copies = [copy_in_pieces(each, tmp_path / each.name, 5, random.Random(2)) for each in captures]
        for _ in zip(*copies, strict=True):
            time.sleep(WINDOW_S)
        for capture in captures:
            expected = msgspec.to_builtins(analyze([capture]).report.counts)
            assert expected["tasks"]
            eventually(lambda c=capture, e=expected: run.report(c.name)["counts"] == e, capture.name)
            assert run.metrics().total("device_tasks_total", training_job=capture.name) == expected["tasks"]


def test_run_names_the_slow_worker_of_a_real_job(shared):
    with Service("run", shared / "data/stragglers/slow-worker", "--window", 1) as run:

        def slow():
            return [rank for rank, value in run.metrics().by("rank_slow", "rank").items() if value]

        eventually(lambda: slow() == ["0"], "rank 0 alone to be slow")


def test_an_expired_job_comes_back_whole_with_new_data(tmp_path):
    def write(*events):
        with (tmp_path / "events.jsonl").open("a") as file:
            file.writelines(json.dumps(event) + "\n" for event in events)

    def ranks_seen():
        pipeline.finish()
        return [report.ranks_seen for report in pipeline.reports]

    node = NodeSettings(paths=(tmp_path,), node="n")
    settings = RunSettings(node=node, listen=None, analysis=AnalysisOptions(expire_s=0))
    pipeline = Pipeline(settings, Store(None, "run"))
    write(*({"kind": kind, "rank": rank} for kind in ("rank", "exit") for rank in range(2)))
    assert ranks_seen() == [2]
    eventually(lambda: ranks_seen() == [], "the job to expire")
    write({"kind": "rank", "rank": 2})
    assert ranks_seen() == [3]


@pytest.mark.parametrize("form", [(), ("--json",)], ids=["terminal", "json"])
def test_the_page_is_saved_though_nobody_reads_the_report(tmp_path, form):
    reading, writing = os.pipe()
    os.close(reading)
    command = [*STREAM_SVC, "analyze", write_plain_job(tmp_path), "--html", tmp_path / "page.html", *form]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert done.stderr == b"" and "</html>" in (tmp_path / "page.html").read_text()
