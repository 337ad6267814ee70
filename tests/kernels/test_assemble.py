import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_svc.kernels import boxes
from stream_svc.kernels.assemble import MAX_PAIRS, Producer, Tensor, check_function
from stream_svc.model.errors import InputError


def piece(opmagic, offset, shape=(4,), **more):
    return Producer(opmagic=opmagic, shape=shape, offset=offset, **more)


def check(*producers):
    return check_function("f", [Tensor(1, list(producers))])


def vector_producer(opmagic, given):
    def scalars(key):
        return tuple(item if isinstance(item, int) else None for item in given.get(key, ()))

    return Producer(
        opmagic=opmagic,
        is_assemble=given.get("opcode", "ASSEMBLE") == "ASSEMBLE",
        shape=tuple(given["shape"]),
        offset=None if given.get("offset") is None else tuple(given["offset"]),
        dynamic_offset=scalars("dyn_offset"),
        valid_shape=scalars("valid_shape"),
    )


def test_every_vector_gets_the_compilers_verdict(shared):
    cases = json.loads((shared / "vectors/assemble.json").read_text())["cases"]
    assert len(cases) == 42
    for case in cases:
        tensors = [
            Tensor(tensor["magic"], [vector_producer(*each) for each in enumerate(tensor["producers"])])
            for tensor in case["tensors"]
        ]
        verdict = check_function("f", tensors).verdict
        got = {"ok": verdict.ok} | ({} if verdict.ok else {"reason": verdict.reason})
        if verdict.reason == "overlap":
            got["tensor"] = verdict.tensor
            for name in ("earlier", "later"):
                box = getattr(verdict, name)
                got[name] = {"shape": list(box.shape), "offset": list(box.offset)}
        assert got == case["expect"], case["id"]


@given(st.integers(0, 2**32), st.integers(0, 40), st.integers(0, 4), st.sampled_from([3, 12, 60]))
def test_the_sweep_equals_brute_force(seed, count, rank, spread):
    random = np.random.default_rng(seed)
    starts = random.integers(-spread, spread, (count, rank))
    ends = starts + random.integers(-2, 9, (count, rank)) - 1
    expected = [
        (one, two)
        for one, two in itertools.combinations(range(count), 2)
        if all(
            ends[one, axis] >= starts[two, axis] and ends[two, axis] >= starts[one, axis]
            for axis in range(rank)
        )
    ]
    assert sorted(boxes.overlapping_pairs(starts, ends)) == expected
    assert boxes.first_pair(starts, ends) == min(expected, key=lambda pair: pair[::-1], default=None)


def test_a_tiling_needs_no_comparisons_and_a_tangle_is_refused(monkeypatch):
    monkeypatch.setattr(boxes, "MAX_COMPARISONS", 0)
    grid = np.array(list(itertools.product(range(8), repeat=3)))
    assert list(boxes.overlapping_pairs(grid, grid)) == []
    with pytest.raises(InputError, match="too entangled"):
        list(boxes.overlapping_pairs(grid, grid + 1))


def test_all_pairs_and_all_tensors_are_given_though_the_compiler_stops_at_one():
    pieces = [piece(0, (0,)), piece(1, (2,)), piece(2, (5,))]
    result = check_function("f", [Tensor(9, pieces), Tensor(3, pieces)])
    assert result.verdict.tensor == 3
    assert [fault.verdict.tensor for fault in result.faults] == [3, 9]
    assert [(pair.earlier.opmagic, pair.later.opmagic) for pair in result.faults[0].pairs] == [(0, 1), (1, 2)]


@pytest.mark.parametrize(
    ("more", "uncertain"),
    [
        ({"dynamic_offset": (None,)}, True),
        ({"valid_shape": (2,)}, True),
        ({"valid_shape": (None,)}, False),
        ({"dynamic_offset": (0,)}, False),
    ],
)
def test_what_the_early_return_hides_makes_an_overlap_uncertain(more, uncertain):
    (fault,) = check(piece(0, (0,), dynamic_offset=(0,)), piece(1, (0,), **more)).faults
    assert fault.uncertain == uncertain


def test_placeholder_offsets_do_not_crowd_out_a_certain_pair():
    symbolic = [piece(number, (0,), dynamic_offset=(None,)) for number in range(1, 30)]
    (fault,) = check(piece(0, (100,), dynamic_offset=(100,)), *symbolic, piece(30, (101,))).faults
    assert (len(fault.pairs), fault.more_pairs, fault.uncertain) == (MAX_PAIRS, True, False)
    assert fault.pairs[0].later.opmagic == 30


@pytest.mark.parametrize(
    ("first", "reason"),
    [
        (Producer(opmagic=0, is_assemble=False), "other_producer"),
        (piece(0, (0,), dynamic_offset=(None,)), "symbolic_offset"),
        (piece(0, (0,), valid_shape=(3,)), "partial_valid_shape"),
        (piece(0, (0,), valid_shape=(None,)), "symbolic_valid_shape"),
    ],
)
def test_a_skipped_tensor_has_its_reason(first, reason):
    result = check(first, piece(1, (0,)))
    assert (result.verdict.ok, result.skipped) == (True, {1: reason})


def test_a_missing_attribute_comes_before_an_overlap_unless_the_early_return_hides_it():
    rest = piece(1, (0,)), piece(2, None)
    assert check(piece(0, (0,)), *rest).verdict.reason == "missing_attribute"
    assert check(piece(0, (0,), dynamic_offset=(0,)), *rest).verdict.reason == "overlap"
    assert check(piece(0, (8,), dynamic_offset=(8,)), *rest).verdict.reason == "missing_attribute"
