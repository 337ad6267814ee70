"""Real jobs: torchrun, gloo on loopback, and the product from `exec` to the verdict."""

import contextlib
import json
import os
import subprocess
import sys
import time
from itertools import pairwise

import pytest

from tests.probe.events import analyze, of_kind, read_events, verdicts
from tests.probe.torchrun import torchrun
from tests.support.needs import ROOT, STREAM_SVC, eventually, python_module

EXAMPLE = ROOT / "examples/train_ddp.py"
PARALLEL = ROOT / "examples/train_parallel.py"
pytestmark = pytest.mark.timeout(400)
# Other tests really do slow a whole job. benchmarks/parallelisms.py, which runs alone, allows none.
OF_A_BUSY_MACHINE = ("job_slowdown", "slow_link", "uneven_load")


def accusations(report):
    return [verdict for verdict in verdicts(report) if verdict[0] not in OF_A_BUSY_MACHINE]


def test_a_healthy_job_with_a_long_checkpoint_and_a_clean_exit_names_nobody(tmp_path, capfd):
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
    assert not statuses & {"stalled", "failed", "lost"}
    report = analyze(tmp_path)
    assert (accusations(report), report["ranks_seen"]) == ([], 4)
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
        assert accusations(json.loads(job.get("/api/v1/jobs/ddp"))) == [("slow_rank", [2], "unknown")]
        # How soon is measured by benchmarks/parallelisms.py.
        assert eventually(lambda: job.culprits("rank_stalled"), "a stalled rank", 200) == {1}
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


def test_waits_within_a_step_are_not_own_time(tmp_path):
    with torchrun(tmp_path, PARALLEL, "--parallelism=tp-dp", "--fault=slow", "--steps=40") as job:
        assert job.process.wait() == 0
    assert [verdict[:2] for verdict in accusations(analyze(tmp_path))] == [("slow_rank", [2])]
    events = read_events(tmp_path)
    assert of_kind(events, "blind_spot") == []
    assert all(step["work"] == 64 * 32 and step["loader_ns"] > 0 for step in of_kind(events, "step"))


def test_the_launcher_reports_a_killed_stage_and_the_transfer_that_its_peer_stood_in(tmp_path):
    arguments = ["--parallelism=pp", "--fault=kill", "--rank=0", "--at-step=3"]
    with torchrun(tmp_path, PARALLEL, *arguments, ranks=2) as job:
        assert job.process.wait() == 1
    killed = read_events(tmp_path, 0)[-1]
    assert (killed["kind"], killed["signal"], killed.get("by_launcher")) == ("exit", 9, None)
    last = of_kind(read_events(tmp_path, 1), "collective")[-1]
    assert (last["op"], last["peer"], "end_ns" in last) == ("receive", 0, False)


def test_results_gradients_and_compiled_graphs_are_the_same_without_the_probe(tmp_path):
    python_module("torch", "torch")
    command = [sys.executable, ROOT / "tests/probe/unchanged_job.py"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    plain, probed = (
        subprocess.run([*prefix, *command], env=environment, capture_output=True, text=True, check=True)
        for prefix in ([], [*STREAM_SVC, "exec", "--out", tmp_path, "--"])
    )
    assert "wait_tensor" in plain.stdout
    assert probed.stdout == plain.stdout
    assert "stream-svc probe" not in probed.stderr
    events = read_events(tmp_path)
    calls = of_kind(events, "collective")
    assert [call["seq"] for call in calls] == list(range(1, len(calls) + 1))
    # Two calls in a graph and one after its break; then two backward passes of each DDP model.
    reductions = [call["bytes"] for call in calls if call["op"] == "all_reduce"]
    assert reductions == [128] * 3 + [576] * 2 + [288] * 2
    assert "compile" in {phase["name"] for phase in of_kind(events, "phase")}
