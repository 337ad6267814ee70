from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from stream_svc.model.errors import InputError
from stream_svc.simulator.algorithms import Algorithms
from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.costs import END_JITTER_NS
from stream_svc.simulator.engine import play
from stream_svc.simulator.program import Instruction
from stream_svc.simulator.spec import QUIET, Fault, Job
from stream_svc.topology.parallel.groups import communication_groups
from stream_svc.topology.parallel.layout import Layout, algorithm_named
from tests.support.truths import played

JOB = Job(tp=2, dp=4, pp=2, steps=4, layers=1, noise=QUIET)


def kernel_ns(step, rank):
    line = step.timeline(rank)
    return (line.end - line.start)[line.program.is_kernel].sum()


def durations(step, rank, role):
    line = step.timeline(rank)
    return (line.end - line.start)[line.program.rows[role, "", 0]]


@pytest.mark.parametrize("order", ["tp-cp-ep-dp-pp", "tp-cp-pp-ep-dp"])
def test_groups_are_those_of_the_layout(order):
    sizes = {"tp": 2, "cp": 2, "dp": 6, "pp": 3, "ep": 2}
    cluster = Cluster(Job(order=order, **sizes))
    layout = Layout(algorithm=algorithm_named(order), **sizes)
    expected = communication_groups(layout)
    for role, name in {"tp": "tp", "cp": "cp", "dp": "dp-cp", "pp": "pp", "ep": "exp"}.items():
        assert sorted(cluster.groups[role].members.tolist()) == expected[name].tolist()
    assert (cluster.stage == layout.coordinates(range(72)).pp).all()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_members_end_a_collective_together_after_the_last_arrives(overlap, sharded):
    job = Job(tp=2, cp=2, dp=4, ep=2, pp=3, steps=2, layers=1, overlap=overlap, sharded=sharded)
    step = played(job, Fault("device", rank=9))[0][-1]
    for role in ("tp", "cp", "dp", "ep", "world"):
        for members in step.cluster.groups[role].members:
            lines = [step.timeline(rank) for rank in members]
            starts, ends = (
                np.array([getattr(line, side)[line.program.rows[role, "", 0]] for line in lines])
                for side in ("start", "end")
            )
            assert (ends.min(axis=0) > starts.max(axis=0)).all()
            assert np.ptp(ends, axis=0).max() <= END_JITTER_NS


@pytest.mark.parametrize("microbatches", [1, 2, 8])
def test_a_pipeline_has_the_bubble_of_1f1b(microbatches):
    job = Job(dp=1, pp=4, microbatches=microbatches, steps=1, compute_ms=5000, noise=QUIET)
    truth = played(job)[1]
    passes, optimizer = 5 * 0.96, 5 * 0.04
    assert truth.step_seconds == pytest.approx(
        passes * (microbatches + 3) / microbatches + optimizer, rel=0.01
    )


def test_a_receive_ends_after_its_send_starts():
    step = played(JOB)[0][0]
    sender, receiver = step.timeline(0), step.timeline(8)
    sends, receives = sender.program.rows["pp", "send", 1], receiver.program.rows["pp", "receive", -1]
    assert sender.seq[sends].tolist() == receiver.seq[receives].tolist() == [0, 1, 2, 3]
    assert (receiver.end[receives] > sender.start[sends]).all()


def test_a_slow_device_has_longer_kernels_and_the_others_wait_for_it():
    steps, truth = played(JOB, Fault("device", rank=5, factor=1.5, onset=1, end=3))
    ratios = [kernel_ns(step, 5) / kernel_ns(step, 4) for step in steps]
    assert ratios == pytest.approx([1, 1.5, 1.5, 1])
    assert kernel_ns(steps[1], 4) == pytest.approx(kernel_ns(steps[0], 4))
    waited = durations(steps[1], 4, "tp").sum() - durations(steps[1], 5, "tp").sum()
    assert waited == pytest.approx(0.5 * 0.96 * 200e6, rel=0.01)
    [culprit] = truth.slow_ranks
    assert (culprit.rank, culprit.node, culprit.device, culprit.cause) == (5, "node0", 5, "device")
    assert culprit.excess == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("kind", "long_gaps"), [("host", 49), ("loader", 1)])
def test_a_slow_host_has_longer_gaps_and_the_same_kernels(kind, long_gaps):
    steps, truth = played(JOB, Fault(kind, rank=10, factor=1.5))
    assert kernel_ns(steps[0], 10) == pytest.approx(kernel_ns(steps[0], 11))
    assert (steps[0].timeline(10).gap - steps[0].timeline(11).gap > 50e3).sum() == long_gaps
    assert [(each.cause, each.excess) for each in truth.slow_ranks] == [
        ("host", pytest.approx(0.5, abs=0.01))
    ]


