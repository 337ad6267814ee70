"""The history: a stored incident, and the filters of its list."""

import json
from collections.abc import Iterator
from urllib.parse import parse_qsl

import msgspec

from fuzz.case import Case, refusing
from fuzz.pipeline import NOW_S
from stream_svc.model.findings import Culprit, timestamp
from stream_svc.model.incidents import Incident
from stream_svc.model.options import AnalysisOptions
from stream_svc.outputs.history import HistoryLists, history_lines
from stream_svc.outputs.publication import publish
from stream_svc.state.history.incidents import IncidentHistory
from stream_svc.state.history.query import IncidentQuery, parse_query

_NOW = timestamp(NOW_S * 1e9) or ""
_INCIDENT = msgspec.json.encode(
    Incident(
        id="slow_rank/3",
        subject="3",
        kind="slow_rank",
        summary="Rank 3 is slow.",
        confidence="high",
        cause="device",
        culprits=[Culprit(rank=3, node="a", device=3), Culprit(rank=9, node="b", device=1)],
        evidence={"steps": 12},
        lost_ratio=0.25,
        lost_seconds=30.5,
        since=_NOW,
        job="job",
        last_seen=_NOW,
        world_size=16,
        lost_card_seconds=488.0,
    )
)


def cases() -> Iterator[Case]:
    yield Case("incident", _INCIDENT, lambda data: _serve(data, IncidentQuery(node="a")))
    for name, since in (("time", "2026-12-01T12:00:00+08:00"), ("age", "7.5d")):
        query = f"job=job&kind=slow_rank&node=a&device=3&limit=20&since={since}"
        yield Case(f"query_{name}", query.encode(), refusing(_ask))


def _ask(query: bytes) -> None:
    _serve(_INCIDENT, parse_query(dict(parse_qsl(query.decode(errors="replace"))), NOW_S))


def _serve(stored: bytes, query: IncidentQuery) -> None:
    """From a service's start until it has ended the incidents whose job never came back."""
    options = AnalysisOptions()
    history = IncidentHistory(options, on_disk=True)
    history.load({"sound": _INCIDENT, "varied": stored}, NOW_S)
    for now_s in (NOW_S, NOW_S + options.expire_s + 1):
        history.record([], now_s)
    publish([], history.cards.recent_device_faults)
    lists = json.loads(history.incidents_json(query)) | json.loads(history.cards_json())
    assert lists["cards"], "the sound incident was lost"
    list(history_lines(msgspec.convert(lists, HistoryLists)))
