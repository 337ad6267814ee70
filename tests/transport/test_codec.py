import zlib

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_svc.model.errors import InputError
from stream_svc.model.findings import Finding
from stream_svc.model.job import MAX_RANKS, Group, RankInfo
from stream_svc.model.summary import CALLS, TABLES, Summary, Totals
from stream_svc.transport import codec
from stream_svc.transport.codec import decode_summary, encode_summary, from_runs, to_runs
from stream_svc.transport.messages import MAX_MESSAGE_BYTES
from stream_svc.transport.topics import MessageKind, NodeTopic

TOPIC = NodeTopic(MessageKind.SUMMARY, "node", "job")
pack = msgspec.msgpack.encode


def summary(**fields):
    return Summary(job="job", node="node", epoch=7, sequence=3, totals=Totals(records={"event": 5}), **fields)


def message(details=None, tables=None, **envelope):
    parts = {"details": {"totals": {}} | (details or {}), "tables": tables or {}}
    deflated = {name: zlib.compress(pack(part)) for name, part in parts.items()}
    return pack({"v": 1, "epoch": 1, "sequence": 1} | deflated | envelope)


@given(st.integers(0, 40), st.integers(0, 2**32))
def test_any_rows_come_back_bit_for_bit(length, seed):
    random = np.random.default_rng(seed)
    tables = {
        name: np.frombuffer(random.bytes(length * t.dtype.itemsize), t.dtype) for name, t in TABLES.items()
    }
    groups = [Group(key=2**64 - 1, name="组", ranks=(4, 2, 0, 9), size=4)]
    sent = summary(ranks=[RankInfo(rank=1, node="n")], groups=groups, **tables)
    got = decode_summary(TOPIC, encode_summary(sent))
    for name in Summary.__struct_fields__:
        back, given = getattr(got, name), getattr(sent, name)
        assert back.tobytes() == given.tobytes() if name in TABLES else back == given, name


@given(st.lists(st.integers(0, 40), unique=True))
def test_members_keep_their_order(ranks):
    assert from_runs(to_runs(ranks)) == tuple(ranks)


def test_a_regular_group_is_one_run():
    assert to_runs(range(3, 16_384, 8)) == ((3, 2048, 8),)


def test_the_topic_says_who_sent_it():
    got = decode_summary(
        NodeTopic(MessageKind.SNAPSHOT, "real", "j"), message({"node": "forged"}, node="forged")
    )
    assert (got.node, got.job, got.is_snapshot) == ("real", "j", True)


def test_unknown_parts_are_ignored_and_missing_columns_take_their_default():
    calls = {"rows": 2, "columns": {"op": bytes([1, 2]), "colour": b"x"}, "new": 1}
    got = decode_summary(TOPIC, message({"new": 1}, {"calls": calls, "new": {"rows": 9}}, new=1))
    assert np.array_equal(got.calls, CALLS.rows(2, op=[1, 2]))


def finding(kind, **evidence):
    return Finding(
        id="x", kind=kind, subject="s", culprits=[], confidence="high", summary="", evidence=evidence
    )


REFUSED = {
    "future": ("unknown_version", lambda: pack({"v": 2, "epoch": "any shape"})),
    "huge": ("oversized", lambda: bytes(MAX_MESSAGE_BYTES + 1)),
    "inflates": ("oversized", lambda: message({"pad": bytes(codec.MAX_DETAILS_BYTES)})),
    "rows": ("oversized", lambda: message(tables={"calls": {"rows": 2**60}})),
    "members": ("oversized", lambda: message({"groups": [{"key": 1, "runs": [[0, MAX_RANKS, 1]]}] * 9})),
    "stride": ("malformed", lambda: message({"groups": [{"key": 1, "runs": [[0, 5, -1]]}]})),
    "short": ("malformed", lambda: message(tables={"calls": {"rows": 2, "columns": {"rank": b"1234"}}})),
    "nan": ("malformed", lambda: message({"last_data_s": float("nan")})),
    "verdict": ("malformed", lambda: message({"findings": [finding("slow_rank")]})),
    "evidence": (
        "malformed",
        lambda: message({"findings": [finding("kernel_error", x=msgspec.msgpack.Ext(5, b""))]}),
    ),
    "text": ("malformed", lambda: b"hello"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_used_is_refused_with_its_reason(case):
    reason, payload = REFUSED[case]
    with pytest.raises(InputError) as refusal:
        decode_summary(TOPIC, payload())
    assert refusal.value.reason == reason


def test_a_damaged_message_gives_a_summary_or_a_refusal():
    sent = summary(calls=CALLS.rows(3, rank=1), groups=[Group(key=1, ranks=(0, 1))], ranks=[RankInfo(rank=0)])
    envelope = msgspec.msgpack.decode(encode_summary(sent))
    random, refused = np.random.default_rng(0), 0

    def damaged(data):
        data = bytearray(data)
        data[random.integers(len(data))] = random.integers(256)
        return bytes(data)

    for part in ["details", "tables", None] * 700:
        inner = {part: zlib.compress(damaged(zlib.decompress(envelope[part])))} if part else {}
        try:
            decode_summary(TOPIC, pack(envelope | inner) if part else damaged(pack(envelope)))
        except InputError:
            refused += 1
    assert 0 < refused < 2100
