import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_svc.formats.text import MAX_JSON_DEPTH, decode_text, load_json
from stream_svc.model.errors import InputError

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gbk"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_usual_encoding_gives_the_same_document(encoding):
    assert load_json('{"节点": "训练"}'.encode(encoding)) == {"节点": "训练"}


def test_a_file_cut_inside_a_character_stays_utf8():
    assert decode_text("训练任务".encode()[:-2]) == "训练任\ufffd"


def test_pythons_infinity_is_read():
    assert load_json(b'{"rate": Infinity}') == {"rate": float("inf")}


def test_nesting_has_a_limit_that_strings_do_not_count_towards():
    assert load_json(b"[" * MAX_JSON_DEPTH + b"]" * MAX_JSON_DEPTH)
    assert load_json(b'["\\\\", "\\"' + b"[" * 1000 + b'"]') == ["\\", '"' + "[" * 1000]
    with pytest.raises(InputError, match="nested deeper"):
        load_json(b'{"a":' * 1_000_000)


def test_an_error_names_the_line():
    with pytest.raises(InputError, match="line 2"):
        load_json(b'{"a": 1,\n"b": }')


@given(st.binary(max_size=60) | st.text('[]{}",:\\1e-u', max_size=30).map(str.encode))
def test_any_bytes_give_a_document_or_an_input_error(data):
    assert isinstance(decode_text(data), str)
    try:
        load_json(data)
    except InputError as error:
        assert "JSON" in str(error)