def test_a_node_that_is_a_whole_stage_has_no_peers_to_exceed():
    truth = played(JOB, Fault("device", node=1))[1]
    assert [(each.rank, each.excess) for each in truth.slow_ranks] == [(rank, None) for rank in range(8, 16)]


def test_a_slow_port_stretches_only_transfers_that_leave_the_node():
    job = replace(JOB, dp=8, pp=1)
    healthy, (steps, truth) = played(job)[0][0], played(job, Fault("link", node=1, factor=3))
    assert durations(steps[0], 0, "dp").min() == pytest.approx(
        3 * durations(healthy, 0, "dp").min(), rel=0.03
    )
    assert durations(steps[0], 8, "tp")[:4] == pytest.approx(durations(healthy, 8, "tp")[:4])
    assert truth.slow_groups == ["group_name_0", "group_name_1", "group_name_2"]
    assert truth.slow_ranks == []


def test_a_heavy_stage_blames_no_rank():
    steps, truth = played(JOB, Fault("stage", stage=1, factor=1.4))
    assert kernel_ns(steps[0], 8) / kernel_ns(steps[0], 0) == pytest.approx(1.4)
    assert (truth.slow_stages, truth.slow_ranks) == ([1], [])


def test_overlap_hides_gradient_transfers():
    job = replace(JOB, pp=1, gradient_bytes=1 << 30, buckets=4)
    plain, (steps, overlapped) = played(job)[1], played(replace(job, overlap=True))
    line = steps[0].timeline(0)
    bucket = line.program.rows["dp", "", 0][0]
    assert line.start[bucket + 1] < line.end[bucket]
    assert overlapped.step_seconds < plain.step_seconds - 0.015


@pytest.mark.parametrize("role", [None, "tp", "pp", "dp", "world"])
def test_a_stall_leaves_every_other_rank_inside_a_collective(role):
    steps, truth = played(replace(JOB, overlap=True), Fault("stall", rank=3, onset=2, role=role))
    assert [step.stalled for step in steps] == [False, False, True]
    lines = [steps[-1].timeline(rank) for rank in range(16)]
    blocked = [bool((np.isfinite(line.start) & np.isinf(line.end)).any()) for line in lines]
    assert blocked == [rank != 3 for rank in range(16)]
    assert truth.stalled_ranks == [3]


def test_a_stall_with_seconds_passes():
    steps, _ = played(JOB, Fault("stall", rank=3, onset=1, seconds=20))
    assert np.diff([step.start[0] for step in steps]) // 1e9 == pytest.approx([0, 20, 0])


def test_uneven_load_moves_between_replicas():
    steps, truth = played(replace(JOB, steps=12, noise=replace(QUIET, imbalance=0.2)))
    assert len({int(step.cluster.replica[step.own_ns.argmax()]) for step in steps}) > 2
    assert all(kernel_ns(step, 2) == pytest.approx(kernel_ns(step, 11)) for step in steps)
    assert truth.uneven_load


def test_a_checkpoint_is_no_own_time_and_no_step_time():
    job = replace(JOB, checkpoint_every=2, checkpoint_s=10)
    steps, truth = played(job)
    assert steps[2].start[0] - steps[1].start[0] > 8e9
    assert steps[1].own_ns == pytest.approx(steps[0].own_ns, rel=0.01)
    assert truth.step_seconds < 1


def test_a_job_without_end_yields_step_by_step():
    steps = list(islice(play(Cluster(replace(JOB, steps=None))), 30))
    assert steps[-1].number == 29
    assert steps[-1].timeline(0).seq[-1] == 29


@pytest.mark.parametrize(
    ("job", "first", "last"),
    [
        (Job(dp=16), "MESH-HD-NHR", "MESH-HD-NHR"),
        (Job(dp=12, cards=(8, 4)), "RING-RING-RING", "RING-RING-RING"),
        (Job(dp=16, hccl_algo="level0:NA;level1:NHR"), "MESH-NHR-NHR", "MESH-NHR-NHR"),
        (Job(dp=16, hccl_algo="level0:NA;level1:pairwise"), "MESH-HD-NHR", "MESH-HD-NHR"),
        (Job(dp=16, faults=(Fault("algorithm", node=1),)), "MESH-HD-NHR", "MESH-NB-NHR"),
        (Job(dp=32, cards=(16,), chip="910_93"), "RING-NHR-NHR", "RING-NHR-NHR"),
    ],
)
def test_ranks_report_what_hccl_would_configure(job, first, last):
    algorithms, op = Algorithms(Cluster(job)), Instruction("all_reduce", "dp")
    assert (algorithms.reported(0, op), algorithms.reported(job.world_size - 1, op)) == (first, last)


def test_a_fault_outside_the_job_is_refused():
    with pytest.raises(InputError, match="rank must be between 0 and 15, not 16"):
        played(JOB, Fault("device", rank=16))
