import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_svc.formats.kernels.pypto import read_graph
from stream_svc.kernels.assemble import check_function
from stream_svc.model.errors import InputError
from stream_svc.simulator.kernels import assemble_graph


def with_second_op(**changes):
    graph = assemble_graph([2, 2], [[0, 0], [0, 2]])
    graph["functions"][0]["operations"][1] |= changes
    return json.dumps(graph).encode()


@pytest.mark.parametrize("opcode", ["assemble", "Assemble", " ASSEMBLE "])
def test_a_respelled_opcode_is_still_checked(opcode):
    assert read_graph(with_second_op(opcode=opcode)) == read_graph(with_second_op())


def test_real_dumps_give_their_known_answers(shared):
    expected = json.loads((shared / "data/graphs/expected.json").read_text())
    assert len(expected) == 5
    for name, functions in expected.items():
        checks = [check_function(*each) for each in read_graph((shared / "data/graphs" / name).read_bytes())]
        for check, wanted in zip(checks, functions, strict=True):
            assert check.name == wanted["function"]
            for count in ("assemble_ops", "assembled_tensors", "multi_piece_tensors"):
                assert getattr(check, count) == wanted[count]
            for key, value in wanted["expect"].items():
                got = getattr(check.verdict, key)
                if key in ("earlier", "later"):
                    got = {"shape": list(got.shape), "offset": list(got.offset)}
                assert got == value


@pytest.mark.parametrize(
    ("attr", "offset", "dynamic"),
    [
        ([20, 32, 64], (32, 64), ()),
        ([23, 2, 32, 64, 0, 0], (32, 64), ()),
        ([23, 2, 0, 0, 2, [1, "i"], [0, 2**64 - 1], 1, [2, 5, 0, 1]], (0, 0), (None, -1)),
        (None, None, ()),
    ],
)
def test_both_forms_of_attribute_are_read(attr, offset, dynamic):
    ((_, (tensor,)),) = read_graph(with_second_op(attr=attr))
    producer = tensor.producers[1]
    assert (producer.offset, producer.dynamic_offset, producer.source) == (offset, dynamic, "canary.py:22")


@pytest.mark.parametrize(
    "attr", [[], [23, 2, 0, 0, 0, 0, 0], [23, 9, 0, 0], [23, 2, 0, 0, 1, 7, 0], [0, 0, 2**63]]
)
def test_any_other_attribute_is_unreadable_and_no_overlap(attr):
    with pytest.raises(InputError, match="ASSEMBLE op 10002 of TENSOR_canary"):
        read_graph(with_second_op(attr=attr))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (with_second_op()[:200], "half-written"),
        (b'{"version": "3.0", "functions": []}', "version '3.0'"),
        (b'{"functions": [], "x": ' + b"[" * 100_000, "graph dump"),
    ],
    ids=["cut", "version", "deep"],
)
def test_a_bad_dump_names_the_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        read_graph(data)


@given(
    st.sampled_from(["attr", "ioperands", "ooperands", "opmagic", "file", "line"]),
    st.recursive(st.none() | st.integers(-1, 3) | st.integers() | st.text(max_size=2), st.lists),
)
def test_any_value_gives_a_result_or_an_input_error(key, value):
    with contextlib.suppress(InputError):
        assert check_function(*read_graph(with_second_op(**{key: value}))[0]).assemble_ops <= 1 + len(
            str(value)
        )
