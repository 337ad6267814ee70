"""Ranks that take longer because they have more to do, or wait, and slow ones among them."""

import json
from dataclasses import replace

import pytest

from stream_svc.simulator.spec import Fault, Job, Load, Noise
from tests.support.jobs import analyzed, blamed, data_parallel, event, of_kind, simulated
from tests.support.truths import played

BASE = Job(layers=1, kernels=2, microbatches=2, steps=20, seed=1, noise=Noise(imbalance=0, pause_chance=0))
LOADS = {
    "experts": replace(BASE, ep=4, load=Load(hot_expert=1.0)),
    "context": replace(BASE, cp=2, dp=4, load=Load(causal=True)),
    "batches": replace(BASE, load=Load(batches="padded", linger=30)),
    "pauses": replace(BASE, noise=Noise(imbalance=0, pause_chance=0.15, pause=0.7)),
}


def rewritten(lines, change):
    return [line._replace(text=json.dumps(change(json.loads(line.text))) + "\n") for line in lines]


@pytest.mark.parametrize("detail", LOADS)
def test_load_names_no_rank_and_says_where_it_comes_from(detail):
    [finding] = analyzed(simulated(LOADS[detail])).findings
    assert (finding.kind, finding.detail, finding.culprits) == ("uneven_load", detail, [])
    assert finding.lost_ratio == pytest.approx(
        played(LOADS[detail])[1].load_costs[detail].lost_ratio, abs=0.05
    )


@pytest.mark.parametrize("detail", LOADS)
def test_a_throttled_card_is_found_among_load_at_its_true_cost(detail):
    job = replace(LOADS[detail], faults=(Fault("throttle", rank=5, factor=1.4),))
    [finding] = of_kind(analyzed(simulated(job, work=True)), "slow_rank")
    assert (finding.id, finding.cause, finding.confidence) == ("slow_rank/5", "device", "high")
    assert finding.lost_ratio == pytest.approx(played(job)[1].faults[0].cost.lost_ratio, abs=0.05)


def test_a_gap_that_ends_when_another_rank_arrives_is_a_wait():
    job = replace(BASE, dp=4, hidden_wait=True, load=Load(batches="padded"))
    assert not blamed(analyzed(simulated(job)))


@pytest.mark.parametrize(("work", "named"), [(1300, {}), (1000, {1: "unknown"})])
def test_stated_work_excuses_a_rank_where_no_kernel_can(work, named):
    lines = data_parallel(device=lambda rank, _: 0.4 + 0.12 * (rank == 1), kinds=("collective", "step"))
    report = analyzed(rewritten(lines, lambda each: each | {"work": work if each["rank"] == 1 else 1000}))
    assert blamed(report) == named
    assert named or report.findings[0].detail == "batches"


def test_a_rank_that_may_hold_a_hot_expert_is_named_with_low_confidence():
    lines = data_parallel(device=lambda rank, _: 0.4 + 0.12 * (rank == 1), kinds=("collective", "step"))
    [finding] = analyzed(rewritten(lines, lambda each: each | {"op": "all_to_all"})).findings
    assert (finding.id, finding.confidence) == ("slow_rank/1", "low")
    assert "more to do" in finding.action


@pytest.mark.parametrize(("key", "detail"), [("loader_ns", "data_loader"), ("gc_ns", "garbage_collection")])
def test_a_stated_part_of_the_step_gives_a_slow_host_its_detail(key, detail):
    lines = data_parallel(host=lambda rank, _: 0.02 + 0.1 * (rank == 2), kinds=("collective", "step"))
    [finding] = analyzed(rewritten(lines, lambda each: each | {key: 10**8 * (each["rank"] == 2)})).findings
    assert (finding.id, finding.cause, finding.detail) == ("slow_rank/2", "host", detail)


def test_one_odd_send_does_not_part_a_rank_from_its_peers():
    lines = data_parallel(device=lambda rank, _: 0.4 + 0.1 * (rank == 1))
    odd = [event(0, "collective", rank=r, group="odd", op="send", start_s=0, end_s=0.001) for r in range(4)]
    assert blamed(analyzed([*odd, *lines])) == {1: "device"}


def test_microseconds_in_an_empty_trace_are_no_finding():
    tiny = {
        "device": lambda rank, _: 75e-6,
        "host": lambda rank, _: 49e-6 * (rank == 1),
        "transfer": lambda _: 5e-6,
    }
    assert not analyzed(data_parallel(steps=1, **tiny)).findings


