"""A job without news rests, and every change that time alone brings still comes in its window."""

import pytest

from stream_svc.analysis.job_analysis import JobAnalysis
from stream_svc.analysis.report import rest
from stream_svc.model.activity import IN_FLIGHT, Exit, Phase
from stream_svc.model.state import pack_state
from stream_svc.outputs.publication import publish
from tests.support.activities import SECOND, START_NS, Halves, data_parallel

END_NS = START_NS + 6 * SECOND
# Close together at first, and then on either side of the later moments at which something falls due.
TIMES_S = (*range(5, 45, 5), 55, 65, 70, 100, 148, 152, 200, 210, 400, 598, 602, 700, 1790, 1805, 1810, 2500)


def falls_silent(ranks):
    pass


def finishes(ranks):
    for each in ranks:
        each.exit = Exit(code=0, time_ns=END_NS)


def hangs(ranks):
    for each in ranks[1:]:
        each.collectives["end_ns"][-1] = IN_FLIGHT
    ranks[0].collectives = ranks[0].collectives[:-1]


def hangs_in_a_checkpoint(ranks):
    hangs(ranks)
    ranks[0].phases = [Phase("checkpoint", END_NS)]


def crashes(ranks):
    hangs(ranks)
    ranks[0].exit = Exit(code=1, time_ns=END_NS)


def loses_a_call(ranks):
    ranks[3].collectives = ranks[3].collectives[:-1]


def publications(ending, *, down_from_s=10**9):
    """What is served and stored in each window."""
    halves, ranks = (
        Halves(),
        [data_parallel(rank, slow=None if ending is falls_silent else 1) for rank in range(4)],
    )
    ending(ranks)
    halves.send("node0", *ranks[:2])
    halves.send("node1", *ranks[2:])
    started_s, publication = halves.now_s, None
    for time_s in TIMES_S:
        halves.aggregator.node_alive("node0", True, started_s + time_s)
        halves.aggregator.node_alive("node1", time_s < down_from_s, started_s + time_s)
        publication = publish(halves.aggregator.evaluate(started_s + time_s), {}, publication)
        yield (
            time_s,
            publication.reports,
            publication.jobs,
            publication.metrics,
            pack_state(halves.aggregator.save()),
        )


@pytest.mark.parametrize(
    "ending", [falls_silent, finishes, hangs, hangs_in_a_checkpoint, crashes, loses_a_call]
)
def test_resting_changes_no_window(ending, monkeypatch):
    rested = list(publications(ending, down_from_s=400))
    monkeypatch.setattr(rest, "UNCHANGED_S", float("inf"))
    assert rested == list(publications(ending, down_from_s=400))


def test_a_silent_job_is_judged_a_few_times_until_it_expires_and_at_once_when_it_speaks(monkeypatch):
    judged, evaluate = [], JobAnalysis.evaluate
    monkeypatch.setattr(JobAnalysis, "evaluate", lambda *a, **k: judged.append(1) or evaluate(*a, **k))
    halves = Halves()
    halves.send("node0", *(data_parallel(rank) for rank in range(4)))
    for _ in range(100):
        halves.aggregator.node_alive("node0", True, halves.now_s)
        report = halves.result(after_s=5).report
    assert len(judged) <= 6
    assert report.verdict.startswith("Nothing has been heard of the job for 500 s.")
    halves.send("node0", *(data_parallel(rank, start_s=500, attempt="2") for rank in range(4)))
    assert halves.result().report.status == "degraded"
