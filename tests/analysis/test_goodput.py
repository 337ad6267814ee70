import pytest

from stream_svc.analysis.goodput.account import GoodputAccount
from stream_svc.model.findings import Finding, timestamp
from stream_svc.model.state import as_shape, pack_state, unpack_state
from stream_svc.model.summary import RankProgress
from stream_svc.service.analyze import analyze
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Fault, Job, Lifecycle
from tests.support.jobs import EPOCH_S, analyzed, data_parallel, end_of, event, last, simulated, watched
from tests.support.truths import played


def worked(from_s, until_s, rank=0):
    return RankProgress(rank=rank, started_ns=ns(from_s), progress_ns=ns(until_s))


def ns(seconds):
    return (EPOCH_S + seconds) * 10**9


def episode(kind, since_s, until_s, lost_s, subject="0"):
    times = {"since": timestamp(ns(since_s)), "until": until_s and timestamp(ns(until_s))}
    rest = {"culprits": [], "confidence": "high", "summary": "", "evidence": {}}
    return Finding(id=f"{kind}/{subject}", kind=kind, subject=subject, lost_seconds=lost_s, **times, **rest)


@pytest.mark.parametrize(
    ("findings", "lost"),
    [
        ([("slow_rank", 0, 100, 20), ("slow_rank", 0, 100, 10, "1")], {"slow_rank": 20}),
        ([("slow_rank", 0, 50, 10), ("slow_rank", 50, 100, 10, "1")], {"slow_rank": 20}),
        ([("slow_rank", 0, 100, 20), ("job_slowdown", 50, 100, 10)], {"slow_rank": 19, "job_slowdown": 9}),
        ([("slow_rank", 0, 100, 20), ("slow_link", 0, None, 10)], {"slow_rank": 20, "slow_link": 10}),
        ([("slow_link", 0, 100, 20), ("job_slowdown", 0, 100, 20)], {"slow_link": 10, "job_slowdown": 10}),
        ([("slow_rank", 0, 100, 20), ("stall", 20, 70, 50)], {"slow_rank": 10, "stall": 50}),
    ],
)
def test_time_that_two_findings_share_counts_once(findings, lost):
    goodput = GoodputAccount().update([worked(0, 100)], [episode(*each) for each in findings], has_steps=True)
    assert (goodput.seconds, goodput.lost_seconds) == (100, pytest.approx(lost))
    assert goodput.ratio == pytest.approx(1 - sum(lost.values()) / 100)


def test_a_long_life_of_restarts_and_episodes_adds_up_in_bounded_room():
    account, sizes = GoodputAccount(), []
    for attempt in range(150):
        start_s = 100 * attempt
        # The job moves between nodes, and one of the clocks is 3 s ahead.
        ranks = [worked(start_s, start_s + 80), worked(start_s + 3, start_s + 83, rank=8)]
        findings = [
            episode("slow_rank", start_s, start_s + 40, 20),
            episode("slow_link", 0, None, attempt + 0.8),
        ]
        account.attempts.add(ranks[1])
        goodput = account.update(ranks, findings, has_steps=True)
        sizes.append(len(saved := pack_state(account)))
        account = as_shape(unpack_state(saved), GoodputAccount)
    assert goodput.seconds == 14_980 and max(sizes[100:]) < 1.1 * max(sizes[:100])
    assert goodput.lost_seconds == pytest.approx({"slow_rank": 3000, "restart": 149 * 20, "slow_link": 149.8})


def test_a_counter_keeps_an_estimate_that_is_corrected_downwards():
    account = GoodputAccount()
    account.update([worked(0, 50)], [episode("slow_rank", 0, None, 10)], has_steps=True)
    goodput = account.update([worked(0, 60)], [episode("slow_rank", 0, 40, 8)], has_steps=True)
    assert (goodput.lost_seconds, account.counters_s) == ({"slow_rank": 8}, {"slow_rank": 10})


