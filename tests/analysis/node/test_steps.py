"""Steps as a node cuts and measures them."""

import dataclasses
from itertools import pairwise

import numpy as np
import pytest

from stream_svc.analysis.node import held_rows
from stream_svc.analysis.node.summariser import Summariser
from stream_svc.model.activity import COLLECTIVES, STEP_MARKS, Activity
from stream_svc.model.job import RankInfo, group_key
from stream_svc.model.ops import Op
from stream_svc.model.reading import Reading
from stream_svc.model.state import pack_state, unpack_state
from stream_svc.model.summary import STEPS, StepFlag
from stream_svc.simulator.spec import Fault, Job, Noise
from stream_svc.transport.codec import encode_summary
from tests.support.activities import MS, START_NS, between, kernels, pieces, simulated, summarise
from tests.support.state import load_state

STEP_COUNT = 30


def steps_of(*parts):
    """The steps of the last generation, after a summary of each part."""
    summariser = Summariser("job", "node", 1)
    summaries = [*(summarise(summariser, part) for part in parts), summariser.summary(final=True)]
    steps = STEPS.join([summary.steps for summary in summaries])
    return steps[steps["generation"] == steps["generation"].max(initial=0)]


def program(step, steps=STEP_COUNT):
    """`step(n)` lists kernels as their ms, and calls, which take 1 ms, as their group and bytes."""
    items = [item for number in range(steps) for item in step(number)]
    is_call = np.array([isinstance(item, tuple) for item in items])
    durations = np.array([1 if isinstance(item, tuple) else item for item in items]) * MS
    ends = START_NS + np.cumsum(durations)
    starts, calls = ends - durations, [item for item in items if isinstance(item, tuple)]
    collectives = COLLECTIVES.rows(
        len(calls),
        start_ns=starts[is_call],
        end_ns=ends[is_call],
        group=[group_key(name) for name, _ in calls],
        bytes=[size for _, size in calls],
        op=Op.ALL_REDUCE,
    )
    tasks = kernels(starts[~is_call], ends[~is_call])
    return Activity(info=RankInfo(rank=0), origin="x", strings=["k"], tasks=tasks, collectives=collectives)


FORWARD = [5] * 30
LAYER = [4, 4, ("tp", 1 << 24)]
PROGRAMS = {
    "one reduction": lambda n: [*FORWARD, ("dp", 1 << 26)],
    "buckets": lambda n: [
        *FORWARD,
        ("dp", 1 << 20),
        9,
        ("dp", 1 << 25),
        9,
        ("dp", 1 << 25),
        9,
        ("dp", 999_999),
    ],
    "equal buckets": lambda n: [*FORWARD, *[9, 9, ("dp", 1 << 25)] * 6],
    "tp and a norm": lambda n: [*LAYER * 24, 20, ("tp", 4)],
    "tp and a long optimizer": lambda n: [*LAYER * 24, *[1] * 40],
    "tp and a loss in each micro-batch": lambda n: [*[*LAYER * 4, ("tp", 4096)] * 6, ("tp", 4)],
    "long micro-batches and an optimizer": lambda n: [
        *[*[5] * 100, ("tp", 1 << 24)] * 12,
        *[1] * 20,
        ("tp", 4),
    ],
    "varying sizes": lambda n: [*[8, 8, ("tp", (n * 7919 % 101 + 50) << 16)] * 12, ("dp", 1 << 26)],
    "varying buckets": lambda n: [*FORWARD, *[9, ("dp", (n * 7919 % 101 + 50) << 16)] * 3],
    "logging every 5 steps": lambda n: [*FORWARD, ("dp", 1 << 26), *[("dp", 8)] * (n % 5 == 4)],
    "logging in another group": lambda n: [*LAYER * 24, ("dp", 1 << 26), *[("world", 8)] * (n % 4 == 3)],
    "start-up": lambda n: [*[("world", 100 + k) for k in range(40)] * (n == 0), *FORWARD, ("dp", 1 << 26)],
}


@pytest.mark.parametrize("count", [1, 23])
@pytest.mark.parametrize("name", PROGRAMS)
def test_steps_are_found_in_the_pattern_of_calls(name, count):
    steps = steps_of(*pieces(program(PROGRAMS[name]), count))
    step_ms = sum(1 if isinstance(item, tuple) else item for item in PROGRAMS[name](1))
    assert len(steps) >= STEP_COUNT - (2 if count == 1 else 8)
    assert np.abs(steps["span_ns"] / MS - step_ms).max() <= 1
    assert np.all(steps["flags"] == StepFlag.INFERRED)


