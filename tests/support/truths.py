"""A simulated job played in memory."""

from dataclasses import replace

from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.engine import play
from stream_svc.simulator.truth import TruthKeeper


def played(job, *faults):
    """Its steps and its truth, with `faults` added to its own."""
    cluster = Cluster(replace(job, faults=job.faults + faults))
    keeper, steps = TruthKeeper(cluster), list(play(cluster))
    for step in steps:
        keeper.observe(step)
    return steps, keeper.truth()
