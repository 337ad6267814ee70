import asyncio
import random

from stream_svc.transport.broker import Broker, Credentials
from stream_svc.transport.link import BrokerLink
from tests.support.mosquitto import Mosquitto


def test_messages_of_any_size_arrive_whole_and_in_order_and_are_acknowledged(tmp_path, monkeypatch):
    """Unless they are acknowledged, the broker sends only two."""
    monkeypatch.setattr("stream_svc.transport.link.RECEIVE_MAXIMUM", 2)
    monkeypatch.setattr("stream_svc.transport.bursts.MAX_BURST_BYTES", 1)
    chance, arrived, got = random.Random(0), asyncio.Queue(), []
    sent = [(f"t/训练/{size}", chance.randbytes(size)) for size in (1, 0, 100, 127, 16_384, 3 << 20, 7)]

    async def use(connection):
        for index, (topic, payload) in enumerate(sent):
            await connection.send(topic, payload, retain_s=60 if index % 2 else None)
        async with asyncio.timeout(60):
            got.extend([await arrived.get() for _ in sent])

    with Mosquitto(tmp_path) as server:
        broker = Broker(server.url, Credentials())
        link = BrokerLink(
            broker, filters=["t/#"], on_message=arrived.put_nowait, max_backoff_s=1, listens=True
        )
        asyncio.run(link.keep(use))
    assert [(each.topic, each.payload) for each in got] == sent