def test_a_producer_that_hides_waits_gets_no_healthy_and_no_sure_culprit():
    spot = event(0, "blind_spot", rank=0, what="Sends are missed.", remedy="Upgrade.", hides_waits=True)
    sound = analyzed([*data_parallel(), spot])
    assert (sound.status, [each.remedy for each in sound.blind_spots]) == ("insufficient_data", ["Upgrade."])
    [finding] = analyzed([*data_parallel(host=lambda rank, _: 0.02 + 0.1 * (rank == 2)), spot]).findings
    assert (finding.id, finding.confidence) == ("slow_rank/2", "low")


def test_a_rank_that_is_not_recorded_is_a_blind_spot():
    report = analyzed([line for line in data_parallel() if '"rank": 3' not in line.text])
    assert report.status == "insufficient_data"
    assert "3 of 4 ranks" in report.blind_spots[0].what


def with_operators(times_of, ranks=8, **options):
    """`times_of` gives a rank's seconds by operator. They take the place of its one kernel."""
    lines = []
    for line in data_parallel(ranks, device=lambda rank, _: sum(times_of(rank).values()), **options):
        task = json.loads(line.text)
        if task["kind"] != "task":
            lines.append(line)
            continue
        for name, seconds in times_of(task["rank"]).items():
            task |= {"name": name, "end_ns": task["start_ns"] + round(seconds * 1e9)}
            lines.append(line._replace(text=json.dumps(task) + "\n"))
            task["start_ns"] = task["end_ns"]
    return lines


DENSE = {"attention": 0.06, "up": 0.08, "down": 0.08, "norm": 0.02, "add": 0.02, "update": 0.02}


def test_a_slow_card_is_found_though_it_runs_another_kernel_than_its_peers():
    odd = {name.replace("up", "up_tuned"): 1.3 * seconds for name, seconds in DENSE.items()}
    assert blamed(analyzed(with_operators(lambda rank: odd if rank == 3 else DENSE, 12))) == {3: "device"}


def test_a_hot_expert_is_load_even_where_experts_take_most_of_the_time():
    def times(rank):
        return DENSE | {"experts": 0.6 * (1.5 if rank == 3 else 1)}

    assert not blamed(analyzed(with_operators(times)))


def test_a_hot_expert_with_long_documents_is_no_slow_card():
    sound = DENSE | {
        "attention": 0.12,
        "attention_grad": 0.12,
        "experts": 0.1,
        "experts_grad": 0.1,
        "up": 0.12,
    }
    busy = sound | {name: 1.3 * sound[name] for name in sound if name.startswith(("attention", "experts"))}
    assert not blamed(analyzed(with_operators(lambda rank: busy if rank == 3 else sound)))


def test_a_kernel_in_which_the_others_wait_does_not_hide_a_slow_rank():
    def times(rank, factor):
        slow = {name: factor * seconds for name, seconds in DENSE.items()}
        return slow | {"custom_sync": 0.01} if rank == 3 else DENSE | {"custom_sync": 0.094}

    assert blamed(analyzed(with_operators(lambda rank: times(rank, 1.3)))) == {3: "device"}
    report = analyzed(with_operators(lambda rank: times(rank, 1), host=lambda rank, _: 0.084 * (rank == 3)))
    assert report.status == "insufficient_data"
    assert "gaps of rank 3" in report.blind_spots[0].what


def test_a_mate_with_more_attention_to_compute_is_no_slow_card():
    job = replace(BASE, cp=2, dp=4, load=Load(batches="padded", causal=True))
    lines = rewritten(simulated(job), lambda each: each | {"layout": {"tp": 2, "dp": 4}})
    assert not blamed(analyzed(lines))


def test_without_kernels_a_rank_among_peers_that_differ_is_never_sure():
    seconds = (0.4, 0.36, 0.6, 0.44)
    lines = data_parallel(device=lambda rank, _: seconds[rank], kinds=("collective", "step"))
    assert {each.confidence for each in of_kind(analyzed(lines), "slow_rank")} == {"low"}


def test_two_bursts_in_ten_steps_are_not_healthy():
    lines = data_parallel(16, device=lambda rank, step: 0.4 + 0.2 * (rank == 1 and step % 6 < 2))
    assert blamed(analyzed(lines)) == {1: "device"}


def test_a_slow_card_does_not_make_the_other_stage_look_slow():
    job = replace(
        BASE, dp=3, pp=2, load=Load(batches="padded"), faults=(Fault("device", rank=5, factor=1.3),)
    )
    assert blamed(analyzed(simulated(job))) == {5: "device"}
