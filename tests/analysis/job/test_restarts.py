"""Jobs that start again, and ranks that have several recordings."""

from dataclasses import replace

import pytest

from stream_svc.model.activity import STEP_MARKS, Exit
from stream_svc.model.columns import UNKNOWN
from tests.support import jobs
from tests.support.activities import SECOND, START_NS, Halves, between, data_parallel, waited

NAMES = {
    "equal": lambda attempt, rank: str(attempt),
    "different": lambda attempt, rank: f"pid{attempt}-{rank}",
}


def attempt(number, world, slow, names="equal", **stated):
    """Ten steps, in which each of the others waits 2 s for the slow rank."""
    stated |= {"start_s": 30 * number, "slow": slow}
    return [data_parallel(r, world, 10, attempt=NAMES[names](number, r), **stated) for r in range(world)]


def send(halves, ranks, nodes, order=1):
    for index, node in list(enumerate(nodes))[::order]:
        halves.send(node, *ranks[2 * index : 2 * index + 2])
        result = halves.result(after_s=1)
    return result


def culprits(report):
    return [culprit.rank for finding in report.findings for culprit in finding.culprits]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize(
    ("before", "after"),
    [("ab", "ab"), ("ab", "cd"), ("ab", "ba"), ("ab", "ac"), ("abc", "ab"), ("ab", "abc")],
)
def test_a_restart_is_judged_anew_and_its_totals_go_on(before, after, names, order):
    halves, sizes = Halves(), (2 * len(before), 2 * len(after))
    first = attempt(0, sizes[0], 1, names)
    first[0].exit = Exit(1)
    assert send(halves, first, before).report.status == "failed"
    result = send(halves, attempt(1, sizes[1], 2, names), after, order)
    report = result.report
    assert (report.status, culprits(report)) == ("degraded", [2])
    assert (report.ranks.rank, report.world_size) == (list(range(sizes[1])), sizes[1])
    assert report.counts.collectives == 10 * sum(sizes)
    assert waited(halves.result(after_s=160)) == {1: 2 * (sizes[0] - 1), 2: 2 * (sizes[1] - 1)}


def test_a_restart_on_other_nodes_needs_no_name_for_its_attempt():
    halves = Halves()
    send(halves, [data_parallel(rank, steps=10) for rank in range(4)], "ab")
    result = send(halves, [data_parallel(rank, steps=10, start_s=30, slow=2) for rank in range(4)], "cd")
    assert (culprits(result.report), waited(result)) == ([2], {1: 6, 2: 6})


@pytest.mark.parametrize("names", NAMES)
def test_the_last_calls_of_an_attempt_may_come_after_the_next_has_begun(names):
    halves, first, second = Halves(), attempt(0, 4, 3, names), attempt(1, 4, 2, names)
    halves.send("a", *first[:2])
    halves.send("a", *second[:2])
    halves.send("b", *first[2:])
    assert halves.result().report.ranks.rank == [0, 1]
    halves.send("b", *second[2:])
    result = halves.result()
    assert (culprits(result.report), waited(result)) == ([2], {3: 6, 2: 6})


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("names", NAMES)
def test_a_new_aggregator_leaves_out_the_ranks_that_a_smaller_attempt_dropped(names, order):
    sidecars, halves = Halves(), Halves()
    send(sidecars, attempt(0, 6, 5, names), "abc")
    send(sidecars, attempt(1, 4, 2, names), "ab")
    halves.ingest(*[sidecar.snapshot() for sidecar in sidecars.sidecars.values()][::order])
    report = halves.result().report
    assert (report.ranks.rank, culprits(report)) == ([0, 1, 2, 3], [2])


def test_groups_of_an_attempt_of_another_size_are_left_behind():
    halves = Halves()
    send(halves, attempt(0, 4, 1, name="old"), "ab")
    report = send(halves, attempt(1, 6, 2, name="new"), "abc").report
    fresh = send(Halves(), attempt(1, 6, 2, name="new"), "abc").report
    assert (report.layout, report.advice) == (fresh.layout, fresh.advice)


