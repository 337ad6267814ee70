"""Real jobs: torchrun, gloo on loopback, and the product from `exec` to the verdict."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from itertools import pairwise

import pytest

from tests.probe.events import analyze, of_kind, read_events, verdicts
from tests.support.needs import ROOT, STREAM_SVC, eventually, free_port, python_module

EXAMPLE = ROOT / "examples/train_ddp.py"
pytestmark = pytest.mark.timeout(400)


class Job:
    def __init__(self, out, process, port):
        self.out, self.process, self._port = out, process, port

    def get(self, path):
        with urllib.request.urlopen(f"http://127.0.0.1:{self._port}{path}", timeout=10) as response:
            return response.read().decode()

    def culprits(self, gauge):
        pattern = rf'^stream_svc_{gauge}{{(?:.*,)?rank="(\d+)".*}} 1(?:\.0)?$'
        return {int(rank) for rank in re.findall(pattern, self.get("/metrics"), re.MULTILINE)}


@contextlib.contextmanager
def torchrun(out, *arguments, ranks=4, serve=False):
    python_module("torch", "torch")
    port = free_port()
    options = ["--serve", "--listen", f"127.0.0.1:{port}", "--window", "1"] if serve else []
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*STREAM_SVC, "exec", "--out", out, "--job", "ddp", *options, "--", *launcher, *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(list(map(str, command)), env=environment) as process:
        try:
            yield Job(out, process, port)
        finally:
            process.terminate()


def test_a_healthy_job_with_a_long_checkpoint_and_a_clean_exit_raises_nothing(tmp_path, capfd):
    arguments = ["--steps=90", "--checkpoint-step=50", "--checkpoint-seconds=14"]
    alarms, statuses = set(), set()
    with torchrun(tmp_path, EXAMPLE, *arguments, serve=True) as job:
        while job.process.poll() is None:
            with contextlib.suppress(OSError):
                alarms |= job.culprits("rank_slow") | job.culprits("rank_stalled")
                statuses.add(json.loads(job.get("/api/v1/jobs/ddp"))["status"])
            time.sleep(0.5)
    assert job.process.returncode == 0
    assert alarms == set()
    assert "healthy" in statuses
    assert not statuses & {"degraded", "stalled", "failed", "lost"}
    report = analyze(tmp_path)
    assert (report["status"], report["findings"], report["ranks_seen"]) == ("healthy", [], 4)
    assert "stream-svc probe" not in capfd.readouterr().err
    for rank in range(4):
        events = read_events(tmp_path, rank)
        steps = of_kind(events, "step")
        assert [step["step"] for step in steps] == list(range(90))
        assert all(before["end_ns"] == after["start_ns"] for before, after in pairwise(steps))
        assert (events[-1]["kind"], events[-1]["code"]) == ("exit", 0)


def test_a_slow_rank_is_named_and_then_a_stopped_one_with_its_line(tmp_path):
    with torchrun(tmp_path, EXAMPLE, "--slow-rank=2", "--stop-rank=1", "--stop-step=110", serve=True) as job:
        assert eventually(lambda: job.culprits("rank_slow"), "a slow rank", 200) == {2}
        assert verdicts(json.loads(job.get("/api/v1/jobs/ddp"))) == [("slow_rank", [2], "unknown")]

        def last_step():
            return [step for step in of_kind(read_events(tmp_path, 1), "step") if step["step"] == 109]

        (step,) = eventually(last_step, "the step before the stop")
        left_s = 15 - (time.time() - step["end_ns"] / 1e9)
        assert eventually(lambda: job.culprits("rank_stalled"), "a stalled rank", left_s) == {1}
        report = json.loads(job.get("/api/v1/jobs/ddp"))
    (stall,) = (finding for finding in report["findings"] if finding["kind"] == "stall")
    line = next(n for n, text in enumerate(EXAMPLE.read_text().splitlines(), 1) if "sleep(3600)" in text)
    assert report["status"] == "stalled"
    assert f"train_ddp.py:{line} in load_batch" in json.dumps(stall["evidence"])


def test_groups_sizes_optimizers_and_a_restart(tmp_path, capfd):
    with torchrun(tmp_path, "--max-restarts=1", ROOT / "tests/probe/varied_job.py", ranks=2) as job:
        assert job.process.wait() == 0
    assert "stream_svc/probe" not in capfd.readouterr().err
    seen = []
    for rank in range(2):
        events = read_events(tmp_path, rank)
        attempts = [event["attempt"] for event in of_kind(events, "rank")]
        restart = next(n for n, event in enumerate(events) if event.get("attempt") == attempts[-1])
        events = events[restart:]
        roles = {group["group"]: group.get("role") for group in of_kind(events, "group")}
        calls = {(c["group"], c["seq"]): (c["op"], c["bytes"]) for c in of_kind(events, "collective")}
        assert list(calls.values()) == [("all_gather", 1600), ("all_reduce", 800)] * 3
        assert len({group for group, _ in calls}) == 2
        assert "dp" in roles.values()
        assert [step["step"] for step in of_kind(events, "step")][:3] == [0, 1, 2]
        assert len(of_kind(events, "step")) <= 5  # a compiled optimizer may run without its hooks
        seen.append((attempts[-1], calls))
    assert seen[0] == seen[1]
    assert len({event["attempt"] for event in of_kind(read_events(tmp_path), "rank")}) == 2
