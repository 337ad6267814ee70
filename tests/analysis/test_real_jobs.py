"""Other people's recordings, against the answers that come with them."""

import pytest

from stream_svc.service.analyze import analyze
from tests.support.jobs import blamed, of_kind

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def report_of(shared):
    return lambda folder: analyze([shared / "data" / folder]).report


def test_the_slowed_worker_is_named_and_none_of_its_victims(report_of):
    [finding] = report_of("stragglers/slow-worker").findings
    assert (finding.id, finding.cause, finding.confidence) == ("slow_rank/0", "device", "high")
    assert finding.lost_ratio == pytest.approx(0.49, abs=0.05)
    assert finding.evidence["operators"]


def test_the_heavy_stage_blames_no_rank(report_of):
    [finding] = report_of("stragglers/heavy-stage").findings
    assert (finding.kind, finding.stage, finding.culprits) == ("slow_stage", 3, [])
    assert finding.lost_ratio == pytest.approx(1 - 1 / 1.18, abs=0.05)


@pytest.mark.parametrize(("folder", "ranks"), [("gpu_error_1st", {12, 14}), ("lock_gil_1st", {9, 14})])
def test_a_hang_is_traced_to_the_ranks_with_the_fault(report_of, folder, ranks):
    report = report_of(f"hangs/{folder}")
    assert report.status == "stalled"
    assert set(blamed(report, "stall")) == ranks
    assert not blamed(report)


@pytest.mark.parametrize(
    ("folder", "rank"),
    [("sleep-1s", 2), *((f"sleep-20ms-{run}", 2) for run in (1, 2, 3)), ("megatron-tp2", 0)],
)
def test_a_short_trace_shows_its_slow_host(report_of, folder, rank):
    report = report_of(f"traces/{folder}")
    assert (blamed(report), report.findings[0].confidence) == ({rank: "host"}, "low")


def test_one_step_that_ranks_began_at_different_times_blames_nobody(report_of):
    assert not report_of("traces/dlrm-8rank").findings


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("hot-experts", {"uneven_load/job": "experts"}),
        ("causal-context", {"uneven_load/job": "context"}),
        ("lingering-batches", {"uneven_load/job": "batches"}),
        ("hidden-wait", {"uneven_load/job": "batches"}),
        ("collector-pauses", {"uneven_load/job/pauses": "pauses"}),
        ("card-among-experts", {"slow_rank/2": "device", "uneven_load/job": "experts"}),
        ("card-throttles-in-bursts", {"slow_rank/2": "device"}),
        ("all-slow", {"job_slowdown/job": "device"}),
        ("loader-bound", {}),
    ],
)
def test_the_staged_cases_of_speed(report_of, case, expected):
    report = report_of(f"cases/{case}")
    assert {
        each.id: each.cause or each.detail for each in report.findings + report.cleared_findings
    } == expected
    cost = {"collector-pauses": 0.23, "card-among-experts": 0.04, "card-throttles-in-bursts": 0.14}.get(case)
    assert cost is None or report.findings[-1].lost_ratio == pytest.approx(cost, abs=0.03)


@pytest.mark.parametrize(
    "case", ["unknown-collective-kernel", "gloo-fsdp-arrivals-only", "gloo-tp-dp-arrivals-only"]
)
def test_an_input_that_hides_waits_is_never_healthy(report_of, case):
    report = report_of(f"cases/{case}")
    assert report.status != "healthy" and report.blind_spots
    assert set(blamed(report)) <= {2}


def test_one_step_of_a_pipeline_shows_its_heavy_stage(report_of):
    [finding] = report_of("exports/pp2-dp2-4rank").findings
    assert (finding.kind, finding.stage, finding.confidence) == ("slow_stage", 1, "low")


def test_ranks_a_few_percent_apart_in_one_step_are_not_named(report_of):
    report = report_of("exports/tp8-pp2-16rank")
    assert (report.status, blamed(report)) == ("insufficient_data", {})


def test_the_most_host_bound_rank_comes_first(report_of):
    report = report_of("exports/hostbound-8rank")
    assert (report.findings[0].id, report.findings[0].cause) == ("slow_rank/1", "host")
    assert set(blamed(report)) <= {1, 6, 3}
    assert {finding.confidence for finding in of_kind(report, "slow_rank")} == {"low"}


@pytest.mark.parametrize("folder", ["captures/rebuilt-hccl-2of8", "exports/ddp-2rank-db/level1"])
def test_waits_point_at_a_rank_that_sent_no_data(report_of, folder):
    report = report_of(folder)
    assert report.waited_for[0].rank == 6
    assert [(finding.id, finding.confidence) for finding in report.findings] == [("slow_rank/6", "low")]
    assert report.findings[0].lost_ratio != 1


@pytest.mark.parametrize(
    "folder", ["ddp-2rank-text/level0", "ddp-2rank-text/level1", "group-metadata-8rank", "msprof-old-schema"]
)
def test_a_small_sample_is_not_called_healthy(report_of, folder):
    report = report_of(f"exports/{folder}")
    assert (report.status, report.findings) == ("insufficient_data", [])


def test_the_buckets_of_one_backward_pass_are_not_steps(report_of):
    assert report_of("captures/rebuilt-hccl-2of8").steps_seen == 1


def test_ranks_with_steps_but_no_calls_do_not_suggest_a_layout(report_of):
    layout = report_of("exports/hostbound-8rank").layout
    assert layout is None or layout["tp"] == 1
