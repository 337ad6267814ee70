"""The link and the sidecar's outbox against a real Mosquitto that comes and goes."""

import asyncio
import contextlib

import pytest

from stream_svc.model.options import AnalysisOptions
from stream_svc.service.aggregator.service import AggregateSettings, AggregatorService
from stream_svc.service.aggregator.windows import WindowPublisher
from stream_svc.service.node import NodeSettings
from stream_svc.service.sidecar.publisher import Publisher
from stream_svc.service.sidecar.worker import SidecarWorker
from stream_svc.state.store import Store
from stream_svc.transport import link as link_module
from stream_svc.transport.broker import Broker, Credentials
from stream_svc.transport.link import BrokerLink
from stream_svc.transport.topics import JobShare, MessageKind, Topics
from tests.support.mosquitto import Client, Mosquitto
from tests.support.relay import Relay

pytestmark = pytest.mark.asyncio

WINDOW_S = 0.1
SUMMARIES = Topics().of_job(MessageKind.SUMMARY, "node0", "job")
MAX_PACKET_BYTES = 1000


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path, f"allow_anonymous true\nmax_packet_size {MAX_PACKET_BYTES}") as broker:
        yield broker


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110 - the parts under test offer no event
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


@contextlib.asynccontextmanager
async def subscriber(broker, session=None):
    """Gives the link, and the payloads that reach it fresh from their sender."""
    heard = []
    link = BrokerLink(
        Broker(broker.url, Credentials()),
        filters=[SUMMARIES],
        on_message=lambda message: message.retained or heard.append(message.payload),
        max_backoff_s=WINDOW_S,
        session=session,
    )
    async with running(link.keep(lambda connection: asyncio.Event().wait())):
        yield link, heard


@contextlib.asynccontextmanager
async def sidecar(broker, folder):
    with contextlib.closing(Store(folder / "state", "sidecar")) as store:
        node = NodeSettings(paths=(), node="node0")
        worker = SidecarWorker(node, store, window_s=WINDOW_S, outbox_bytes=1 << 20)
        publisher = Publisher(worker, Broker(broker.url, Credentials()), "node0", WINDOW_S)
        async with running(publisher.run()):
            yield publisher.link, worker.outbox
        worker.outbox.commit({})


def queue(outbox, *payloads):
    assert outbox.commit({}, [("job", payload) for payload in payloads])


def publish(broker, payload):
    with Client(broker) as client:
        client.publish(SUMMARIES, payload)


async def test_a_link_waits_for_the_broker_and_subscribes_again_after_each_outage(broker, caplog):
    broker.kill()
    async with subscriber(broker) as (link, heard):
        await until(lambda: "no connection" in caplog.text)
        for number in range(3):
            await asyncio.to_thread(broker.start)
            await until(lambda: link.connected)
            await asyncio.to_thread(publish, broker, b"%d" % number)
            await until(lambda number=number: len(heard) > number)
            broker.kill()
            await until(lambda: not link.connected)
    assert (heard, link.reconnects) == ([b"0", b"1", b"2"], 2)


async def test_a_lasting_session_gets_what_was_sent_while_it_was_away(broker):
    async with subscriber(broker, session="kept") as (link, _):
        await until(lambda: link.connected)
    await asyncio.to_thread(publish, broker, b"meanwhile")
    async with subscriber(broker, session="kept") as (_, heard):
        await until(lambda: heard == [b"meanwhile"])


async def test_the_outbox_outlasts_an_outage_and_a_restart_and_is_sent_once_in_order(broker, tmp_path):
    async with sidecar(broker, tmp_path) as (link, outbox):
        await until(lambda: link.connected)
        broker.kill()
        queue(outbox, b"1", b"2")
        await until(lambda: not link.connected)
    async with sidecar(broker, tmp_path) as (link, outbox):
        queue(outbox, b"3")
        await asyncio.to_thread(broker.start)
        async with subscriber(broker) as (_, heard):
            await until(lambda: len(heard) >= 3 and not len(outbox))
    assert (heard, outbox.shed) == ([b"1", b"2", b"3"], {})
    async with sidecar(broker, tmp_path) as (_, outbox):
        assert len(outbox) == 0


async def test_a_message_waits_while_nobody_subscribes(broker, tmp_path):
    async with sidecar(broker, tmp_path) as (link, outbox):
        queue(outbox, b"1")
        await until(lambda: link.connected)
        await asyncio.sleep(3 * WINDOW_S)
        assert len(outbox) == 1
        async with subscriber(broker) as (_, heard):
            await until(lambda: heard == [b"1"] and not len(outbox))


async def test_a_message_over_the_broker_s_limit_is_shed_without_losing_the_connection(broker, tmp_path):
    async with subscriber(broker) as (_, heard), sidecar(broker, tmp_path) as (link, outbox):
        queue(outbox, bytes(MAX_PACKET_BYTES), b"next")
        await until(lambda: heard == [b"next"])
    assert (outbox.shed, link.reconnects) == ({"too_large": 1}, 0)


async def test_an_aggregator_judges_nothing_over_a_half_open_link_and_connects_anew(broker, monkeypatch):
    for name, seconds in [("ASK_AFTER_S", 0.05), ("DOUBT_AFTER_S", 0.3), ("GIVE_UP_AFTER_S", 2)]:
        monkeypatch.setattr(link_module, name, seconds)
    options = AnalysisOptions(window_s=WINDOW_S)
    windows = WindowPublisher(options, Store(None, ""))
    async with Relay(broker.port) as relay:
        settings = AggregateSettings(
            broker=Broker(relay.url, Credentials()),
            share=JobShare(),
            listen=None,
            analysis=options,
            state_dir=None,
        )
        service = AggregatorService(settings, windows, asyncio.to_thread)
        async with running(service.link.keep(service.use)), running(service.work(asyncio.Event())):
            await until(lambda: windows.latest)
            relay.mute()
            await until(lambda: not service.link.is_alive)
            await asyncio.sleep(3 * WINDOW_S)  # for one that was under way
            last = windows.latest
            await until(lambda: not service.link.connected)
            assert windows.latest is last
            await until(lambda: windows.latest is not last)
            assert service.link.reconnects == 1
