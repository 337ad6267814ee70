import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_svc.formats.text import decode_text, load_json
from stream_svc.model.errors import InputError

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "gbk"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_usual_encoding_gives_the_same_document(encoding):
    assert load_json('{"节点": "训练"}'.encode(encoding)) == {"节点": "训练"}


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_refused_with_its_cause(encoding):
    with pytest.raises(InputError, match="without a byte order mark"):
        load_json('{"node": "训练"}'.encode(encoding))


def test_a_damaged_byte_costs_only_itself(caplog):
    assert decode_text("训练".encode() + b"\xff" + "任务".encode()) == "训练\ufffd任务"
    assert not caplog.records


def test_pythons_infinity_is_read():
    assert load_json(b'{"rate": Infinity}') == {"rate": float("inf")}


def test_endless_nesting_is_refused():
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
