from dataclasses import replace

import pytest

from stream_svc.simulator.spec import QUIET, Fault, Job, Lifecycle
from tests.support.truths import played

JOB = Job(tp=2, dp=2, pp=2, steps=12, layers=1, microbatches=2)


@pytest.mark.parametrize(
    "fault",
    [
        Fault("throttle", rank=1, factor=1.6, every=6, lasts=2),
        Fault("loader", rank=1, factor=2, chance=0.4),
        Fault("device", rank=6, factor=1.5, ramp=10),
        Fault("link", whole_job=True, factor=9),
        Fault("stall", rank=3, onset=4, seconds=3),
    ],
    ids=lambda fault: fault.kind,
)
def test_a_cost_is_the_difference_from_the_job_without_the_fault(fault):
    sound, faulty = played(JOB)[1].goodput, played(JOB, fault)[1]
    [harm] = faulty.faults
    assert harm.cost.lost_seconds > 0.05
    assert harm.cost.lost_seconds == pytest.approx(faulty.goodput.seconds - sound.seconds, abs=1e-3)
    assert faulty.goodput.lost_seconds == {harm.kind: pytest.approx(harm.cost.lost_seconds)}


def test_each_burst_is_an_episode_and_the_steps_between_dilute_the_cost():
    steps, truth = played(JOB, Fault("device", whole_job=True, factor=2, onset=1, every=6, lasts=2))
    [harm] = truth.faults
    assert [(each.onset, each.end, each.factor) for each in harm.episodes] == [(1, 3, 2), (7, 9, 2)]
    second = harm.episodes[1]
    assert (second.start_seconds, second.end_seconds) == (steps[7].start[0] / 1e9, steps[9].start[0] / 1e9)
    assert harm.cost.lost_ratio == pytest.approx(4 / 15, abs=0.02)
    assert (harm.kind, harm.ranks, truth.slow_ranks) == ("job_slowdown", [], [])


def test_time_that_two_faults_share_counts_once():
    job = Job(dp=4, steps=2, noise=QUIET)
    one, both = (
        played(job, *(Fault("device", rank=rank, factor=2) for rank in ranks))[1] for ranks in ([1], [1, 2])
    )
    assert both.goodput.ratio == pytest.approx(one.goodput.ratio, abs=1e-3)
    assert max(harm.cost.lost_ratio for harm in both.faults) < 0.01


def test_goodput_accounts_for_start_up_checkpoints_a_hang_and_its_restart():
    lifecycle = Lifecycle(startup_s=10, timeout_s=100, launcher=True, restart_s=30)
    job = replace(JOB, checkpoint_every=4, checkpoint_s=5, lifecycle=lifecycle)
    steps, truth = played(job, Fault("stall", rank=2, onset=6))
    assert [step.stated_number for step in steps] == [0, 1, 2, 3, 4, 5, 6, 4, 5, 6, 7, 8]
    expected = {"startup": 20, "checkpoint": 14.5, "stall": 100.5, "restart": 30}
    assert truth.goodput.lost_seconds == pytest.approx(expected, abs=1.5)
    assert truth.goodput.ratio * truth.goodput.seconds == pytest.approx(11 * truth.step_seconds)
    assert truth.goodput.repeated_seconds == pytest.approx(2 * truth.step_seconds, rel=0.1)
