from dataclasses import replace

import numpy as np
import pytest

from stream_svc.simulator.spec import QUIET, Fault, Job, Load
from tests.support.truths import played

JOB = Job(dp=4, steps=2, layers=1, microbatches=1, noise=QUIET)


def times(step, name):
    """By rank: the time of the kernels of this name."""
    line = step.stages[0]
    return (line.end - line.start)[[op.name == name for op in line.program.ops]].sum(axis=0)


def ratios(step, name):
    return times(step, name) / times(step, name)[0]


def test_throttling_slows_matmuls_more_than_what_waits_for_memory():
    step = played(JOB, Fault("throttle", rank=1, factor=1.4))[0][0]
    names = ("MatMulV3", "FlashAttentionScore", "RmsNorm", "ApplyAdamW")
    assert [ratios(step, name)[1] for name in names] == pytest.approx([1.4, 1.36, 1.1, 1.1])


def test_packed_batches_differ_in_attention_alone():
    step = played(replace(JOB, load=Load(batches="packed")))[0][0]
    assert np.ptp(ratios(step, "FlashAttentionScore")) > 0.1
    assert ratios(step, "MatMulV2") == pytest.approx(1)
    assert np.ptp(step.tokens) == 0


def test_padded_batches_grow_with_their_tokens_and_attention_with_the_square():
    step = played(replace(JOB, load=Load(batches="padded")))[0][0]
    tokens = step.tokens / step.tokens[0]
    assert np.ptp(tokens) > 0.1
    assert ratios(step, "MatMulV2") == pytest.approx(tokens) == ratios(step, "RmsNorm")
    assert ratios(step, "FlashAttentionScore") == pytest.approx(tokens**2)
    assert ratios(step, "ApplyAdamW") == pytest.approx(1)


def test_long_batches_linger_on_a_replica():
    def likeness_to_the_step_before(linger):
        steps = played(replace(JOB, steps=40, microbatches=4, load=Load(batches="padded", linger=linger)))[0]
        tokens = np.array([step.tokens for step in steps])
        return np.corrcoef(tokens[1:].ravel(), tokens[:-1].ravel())[0, 1]

    assert abs(likeness_to_the_step_before(0)) < 0.25
    assert likeness_to_the_step_before(30) > 0.7


def test_the_hot_expert_is_the_same_in_each_replica_receives_more_and_drifts():
    steps = played(replace(JOB, dp=8, ep=4, steps=6, load=Load(hot_expert=1, drift=5)))[0]
    first, last = (
        np.flatnonzero(times(s, "GroupedMatmul") > 1.3 * times(s, "GroupedMatmul").mean()) for s in steps[::5]
    )
    assert np.diff(first) == np.diff(last) == 4 and first[0] != last[0]
    assert ratios(steps[0], "MatMulV2") == pytest.approx(1)
    line = steps[0].stages[0]
    dispatch = line.program.rows["ep", "", 0][0]
    assert line.received[dispatch, first] == pytest.approx(1.6, rel=0.1)
    assert line.received[dispatch].sum() == pytest.approx(line.sent[dispatch].sum())


def test_a_later_context_rank_has_more_attention():
    steps, truth = played(replace(JOB, dp=2, cp=2, load=Load(causal=True)))
    assert ratios(steps[0], "FlashAttentionScore") == pytest.approx([1, 3, 1, 3])
    even = played(replace(JOB, dp=2, cp=2))[1]
    assert truth.load_costs["context"].lost_ratio == pytest.approx(1 - even.step_seconds / truth.step_seconds)


def test_a_hidden_wait_is_a_gap_that_delays_nobody():
    slow = Fault("device", rank=2, factor=2)
    steps, truth = played(replace(JOB, hidden_wait=True), slow)
    assert steps[0].timeline(0).gap.max() == pytest.approx(0.96 * 200e6, rel=0.01)
    assert truth.step_seconds == pytest.approx(played(JOB, slow)[1].step_seconds, rel=1e-3)


def test_a_larger_batch_and_an_evaluation_cost_nothing():
    job = replace(JOB, pp=2, steps=4, resize_at=2, resized_microbatches=3)
    steps, truth = played(replace(job, evaluate_every=2, evaluation_batches=(1, 5)))
    assert [step.tokens[0] / steps[0].tokens[0] for step in steps] == [1, 1, 3, 3]
    short, long = (len(step.stages[0].program.phases["evaluation"]) - 1 for step in steps[1::2])
    assert long == 5 * short
    assert truth.goodput.ratio == 1