JOBS = {
    "ddp": Job(dp=4, steps=14, overlap=True, buckets=4),
    "sharded": Job(dp=4, steps=14, sharded=True),
    "tp only": Job(tp=4, dp=1, steps=14),
    "1F1B": Job(tp=2, dp=2, pp=2, steps=14, microbatches=6),
    "pipeline only": Job(dp=1, pp=4, steps=14, microbatches=8),
    "long micro-batches": Job(tp=2, dp=1, pp=4, steps=14, microbatches=8, layers=1, compute_ms=1500),
    "experts": Job(dp=4, ep=2, steps=14, noise=Noise(imbalance=0.15)),
    "a slow rank": Job(tp=2, dp=2, steps=14, faults=(Fault("device", rank=1, factor=3, onset=7),)),
}


@pytest.mark.parametrize("lost", [0, 0.01])
@pytest.mark.parametrize("name", JOBS)
def test_like_peers_choose_the_true_step_wherever_they_begin(name, lost):
    chance = np.random.default_rng(1)
    for activity in simulated(JOBS[name], marked=True):
        marks, activity.step_marks = activity.step_marks, STEP_MARKS.rows()
        activity.collectives = activity.collectives[chance.random(len(activity.collectives)) >= lost]
        begun_ns = chance.integers(marks["start_ns"][0], marks["end_ns"][0])
        steps = steps_of(*pieces(between(activity, begun_ns, 2**62), 9, seed=activity.info.rank))
        assert len(steps) >= 8
        places = np.interp(steps["end_ns"] - START_NS, marks["end_ns"] - START_NS, marks["step"])
        assert np.median(np.diff(places)) == pytest.approx(1, abs=0.03)
        assert np.median(np.abs(places - np.round(places))) < 0.2


@pytest.mark.parametrize(
    "job",
    [
        Job(tp=2, dp=1, steps=5, microbatches=2, layers=16, compute_ms=8000),
        Job(tp=2, dp=1, pp=2, steps=5, microbatches=4, layers=1, compute_ms=8000),
        Job(dp=1, pp=2, steps=5, microbatches=12, layers=1, compute_ms=20_000),
    ],
    ids=["layers", "layers of a pipeline", "micro-batches"],
)
def test_parts_of_the_first_steps_are_never_sent_as_steps(job):
    for activity in simulated(job, marked=True):
        marks, activity.step_marks = activity.step_marks, STEP_MARKS.rows()
        summariser = Summariser("job", "node", 1)
        steps = STEPS.join([summarise(summariser, part).steps for part in pieces(activity, 40)])
        assert len(steps) >= 2
        assert steps["span_ns"].min() > 0.8 * (marks["end_ns"] - marks["start_ns"]).min()


def test_steps_of_one_large_call_are_sent_once_they_have_outlasted_a_forward_pass():
    activity, summariser = program(PROGRAMS["one reduction"], steps=80), Summariser("job", "node", 1)
    assert not len(summarise(summariser, between(activity, 0, START_NS + 9_000 * MS)).steps)
    assert len(summarise(summariser, between(activity, START_NS + 9_000 * MS, 2**62)).steps) >= 78


def test_very_short_steps_are_taken_together_where_a_longer_cycle_exists():
    steps = steps_of(program(lambda n: [*[2] * 20, ("dp", 1 << 26), *[("dp", 8)] * (n % 5 == 4)]))
    assert set(steps["span_ns"]) == {(5 * 41 + 1) * MS}


def test_marks_that_come_when_a_capture_stops_do_not_undo_its_steps():
    activity = simulated(JOBS["ddp"], marked=True)[0]
    marks, activity.step_marks = activity.step_marks, STEP_MARKS.rows()
    parts = [between(activity, *span) for span in pairwise([0, *marks["end_ns"][[-4, -3, -2, -1]]])]
    parts[1].step_marks, parts[2].step_marks = marks[:-2], marks[-2:]
    steps = steps_of(*parts)
    assert len(steps) >= 12
    assert np.all(steps["flags"] == StepFlag.INFERRED)


def test_a_recording_without_a_cycle_is_one_step():
    [step] = steps_of(program(lambda n: [10, ("dp", 100), 20], steps=1))
    assert (step["flags"], step["span_ns"], step["device_ns"]) == (StepFlag.WHOLE_CAPTURE, 31 * MS, 30 * MS)


