import contextlib
import json
from dataclasses import replace

import msgspec
import pytest

from stream_svc.model.errors import InputError
from stream_svc.model.findings import Culprit, Finding, timestamp
from stream_svc.model.options import AnalysisOptions
from stream_svc.service.analyze import analyze
from stream_svc.state.copy import read_copy
from stream_svc.state.history import incidents
from stream_svc.state.history.incidents import DAY_S, IncidentHistory
from stream_svc.state.history.query import parse_query
from stream_svc.state.store import DATABASE, INCIDENTS, Store
from tests.support.plain_job import write_plain_job

NOW_S = 1_800_000_000  # 2027-01-15T08:00:00Z


def at(seconds):
    return timestamp((NOW_S + seconds) * 10**9)


def slow(since=0, *culprits, kind="slow_rank", **fields):
    fields = {"cause": "device", "confidence": "high", "lost_seconds": 10.0, "evidence": {}} | fields
    named = [Culprit(rank, *card) for rank, card in enumerate(culprits or [("a", 5)])]
    return Finding(
        id=f"{kind}/0", kind=kind, subject="0", culprits=named, summary="", since=at(since), **fields
    )


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Makes results of a job of four cards."""
    result = analyze([write_plain_job(tmp_path_factory.mktemp("job"))])

    def make(name, *findings, closed=(), status="degraded"):
        report = msgspec.structs.replace(result.report, job=name, findings=list(findings), status=status)
        return replace(result, report=report, closed=list(closed), alive_ns=(NOW_S + 50) * 10**9)

    return make


@pytest.fixture
def history():
    return IncidentHistory(AnalysisOptions(), on_disk=True)


def listed(history, **filters):
    return json.loads(history.incidents_json(parse_query(filters, NOW_S + 100)))["incidents"]


def cards(history):
    return {(card["node"], card["device"]): card for card in json.loads(history.cards_json())["cards"]}


def restarted(history, now_s):
    stored = {key.removeprefix(INCIDENTS): value for key, value in history.take_changes().items() if value}
    history = IncidentHistory(AnalysisOptions(), on_disk=True)
    history.load(stored, now_s)
    return history


def test_an_episode_is_one_incident_from_its_start_to_its_end(history, job):
    history.record([job("j", slow(confidence="low"))], NOW_S)
    assert listed(history) == []
    history.record([job("j", slow(evidence={"steps": 9}))], NOW_S + 5)
    [incident] = listed(history)
    assert (incident["job"], incident["evidence"], incident.get("until")) == ("j", {"steps": 9}, None)
    history.record([job("j", slow(30), closed=[slow(until=at(20), lost_seconds=15.0)])], NOW_S + 35)
    assert [(each["since"], each.get("until"), each["lost_card_seconds"]) for each in listed(history)] == [
        (at(30), None, 40),
        (at(0), at(20), 60),
    ]


def test_an_incident_ends_with_its_job_and_opens_again_if_the_job_was_only_lost(history, job):
    history.record([job("j", slow(), status="lost")], NOW_S + 70)
    assert [each["until"] for each in listed(history)] == [at(50)]
    history.record([job("j", slow())], NOW_S + 75)
    assert [each.get("until") for each in listed(history)] == [None]
    history.record([job("j", slow(), status="failed")], NOW_S + 80)
    history.record([job("j", closed=[slow(until=at(300))])], NOW_S + 300)
    assert [each["until"] for each in listed(history)] == [at(50)]


def test_after_a_restart_an_open_incident_waits_for_its_job_and_no_longer(history, job):
    history.record([job("back", slow()), job("well", slow()), job("gone", slow())], NOW_S + 10)
    history = restarted(history, NOW_S + 5000)
    history.record([], NOW_S + 5000)
    assert cards(history)["a", 5]["open"] == 3
    history.record([job("back", slow()), job("well")], NOW_S + 5601)
    ends = {each["job"]: each.get("until") for each in listed(history)}
    assert ends == {"back": None, "well": at(10), "gone": at(10)}


def test_only_what_changed_is_written(history, job):
    results = [job("idle", slow()), job("over", slow(), status="finished")]
    history.record(results, NOW_S)
    assert len(history.take_changes()) == 2
    history.record(results, NOW_S + 5)
    assert history.take_changes() == {}
    history.record(results, NOW_S + 60)
    assert [json.loads(value)["job"] for value in history.take_changes().values()] == ["idle"]


def test_faults_stand_against_the_card_the_node_or_nobody(history, job):
    findings = {
        "one": slow(lost_seconds=100.0),
        "two": slow(cause="unknown"),
        "loader": slow(0, ("b", 1), cause="host"),
        "hang": slow(0, ("c", 0), ("c", 1), kind="stall", lost_seconds=30.0),
        "load": slow(0, ("d", 0), kind="uneven_load", cause=None),
        "bug": slow(0, ("d", 0), kind="stall", cause="host"),
        "crash": slow(0, ("d", 0), kind="crash", cause="unknown"),
    }
    history.record([job(name, finding) for name, finding in findings.items()], NOW_S)
    records = cards(history)
    assert {card: record["lost_card_seconds"] for card, record in records.items()} == {
        ("a", 5): 440,
        ("c", 0): 60,
        ("c", 1): 60,
        ("b", None): 40,
    }
    assert next(iter(records)) == ("a", 5) and records["a", 5]["jobs"] == 2
    assert history.cards.recent_device_faults == {("a", 5): 1, ("c", 0): 1, ("c", 1): 1}


def test_incidents_leave_the_metric_after_30_days_and_the_history_after_90(history, job):
    history.record([job("j", closed=[slow(until=at(9))])], NOW_S)
    for day, counted, kept in ((29, 1, 1), (31, 0, 1), (89, 0, 1), (91, 0, 0)):
        history.record([], NOW_S + day * DAY_S)
        assert (len(history.cards.recent_device_faults), len(listed(history))) == (counted, kept)
    assert cards(history) == {} and list(history.take_changes().values()) == [None]


def test_the_oldest_make_room_and_large_evidence_is_left_out(history, job, monkeypatch):
    monkeypatch.setattr(incidents, "MAX_HISTORY_BYTES", 2000)
    for second in range(20):
        finding = slow(second, until=at(second), evidence={"stacks": "x" * 10**5, "steps": 9})
        history.record([job("j", closed=[finding])], NOW_S + second)
    kept = listed(history)
    assert 1500 < history.bytes <= 2000 and len(kept) == 20 - history.evicted
    assert [each["since"] for each in kept] == [at(19 - age) for age in range(len(kept))]
    assert kept[0]["evidence"] == {"steps": 9, "left_out": ["stacks"]}


@pytest.mark.parametrize(
    ("filters", "jobs"),
    [
        ({"job": ""}, "z y x"),
        ({"job": "y"}, "y"),
        ({"node": "b"}, "z y"),
        ({"node": "b", "device": "5"}, "y"),
        ({"kind": "stall"}, "z"),
        ({"limit": "1"}, "z"),
        ({"since": "2027-01-15T08:00:10Z"}, "z y"),
        ({"since": "2027-01-15T10:00:10 02:00"}, "z y"),
        ({"since": "2027-01-16"}, ""),
        ({"since": str(NOW_S + 11)}, "z"),
        ({"since": "1.5m"}, "z y"),
        ({"since": "0"}, "z y x"),
    ],
)
def test_filters(history, job, filters, jobs):
    hang = slow(20, ("a", 5), ("b", 1), kind="stall")
    history.record([job("y", slow(10, ("b", 5))), job("z", hang), job("x", slow())], NOW_S + 30)
    assert [each["job"] for each in listed(history, **filters)] == jobs.split()


@pytest.mark.parametrize(("name", "value"), [("since", "lately"), ("limit", "-1"), ("device", "x")])
def test_a_bad_filter_is_named(name, value):
    with pytest.raises(InputError, match=name):
        parse_query({name: value}, NOW_S)


def test_a_damaged_incident_is_lost_alone(history, job):
    history.record([job("j", slow())], NOW_S)
    loaded = IncidentHistory(AnalysisOptions(), on_disk=True)
    assert loaded.load({**history.take_changes(), "bad": b"\xc1"}, NOW_S) == 1
    assert listed(loaded) == listed(history)


def test_a_folder_is_read_while_it_is_held_and_is_left_as_it_was(tmp_path):
    with contextlib.closing(Store(tmp_path, "run")) as store:
        store.commit({INCIDENTS + "a": b"1", "other": b"2"})
        before = {file: file.read_bytes() for file in tmp_path.iterdir()}
        assert read_copy(tmp_path, INCIDENTS) == {"a": b"1"}
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    (tmp_path / DATABASE).write_bytes(b"not a database" * 100)
    with pytest.raises(InputError, match=f"{tmp_path}: its state is damaged"):
        read_copy(tmp_path, INCIDENTS)
