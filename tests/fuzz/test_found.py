"""Small inputs of the kinds that once failed."""

import io
import pickle
import re

import msgspec
import numpy as np
import pytest

from fuzz.case import Case
from fuzz.pipeline import analyse, read
from fuzz.seeds import FAULTY_JOBS, as_lines
from fuzz.targets import cases_of
from stream_svc.formats.text import load_json
from stream_svc.model.errors import InputError
from stream_svc.model.state import unpack_state
from tests.formats.traces.test_flight_recorder import dump, entry
from tests.formats.traces.test_kineto import span, trace
from tests.support.lines import MS, steps_events

LAST_NS = 2**62 - 1
SOUND = {"sound/a.jsonl": as_lines(steps_events(0, range(3)))}


def report_of(files):
    reports = []
    Case("found", b"", lambda _: reports.append(analyse(read(files)))).run(b"")
    return reports[0]


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": as_lines(steps_events(3, range(3), base=LAST_NS - 300 * MS))},
        {"rank3.json": trace([span("kernel", "nccl_AllReduce", *[LAST_NS // 2000 - 1] * 2)]).encode()},
        {"trace_3": pickle.dumps(dump(entry(1, time_created_ns=LAST_NS, duration_ms=1.0)))},
        {
            "profiler_info_3.json": b"{}",
            "kernel_details.csv": b"Name,Start Time(us),Duration(us)\nk,%d,%d\n" % ((LAST_NS // 1000,) * 2),
        },
    ],
    ids=["events", "kineto", "dump", "csv"],
)
def test_a_time_at_the_limit_costs_no_other_input(files):
    assert report_of(SOUND | files)["counts"]["collectives"] >= 3


def test_a_long_run_of_carriage_returns_is_only_blank_lines():
    rows = b"Name,Start Time(us),Duration(us)" + b"\r" * 400_000 + b"k,1790000000000000,1"
    assert report_of({"kernel_details.csv": rows})["counts"]["tasks"] == 1


def test_half_a_surrogate_pair_costs_at_most_its_line():
    lines = as_lines([{"kind": "rank", "rank": 0, "clock": "\ud800"}, *steps_events(0, range(3))])
    counts = report_of({"a.jsonl": lines})["counts"]
    assert (counts["collectives"], counts["rejected"]) == (3, 1)


def test_only_half_a_surrogate_pair_is_replaced():
    texts = load_json(rb'["a\udc80", "\uD83D\uDE00", "\\ud800", "\ud83d\ud83d\ude00"]')
    assert texts == ["a\ufffd", "\U0001f600", "\\ud800", "\ufffd\U0001f600"]


def test_a_record_of_absurd_length_is_damage_in_an_export_and_in_state():
    [export] = [case for case in cases_of("databases") if case.name == "profiler_bytes"]
    [state] = [case for case in cases_of("state") if case.name == "database"]
    at = export.seed.index(b"tableHOST_INFO") - 8  # where that row of the schema gives its length
    damaged = export.seed[:at] + b"\xff" * 7 + export.seed[at + 7 :]
    export.run(damaged)
    state.run(damaged)
    assert report_of(SOUND | {"analysis.db": damaged})["counts"]["rejected"] == 1


def test_an_array_in_saved_state_cannot_claim_more_than_it_holds():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<i8", "fortran_order": False, "shape": (2**50,)})
    with pytest.raises(InputError, match="damaged state"):
        unpack_state(msgspec.msgpack.encode({"rows": msgspec.msgpack.Ext(1, header.getvalue())}))


@pytest.fixture(scope="module")
def job_summaries():
    cases = {case.name: case for case in cases_of("wire")}
    return [cases[f"{name}_tables"] for name in FAULTY_JOBS]


@pytest.mark.parametrize("value", [0, 2**63 - 1])
@pytest.mark.parametrize("column", ["span_ns", "own_ns", "duration_ns"])
def test_a_summary_may_give_any_length_of_time(job_summaries, column, value):
    for case in job_summaries:
        data, changes = re.subn(rf'(?<="{column}": )\d+'.encode(), b"%d" % value, case.seed)
        assert changes
        case.run(data)


@pytest.mark.parametrize(
    "evidence", [b"7", b'{"a": "\xff"}', b'{"a":' * 5000], ids=["type", "bytes", "depth"]
)
def test_a_stored_incident_that_is_damaged_beyond_its_searched_fields_is_lost_alone(evidence):
    case = next(each for each in cases_of("history") if each.name == "incident")
    damaged = case.seed.replace(b'{"steps":12}', evidence)
    assert damaged != case.seed
    case.run(damaged)