@pytest.mark.parametrize("count", [2, 4])
def test_analyze_counts_the_waits_of_every_attempt_in_a_file(count):
    lines = []
    for number in range(count):

        def device(rank, step, slow=number):
            return 0.6 if rank == slow else 0.4

        lines += jobs.data_parallel(device=device, start_s=20 * number, cards=2, attempt=str(number))
    report = jobs.analyzed(lines)
    assert {each.rank: round(each.seconds, 6) for each in report.waited_for} == dict.fromkeys(range(count), 6)
    assert (culprits(report), report.counts.collectives) == ([count - 1], 40 * count)


def test_two_sidecars_that_read_the_same_ranks_make_no_restart():
    halves, ranks = Halves(), [data_parallel(rank, steps=12) for rank in range(4)]
    for step in range(12):
        for node in "ab"[:: 1 if step % 2 else -1]:
            halves.send(
                node, *(between(x, START_NS + step * SECOND, START_NS + (step + 1) * SECOND) for x in ranks)
            )
        result = halves.result(after_s=1)
    assert (culprits(result.report), result.report.steps_seen, waited(result)) == ([1], 12, {1: 7.2})


def raw(activity):
    """As a capture has it: no marks and no numbers."""
    activity.collectives["seq"] = UNKNOWN
    return replace(activity, step_marks=STEP_MARKS.rows(), is_whole_origin=True)


def test_repeated_captures_add_up():
    halves = Halves()
    for number in range(7):
        stated = {"start_s": 100 * number, "attempt": "pid"}
        captures = [raw(data_parallel(rank, origin=f"{rank}/{number}", **stated)) for rank in range(4)]
        halves.send("a", *(replace(capture, ended=True) for capture in captures))
        result = halves.result(after_s=1)
    assert (culprits(result.report), result.report.steps_seen, waited(result)) == ([1], 35, {1: 25.2})


@pytest.mark.parametrize("order", [1, -1])
def test_a_capture_and_its_export_count_once(order):
    halves = Halves(live=False)
    captures = [raw(data_parallel(rank, steps=10, origin=f"raw{rank}")) for rank in range(4)]
    exports = [data_parallel(rank, steps=10, origin=f"export{rank}") for rank in range(4)]
    for export in exports:
        export.collectives["end_ns"] += 700
    for form in (captures, exports)[::order]:
        halves.send("a", *(replace(each, ended=True) for each in form))
    result = halves.result(final=True)
    assert (result.report.counts.tasks, result.report.counts.collectives) == (40, 40)
    assert (culprits(result.report), waited(result)) == ([1], {1: 6})
    assert result.report.steps_seen <= 10


@pytest.mark.parametrize("other_node", [False, True])
@pytest.mark.parametrize("world", [(0, 1, 2, 3), (2, 3)])
def test_a_rank_that_is_corrected_leaves_no_trace(world, other_node):
    """Ranks 2 and 3 first pass for 0 and 1, their places in a smaller group."""
    halves, cut_ns = Halves(), START_NS + 3 * SECOND
    ranks = {
        rank: raw(data_parallel(rank, steps=16, slow=3, origin=f"raw{rank}", device=rank)) for rank in world
    }
    nodes = {rank: "b" if other_node and rank >= 2 else "a" for rank in world}
    for rank in world[::-1]:
        mistaken = data_parallel(rank % 2, device=rank).info
        halves.send(nodes[rank], replace(between(ranks[rank], 0, cut_ns), info=mistaken))
    halves.result(after_s=10)
    for rank in world[::-1]:
        halves.send(nodes[rank], between(ranks[rank], cut_ns, 2**62))
    halves.result()
    result = halves.result(after_s=10)
    assert result.report.ranks.rank == result.report.ranks.device == list(world)
    assert list(waited(result)) == culprits(result.report) == [3]
    newcomer = Halves()
    newcomer.ingest(*(sidecar.snapshot() for sidecar in halves.sidecars.values()))
    assert newcomer.result().report.ranks.device == list(world)