def test_the_buckets_of_a_lone_step_are_no_steps():
    [step] = steps_of(program(lambda n: [*FORWARD, *[1, ("dp", 100)] * 4], steps=1))
    assert (step["flags"], step["span_ns"]) == (StepFlag.WHOLE_CAPTURE, 158 * MS)


def test_own_time_is_device_time_and_host_gaps():
    def at(*ms):
        return START_NS + np.array(ms) * MS

    activity = Activity(
        info=RankInfo(rank=0),
        origin="x",
        strings=["k"],
        tasks=kernels(at(5, 20, 42), at(15, 40, 60)),
        # The first runs under the kernels and the gap between them, and 10 ms on; the second is all waiting.
        collectives=COLLECTIVES.rows(
            2, start_ns=at(30, 75), end_ns=at(70, 95), op=[Op.ALL_REDUCE, Op.RECEIVE]
        ),
        step_marks=STEP_MARKS.rows(1, step=7, start_ns=at(0), end_ns=at(100)),
        losses=[tuple(at(1, 2).tolist())],
    )
    [step] = steps_of(activity)
    names = ("span", "own", "device", "overlapped", "bubble", "gap_before_calls")
    assert [step[name + "_ns"] / MS for name in names] == [100, 70, 48, 28, 20, 5]
    assert (step["step"], step["tasks"], step["calls"], step["flags"]) == (7, 3, 2, StepFlag.DAMAGED)


MEASURED = ["end_ns", "span_ns", "own_ns", "device_ns", "overlapped_ns", "bubble_ns", "tasks", "calls", "mix"]


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("name", ["ddp", "1F1B"])
def test_cutting_does_not_matter(name, marked):
    activity = simulated(JOBS[name], marked=marked)[-1]
    whole = steps_of(activity)[MEASURED].tolist()
    for seed in range(4):
        cut = steps_of(*pieces(activity, 60, seed))[MEASURED].tolist()
        # Steps that went by under a shorter cycle, before theirs had repeated, are not measured again.
        assert len(cut) >= len(whole) - (1 if marked else 3)
        assert cut == whole[-len(cut) :]


@pytest.mark.parametrize("marked", [True, False])
def test_a_step_longer_than_the_held_rows_is_added_up_in_parts(monkeypatch, marked):
    activity = program(lambda n: [*[1] * 1000, ("dp", 1 << 26)], steps=10)
    if marked:
        # With pauses between them, as for evaluation.
        for rows in (activity.tasks, activity.collectives):
            pause_ns = (rows["start_ns"] - START_NS) // (1001 * MS) * 300 * MS
            rows["start_ns"], rows["end_ns"] = rows["start_ns"] + pause_ns, rows["end_ns"] + pause_ns
        ends = activity.collectives["end_ns"]
        activity.step_marks = STEP_MARKS.rows(10, step=range(10), start_ns=ends - 1050 * MS, end_ns=ends)
    whole = steps_of(activity)[MEASURED].tolist()
    monkeypatch.setattr(held_rows, "MAX_HELD_KERNELS", 200)
    cut = steps_of(*pieces(activity, 400))[MEASURED].tolist()
    assert len(cut) >= (10 if marked else 6)
    assert cut == whole[-len(cut) :]


@pytest.mark.parametrize("marked", [True, False])
def test_saving_and_loading_at_any_point_changes_nothing(monkeypatch, marked):
    monkeypatch.setattr(held_rows, "MAX_HELD_KERNELS", 100)
    ranks = simulated(Job(tp=2, dp=1, pp=2, steps=8), marked=marked)[1:3]
    parts = [part for both in zip(*(pieces(each, 12) for each in ranks), strict=True) for part in both]
    parts += [dataclasses.replace(parts[4], info=RankInfo(rank=1, attempt=name)) for name in "ab"]

    def messages(reload):
        summariser, sent = Summariser("job", "node", 1), []
        for index, part in enumerate(parts):
            summariser.add(Reading(activities=[part]), 0.0)
            summariser = reload(summariser)
            if index % 3 == 2:
                summary = summariser.summary()
                sent.append([summary.totals, summary.calls.tolist(), summary.steps.tobytes()])
                summariser = reload(summariser)
        summariser.summary(final=True)
        return [*sent, encode_summary(summariser.snapshot())]

    def from_its_state(summariser):
        loaded = Summariser("job", "node", 1)
        load_state(loaded, unpack_state(pack_state(summariser.save())))
        return loaded

    assert messages(from_its_state) == messages(lambda same: same)