def test_start_up_lasts_until_the_first_step_and_a_phase_within_another_counts_once():
    def phase(name, start_s, end_s, rank=0):
        fields = {"rank": rank, "name": name, "start_s": start_s}
        return [event(start_s, "phase", **fields), event(end_s, "phase", **fields, end_s=end_s)]

    lines = data_parallel(start_s=20)
    end_s = end_of(lines)
    lines = [line._replace(due_s=0) if '"start_ns"' not in line.text else line for line in lines]
    lines += phase("startup", 0, 4) + phase("checkpoint", 8, 12) + phase("evaluation", end_s, end_s + 3)
    lines += phase("checkpoint", end_s + 3, end_s + 13, 2) + phase("checkpoint", end_s + 4, end_s + 5, 2)
    lines += phase("shutdown", end_s + 13, end_s + 14)
    for report in (analyzed(lines), last(watched(lines, window_s=1))):
        assert report.goodput.lost_seconds == {"startup": 20, "checkpoint": 10}
        assert report.goodput.seconds == pytest.approx(end_s + 14, abs=0.01)


@pytest.mark.parametrize("ending", [Fault("stall", rank=1, onset=6), Fault("exception", rank=2, onset=6)])
def test_goodput_over_a_restart_is_that_of_the_simulator(ending):
    lifecycle = Lifecycle(startup_s=12, timeout_s=60, restart_s=30)
    job = Job(
        dp=4, steps=14, layers=1, compute_ms=2000, checkpoint_every=4, lifecycle=lifecycle, faults=(ending,)
    )
    lines, true = simulated(job, heartbeat_s=2), played(job)[1].goodput
    for report in (analyzed(lines), last(watched(lines))):
        assert report.goodput.ratio == pytest.approx(true.ratio, abs=0.03)
        for cause in ("startup", "checkpoint"):
            assert report.goodput.lost_seconds[cause] == pytest.approx(true.lost_seconds[cause], rel=0.05)


@pytest.mark.parametrize("layout", [{"dp": 4}, {"dp": 2, "tp": 2}])
@pytest.mark.parametrize("between", [{"checkpoint_every": 4}, {"checkpoint_every": 7}, {"evaluate_every": 4}])
def test_a_raw_capture_shows_its_checkpoints_and_not_its_evaluations(layout, between, tmp_path):
    true = write_job(Job(steps=23, layers=1, **layout, **between), tmp_path, CaptureFormat()).goodput
    goodput = analyze([tmp_path]).report.goodput
    assert goodput.lost_seconds == pytest.approx(true.lost_seconds, rel=0.05)


def test_the_long_first_step_of_a_real_profile_is_no_checkpoint(shared):
    assert "checkpoint" not in analyze([shared / "data/traces/sleep-20ms-1"]).report.goodput.lost_seconds


def test_a_checkpoint_counts_once_however_often_it_is_seen_and_also_as_a_stall(monkeypatch):
    found = [(EPOCH_S + 10, EPOCH_S + 21, 10), (EPOCH_S + 50, EPOCH_S + 91, 40)]
    monkeypatch.setattr("stream_svc.analysis.goodput.account.undeclared_checkpoints", lambda _: found)
    account = GoodputAccount()
    account.add_checkpoints(None)
    found[1] = (EPOCH_S + 50.1, EPOCH_S + 91.1, 40)  # as more nodes' clocks are heard
    account.add_checkpoints(None)
    goodput = account.update([worked(0, 100)], [episode("stall", 50, 91, 41)], has_steps=True)
    assert goodput.lost_seconds == {"stall": 41, "checkpoint": 10}


@pytest.mark.parametrize("ahead_s", [30, 3600, -3600])
def test_a_node_whose_clock_is_off_adds_no_time_and_no_restart(ahead_s):
    ranks = [worked(0, 100), worked(ahead_s, ahead_s + 101, rank=8)]
    goodput = GoodputAccount().update(ranks, [], has_steps=True)
    assert (goodput.seconds, goodput.lost_seconds) == (100, {})


def test_lines_that_are_delivered_twice_are_no_restart_and_cost_the_same():
    lines = simulated(Job(dp=4, steps=14, layers=1, faults=(Fault("device", rank=1, factor=1.4),)))
    once, twice = analyzed(lines), analyzed([line for line in lines for _ in range(2)])
    assert [each.confidence for each in twice.findings] == ["high"]
    assert twice.goodput.lost_seconds == pytest.approx(once.goodput.lost_seconds, rel=0.05)
