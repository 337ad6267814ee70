"""The node's half as a service."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path

from stream_svc.outputs.own_routes import make_probe_app
from stream_svc.service.address import Address
from stream_svc.service.lifecycle import WorkerThread
from stream_svc.service.listener import listening
from stream_svc.service.node import NodeSettings
from stream_svc.service.own_metrics import OwnMetrics
from stream_svc.service.sidecar.publisher import Publisher
from stream_svc.service.sidecar.worker import SidecarWorker
from stream_svc.state.store import Store
from stream_svc.transport.broker import Broker
from stream_svc.transport.tasks import alongside, pause

log = logging.getLogger(__name__)

# After a stop, how long the outbox may take to empty. What is left stays in the state folder.
SEND_S = 1.5


@dataclass(frozen=True, kw_only=True)
class SidecarSettings:
    node: NodeSettings
    broker: Broker
    listen: Address
    window_s: float
    outbox_bytes: int
    state_dir: Path | None


async def serve(settings: SidecarSettings, stop: asyncio.Event) -> None:
    name = settings.node.node
    with (
        contextlib.closing(Store(settings.state_dir, f"sidecar --node {name}")) as store,
        contextlib.closing(WorkerThread()) as thread,
    ):
        worker = await thread(
            lambda: SidecarWorker(
                settings.node, store, window_s=settings.window_s, outbox_bytes=settings.outbox_bytes
            )
        )
        publisher = Publisher(worker, settings.broker, name, settings.window_s)
        delivered = asyncio.Event()

        async def deliver() -> None:
            await publisher.run()
            delivered.set()

        async def follow() -> None:
            while not stop.is_set():
                await thread(worker.step)
                publisher.wake()
                await pause(stop, worker.idle_s())
            await thread(worker.finish)
            publisher.close()
            await pause(delivered, SEND_S)
            await thread(worker.outbox.commit, {})

        def is_ready() -> bool:
            is_connected = publisher.link.connected and not worker.node.sources_unconnected
            return is_connected and worker.healthy and not publisher.refused

        app = make_probe_app(is_ready, _metrics(worker, publisher, store).render)
        async with listening(app, settings.listen):
            if settings.state_dir is None:
                log.warning("without --state-dir, a restart reads all files again and counts them twice")
            await alongside(follow(), deliver(), *worker.node.subscriptions())


def _metrics(worker: SidecarWorker, publisher: Publisher, store: Store) -> OwnMetrics:
    outbox = worker.outbox
    metrics = OwnMetrics("stream_svc_sidecar_")
    metrics.describe_node(worker.node)
    metrics.describe_link(publisher.link)
    metrics.describe_store(store)
    metrics.gauge("outbox_bytes", "Room taken by summaries that wait to be sent.", lambda: outbox.bytes)
    metrics.gauge("outbox_messages", "Summaries that wait to be sent.", lambda: len(outbox))
    metrics.counter(
        "messages_sent", "Messages that the broker took for a subscriber.", lambda: publisher.sent
    )
    metrics.counter_by_reason("messages_shed", "Messages whose detail was given up.", outbox.shed)
    return metrics
