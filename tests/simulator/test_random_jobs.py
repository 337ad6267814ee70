from collections import Counter

from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.engine import play
from stream_svc.simulator.truth import TruthKeeper
from tests.support.random_jobs import CASES, random_job


def test_jobs_vary_in_size_and_case_and_repeat_by_seed():
    jobs = [random_job(seed) for seed in range(300)]
    sizes = [job.world_size for job in jobs]
    assert (min(sizes), max(sizes)) == (2, 512)
    assert Counter(job.name for job in jobs).keys() == CASES.keys()
    assert random_job(7) == jobs[7]


def test_every_case_plays_and_shows_in_the_truth():
    for seed, case in enumerate(list(CASES) * 3):
        cluster = Cluster(random_job(seed, steps=4, max_ranks=32, case=case))
        keeper = TruthKeeper(cluster)
        for step in play(cluster):
            keeper.observe(step)
        truth = keeper.truth()
        assert bool(truth.slow_ranks) == (case in ("device", "host", "loader", "node", "several"))
        assert all(culprit.excess > 0.03 for culprit in truth.slow_ranks)
        shown = {
            "stall": truth.stalled_ranks,
            "stage": truth.slow_stages,
            "link": truth.slow_groups,
            "uneven_load": truth.uneven_load,
        }
        assert [name for name, value in shown.items() if value] == [case] * (case in shown)
