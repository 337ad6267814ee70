"""What findings cost, beside the simulator's playing the job again without the fault."""

import pytest

from stream_svc.simulator.spec import Fault, Job, Load, Noise
from tests.support.jobs import analyzed, data_parallel, last, of_kind, simulated, watched
from tests.support.truths import played

SMALL = {"layers": 1, "kernels": 2, "microbatches": 4, "steps": 8}


def judged(*faults, form=None, **job):
    job = Job(**SMALL | job, faults=faults)
    return analyzed(simulated(job, **form or {})), played(job)[1]


@pytest.mark.parametrize("rank", [0, 6])
def test_a_slow_card_costs_less_in_an_early_stage_which_has_time_to_spare(rank):
    report, truth = judged(Fault("device", rank=rank, factor=1.5), tp=1, dp=2, pp=4)
    [finding] = report.findings
    assert finding.lost_ratio == pytest.approx(truth.faults[0].cost.lost_ratio, abs=0.02)
    assert (finding.lost_ratio < 0.1) == (rank == 0)


def test_a_heavy_stage_is_priced_against_an_even_split():
    report, truth = judged(Fault("stage", stage=2, factor=1.8), tp=1, dp=1, pp=3, noise=Noise(last_stage=0))
    assert report.findings[0].lost_ratio == pytest.approx(truth.faults[0].cost.lost_ratio, abs=0.03)


def with_slow_ranks(added_s):
    return analyzed(data_parallel(8, 10, device=lambda rank, _: 0.43 + added_s.get(rank, 0)))


def test_mending_the_slowest_rank_wins_back_only_its_lead_over_the_next():
    report = with_slow_ranks({1: 0.5, 2: 0.2})
    assert [each.lost_ratio for each in report.findings] == pytest.approx([0.3, 0], abs=0.01)
    alone = [each.evidence["lost_ratio_alone"] for each in report.findings]
    assert alone == pytest.approx([0.5, 0.2], abs=0.01)
    assert report.goodput.ratio == pytest.approx(0.5, abs=0.01)


def test_ranks_that_are_about_equally_slow_each_bear_the_whole_cost():
    findings = with_slow_ranks({1: 0.5, 2: 0.48}).findings
    assert [each.lost_ratio for each in findings] == pytest.approx([0.5, 0.48], abs=0.01)


@pytest.mark.parametrize(
    "load",
    [{"load": Load(batches="padded", length_spread=0.25)}, {"noise": Noise(pause_chance=0.15, pause=0.6)}],
    ids=["batches", "pauses"],
)
def test_goodput_has_the_time_that_a_card_and_load_hide_from_each_other(load):
    report, truth = judged(Fault("device", rank=3, factor=1.4), tp=2, dp=4, microbatches=1, steps=24, **load)
    assert sum(each.lost_ratio for each in report.findings) < 1 - truth.goodput.ratio - 0.04
    assert report.goodput.ratio == pytest.approx(truth.goodput.ratio, abs=0.03)


def test_goodput_counts_uneven_work_that_is_too_mild_for_a_finding():
    job = Job(
        **SMALL | {"microbatches": 1, "steps": 24}, tp=1, dp=2, noise=Noise(imbalance=0.1, pause_chance=0)
    )
    lines, true = simulated(job), played(job)[1].goodput
    for report in (analyzed(lines), last(watched(lines))):
        assert not report.findings
        assert report.goodput.lost_seconds == pytest.approx(true.lost_seconds, rel=0.2)


@pytest.mark.parametrize("kind", ["host", "loader"])
def test_a_slow_host_in_a_pipeline_costs_what_its_gaps_hold_up(kind):
    report, truth = judged(Fault(kind, rank=1, factor=1.8), tp=1, dp=2, pp=2)
    [finding] = report.findings
    assert finding.lost_ratio == pytest.approx(truth.faults[0].cost.lost_ratio, abs=0.03)


@pytest.mark.parametrize(
    "link",
    [{"role": "dp", "rank": 0}, {"role": "dp", "rank": 4}, {"role": "pp", "rank": 0}, {"node": 1}],
    ids=str,
)
def test_a_slow_link_costs_what_the_pipeline_cannot_hide(link):
    fault = Fault("link", factor=5, onset=5, **link)
    report, truth = judged(fault, tp=1, dp=2, pp=3, cards=(2,), steps=12, compute_ms=150, overlap=False)
    worst, cost = of_kind(report, "slow_link")[0], truth.faults[0].cost
    assert worst.lost_ratio == pytest.approx(cost.lost_ratio, abs=0.04)
    assert report.goodput.ratio == pytest.approx(truth.goodput.ratio, abs=0.03)


def test_a_cards_bursts_are_not_counted_again_as_uneven_work():
    report, truth = judged(Fault("device", rank=1, factor=1.7, every=3), tp=1, dp=2, microbatches=1, steps=24)
    assert report.goodput.lost_seconds == pytest.approx(truth.goodput.lost_seconds, rel=0.1)


def test_steps_that_hold_a_checkpoint_lose_time_too():
    fault, form = Fault("host", rank=1, factor=1.5), {"phase_lines": False, "step_lines": False}
    report, truth = judged(fault, form=form, tp=1, dp=3, microbatches=1, steps=30, checkpoint_every=4)
    [finding] = of_kind(report, "slow_rank")
    assert finding.lost_seconds == pytest.approx(truth.faults[0].cost.lost_seconds, rel=0.1)
