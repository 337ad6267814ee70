"""What the aggregator makes of messages that come twice, late or not at all."""

import contextlib
import json

import msgspec
import pytest

from stream_svc.model.options import AnalysisOptions
from stream_svc.service.aggregator.receiver import SummaryReceiver
from stream_svc.service.aggregator.windows import WindowPublisher
from stream_svc.service.node import Node, NodeSettings
from stream_svc.state.store import Store
from stream_svc.transport import messages
from stream_svc.transport.codec import encode_summary
from stream_svc.transport.inbox import Inbox
from stream_svc.transport.link import Message
from stream_svc.transport.topics import MessageKind, Topics
from tests.support.activities import Halves, data_parallel, pieces

TOPICS = Topics()
MS = 10**6


class Sender:
    """A node whose rank 1 keeps the others waiting for 8 ms in each call."""

    def __init__(self, folder):
        self._path = folder / "events.jsonl"
        self.node = Node(NodeSettings(paths=(folder,), node="n"), None)
        self._seq = self._clock_ns = 0

    def attempt(self, attempt, ranks):
        self._seq, self._ranks = 0, list(range(ranks))
        self._write({"kind": "rank", "rank": r, "attempt": attempt, "world_size": ranks} for r in self._ranks)
        self._write([{"kind": "group", "group": "g", "ranks": self._ranks}])
        return self

    def call(self):
        """The summary of one more call."""
        self._seq += 1
        self._clock_ns += 100 * MS
        end_ns = 1_800_000_000 * 10**9 + self._clock_ns
        call = {"kind": "collective", "group": "g", "op": "all_reduce", "seq": self._seq, "end_ns": end_ns}
        self._write(call | {"rank": r, "start_ns": end_ns - (2 if r == 1 else 10) * MS} for r in self._ranks)
        self.node.read_what_is_left()
        [self.last] = self.node.summaries()
        return message(MessageKind.SUMMARY, encode_summary(self.last))

    def snapshot(self):
        return message(MessageKind.SNAPSHOT, encode_summary(self.node.jobs["default"].summariser.snapshot()))

    def heartbeat(self):
        beat = messages.Heartbeat(v=1, epoch=self.last.epoch, sequence=self.last.sequence)
        return message(MessageKind.HEARTBEAT, messages.encode(beat))

    def _write(self, events):
        with self._path.open("a") as file:
            file.writelines(json.dumps(event) + "\n" for event in events)


def message(kind, payload):
    return Message(TOPICS.of_job(kind, "n", "default"), payload, retained=False)


class Receiver:
    def __init__(self, window_s=0):
        self._inbox, self._windows = Inbox(1 << 20), WindowPublisher(AnalysisOptions(), Store(None, ""))
        self._receiver = SummaryReceiver(self._windows, self._inbox, TOPICS, window_s)

    def window(self, *arriving):
        for each in arriving:
            self._inbox.put(each)
        while self._inbox.bytes:
            self._receiver.take_batch()
        self.asked = [msgspec.msgpack.decode(payload)["action"] for _, payload in self._receiver.evaluate()]
        [self.report] = [result.report for result in self._windows.results]
        return self

    @property
    def seen(self):
        """Calls counted, ms waited for, and messages lost."""
        waited_ms = round(1000 * sum(each.seconds for each in self.report.waited_for))
        return self.report.counts.collectives, waited_ms, self.report.nodes[0].lost_messages


@pytest.fixture
def sender(tmp_path):
    return Sender(tmp_path).attempt("1", ranks=2)


def test_duplicates_and_reordering_change_nothing(sender):
    a, b, c, d = (sender.call() for _ in range(4))
    assert Receiver().window(a, b, c, d).seen == Receiver().window(a, d, b, d, c, a).seen == (8, 32, 0)


def test_a_gap_is_counted_and_a_snapshot_is_asked_for_until_it_comes(sender):
    first, _, third = (sender.call() for _ in range(3))
    receiver = Receiver().window(first, third)
    assert (receiver.seen, receiver.asked) == ((6, 16, 1), ["snapshot"])
    assert receiver.window().asked == ["snapshot"]
    assert receiver.window(sender.snapshot()).asked == []


@pytest.mark.parametrize("mishap", ["none", "lost", "refused"])
def test_a_snapshot_brings_the_steps_of_a_summary_that_was_not_taken(mishap):
    halves, rank = Halves(), data_parallel(0, world=1)
    first, second = (halves.summary("n", part) for part in pieces(rank, 2))
    snapshot = message(MessageKind.SNAPSHOT, encode_summary(halves.sidecars["n"].snapshot()))
    introduction = message(MessageKind.SNAPSHOT, encode_summary(first))
    second.totals.records = {"bad": -1} if mishap == "refused" else {}
    sent = [] if mishap == "lost" else [message(MessageKind.SUMMARY, encode_summary(second))]
    assert len(second.steps)
    assert Receiver(window_s=600).window(introduction, *sent, snapshot).report.steps_seen == 6


def test_a_heartbeat_reveals_that_the_last_summary_was_lost(sender):
    receiver = Receiver().window(sender.call(), sender.heartbeat())
    assert receiver.asked == []
    sender.call()
    assert receiver.window(sender.heartbeat()).asked == ["snapshot"]
    assert receiver.window(sender.snapshot()).report.counts.collectives == 4


def test_a_retained_summary_gives_its_totals_and_its_calls_count_only_when_sent_afresh(sender):
    fresh = sender.call()
    receiver = Receiver().window(Message(fresh.topic, fresh.payload, retained=True))
    assert (receiver.seen, receiver.report.nodes[0].up) == ((2, 0, 0), False)
    assert (receiver.window(fresh).seen, receiver.report.nodes[0].up) == ((2, 8, 0), True)


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_a_job_restarts_at_any_size_and_its_totals_go_on(sender, ranks):
    receiver = Receiver().window(sender.attempt("1", ranks=3).call())
    receiver.window(sender.attempt("2", ranks).call())
    assert (receiver.report.world_size, receiver.report.ranks_seen) == (ranks, ranks)
    assert receiver.seen == (3 + ranks, 16 + 8 * (ranks - 1), 0)


def test_a_sender_that_is_put_back_to_an_older_state_is_heard_at_once_and_counted_once(tmp_path):
    def restarted():
        return Node(NodeSettings(paths=(tmp_path / "data",), node="n"), store)

    (tmp_path / "data").mkdir()
    sender = Sender(tmp_path / "data").attempt("1", ranks=2)
    with contextlib.closing(Store(tmp_path / "state", "sidecar")) as store:
        sender.node = restarted()
        receiver = Receiver().window(sender.call())
        store.commit(sender.node.take_changes())
        assert receiver.window(*(sender.call() for _ in range(9))).seen == (20, 80, 0)
        sender.node = restarted()
    assert receiver.window(sender.call()).seen == (22, 80, 0)
    assert receiver.window(sender.call(), sender.snapshot()).seen == (24, 88, 0)
    assert [notice.reason for notice in receiver.report.notices] == ["state_restored"]
