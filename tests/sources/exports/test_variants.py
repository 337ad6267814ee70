"""Text exports as people really save them."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_svc.formats.exports.parts import MAX_GROUPS
from stream_svc.formats.exports.sheets import MAX_LINE_CHARS
from stream_svc.model.activity import LinkType
from tests.support import export_samples as samples
from tests.support.export_samples import EPOCH_US, KEY, as_csv, write_export
from tests.support.exports import TABLES, by_rank, read, warnings

NUMBER = re.compile(r"\d+\.\d+")


def cells(rows, change):
    return [
        rows[0],
        *([change(cell) if NUMBER.fullmatch(cell) else cell for cell in row] for row in rows[1:]),
    ]


def grouped(cell):
    whole, _, fraction = cell.partition(".")
    return f"{int(whole):,}.{fraction}"


def swap_marks(cell):
    return cell.translate(str.maketrans(".,", ",."))


CSV_VARIANTS = {
    "bom": lambda rows: as_csv(rows).encode("utf-8-sig"),
    "crlf": lambda rows: as_csv(rows, end="\r\n").encode(),
    "doubled cr": lambda rows: as_csv(rows, end="\r\r\n").encode(),
    "no last newline": lambda rows: as_csv(rows).rstrip().encode(),
    "tabs after numbers": lambda rows: as_csv(cells(rows, lambda cell: cell + "\t")).encode(),
    "blank lines": lambda rows: ("\n" + as_csv(rows, end="\n\n,,,\n")).encode(),
    "title": lambda rows: ("性能数据, rank 3\nsep=,\n\n" + as_csv(rows)).encode(),
    "upper case": lambda rows: as_csv([[title.upper() for title in rows[0]], *rows[1:]]).encode(),
    "other order": lambda rows: as_csv([row[::-1] for row in rows]).encode(),
    "repeated header": lambda rows: as_csv([*rows[:2], rows[0], *rows[2:]]).encode(),
    "decimal commas": lambda rows: as_csv(cells(rows, swap_marks), ";").encode(),
    "decimal commas but for timestamps": lambda rows: as_csv(
        cells(rows, lambda cell: cell + "\t" if len(cell) > 15 else swap_marks(cell)), ";"
    ).encode(),
    "semicolons with points": lambda rows: as_csv(rows, ";").encode(),
    "thousands": lambda rows: as_csv(cells(rows, grouped)).encode(),
    "german thousands": lambda rows: as_csv(
        cells(rows, lambda cell: swap_marks(grouped(cell))), ";"
    ).encode(),
    "line breaks in cells": lambda rows: as_csv([[*row, 'a "b"\r\n\nc,\n'] for row in rows]).encode(),
    "line breaks in titles": lambda rows: as_csv(
        [[title.replace("(", "\n(") for title in rows[0]], *rows[1:]]
    ).encode(),
    "gbk": lambda rows: as_csv(rows).encode("gbk"),
    "unicode text": lambda rows: as_csv(rows, "\t", "\r\n").encode("utf-16"),
}


def rewritten(value, key=lambda key: key, number=lambda number: number):
    if isinstance(value, dict):
        items = reversed(value.items())
        return {key(name): rewritten(item, key, number) for name, item in items}
    if isinstance(value, list):
        return [rewritten(item, key, number) for item in value]
    return number(value) if isinstance(value, int | float) else value


JSON_VARIANTS = {
    "bom and crlf": lambda document: json.dumps(document, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda document: json.dumps(document).encode("utf-16"),
    "numbers as strings": lambda document: json.dumps(rewritten(document, number=str)).encode(),
    "lower case": lambda document: json.dumps(
        rewritten(document, key=lambda key: key if "@" in key else key.lower())
    ).encode(),
}


def result(folder):
    reading = read(folder)
    assert not warnings(reading)
    return [
        (
            activity.info,
            activity.groups,
            [activity.strings[name] for name in activity.tasks["name"]],
            [getattr(activity, table).tolist() for table in TABLES],
        )
        for activity in reading.activities
    ], reading.groups


def test_the_clean_export(tmp_path):
    write_export(tmp_path)
    activity = by_rank(read(tmp_path))[3]
    assert (activity.info.device, activity.info.hccl_algo) == (5, "level0:NA;level1:NHR")
    assert [activity.strings[name] for name in activity.tasks["name"]] == ["矩阵乘_0", "=Add"]
    assert activity.tasks[0][["start_ns", "end_ns"]].tolist() == (
        EPOCH_US * 1000 + 125,
        EPOCH_US * 1000 + 1_200_625,
    )
    assert activity.collectives[["group", "index"]].tolist() == [(KEY, 0), (KEY, 1)]
    assert activity.step_totals[["step", "exposed_ns"]].tolist() == [(7, 1250), (8, 2_500_000)]
    assert activity.transfers.tolist() == [(3, 1, 5_000_000, 250_000, LinkType.HCCS)]


@pytest.mark.parametrize("variant", CSV_VARIANTS)
@pytest.mark.parametrize(
    "rows", [samples.KERNELS, samples.STEPS, samples.CLUSTER_STEPS], ids=["kernels", "steps", "cluster"]
)
def test_csv_variants_read_like_the_clean_file(tmp_path, rows, variant):
    path = write_export(tmp_path / "第 3 卡", samples.IDENTITY) / "数据 (1).txt"
    path.write_text(as_csv(rows), encoding="utf-8")
    clean = result(tmp_path)
    path.write_bytes(CSV_VARIANTS[variant](rows))
    assert clean[0] and result(tmp_path) == clean


@pytest.mark.parametrize("variant", JSON_VARIANTS)
@pytest.mark.parametrize("name", [*samples.DOCUMENTS, *samples.IDENTITY, "cluster"])
def test_json_variants_read_like_the_clean_file(tmp_path, name, variant):
    documents = samples.DOCUMENTS | samples.IDENTITY | {"cluster": samples.CLUSTER_COMMUNICATION}
    files = write_export(tmp_path, [other for other in documents if other not in (name, "cluster")])
    path = files / "saved.json"
    path.write_text(json.dumps(documents[name]))
    clean = result(tmp_path)
    path.write_bytes(JSON_VARIANTS[variant](documents[name]))
    assert result(tmp_path) == clean
    assert [note.state for note in read(tmp_path).stats.inputs if note.path == str(path)] == ["read"]


@pytest.mark.parametrize("name", ["kernel_details.csv", "communication.json"])
def test_a_timestamp_in_exponent_form_is_refused_with_its_cause(tmp_path, name):
    path = write_export(tmp_path, [name, *samples.IDENTITY]) / name
    path.write_text(re.sub(rf"{EPOCH_US + 1301}\.\d+", "1.79E+15", path.read_text()))
    reading = read(tmp_path)
    (notice,) = warnings(reading)
    assert notice.path == str(path) and "1.79E+15 has lost its precision" in notice.message
    assert reading.stats.rejected == {"lost_precision": 1}
    assert by_rank(reading)[3].collectives["index"].tolist() == [1]


def test_timestamps_cut_to_fifteen_digits_are_read_with_a_warning(tmp_path):
    starts = range(EPOCH_US - 6, EPOCH_US + 294, 10)
    rows = [["Name", "Start Time(us)", "Duration(us)"], *(["Add", str(start), "2.5"] for start in starts)]
    (write_export(tmp_path, samples.IDENTITY) / "kernel_details.csv").write_text(as_csv(rows))
    reading = read(tmp_path)
    assert [notice.reason for notice in warnings(reading)] == ["rounded_times"]
    assert len(by_rank(reading)[3].tasks) == 30


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('7,5,11,"Add,AI_CORE,1,1,', "cells"),
        (f"7,5,11,Add,AI_CORE,{EPOCH_US},12", "cells"),
        (f"7,5,11,Add,AI_CORE,{EPOCH_US},125,1200,5,x", "cells"),
        (f"7,5,11,Add,AI_CORE,{EPOCH_US},-4,", "out of range"),
        ("7,5,11,Add,AI_CORE,soon,4,", "'soon' is not a number"),
        ("x" * (MAX_LINE_CHARS + 1), "longer than the limit"),
    ],
    ids=range(6),
)
def test_a_bad_line_costs_only_itself(tmp_path, line, cause):
    path = write_export(tmp_path) / "kernel_details.csv"
    path.write_text(as_csv(samples.KERNELS[:2]) + line + "\n" + as_csv(samples.KERNELS[2:]))
    reading = read(tmp_path)
    (notice,) = warnings(reading)
    assert notice.message.startswith("line 3: ") and cause in notice.message
    assert len(by_rank(reading)[3].tasks) == 2


def test_two_stray_quotes_do_not_swallow_the_rows_between_them(tmp_path):
    stray = '7,5,11,"Add,AI_CORE,1,1,\n'
    path = write_export(tmp_path) / "kernel_details.csv"
    path.write_text(as_csv(samples.KERNELS[:1]) + stray + as_csv(samples.KERNELS[1:]) + stray)
    reading = read(tmp_path)
    assert (len(by_rank(reading)[3].tasks), reading.stats.rejected) == (2, {"bad_row": 2})


@pytest.mark.parametrize("content", ["", '{"step7": {"collec', "[" * 100_000, "[1]"], ids=range(4))
def test_a_bad_file_leaves_its_data_to_a_poorer_one(tmp_path, content):
    path = write_export(tmp_path) / "communication.json"
    path.write_text(content)
    reading = read(tmp_path)
    assert [(notice.path, notice.reason) for notice in warnings(reading)] == [(str(path), "bad_file")]
    assert by_rank(reading)[3].collectives["group"].tolist() == [KEY, KEY]


ODD = st.sampled_from(['"', ",", "-", "9" * 25, "1e308", "null", "[]", "{}", "\0", "\\ud800", "@", "\n", "²"])


@settings(max_examples=150)
@given(
    st.sampled_from([*samples.TABLES, *samples.DOCUMENTS, *samples.IDENTITY]),
    st.lists(st.tuples(st.integers(0, 400), ODD), min_size=1, max_size=3),
)
def test_whatever_is_done_to_one_file_every_file_is_accounted_for(tmp_path_factory, name, changes):
    folder = tmp_path_factory.mktemp("export")
    write_export(folder)
    tokens = re.split(r"([\w.]+)", samples.text_of(name))
    for place, odd in changes:
        tokens[place % len(tokens)] = odd
    next(folder.rglob(name)).write_text("".join(tokens))
    reading = read(folder)
    assert len(reading.stats.inputs) == 6 and len(reading.activities) >= 1


def test_a_file_with_endless_communicators_is_refused(tmp_path):
    entry = next(iter(samples.CALLS.values()))
    calls = {f"hcom_allReduce__001_0_1@{key}": entry for key in range(MAX_GROUPS + 1)}
    (tmp_path / "communication.json").write_text(json.dumps({"step": {"collective": calls}}))
    (notice,) = warnings(read(tmp_path))
    assert "communicators" in notice.message
