"""Both halves in one process."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from stream_svc.model.incidents import CardRecord
from stream_svc.model.options import AnalysisOptions
from stream_svc.model.report import Report
from stream_svc.outputs.http import make_app
from stream_svc.service.address import Address
from stream_svc.service.aggregator.windows import WindowPublisher
from stream_svc.service.clock import steady_time
from stream_svc.service.lifecycle import WorkerThread
from stream_svc.service.listener import listening
from stream_svc.service.node import Node, NodeSettings
from stream_svc.service.own_metrics import OwnMetrics
from stream_svc.sources.watcher import TICK_S
from stream_svc.state.store import Store
from stream_svc.transport.tasks import alongside, pause


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    node: NodeSettings
    listen: Address
    analysis: AnalysisOptions = field(default_factory=AnalysisOptions)
    state_dir: Path | None = None


class Pipeline:
    """The blocking part of `run`."""

    def __init__(self, settings: RunSettings, store: Store) -> None:
        self.node = Node(settings.node, store, rests=True)
        self.windows = WindowPublisher(settings.analysis, store)
        self._window_s = settings.analysis.window_s
        self._due_s = time.monotonic() + self._window_s
        self._has_evaluated = False
        self._known_jobs: set[str] = set()
        for name in self.node.jobs:
            self._introduce(name)

    @property
    def reports(self) -> list[Report]:
        return [result.report for result in self.windows.results]

    def idle_s(self) -> float:
        return 0 if self.node.busy else min(TICK_S, self._due_s - time.monotonic())

    def step(self) -> bool:
        """Read a round. Says whether there are new results."""
        self.node.read(steady_time())
        self._hand_over()
        first_chance = not (self._has_evaluated or self.node.busy or self.node.sources_unconnected)
        if not first_chance and time.monotonic() < self._due_s:
            return False
        self._due_s = time.monotonic() + self._window_s
        self.node.wake(steady_time())
        self._hand_over()
        self._evaluate()
        return True

    def finish(self) -> None:
        self.node.read_what_is_left()
        self._hand_over()
        self._evaluate()

    def _hand_over(self) -> None:
        for summary in self.node.summaries():
            if summary.job not in self._known_jobs and summary.sequence > 1:
                # If it had expired, its ranks and groups have been forgotten.
                self._introduce(summary.job)
            self.windows.ingest(summary, steady_time())
            self._known_jobs.add(summary.job)

    def _introduce(self, name: str) -> None:
        self._known_jobs.add(name)
        self.windows.ingest(self.node.jobs[name].summariser.snapshot(), steady_time())

    def _evaluate(self) -> None:
        self._has_evaluated = True
        for sender in {job.sender for job in self.node.jobs.values()}:
            self.windows.aggregator.node_alive(sender, True, steady_time())
        self.windows.evaluate(steady_time(), self.node.take_changes())
        self._known_jobs = {report.job for report in self.reports}


async def serve(
    settings: RunSettings,
    stop: asyncio.Event,
    *,
    on_listening: Callable[[Address], None] = lambda address: None,
    on_reports: Callable[[list[Report]], None] = lambda reports: None,
    on_cards: Callable[[list[CardRecord]], None] = lambda cards: None,
) -> list[Report]:
    """Follow and serve until `stop` is set; then read what is left and give the last reports.

    The callbacks run on the event loop; `on_reports` and then `on_cards` once a window.
    """
    with (
        contextlib.closing(Store(settings.state_dir, "run")) as store,
        contextlib.closing(WorkerThread()) as thread,
    ):
        pipeline: Pipeline = await thread(Pipeline, settings, store)
        metrics = OwnMetrics("stream_svc_")
        metrics.describe_node(pipeline.node)
        pipeline.windows.describe(metrics)

        async def follow() -> list[Report]:
            while not stop.is_set():
                if await thread(pipeline.step):
                    on_reports(pipeline.reports)
                    on_cards(pipeline.windows.history.cards.costliest_first)
                await pause(stop, pipeline.idle_s())
            await thread(pipeline.finish)
            return pipeline.reports

        app = make_app(lambda: pipeline.windows.latest, metrics.render, pipeline.windows.history)
        async with listening(app, settings.listen) as address:
            on_listening(address)
            return await alongside(follow(), *pipeline.node.subscriptions())
