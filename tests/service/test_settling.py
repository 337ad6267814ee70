"""A sidecar settles calls only for an aggregator that has asked it to."""

from stream_svc.analysis.node import summariser
from stream_svc.model.options import AnalysisOptions
from stream_svc.service.aggregator.receiver import SummaryReceiver
from stream_svc.service.aggregator.windows import WindowPublisher
from stream_svc.service.node import NodeSettings
from stream_svc.service.sidecar.worker import SidecarWorker
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Job
from stream_svc.state.store import Store
from stream_svc.transport import messages
from stream_svc.transport.codec import decode_summary
from stream_svc.transport.inbox import Inbox
from stream_svc.transport.link import Message
from stream_svc.transport.topics import MessageKind, NodeTopic, Topics, bucket


def test_calls_are_settled_from_an_aggregator_s_request_until_another_s_hello(tmp_path, monkeypatch):
    monkeypatch.setattr(summariser, "MIN_WORLD_SIZE", 0)
    write_job(Job(name="sim", tp=2, dp=1, steps=16), tmp_path / "staged", EventFormat())
    (tmp_path / "in").mkdir()
    staged = {tmp_path / "in" / path.name: path.read_bytes() for path in tmp_path.rglob("*.jsonl")}
    quarters = iter(range(4))
    settings, topics, inbox = NodeSettings(paths=(tmp_path / "in",), node="n0"), Topics(), Inbox(1 << 24)
    sidecar = SidecarWorker(settings, Store(None, ""), window_s=1, outbox_bytes=1 << 24)
    aggregator = SummaryReceiver(WindowPublisher(AnalysisOptions(), Store(None, "")), inbox, topics, 1)

    def settles(*requests):
        sidecar.requests.extend(requests)
        sidecar.step()
        quarter = next(quarters)
        for path, data in staged.items():
            with path.open("ab") as file:
                file.write(data[len(data) * quarter // 4 : len(data) * (quarter + 1) // 4])
        sidecar.finish()
        for entry in list(sidecar.outbox.waiting()):
            payload = sidecar.outbox.payload(entry)
            inbox.put(Message(topics.of_job(MessageKind.SUMMARY, "n0", "sim"), payload, False))
            sidecar.outbox.delivered(entry)
        aggregator.take_batch()
        return bool(len(decode_summary(NodeTopic(MessageKind.SUMMARY, "n0", "sim"), payload).settled_calls))

    assert not settles()
    assert not settles()
    [(topic, request)] = aggregator.evaluate()
    assert topic == topics.requests("n0")
    assert settles(messages.decode(request, messages.Request))
    assert aggregator.evaluate() == []
    assert not settles(messages.Hello(v=1, buckets=[bucket("sim")], within_s=0))
