import pytest

from stream_svc.formats.exports.numbers import decimal_mark, plain_number, timestamp_ns
from stream_svc.model.errors import InputError


@pytest.mark.parametrize(
    ("cell", "mark", "value"),
    [
        ("1234.5\t", None, 1234.5),
        ("1234,5", None, 1234.5),
        ("1,234.5", None, 1234.5),
        ("1.234,5", None, 1234.5),
        ("1\u00a0234,5", None, 1234.5),
        ("1'234.5", None, 1234.5),
        ("1,234,567", None, 1234567),
        ("0,125", None, 0.125),
        ("1,234", ",", 1.234),
        ("1,234", ".", 1234),
        ("1.234", ",", 1234),
        ("1.234", None, 1.234),
        ("1,5E+03", ",", 1500),
        ('="12.5"', None, 12.5),
    ],
)
def test_spellings_of_a_number(cell, mark, value):
    assert float(plain_number(cell, mark)) == value


@pytest.mark.parametrize(
    "cell", ["", "nan", "inf", "1_000", "1.2.3", "1.892.920", "12 us", "1,234", "1e9999", None, True]
)
def test_what_is_no_number_or_could_be_two_is_refused(cell):
    with pytest.raises(InputError):
        plain_number(cell)


def test_the_mark_comes_from_cells_that_leave_no_doubt():
    assert decimal_mark(["1,234", "12,5", "7"]) == ","
    assert decimal_mark(["1,234", "1,234.5"]) == "."
    assert decimal_mark(["1,234", "1.234"]) is None


def test_a_timestamp_keeps_its_nanoseconds():
    assert timestamp_ns("1764246877147674.501\t") == 1764246877147674501
    assert timestamp_ns("1.764246877147674501E+15") == 1764246877147674501
    with pytest.raises(InputError, match="lost its precision"):
        timestamp_ns("1,76425E+15")
