"""A process's metrics about itself, as opposed to those about training jobs."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stream_svc.service.clock import steady_time
from stream_svc.service.node import Node
from stream_svc.state.store import Store
from stream_svc.transport.link import BrokerLink


class OwnMetrics(Collector):
    """Each value is read when it is scraped."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._families: list[Callable[[], Metric]] = []
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.gauge(
            "clock_offset_seconds",
            "How far the service's time is ahead of the system's clock, after that has jumped.",
            lambda: steady_time.offset_s,
        )

    def gauge(self, name: str, meaning: str, value: Callable[[], float]) -> None:
        self._families.append(lambda: GaugeMetricFamily(self._prefix + name, meaning, value()))

    def counter(self, name: str, meaning: str, value: Callable[[], float]) -> None:
        self._families.append(lambda: CounterMetricFamily(self._prefix + name, meaning, value()))

    def counter_by_reason(self, name: str, meaning: str, counts: Mapping[str, int]) -> None:
        def family() -> Metric:
            metric = CounterMetricFamily(self._prefix + name, meaning, labels=["reason"])
            for reason, count in sorted(dict(counts).items()):
                metric.add_metric([reason], count)
            return metric

        self._families.append(family)

    def describe_node(self, node: Node) -> None:
        watcher = node.watcher
        self.gauge("lag_bytes", "Input that is on disk and not yet read.", lambda: watcher.behind_bytes)
        self.gauge("inputs", "Captures and files that are known.", lambda: watcher.inputs)
        self.gauge("inputs_behind", "Inputs with something left to read.", lambda: watcher.inputs_behind)
        self.gauge(
            "sources_unconnected", "MQTT sources that are out of reach.", lambda: node.sources_unconnected
        )

    def describe_link(self, link: BrokerLink) -> None:
        self.gauge("connected", "1 while the broker is connected.", lambda: link.connected)
        self.counter("reconnects", "Connections to the broker after the first.", lambda: link.reconnects)

    def describe_store(self, store: Store) -> None:
        self.counter(
            "state_write_failures", "Failed attempts to store the state.", lambda: store.write_failures
        )
        self.counter(
            "state_load_failures", "Saved states that could not be loaded.", lambda: store.load_failures
        )

    def collect(self) -> Iterator[Metric]:
        return (family() for family in self._families)

    def render(self) -> bytes:
        return generate_latest(self._registry)
