"""The product's readers recover from the files what the engine played."""

import csv
import io
from collections import Counter

import pytest
from click.testing import CliRunner

from stream_svc.cli.main import main
from stream_svc.simulator.algorithms import Algorithms
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.capture.transfers import plan
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job, Lifecycle, Load

JOB = Job(tp=2, dp=3, pp=2, cards=(4,), steps=2, layers=1, overlap=True, checkpoint_every=2)
RANK = 5
WRAP = {"first_task_id": 65_520}
VARIANTS = {
    "default": {},
    "level 0": {"level": 0, "rank_id": True},
    "wrap in small slices": {**WRAP, "slice_bytes": 5000, "step_marks": True, "metadata": True},
    "one by one": {**WRAP, "dispatch": "tasks", "ids": "plain"},
    "one by one at level 0": {**WRAP, "dispatch": "tasks", "ids": "split", "level": 0, "rank_id": True},
    "vector cores": {**WRAP, "dispatch": "vector", "ids": "swapped", "rank_id": True},
    "aicpu": {**WRAP, "dispatch": "aicpu"},
    "aicpu, early": {"dispatch": "aicpu", "early_wait": True},
    "aicpu, early, level 0": {"dispatch": "aicpu", "early_wait": True, "level": 0, "rank_id": True},
    "v6": {**WRAP, "stars": "v6", "step_marks": True},
    "v6 vector cores": {"stars": "v6", "dispatch": "vector", "rank_id": True},
}


def rows(command, folder):
    result = CliRunner().invoke(main, [command, str(folder)])
    assert result.exit_code == 0, result.output
    return sorted(csv.DictReader(io.StringIO(result.stdout)), key=lambda row: int(row["start_ns"]))


@pytest.fixture(scope="module", params=VARIANTS)
def written(request, tmp_path_factory):
    """One rank's folder, its cluster, and the (start, end, operation) that it played, on its node's clock."""
    out, steps = tmp_path_factory.mktemp("job"), []
    write_job(JOB, out, CaptureFormat(**VARIANTS[request.param]), on_step=steps.append)
    cluster, played = steps[0].cluster, []
    for line in (step.timeline(RANK) for step in steps):
        times = (
            cluster.clock_origin_ns(RANK) + cluster.drifted(RANK, each) for each in (line.start, line.end)
        )
        played += zip(*times, line.program.ops, strict=True)
    return next(out.glob("node1/**/device_1")).parent, cluster, played


def test_every_kernel_is_a_named_task_that_ends_on_time(written):
    folder, _, played = written
    kernels = [(end, op.name) for _, end, op in played if op.role is None]
    names = {name for _, name in kernels}
    tasks = rows("tasks", folder)
    found = sorted({(int(row["end_ns"]), row["op_name"]) for row in tasks if row["op_name"] in names})
    assert [name for _, name in found] == [name for _, name in kernels]
    assert max(abs(got - wanted) for (got, _), (wanted, _) in zip(found, kernels, strict=True)) <= 20
    keys = Counter((row["stream_id"], row["task_id"], row["batch_id"], row["context_id"]) for row in tasks)
    assert max(keys.values()) == 1


def test_every_collective_has_its_rank_group_size_algorithm_and_time(written):
    folder, cluster, played = written
    algorithms = Algorithms(cluster)
    calls = [(start, end, plan(algorithms, RANK, op).call) for start, end, op in played if op.role]
    found = rows("collectives", folder)
    assert len(found) == len(calls)
    for kind in {(call.op_type, call.group) for *_, call in calls}:
        got = [row for row in found if (row["op_type"], row["group_name"]) == kind]
        wanted = [each for each in calls if (each[2].op_type, each[2].group) == kind]
        for row, (start, end, call) in zip(got, wanted, strict=True):
            assert (int(row["count"]), row["alg_type"]) == (call.count, call.algorithm)
            assert abs(int(row["start_ns"]) - start) < 1100 and abs(int(row["end_ns"]) - end) < 1100
    assert found[-1]["rank"] == str(RANK)


def test_counts_follow_a_padded_batch_and_a_later_attempt_keeps_the_node_s_time(tmp_path):
    restarting = {"faults": (Fault("requeue"),), "lifecycle": Lifecycle(restart_s=500)}
    job, steps = Job(tp=2, dp=2, steps=2, layers=1, load=Load(batches="padded"), **restarting), []
    write_job(job, tmp_path, CaptureFormat(), on_step=steps.append)
    later = max(tmp_path.glob("node0/*/device_0")).parent
    cluster, line = steps[1].cluster, steps[1].timeline(0)
    calls = line.program.rows["tp", "", 0]
    found = [row for row in rows("collectives", later) if row["group_name"] == cluster.groups["tp"].name(0)]
    sizes = line.sent[calls] * job.activation_bytes
    assert [2 * int(row["count"]) for row in found] == pytest.approx(sizes, abs=2)
    started_s = (int(found[0]["start_ns"]) - cluster.clock_origin_ns(0)) / 1e9
    assert started_s == pytest.approx(line.start[calls[0]] / 1e9, abs=1e-4)


@pytest.mark.parametrize("early", [False, True])
def test_an_ai_cpu_s_first_task_can_wait_through_the_kernels_before_its_call(tmp_path, early):
    write_job(Job(dp=2, steps=1, layers=1), tmp_path, CaptureFormat(dispatch="aicpu", early_wait=early))
    tasks = rows("tasks", next(tmp_path.glob("node0/*/device_0")).parent)
    assert (max(int(row["end_ns"]) - int(row["start_ns"]) for row in tasks) > 150e6) == early
