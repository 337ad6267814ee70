"""Runs that no `attempt` tells apart: one after the other, or two at once."""

import pytest

from stream_svc.model.columns import UNKNOWN
from tests.support import jobs
from tests.support.activities import SECOND, START_NS, Halves, between, data_parallel


def test_a_restart_on_fewer_ranks_forgets_the_slow_rank_that_was_drained():
    first = jobs.data_parallel(6, 12, cards=2, device=lambda rank, step: 0.6 if rank == 5 else 0.4)
    lines = first + jobs.data_parallel(4, 12, cards=2, start_s=20)
    for report in (jobs.analyzed(lines), jobs.last(jobs.watched(lines))):
        assert (report.ranks_seen, report.world_size, report.findings) == (4, 4, [])


def test_so_do_raw_captures():
    halves = Halves()
    for start_s, world in ((0, 6), (100, 4)):
        for rank in range(world):
            capture = data_parallel(rank, world, 10, start_s=start_s, slow=5, origin=f"{start_s}/{rank}")
            capture.collectives["seq"], capture.is_whole_origin = UNKNOWN, True
            halves.send(f"node{rank // 2}", capture)
        report = halves.result(after_s=1).report
    assert (report.ranks.rank, report.findings) == ([0, 1, 2, 3], [])


@pytest.mark.parametrize("kinds", [("rank", "task", "collective", "step"), ("task", "collective", "step")])
def test_a_rerun_in_the_same_files_does_not_hide_its_hang(kinds):
    rerun = jobs.data_parallel(4, 6, start_s=15, kinds=kinds)
    at_s = jobs.end_of(rerun) + 0.4
    call = {"group": "dp", "op": "all_reduce", "seq": 6, "start_s": at_s}
    lines = (
        jobs.data_parallel(4, 12)
        + rerun
        + [jobs.event(at_s, "collective", rank=r, **call) for r in (0, 1, 3)]
    )
    for report in (jobs.analyzed(lines), jobs.last(jobs.watched(lines, until_s=40))):
        assert jobs.outcome(report)[::2] == ("stall", [2])


def test_a_rank_line_that_is_only_repeated_is_no_restart():
    lines = jobs.data_parallel(4, 12) + jobs.data_parallel(4, 0, start_s=3)
    report = jobs.analyzed(lines)
    assert (report.steps_seen, report.counts.rejected, report.status) == (12, 0, "healthy")


@pytest.mark.parametrize(
    ("senders", "first", "second"),
    [
        ("ab", {"node": "a"}, {"node": "b"}),
        ("ab", {"attempt": "1"}, {"attempt": "2"}),
        ("aa", {"attempt": "1"}, {"attempt": "2"}),
        ("aa", {"device": 0}, {"device": 4}),
        ("aa", {}, {}),
    ],
)
def test_two_live_jobs_of_one_name_get_no_verdict_until_one_is_left(senders, first, second):
    halves, reports = Halves(), {}
    ones = [data_parallel(rank, steps=60, slow=None, origin="one", **first) for rank in range(4)]
    twos = [data_parallel(rank, steps=420, start_s=20, slow=3, origin="two", **second) for rank in range(4)]
    for until_s in (20, 30, 40, 50, 60, 200, 400, 410):
        since_s = max(reports, default=0)
        # The second is read a moment after the first.
        for sender, ranks, lag_s in zip(senders, (ones, twos), (0, 1), strict=True):
            span = [START_NS + (time_s + lag_s) * SECOND for time_s in (since_s, until_s)]
            parts = (between(each, *span) for each in ranks)
            halves.send(sender, *(part for part in parts if len(part.tasks)))
        reports[until_s] = halves.result(after_s=until_s - since_s).report
    assert all((reports[s].status, reports[s].findings) == ("insufficient_data", []) for s in (40, 50, 60))
    assert "Two jobs seem to have this name" in reports[50].verdict
    assert [notice.reason for notice in reports[50].notices] == ["name_clash"]
    assert set(jobs.blamed(reports[410])) == {3}
