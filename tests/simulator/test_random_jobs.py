from collections import Counter

import pytest

from tests.support.random_jobs import CASES, random_job
from tests.support.random_workloads import (
    DECOYS,
    ENDING_CASES,
    LOADS,
    WORKLOAD_CASES,
    random_ending,
    random_workload,
)
from tests.support.truths import played


def test_jobs_vary_in_size_and_case_and_repeat_by_seed():
    jobs = [random_job(seed) for seed in range(300)]
    sizes = [job.world_size for job in jobs]
    assert (min(sizes), max(sizes)) == (2, 512)
    assert Counter(job.name for job in jobs).keys() == CASES.keys()
    assert random_job(7) == jobs[7]


def test_every_case_plays_and_shows_in_the_truth():
    for seed, case in enumerate(list(CASES) * 3):
        truth = played(random_job(seed, steps=4, max_ranks=32, case=case))[1]
        assert bool(truth.slow_ranks) == (case in ("device", "host", "loader", "node", "several"))
        assert all(culprit.excess > 0.03 for culprit in truth.slow_ranks)
        shown = {
            "stall": truth.stalled_ranks,
            "stage": truth.slow_stages,
            "link": truth.slow_groups,
            "uneven_load": truth.uneven_load,
        }
        assert [name for name, value in shown.items() if value] == [case] * (case in shown)


@pytest.mark.parametrize("case", WORKLOAD_CASES)
def test_a_workload_costs_time_unless_it_is_a_decoy(case):
    truth = played(random_workload(1, max_ranks=4, case=case))[1]
    costs = [*truth.load_costs.values(), *(harm.cost for harm in truth.faults if harm.cost)]
    assert any(cost.lost_ratio > 0.01 for cost in costs) == (case not in DECOYS)
    assert truth.uneven_load == (case in (*LOADS, "among_load"))


@pytest.mark.parametrize("case", ENDING_CASES)
def test_an_ending_has_a_culprit_unless_all_are_preempted(case):
    steps, truth = played(random_ending(1, max_ranks=8, case=case))
    assert sum(step.stalled for step in steps) == 1
    assert len(truth.stalled_ranks + truth.crashed_ranks) == {"preempt": 0, "deadlock": 2}.get(case, 1)
