"""The findings that blame no rank."""

import random
from itertools import chain

import pytest

from stream_svc.simulator.spec import Fault, Job, Noise
from tests.support.jobs import analyzed, data_parallel, last, of_kind, simulated, times_with, watched

SMALL = {"layers": 1, "kernels": 2, "microbatches": 2}


def found(*faults, form=None, **job):
    report = analyzed(simulated(Job(**SMALL | job, faults=faults), **form or {}))
    return [finding for finding in report.findings if finding.kind != "algorithm"]


@pytest.mark.parametrize("layout", [True, False])
@pytest.mark.parametrize("onset", [0, 4])
def test_a_heavy_stage_is_named_and_its_ranks_are_not(layout, onset):
    [finding] = found(Fault("stage", stage=1, factor=1.4, onset=onset), dp=2, pp=3, form={"layout": layout})
    assert (finding.kind, finding.stage, finding.culprits) == ("slow_stage", 1, [])
    assert 0 < finding.lost_ratio < 0.4


def test_a_slightly_heavier_last_stage_is_healthy():
    assert not found(dp=2, pp=3, noise=Noise(last_stage=0.12))


def test_a_stage_whose_hosts_were_always_slow_is_shown_with_its_node():
    [finding] = found(Fault("host", node=1, factor=1.5), tp=2, dp=1, pp=3, cards=(2,))
    assert (finding.id, finding.evidence["nodes"]) == ("slow_stage/1", ["node1"])
    assert "host" in finding.action


def test_lateness_that_moves_between_replicas_is_uneven_load():
    [finding] = found(tp=2, dp=4, noise=Noise(imbalance=0.2))
    assert (finding.kind, finding.culprits) == ("uneven_load", [])
    assert 0.05 < finding.lost_ratio < 0.4


def test_a_slow_card_is_found_under_uneven_load():
    findings = found(Fault("device", rank=3, factor=1.2), tp=4, dp=4, noise=Noise(imbalance=0.2), steps=20)
    assert {finding.id for finding in findings} == {"slow_rank/3", "uneven_load/job"}


def test_a_replica_that_is_slow_on_all_its_nodes_has_more_to_do():
    faults = [Fault("device", rank=rank, factor=1.3) for rank in (0, 3, 6)]
    assert [finding.kind for finding in found(*faults, dp=3, pp=3, cards=(3,))] == ["uneven_load"]


def test_uneven_load_clears_when_the_batches_are_balanced():
    draw = random.Random(0)
    reports = watched(
        data_parallel(4, 90, device=lambda _, step: draw.uniform(0.2, 0.6) if step < 40 else 0.4)
    )
    assert times_with(reports, "uneven_load")
    assert last(reports).status == "healthy"


def test_a_group_stands_out_from_like_groups():
    [finding] = found(Fault("link", rank=2, role="tp", factor=3), tp=2, dp=4)
    assert (finding.kind, finding.culprits, finding.evidence["ranks"]) == ("slow_link", [], [2, 3])
    assert finding.evidence["compared_with"] == "like groups"
    assert finding.evidence["ratio"] == pytest.approx(3, rel=0.15)


def test_groups_of_one_role_compare_where_no_node_is_known():
    lines = simulated(Job(**SMALL, tp=2, dp=4, faults=(Fault("link", rank=2, role="tp", factor=3),)))
    nameless = [line._replace(text=line.text.replace('"node":"node0",', "")) for line in lines]
    assert [finding.evidence["ranks"] for finding in of_kind(analyzed(nameless), "slow_link")] == [[2, 3]]


def test_slow_groups_are_narrowed_to_the_node_that_they_share():
    findings = found(Fault("link", node=4, factor=5), dp=3, pp=3, cards=(1,), gradient_bytes=512 << 20)
    assert findings
    assert {(finding.kind, *finding.evidence["nodes"]) for finding in findings} == {("slow_link", "node4")}


def test_a_lone_group_is_held_to_its_past_for_as_long_as_it_is_slow():
    reports = watched(
        data_parallel(4, 130, transfer=lambda step: 0.2 if 20 <= step < 100 else 0.05), window_s=2
    )
    times = times_with(reports, "slow_link")
    assert times == [time_s for time_s in reports if times[0] <= time_s <= times[-1]]
    assert times[0] <= 14 and 58 <= times[-1] <= 62
    [finding] = of_kind(reports[30], "slow_link")
    assert finding.evidence["compared_with"] == "its own past"
    assert finding.lost_ratio == pytest.approx(0.15 / 0.62, abs=0.08)


@pytest.mark.parametrize("periods", [256, 48], ids=["step by step", "merged"])
def test_files_show_each_time_that_a_link_was_slow(periods, monkeypatch):
    monkeypatch.setattr("stream_svc.analysis.calls.transfer_history.MAX_PERIODS", periods)
    spells = (range(20, 36), range(60, 80))
    report = analyzed(data_parallel(2, 96, transfer=lambda step: 0.1 if step in chain(*spells) else 0.05))
    assert not report.findings
    lost = [each.lost_seconds for each in report.cleared_findings[::-1]]
    assert lost == pytest.approx([0.05 * len(each) for each in spells], rel=0.15)
    assert [each.lost_ratio for each in report.cleared_findings] == pytest.approx([0.05 / 0.52] * 2, abs=0.02)


def test_a_network_that_always_jitters_has_no_slow_link():
    draw = random.Random(0)
    lines = data_parallel(2, 600, transfer=lambda step: 0.05 * draw.lognormvariate(0, 0.4))
    assert not times_with(watched(lines), "slow_link")
    assert "slow_link" not in analyzed(lines).goodput.lost_seconds


def test_small_calls_that_take_longer_are_no_slow_link():
    lines = data_parallel(4, 24, transfer=lambda step: 0.05 if step >= 16 else 0.01)
    small = [line._replace(text=line.text.replace(str(1 << 26), "4096")) for line in lines]
    assert of_kind(analyzed(lines), "slow_link") and not of_kind(analyzed(small), "slow_link")


@pytest.mark.parametrize(("late_s", "is_slow"), [(0.004, False), (0.05, True)])
def test_waits_for_overlapped_calls_are_a_slow_link_only_if_they_cost_much(late_s, is_slow):
    lines = data_parallel(4, 24, transfer=lambda step: late_s if step >= 16 else 0.0001)
    waits = [
        line._replace(text=line.text.replace('"bytes"', '"overlapped": true, "bytes"')) for line in lines
    ]
    assert of_kind(analyzed(lines), "slow_link")
    assert bool(of_kind(analyzed(waits), "slow_link")) == is_slow
