"""Devices that run behind their hosts: from the script's calls to the verdict."""

import statistics
from itertools import pairwise

import pytest

from tests.probe.accelerator import MS, RANKS, play
from tests.probe.events import analyze, of_kind, read_events, verdicts

QUICK_HOSTS = [20, 21, 20, 22]
EQUAL_CARDS = [100, 101, 100, 100]
SLOW_CARD = [100, 101, 140, 100]
either_loop = pytest.mark.parametrize(("backend", "reads_loss"), [("nccl", False), ("hccl", True)])


@either_loop
def test_with_timing_a_step_less_its_waits_is_the_cards_own_time(tmp_path, backend, reads_loss):
    play(tmp_path, backend, QUICK_HOSTS, SLOW_CARD, timing=True, reads_loss=reads_loss)
    for rank in RANKS:
        events = read_events(tmp_path, rank)
        steps = of_kind(events, "step")
        calls = [call for call in of_kind(events, "collective") if "end_ns" in call]
        assert [step["step"] for step in steps][:70] == list(range(1, 71))
        assert all(before["end_ns"] == after["start_ns"] for before, after in pairwise(steps))
        own = []
        for step, call in zip(steps, calls, strict=True):
            assert step["start_ns"] <= call["start_ns"] <= call["end_ns"] <= step["end_ns"]
            assert events.index(call) < events.index(step)
            own.append(step["end_ns"] - step["start_ns"] - (call["end_ns"] - call["start_ns"]))
        assert statistics.median(own) / MS == pytest.approx(SLOW_CARD[rank], rel=0.03)
    assert [verdict[:2] for verdict in verdicts(analyze(tmp_path))] == [("slow_rank", [2])]


def test_timing_can_show_health(tmp_path):
    play(tmp_path, "hccl", QUICK_HOSTS, EQUAL_CARDS, timing=True, reads_loss=False)
    report = analyze(tmp_path)
    assert (report["status"], report["findings"]) == ("healthy", [])


def test_a_sample_of_short_steps_names_the_slow_card(tmp_path):
    play(tmp_path, "nccl", [2] * 4, [10, 10, 14, 10], timing=True, reads_loss=False, steps=600)
    assert 60 < len(of_kind(read_events(tmp_path, 0), "step")) < 200
    assert [verdict[:2] for verdict in verdicts(analyze(tmp_path))] == [("slow_rank", [2])]


@either_loop
@pytest.mark.parametrize("scale", [1, 20])
def test_enqueue_times_hide_a_slow_card_so_the_job_is_never_healthy(tmp_path, backend, reads_loss, scale):
    hosts, cards = ([ms * scale for ms in times] for times in (QUICK_HOSTS, SLOW_CARD))
    play(tmp_path, backend, hosts, cards, reads_loss=reads_loss)
    report = analyze(tmp_path)
    assert (report["status"], report["findings"]) == ("insufficient_data", [])
    assert "--timing" in str(report)


@pytest.mark.parametrize("reads_loss", [False, True])
def test_enqueue_times_show_a_slow_host(tmp_path, reads_loss):
    # The hosts that are not slow wait for their devices, after the optimizer, in either loop.
    play(tmp_path, "nccl", [400, 2800, 400, 400], [2000] * 4, reads_loss=reads_loss)
    assert verdicts(analyze(tmp_path)) == [("slow_rank", [1], "host")]
